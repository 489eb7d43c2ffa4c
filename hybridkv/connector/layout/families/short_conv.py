"""Short conv: LFM2."""

import math
from typing import Any

from hybridkv.connector.layout.addresses import Segment
from hybridkv.connector.layout.families import Family

MIXER = "ShortConv"


def describe(mixer: Any) -> Family:
    # Short conv has no heads. TP also divides the attention heads, so it never splits these sets.
    sets = math.gcd(mixer.conv_dim, mixer.config.num_attention_heads)
    return Family([Segment("conv", sets, mixer.conv_dim // sets)], taps=mixer.L_cache - 1)
