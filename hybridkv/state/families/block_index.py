"""MiniMax M3's indexer: one key for a token, with no scale. Every rank has a copy."""

from hybridkv.state.address import INDEX_KEYS
from hybridkv.state.layer import Layer
from hybridkv.state.paged import PagedPart

NAME = "sparse attention's index"
LAYER_CLASS = "MiniMaxM3IndexerCache"


def split(layer: Layer) -> list[PagedPart]:
    return layer.token_parts({INDEX_KEYS: (layer.module.head_dim, layer.module.dtype)}, 1, {})
