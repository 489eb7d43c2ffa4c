"""One engine's cache, as plain records. A weightless plan and a live engine give the same ones.

Sizes are those of one TP rank, in bytes. Every rank of a pipeline stage has the same.
"""

from typing import Any, Literal

import msgspec

Kind = Literal["full-attention", "sliding-window", "chunked-attention", "recurrent", "other"]


class PagePart(msgspec.Struct, frozen=True, kw_only=True):
    """A named array in a page. Value `index` lies at `offset + sum(index * strides)`."""

    name: str
    dtype: str
    item_bytes: int
    axes: tuple[str, ...]
    shape: tuple[int, ...]
    offset: int
    strides: tuple[int, ...]
    bytes: int
    live_bytes: int
    """The part's size without the conv taps that only draft tokens use."""
    heads: int | None = None
    """This rank's heads, or B/C groups. None where the split over ranks is not known."""
    total_heads: int | None = None


class Page(msgspec.Struct, frozen=True, kw_only=True):
    """What one block holds of each of `layers`."""

    layers: tuple[str, ...]
    family: str
    backend: str
    kernel_block_size: int
    page_bytes: int
    padding_bytes: int
    parts: tuple[PagePart, ...]
    opaque: str | None = None
    """Why the parts are only vLLM's own tensors, with no names for what is in them."""


class Group(msgspec.Struct, frozen=True, kw_only=True):
    """Layers that share a block table. Where their pages differ, the figures are the largest's."""

    kind: Kind
    manager: str
    layers: tuple[str, ...]
    block_size: int
    kernel_block_size: int
    page_bytes: int
    padding_bytes: int
    window: int | None
    """A sliding window's size, or a chunk's."""
    transferred: bool
    pages: tuple[Page, ...]
    scratch_blocks: int = 0
    """Further blocks that a request holds for the state after each draft. They never transfer."""


class ConnectorInfo(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    options: dict[str, Any] = {}
    must_match: dict[str, str] = {}
    """What the connector's handshake compares with the peer's, beside the state's shape."""
    refusal: str | None = None
    """Why the connector would not start in this engine."""


class Stage(msgspec.Struct, frozen=True, kw_only=True):
    """What each rank of one stage of a pipeline holds."""

    layers: tuple[str, ...]
    block_bytes: int


class CachePlan(msgspec.Struct, frozen=True, kw_only=True):
    model: str
    architecture: str
    vllm: str
    platform: str
    compute_capability: str | None
    tp: int
    max_model_len: int
    prefix_caching: bool
    recomputed_tokens: int
    """How many tokens at the end of a prompt D computes itself."""
    memory_order: str
    conv_order: str
    kv_heads: int
    num_blocks: int | None
    """None in a weightless plan, unless a flag fixes it, since it depends on free memory."""
    block_bytes: int
    """What one block id takes of the pool. A pipeline counts its largest stage's once a stage."""
    groups: tuple[Group, ...]
    overlays: tuple[tuple[str, ...], ...]
    """Each set of layers whose pages lie on the same bytes."""
    borrowed: dict[str, str]
    """Layers that have no pages, with the layer whose K/V each reads."""
    connector: ConnectorInfo | None
    draft_tokens: int = 0
    draft_layers: tuple[str, ...] = ()
    pp: int = 1
    stages: tuple[Stage, ...] = ()
    """Empty without a pipeline. A rank describes only its own stage, and that stage's layers."""

    @property
    def pages(self) -> list[tuple[Group, Page]]:
        return [(group, page) for group in self.groups for page in group.pages]

    @property
    def attention_backends(self) -> list[str]:
        return list(dict.fromkeys(p.backend for g, p in self.pages if g.kind != "recurrent"))
