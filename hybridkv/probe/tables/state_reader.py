"""Reads the blocks that a recurrent layer's kernels will use, in two halves as in readers.py."""

from typing import Any

import numpy as np
import torch

from hybridkv.probe.recurrent_metadata import StateIndices, checkpoints, state_indices
from hybridkv.probe.tables.pages import to_host
from hybridkv.probe.tables.readers import Batch, Finish
from hybridkv.probe.tables.records import Forward, Layout, StateRead, TableRead, Verified
from hybridkv.state.address import NULL_BLOCK


class StateReader:
    saw_stale = False

    def __init__(self, layout: Layout, disarms: bool = True) -> None:
        self._num_blocks, self._disarms = layout.num_blocks, disarms

    def read(self, batch: Batch, metadata: Any, lasting: torch.Tensor) -> Finish:
        """`lasting` is the table by request slot, through which state is copied."""
        indices = state_indices(metadata)
        decode, other, accepted = (
            None if tensor is None else to_host(tensor)
            for tensor in (indices.decode, indices.other, metadata.num_accepted_tokens)
        )
        table = to_host(lasting) if batch.columns else None
        saved = [to_host(column) for column in checkpoints(metadata) or ()]
        if lasting.is_cuda:
            self._disarm_wild_ids(indices)

        def finish(forward: Forward) -> TableRead:
            rows = len(batch.memories)
            by_row, decode_rows = _in_batch_order(decode, other, indices.is_decode)
            if not lasting.is_cuda and max(map(max, by_row), default=0) >= self._num_blocks:
                self._disarm_wild_ids(indices)
            idle = [block for blocks in by_row[rows:] for block in blocks if block > NULL_BLOCK]
            if len(by_row) < rows:
                return TableRead(idle_writes=idle)
            own = [blocks[0] for blocks in by_row[:rows]]
            state = StateRead(own, [0] * rows, own, [0] * rows, own)
            counts = [] if accepted is None else accepted.tolist()
            state.verified = [
                Verified(row, count, by_row[row][1:])
                for row, count in zip(decode_rows, counts, strict=False)
                if row < rows
            ]
            if table is not None:
                _note_copies(state, batch, table)
            if saved:
                # The kernels take a checkpoint's place for each row that is not a decode row.
                other_rows = sorted(set(range(len(by_row))).difference(decode_rows))
                listed = zip(other_rows, *(column.tolist() for column in saved), strict=True)
                state.checkpoints = [(row, at, block) for row, at, block in listed if at]
            return TableRead(state=state, idle_writes=idle)

        return finish

    def _disarm_wild_ids(self, indices: StateIndices) -> None:
        for tensor in (indices.decode, indices.other):
            if tensor is not None and self._disarms:
                tensor.masked_fill_(tensor >= self._num_blocks, NULL_BLOCK)


def _in_batch_order(
    decode: np.ndarray | None, other: np.ndarray | None, is_decode: list[bool] | None
) -> tuple[list[list[int]], list[int]]:
    """Each row's blocks, and the rows for the decode kernels."""
    first = [] if decode is None else (decode[:, None] if decode.ndim == 1 else decode).tolist()
    second = [] if other is None else other[:, None].tolist()
    by_row, decode_rows = first + second, list(range(len(first)))
    if is_decode is not None:
        sources = iter(second), iter(first)
        by_row = [next(sources[flag]) for flag in is_decode]
        decode_rows = [row for row, flag in enumerate(is_decode) if flag]
    return by_row, decode_rows


def _note_copies(state: StateRead, batch: Batch, table: np.ndarray) -> None:
    assert batch.columns is not None
    slots, width = batch.request_slots, table.shape[1]

    def entry(row: int, column: int) -> int:
        return int(table.item(slots[row], column)) if 0 <= column < width else -1

    sources, targets = (by_slot[slots].tolist() for by_slot in batch.columns)
    state.source_columns, state.target_columns = sources, targets
    state.source_blocks = [entry(row, column) for row, column in enumerate(sources)]
    state.target_blocks = [entry(row, column) for row, column in enumerate(targets)]
    for verified in state.verified:
        verified.boundary_block = entry(verified.row, targets[verified.row] - 1)
    for row, shift in enumerate([] if batch.shifts is None else batch.shifts[slots].tolist()):
        if shift and 0 <= sources[row] != targets[row]:
            state.shifts.append((row, shift, entry(row, sources[row] + shift)))
