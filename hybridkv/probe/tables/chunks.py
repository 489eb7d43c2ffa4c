"""Chunked local attention's kernels get a row for each chunk. This joins them by request."""

from collections.abc import Sequence

import torch

from hybridkv.probe.guard import Refusal
from hybridkv.probe.tables.records import Table
from hybridkv.state.address import NULL_BLOCK, Span


def without_past_chunks(logical: torch.Tensor, table: Table, steps: Sequence[Span]) -> torch.Tensor:
    """A copy of the runner's table, which keeps stale entries that no kernel is ever given."""
    rows = logical.clone()
    for row, (start, _) in zip(rows, steps, strict=False):
        row[: table.cutoff(start)] = NULL_BLOCK
    return rows


def joined_chunks(by_chunk: torch.Tensor, table: Table, steps: Sequence[Span]) -> torch.Tensor:
    """The kernels' entries in the columns that they stand for. `steps` are the rows' queries."""
    chunks = [range(start // table.chunk, -(-stop // table.chunk)) for start, stop in steps]
    width = table.chunk // table.kernel_block_size
    if len(by_chunk) < sum(map(len, chunks)) or by_chunk.shape[1] != width:
        raise Refusal(f"the table of {table.layers[0]} does not have a row for each chunk")
    columns = width * max((own.stop for own in chunks), default=0)
    null_block = torch.arange(columns, dtype=by_chunk.dtype, device=by_chunk.device) % table.split
    rows, used = null_block.repeat(len(steps), 1), 0
    for row, own in zip(rows, chunks, strict=True):
        row[own.start * width : own.stop * width] = by_chunk[used : used + len(own)].flatten()
        used += len(own)
    return rows
