"""Reads what an attention table's kernels are about to be given. Needs torch, and never vLLM.

Reading has two halves, so that a GPU is not waited for. `read` queues copies on the model's
stream, and returns a function that makes the record once they have arrived. On the host, where
nothing is copied, that function runs at once.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from hybridkv.probe.tables.chunks import joined_chunks, without_past_chunks
from hybridkv.probe.tables.deltas import edit_of_row, runs_of
from hybridkv.probe.tables.pages import Pages, first_mark, to_host
from hybridkv.probe.tables.records import Edit, Forward, Layout, Table, TableRead
from hybridkv.state.address import NULL_BLOCK, Span

_NO_SLOT = -1
_REREAD_TOKENS = 8


@dataclass
class RecordedRows:
    """What was last recorded of one request, by table."""

    rows: dict[int, bytes] = field(default_factory=dict)
    kernel_rows: dict[int, bytes] = field(default_factory=dict)
    last_columns: dict[int, int] = field(default_factory=dict)


@dataclass
class Batch:
    memories: list[RecordedRows]
    """What was last recorded, for each row that has a request."""
    tokens: int
    stops: list[int]
    """Where each row ends by the host's count, which with draft tokens is only an upper bound."""
    counts: list[int]
    request_slots: list[int]
    columns: tuple[np.ndarray, np.ndarray] | None
    """By request slot, the columns that recurrent state is copied from and to."""
    shifts: np.ndarray | None = None
    """By request slot, how many columns further on the accepted drafts have left the state."""


Finish = Callable[[Forward], TableRead]


