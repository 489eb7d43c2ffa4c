"""Gated DeltaProduct: Nemotron 4. Its layer declares no components on any release."""

from typing import Any

from hybridkv.connector.layout.addresses import Segment
from hybridkv.connector.layout.families import Family

MIXER = "NemotronShortcutGDPMixer"


def describe(mixer: Any) -> Family:
    config = mixer.config
    # vLLM shards each Householder step by head, so a rank's values are no single run of channels.
    steps = range(config.gdp_num_householder)
    segments = [
        *(Segment(f"conv.v{n}", config.gdp_num_heads, config.gdp_head_dim) for n in steps),
        *(Segment(f"conv.k{n}", config.gdp_num_groups, config.gdp_key_head_dim) for n in steps),
        Segment("conv.q", config.gdp_num_groups, config.gdp_key_head_dim),
    ]
    return Family(segments, taps=config.gdp_conv_kernel - 1, heads=config.gdp_num_heads)
