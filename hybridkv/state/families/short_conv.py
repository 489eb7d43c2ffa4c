"""Short conv: the last inputs of each channel, and nothing else."""

import math

from hybridkv.state.layer import Layer
from hybridkv.state.paged import PagedPart

NAME = "short conv"
LAYER_CLASS = "ShortConv"

# Short conv has no heads, so equal runs of channels stand in. The usual TP sizes all divide 24.
_RUNS = 24


def split(layer: Layer) -> list[PagedPart]:
    (conv,) = layer.states("conv")
    channels = layer.module.conv_dim
    runs = math.gcd(channels, _RUNS)
    return layer.conv_parts(conv, layer.module.L_cache, {"conv": (runs, channels // runs)})
