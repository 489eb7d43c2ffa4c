"""Attention for many sequences of one query each, as a real model's decode steps have.

Sequences that begin with the same blocks read them once, in one matrix product. The rest is read
in place by compiled loops, since gathering it would cost more than the arithmetic.
"""

import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hybridkv.host.kernels.linear import product

STORED_TYPES = (torch.float32, torch.bfloat16)
_FEWEST_SHARING = 4


def attend_batch(
    queries: Tensor, k: Tensor, v: Tensor, table: np.ndarray, lengths: np.ndarray
) -> Tensor:
    """Each row of `queries`, `[rows, heads, size]` and scaled, sees all of its sequence."""
    _, block_size, kv_heads, size = k.shape
    in_use = table[np.arange(table.shape[1]) * block_size < lengths[:, None]]
    if in_use.min() < 0 or in_use.max() >= len(k) or lengths.max() > table.shape[1] * block_size:
        raise IndexError("A block table points outside the cache.")
    queries = queries.unflatten(1, (kv_heads, -1)).contiguous()
    shared = _shared_prefixes(table, (lengths - 1) // block_size)
    firsts = np.zeros_like(lengths)
    for rows, count in shared:
        firsts[rows] = count * block_size

    score, mix = _loops(queries.shape[2], size, k.dtype == torch.bfloat16)
    scores = torch.full((*queries.shape[:3], int((lengths - firsts).max())), -torch.inf)
    score(queries.numpy(), scores.numpy(), *_memory(k), block_size, table, firsts, lengths)
    weights, out = scores.softmax(-1), torch.zeros_like(queries)
    mix(out.numpy(), weights.numpy(), *_memory(v), block_size, table, firsts, lengths)

    log_totals = _log_total(scores, weights)
    for rows, count in shared:
        blocks = torch.from_numpy(table[rows[0], :count])
        members = torch.tensor(rows)
        keys, values = (cache.index_select(0, blocks).flatten(0, 1) for cache in (k, v))
        mixed, log_total = _attend_prefix(queries[members], keys, values)
        share = (log_total - log_totals[members]).sigmoid()
        out[members] = out[members].lerp(mixed, share[..., None])
    return out.flatten(1, 2)


def _attend_prefix(queries: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """The output over these tokens alone, and the log of their total weight."""
    out, log_totals = torch.empty_like(queries), torch.empty(queries.shape[:3])
    for head in range(queries.shape[1]):
        scores = product(queries[:, head].flatten(0, 1), keys[:, head].float())
        weights = scores.softmax(-1)
        out[:, head] = product(weights, values[:, head].float().T).view_as(out[:, head])
        log_totals[:, head] = _log_total(scores, weights).view(len(queries), -1)
    return out, log_totals


def _log_total(scores: Tensor, weights: Tensor) -> Tensor:
    """`scores.logsumexp(-1)`, without a second round of exponentials."""
    return scores.amax(-1) - weights.amax(-1).log()


def _shared_prefixes(table: np.ndarray, full_blocks: np.ndarray) -> list[tuple[list[int], int]]:
    """Sets of rows, each with the number of leading blocks that they have in common."""
    by_first_block = defaultdict(list)
    for row in full_blocks.nonzero()[0].tolist():
        by_first_block[table[row, 0]].append(row)
    shared = []
    for rows in by_first_block.values():
        if len(rows) >= _FEWEST_SHARING:
            blocks = table[rows, : full_blocks[rows].min()]
            shared.append((rows, int((blocks == blocks[0]).all(0).cumprod().sum())))
    return shared


def _memory(cache: Tensor) -> tuple[np.ndarray, tuple[int, ...]]:
    """The cache as a flat array, with the strides of its blocks, tokens and heads."""
    reach = sum((size - 1) * step for size, step in zip(cache.shape, cache.stride(), strict=True))
    flat = cache.as_strided((reach + 1,), (1,))
    if flat.dtype == torch.bfloat16:
        flat = flat.view(torch.uint16)
    return flat.numpy(), cache.stride()[:3]


@functools.cache
def _loops(group: int, size: int, bfloat16: bool) -> tuple[Callable[..., None], ...]:
    """Compiles the loops for one geometry, so that they vectorize. They check no bounds."""
    import numba

    # Full fastmath is avoided, since under it NaN in the cache might not reach the output.
    jit: Any = numba.njit(fastmath={"reassoc", "contract"}, error_model="numpy")
    widen = jit(
        (lambda bits: np.uint32(np.uint32(bits) << 16).view(np.float32))
        if bfloat16
        else (lambda value: value)
    )

    def score(queries: Any, scores: Any, memory: Any, strides: Any, *where: Any) -> None:
        block_size, table, firsts, lengths = where
        for row in range(len(queries)):
            for at in range(lengths[row] - firsts[row]):
                column, token = divmod(firsts[row] + at, block_size)
                for head in range(queries.shape[1]):
                    start = table[row, column] * strides[0] + token * strides[1] + head * strides[2]
                    for member in range(group):
                        total = np.float32(0)
                        for channel in range(size):
                            key = widen(memory[np.uint64(start + channel)])
                            total += queries[row, head, member, channel] * key
                        scores[row, head, member, at] = total

    def mix(out: Any, weights: Any, memory: Any, strides: Any, *where: Any) -> None:
        block_size, table, firsts, lengths = where
        for row in range(len(out)):
            for at in range(lengths[row] - firsts[row]):
                column, token = divmod(firsts[row] + at, block_size)
                for head in range(out.shape[1]):
                    start = table[row, column] * strides[0] + token * strides[1] + head * strides[2]
                    for member in range(group):
                        weight = weights[row, head, member, at]
                        for channel in range(size):
                            value = widen(memory[np.uint64(start + channel)])
                            out[row, head, member, channel] += weight * value

    return jit(score), jit(mix)
