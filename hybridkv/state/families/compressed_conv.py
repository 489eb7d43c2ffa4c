"""Zaya's CCA: a ring of the last two raw q and k, and the half of v that the next token takes.

Position p has row `p % 2` of the ring. Every rank holds a copy of both parts.
"""

from hybridkv.state.layer import Layer
from hybridkv.state.paged import PagedPart

NAME = "compressed conv"
LAYER_CLASS = "ZayaCCA"


def split(layer: Layer) -> list[PagedPart]:
    ring, delayed = layer.states("ring", "delayed")
    if (ring.shape[1:-1], delayed.shape[1:-1]) != ((2,), (1,)):
        raise ValueError("its state is not a ring of two tokens")
    return [
        layer.matrix_part("ring", ring.unsqueeze(1), 1),
        layer.matrix_part("delayed", delayed.unsqueeze(1), 1),
    ]
