"""MLA: one latent vector and one rotated key for a token. Every rank holds a copy of both."""

from hybridkv.state.layer import Layer
from hybridkv.state.paged import PagedPart

NAME = "MLA"
LAYER_CLASS = ("MLAAttention", "MultiHeadLatentAttention")


def split(layer: Layer) -> list[PagedPart]:
    module, values = layer.module, layer.value_dtype()
    fields = {"latent": (module.kv_lora_rank, values), "rope": (module.qk_rope_head_dim, values)}
    scales = dict.fromkeys(fields, module._k_scale) if values.itemsize == 1 else {}
    return layer.token_parts(fields, 1, scales)
