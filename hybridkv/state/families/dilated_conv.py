"""The dilated conv of Qwen4's per-layer embeddings. Every rank holds a copy of all of it."""

from hybridkv.state.layer import Layer
from hybridkv.state.paged import PagedPart

NAME = "dilated conv"
LAYER_CLASS = "Qwen4ExpPLELayer"


def split(layer: Layer) -> list[PagedPart]:
    (conv,) = layer.states("conv")
    net = layer.module
    return layer.conv_parts(conv, net.conv_state_len + 1, {"conv": (1, net.hc_hidden_size)})
