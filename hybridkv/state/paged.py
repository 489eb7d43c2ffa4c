"""Reads parts out of a layer's own cache tensors, by indexing them as the kernels do.

Nothing here waits for the device, and nothing computes an address from a byte offset: offsets are
derived from the views, for reports only.
"""

from dataclasses import dataclass

import torch

from hybridkv.state.address import NULL_BLOCK, Axis, Part, Placement, Span
from hybridkv.state.values import POISON_BYTE, as_bits, dtype_name


@dataclass(frozen=True)
class PagedPart:
    part: Part
    placement: Placement
    pages: torch.Tensor
    """A view of the cache: (block, kernel block, head, position, lane)."""
    with_scratch: torch.Tensor
    """The same view. For a convolution it also has the taps that hold drafts."""

    def span(self, query: int, stop: int, first_token: int = 0) -> Span:
        """The positions that are live for a query at `query`, once `stop` tokens are computed."""
        if self.part.is_recurrent:
            return 0, self.pages.shape[3] if stop else 0
        start = max(self.part.first_live_token(query), first_token)
        if self.part.packing:
            # In an opaque block that is partly live, nobody knows which bytes count.
            size = self.placement.block_size
            start, stop = start + -start % size, stop - stop % size
        return min(start, stop), stop

    def nbytes(self, span: Span) -> int:
        return self.part.heads * (span[1] - span[0]) * self.part.lanes * self.pages.element_size()

    def columns(self, span: Span, state_column: int) -> slice:
        """The columns of the block table that hold `span`."""
        if self.part.is_recurrent:
            return slice(state_column, state_column + 1)
        size = self.placement.block_size
        return slice(span[0] // size, -(-span[1] // size))

    def read(self, blocks: torch.Tensor, span: Span) -> torch.Tensor:
        """A copy of `span` as (head, position, lane). `blocks` is the table at `columns(span)`."""
        pages = as_bits(self.pages).index_select(0, blocks)
        by_head = pages.permute(2, 0, 1, 3, 4).flatten(1, 3)
        skip = 0 if self.part.is_recurrent else span[0] % self.placement.block_size
        return by_head[:, skip : skip + span[1] - span[0]].contiguous().view(self.pages.dtype)

    def slots(self, table: torch.Tensor, tokens: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """The block, kernel block and slot of each token, by a request's whole table."""
        size, kernel_size = self.placement.block_size, self.placement.kernel_block_size
        return table[tokens // size], tokens % size // kernel_size, tokens % kernel_size

    def read_slots(self, slots: tuple[torch.Tensor, ...]) -> torch.Tensor:
        """A copy of some tokens' bits, as (token, head, lane)."""
        blocks, kernel_blocks, in_kernel_block = slots
        return as_bits(self.pages)[blocks, kernel_blocks, :, in_kernel_block]

    def read_states(
        self, block: torch.Tensor, scratch: torch.Tensor, drafts: torch.Tensor | None = None
    ) -> torch.Tensor:
        """A copy of a state's bits after each count of `drafts`, as (state, head, row, lane).

        A convolution keeps them all in the request's own `block`, each one tap further on. Any
        other part keeps each in a block of its own, which `scratch` gives.
        """
        if self.part.axis != "tap" or drafts is None:
            return as_bits(self.pages)[scratch, 0]
        windows = as_bits(self.with_scratch).unfold(3, self.pages.shape[3], 1)
        return windows[block, 0, :, drafts].transpose(2, 3)

    def poison(self, blocks: list[int], span: Span, byte: int = POISON_BYTE) -> None:
        """Fills `span` with a telltale, so that a write that never comes cannot pass for one.

        Slots outside the span, and the null block, keep their bytes.
        """
        pages = as_bits(self.pages)
        telltale = int.from_bytes(bytes([byte]) * pages.element_size())
        if self.part.is_recurrent:
            if blocks[0] != NULL_BLOCK:
                pages[blocks[0]] = telltale
            return
        size, kernel_size = self.placement.block_size, self.placement.kernel_block_size
        tokens = torch.arange(*span)
        owners = torch.tensor(blocks)[tokens // size - span[0] // size]
        slots = (tokens % size)[owners != NULL_BLOCK]
        owners = owners[owners != NULL_BLOCK]
        pages[owners, slots // kernel_size, :, slots % kernel_size] = telltale


@dataclass(frozen=True, kw_only=True)
class LayerSite:
    """Which layer, rank and cache group a tensor belongs to."""

    layer: str
    rank: int
    """Ranks are numbered through all the stages of a pipeline."""
    tp: int
    group: int
    block_size: int
    window: int | None = None
    is_chunked: bool = False
    lookahead: int = 0

    def own_heads(self, total_heads: int) -> int:
        if total_heads % self.tp and self.tp % total_heads:
            raise ValueError(f"{total_heads} heads cannot be dealt out evenly at TP {self.tp}")
        return max(total_heads // self.tp, 1)

    def part(
        self,
        name: str,
        axis: Axis,
        pages: torch.Tensor,
        *,
        page_start: torch.Tensor,
        total_heads: int,
        scales: tuple[float, ...] = (),
        packing: str | None = None,
        live_taps: int | None = None,
    ) -> PagedPart:
        with_scratch, pages = pages, pages[:, :, :, :live_taps]
        _, _, heads, positions, lanes = pages.shape
        if heads != self.own_heads(total_heads):
            raise ValueError(f"{name} has {heads} heads here, of {total_heads} at TP {self.tp}")
        _, *strides = (stride * pages.element_size() for stride in pages.stride())
        placement = Placement(
            group=self.group,
            block_size=self.block_size,
            kernel_block_size=positions if axis == "token" else self.block_size,
            offset=pages.data_ptr() - page_start.data_ptr(),
            strides=(strides[0], strides[1], strides[2], strides[3]),
        )
        part = Part(
            layer=self.layer,
            name=name,
            axis=axis,
            dtype=dtype_name(pages.dtype),
            rank=self.rank,
            # Heads are dealt out in order; where ranks outnumber them, neighbours hold copies.
            first_head=self.rank % self.tp * total_heads // self.tp,
            heads=heads,
            lanes=lanes,
            window=self.window,
            is_chunked=self.is_chunked,
            placement=placement,
            lookahead=self.lookahead,
            scales=scales,
            packing=packing,
        )
        return PagedPart(part, placement, pages, with_scratch)
