"""Logical addresses, and where one rank stores them.

Every part has three axes, `(head, position, lane)`:

    part              head            position    lane
    k, v              K/V head        token       index in the head
    k.scale, v.scale  K/V head        token       0
    latent, rope      0               token       index in the vector
    index             0               token       index in the key
    index.scale       0               token       0
    ssm               head            row         index in the state
    conv, conv.*      head or group   tap         channel in the head

Heads are numbered over the whole model, so an address means the same at any TP.
"""

from typing import Annotated, Literal

import msgspec

NULL_BLOCK = 0
INDEX_KEYS, INDEX_SCALES = "index", "index.scale"
"""The parts from which sparse attention chooses the tokens that a query attends to."""

Axis = Literal["token", "tap", "row"]
Span = tuple[int, int]
"""A half-open range."""

_Index = Annotated[int, msgspec.Meta(ge=0)]
_Size = Annotated[int, msgspec.Meta(ge=1)]


class Placement(msgspec.Struct, frozen=True, kw_only=True):
    """Where a part lies in its layer's page. Offset and strides are in bytes."""

    group: _Index
    block_size: _Size
    kernel_block_size: _Size
    offset: _Index
    strides: tuple[_Index, _Index, _Index, _Index]
    """The strides of kernel block, head, position and lane."""


class Part(msgspec.Struct, frozen=True, kw_only=True):
    """One rank's share of one part of one layer."""

    layer: str
    name: str
    axis: Axis
    dtype: str
    rank: _Index
    first_head: _Index
    heads: _Size
    lanes: _Size
    window: _Size | None = None
    is_chunked: bool = False
    """The window does not slide, but starts afresh at each multiple of its size."""
    placement: Placement | None = None
    """None for values that are not kept in the cache, such as a step's output."""
    lookahead: _Index = 0
    """In a draft layer, a token's slot also depends on this many tokens after it."""
    scales: tuple[float, ...] = ()
    """By head, the constant that quantized values are multiplied by."""
    packing: str | None = None
    """Set where the state is opaque. Addresses then agree only where this is equal too."""

    @property
    def is_recurrent(self) -> bool:
        return self.axis != "token"

    @property
    def head_range(self) -> range:
        return range(self.first_head, self.first_head + self.heads)

    def first_live_token(self, query: int) -> int:
        """The earliest token that a query at this position attends to."""
        if self.window is None:
            return 0
        return query - query % self.window if self.is_chunked else max(query - self.window + 1, 0)


class Location(msgspec.Struct, frozen=True, kw_only=True):
    """Where one value is stored. The offset counts from the start of the layer's page."""

    rank: int
    block: int | None
    byte_offset: int | None


class Shard(msgspec.Struct, frozen=True, kw_only=True):
    """The positions `[start, stop)` of a part, as captured for one request."""

    part: Part
    start: _Index
    stop: _Index
    blocks: tuple[int, ...] = ()
    """The table entries that were read, from the one that holds `start`."""

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.part.heads, self.stop - self.start, self.part.lanes

    def locate(self, head: int, position: int, lane: int) -> Location:
        part, placement = self.part, self.part.placement
        if placement is None:
            return Location(rank=part.rank, block=None, byte_offset=None)
        entry, kernel_block, slot = 0, 0, position
        if not part.is_recurrent:
            column, in_block = divmod(position, placement.block_size)
            entry = column - self.start // placement.block_size
            kernel_block, slot = divmod(in_block, placement.kernel_block_size)
        index = (kernel_block, head - part.first_head, slot, lane)
        offset = placement.offset + sum(
            i * s for i, s in zip(index, placement.strides, strict=True)
        )
        return Location(rank=part.rank, block=self.blocks[entry], byte_offset=offset)

    def null_spans(self) -> list[Span]:
        """Positions whose table entry is the null block, which holds nobody's state."""
        if NULL_BLOCK not in self.blocks or self.part.placement is None:
            return []
        if self.part.is_recurrent:
            return [(self.start, self.stop)]
        size = self.part.placement.block_size
        return [
            (max(column * size, self.start), min((column + 1) * size, self.stop))
            for column, block in enumerate(self.blocks, self.start // size)
            if block == NULL_BLOCK
        ]


def overlap(*spans: Span) -> Span:
    """The common part of the spans, which may be empty."""
    start = max(span[0] for span in spans)
    return start, max(start, min(span[1] for span in spans))
