"""Attention: each head keeps K and then V for a token, each followed by its scale if it has one."""

import torch

from hybridkv.state.layer import Layer
from hybridkv.state.paged import PagedPart

NAME = "attention"
LAYER_CLASS = "Attention"

# Other backends have a view of the same shape, and fill it in another order.
_BACKENDS = ("FLASH_ATTN", "FLASHINFER", "TRITON_ATTN", "FLASH_ATTN_DIFFKV", "TRITON_ATTN_DIFFKV")
_OWN_SCALES = ("int8_per_token_head", "fp8_per_token_head")


def split(layer: Layer) -> list[PagedPart]:
    module = layer.module
    backend = module.attn_backend.get_name()
    if backend not in _BACKENDS:
        raise ValueError(f"the order in which {backend} stores K and V is not known")
    values = layer.value_dtype()
    fields = {}
    for name, lanes in (("k", module.head_size), ("v", module.head_size_v)):
        fields[name] = (lanes, values)
        if module.kv_cache_dtype in _OWN_SCALES:
            fields[f"{name}.scale"] = (1, torch.float32)
    scales = {}
    if values.itemsize == 1 and module.kv_cache_dtype not in _OWN_SCALES:
        scales = {"k": module._k_scale, "v": module._v_scale}
    return layer.token_parts(fields, layer.kv_heads, scales)
