"""Kimi's delta attention: conv holds q, then k, then v, and each head has a matrix of state."""

from hybridkv.state.layer import Layer
from hybridkv.state.paged import PagedPart

NAME = "Kimi delta attention"
LAYER_CLASS = (
    "KimiGatedDeltaNetAttention",
    "KimiK3DeltaAttention",
    "Glm5NextLinearAttention",
    "BailingMoeV3KimiDeltaAttention",
)


def split(layer: Layer) -> list[PagedPart]:
    conv, ssm = layer.states("conv", "ssm")
    net = layer.module
    segments = dict.fromkeys(("conv.q", "conv.k", "conv.v"), (net.num_heads, net.head_dim))
    return [
        *layer.conv_parts(conv, net.conv_size, segments),
        layer.matrix_part("ssm", ssm, net.num_heads),
    ]
