"""MiniMax M3's attention over chosen pages: each head keeps K and then V for a token."""

import torch

from hybridkv.state.layer import Layer
from hybridkv.state.paged import PagedPart

NAME = "block-sparse attention"
LAYER_CLASS = "MiniMaxM3SparseAttention"


def split(layer: Layer) -> list[PagedPart]:
    if torch.version.hip:
        raise ValueError("ROCm may shuffle its pages")
    module, values = layer.module, layer.value_dtype()
    scales = {"k": module._k_scale, "v": module._v_scale} if values.itemsize == 1 else {}
    return layer.token_parts(dict.fromkeys("kv", (module.head_dim, values)), layer.kv_heads, scales)