class AttentionReader:
    def __init__(
        self, index: int, layout: Layout, pages: Pages | None, disarms: bool = True
    ) -> None:
        self._index, self._pages, self._disarms = index, pages, disarms
        self._table: Table = layout.tables[index]
        self._num_blocks = layout.num_blocks
        self.saw_stale = False
        self._saw_outside = False

    def read(
        self, batch: Batch, logical: torch.Tensor, kernel: torch.Tensor, slots: list[torch.Tensor]
    ) -> Finish:
        """`kernel` is `logical` where blocks are not split."""
        table, rows = self._table, len(batch.memories)
        on_host = not logical.is_cuda
        if not on_host:
            width = -(-max(batch.stops, default=0) // table.block_size)
            logical, kernel = logical[:rows, :width], kernel[:rows, : width * table.split]
        copies = to_host(logical), to_host(kernel) if table.split > 1 else None
        slot_copies = [to_host(mapping) for mapping in slots]

        def finish(forward: Forward) -> TableRead:
            record = TableRead()
            self._note_rows(record, forward, batch, *copies)
            self._note_slots(record, batch, slot_copies)
            if on_host:
                if self._saw_outside:
                    self._disarm_wild_ids(logical, kernel, slots)
                self._look(batch, copies[0])(record, forward)
            else:
                look(record, forward)
            if table.window:
                self._note_stale(record, forward, copies[0], on_host)
            return record

        if not on_host:
            self._disarm_wild_ids(logical, kernel, slots)
            look = self._look(batch, logical)
        return finish

    def read_chunks(
        self,
        batch: Batch,
        steps: list[Span],
        logical: torch.Tensor,
        by_chunk: torch.Tensor | None,
        slots: list[torch.Tensor],
    ) -> Finish:
        """`by_chunk` is the kernels' table, if it can be read."""
        table = self._table
        logical = kernel = without_past_chunks(logical, table, steps)
        if by_chunk is not None:
            kernel = joined_chunks(by_chunk, table, steps)
            if self._disarms:
                _disarm(by_chunk, self._num_blocks * table.kernel_stride, NULL_BLOCK)
        return self.read(batch, kernel if table.split == 1 else logical, kernel, slots)

    def read_drafts(
        self, logical: torch.Tensor, slots: torch.Tensor, passes: int, last_token: int
    ) -> Callable[[Forward], None]:
        """Reads the slots after a drafter's further `passes`, which each write one token a row.

        They may run as one CUDA graph, so only the last one's slots are left to be read.
        """
        size = self._table.block_size
        table, slot_copy = to_host(logical), to_host(slots)

        def finish(forward: Forward) -> None:
            record, written = forward.tables[self._index], slot_copy.tolist()
            for row, kept in enumerate(forward.kept):
                token = min(kept - 1 + passes, last_token)
                record.drafted.append((token, written[row], table.item(row, token // size)))
            record.idle_writes += [s // size for s in written[len(forward.kept) :] if s >= size]

        return finish

    def _note_rows(
        self,
        record: TableRead,
        forward: Forward,
        batch: Batch,
        logical: np.ndarray,
        kernel: np.ndarray | None,
    ) -> None:
        table, index = self._table, self._index
        size, split = table.block_size, table.split
        for row, memory in enumerate(batch.memories):
            width = -(-forward.stops[row] // size)
            if edit := _edit(memory.rows, index, logical[row, :width]):
                record.edits.append((row, edit))
                self._watch_range(edit.blocks, self._num_blocks)
            if kernel is not None and (
                edit := _edit(memory.kernel_rows, index, kernel[row, : width * split])
            ):
                record.kernel_edits.append((row, edit))
                self._watch_range(edit.blocks, self._num_blocks * table.kernel_stride)

    def _note_slots(self, record: TableRead, batch: Batch, mappings: list[np.ndarray]) -> None:
        size = self._table.block_size
        for mapping in mappings:
            runs = runs_of(mapping[: batch.tokens])
            record.slots.append(runs)
            self._watch_range(runs[::2], self._num_blocks * size)
            if len(mapping) > batch.tokens:
                idle = mapping[batch.tokens :]
                record.idle_writes += (idle[idle >= size] // size).tolist()

    def _watch_range(self, ids: list[int], limit: int) -> None:
        if ids and not 0 <= min(ids) <= max(ids) < limit:
            self._saw_outside = True

    def _disarm_wild_ids(
        self, logical: torch.Tensor, kernel: torch.Tensor, slots: list[torch.Tensor]
    ) -> None:
        """Once recorded, ids outside the pool are replaced, or they would crash the engine."""
        if not self._disarms:
            return
        table, blocks = self._table, self._num_blocks
        _disarm(logical, blocks, NULL_BLOCK)
        if table.split > 1:
            _disarm(kernel, blocks * table.kernel_stride, NULL_BLOCK)
        for mapping in slots:
            _disarm(mapping, blocks * table.block_size, _NO_SLOT)

    def _look(self, batch: Batch, logical: Any) -> Callable[[TableRead, Forward], None]:
        """Looks at the null block, and at each part-filled page at first and every few tokens."""
        if (pages := self._pages) is None:
            return lambda record, forward: None
        table, size = self._table, self._table.block_size
        parts: list[tuple[int, int, int, int]] = []
        width = logical.shape[1]
        for row, memory in enumerate(batch.memories):
            column, filled = divmod(batch.stops[row], size)
            last = memory.last_columns.get(self._index)
            if filled and column < width and (last != column or filled % _REREAD_TOKENS == 0):
                parts.append((row, column, filled, size))
            if last is None and table.window:
                # A connector need not fill the part of a window's first page that lies below it.
                oldest = batch.stops[row] - batch.counts[row] - table.window + 1
                if oldest > 0 and oldest % size:
                    parts.append((row, oldest // size, 0, oldest % size))
            memory.last_columns[self._index] = column if filled else -1
        null = pages.marks(NULL_BLOCK)
        on_host = isinstance(logical, np.ndarray)
        marks = [
            pages.marks(logical.item(row, at) if on_host else logical[row, at : at + 1])
            for row, at, _, _ in parts
        ]

        def note(record: TableRead, forward: Forward) -> None:
            record.null_block = first_mark(null)
            for (row, column, start, stop), page in zip(parts, marks, strict=True):
                if column * size < forward.stops[row]:
                    record.unwritten.append((row, column, first_mark(page, start, stop)))
                else:
                    # Draft tokens were rejected, so the request has yet to reach that page.
                    batch.memories[row].last_columns[self._index] = -1

        return note

    def _note_stale(
        self, record: TableRead, forward: Forward, logical: np.ndarray, on_host: bool
    ) -> None:
        table = self._table
        stale: set[int] = set()
        for row, start in enumerate(forward.starts):
            if start >= table.window:
                stale.update(logical[row, table.tile_start(start) : table.cutoff(start)].tolist())
        stale = {block for block in stale if 0 < block < self._num_blocks}
        # On a GPU, the first stale entry is seen steps late. From then on the tracer waits.
        is_current, self.saw_stale = self.saw_stale, self.saw_stale or bool(stale)
        if stale and self._pages is not None and (is_current or on_host):
            marks = {block: self._pages.marks(block) for block in sorted(stale)}
            if not on_host:
                torch.cuda.current_stream().synchronize()
            record.stale_not_finite = [block for block in marks if first_mark(marks[block])]


def _edit(last: dict[int, bytes], index: int, row: np.ndarray) -> Edit | None:
    now, before = row.tobytes(), last.get(index, b"")
    if now == before:
        return None
    last[index] = now
    return edit_of_row(before, row)


def _disarm(ids: torch.Tensor, limit: int, harmless: int) -> None:
    ids.masked_fill_((ids < 0) | (ids >= limit), harmless)
