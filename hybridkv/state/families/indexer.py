"""The indexer of sparse attention: an fp8 key for a token, and its scale. Every rank has a copy.

vLLM's view has the shape of one cell a token, yet a page holds all its keys and then the scales.
"""

import torch

from hybridkv.state.address import INDEX_KEYS, INDEX_SCALES
from hybridkv.state.layer import Layer
from hybridkv.state.paged import PagedPart

NAME = "sparse attention's index"
LAYER_CLASS = "DeepseekV32IndexerCache"

_LANES, _SCALE_BYTES = 128, 4
_BLACKWELL = 10


def split(layer: Layer) -> list[PagedPart]:
    (cache,), backend = layer.tensors, layer.module.get_attn_backend().get_name()
    if backend != "DEEPSEEK_V32_INDEXER" or torch.version.hip:
        raise ValueError(f"the order in which {backend} stores keys here is not known")
    if cache.is_cuda and torch.cuda.get_device_capability(cache.device)[0] == _BLACKWELL:
        raise ValueError("this GPU packs each scale as four exponents")
    _, heads, tokens, width = cache.shape
    if (heads, width, cache.dtype) != (1, _LANES + _SCALE_BYTES, torch.uint8):
        raise ValueError(f"a token takes {heads} x {width} of {cache.dtype}, not a key and a scale")
    pages = cache.view(-1, layer.site.block_size // tokens, 1, tokens * width)
    planes = {
        INDEX_KEYS: pages[..., : tokens * _LANES].view(torch.float8_e4m3fn),
        INDEX_SCALES: pages[..., tokens * _LANES :].view(torch.float32),
    }
    return [
        layer.site.part(
            name, "token", plane.unflatten(3, (tokens, -1)), page_start=cache, total_heads=1
        )
        for name, plane in planes.items()
    ]
