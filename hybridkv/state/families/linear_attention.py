"""Linear attention: each head has a decaying sum of its keys times its values, and no conv."""

from hybridkv.state.layer import Layer
from hybridkv.state.paged import PagedPart

NAME = "linear attention"
LAYER_CLASS = "LinearAttention"


def split(layer: Layer) -> list[PagedPart]:
    (ssm,) = layer.states("ssm")
    return [layer.matrix_part("ssm", ssm, layer.module.num_heads)]
