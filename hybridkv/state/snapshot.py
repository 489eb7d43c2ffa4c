"""A request's state by address, and its digests."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import msgspec
import numpy as np
import torch

from hybridkv.state import hashing
from hybridkv.state.address import Shard, Span
from hybridkv.state.values import all_finite, as_bits

Slice = tuple[int, Span]
"""A shard's index in its snapshot, and some of its positions."""

# A piece is searched for NaN, which waits for memory, and then hashed from the processor's cache.
_PIECE_BYTES = 1 << 20


class Digest(msgspec.Struct, frozen=True):
    heads: tuple[str, ...]
    """One hash for each head of the shard, so that any two TP sizes can be compared."""
    finite: bool | None
    """Whether every value is finite. None unless that was asked for."""
    algorithm: str
    """Hashes of two algorithms say nothing about each other."""


class Snapshot(Protocol):
    """State that may be in memory, in a file or still inside an engine."""

    @property
    def tokens(self) -> int:
        """How many tokens the state has absorbed."""

    @property
    def shards(self) -> Sequence[Shard]: ...

    def digests(self, slices: Sequence[Slice], finite: bool = False) -> list[Digest]: ...

    def values(self, indices: Sequence[int]) -> Iterator[torch.Tensor]:
        """These shards in turn, as (head, position, lane) on the host. Do not write to them."""


@dataclass(frozen=True)
class LocalSnapshot:
    """A snapshot whose values this process can load, a shard at a time."""

    tokens: int
    shards: Sequence[Shard]
    load: Callable[[int], torch.Tensor]

    def values(self, indices: Sequence[int]) -> Iterator[torch.Tensor]:
        return map(self.load, indices)

    def digests(self, slices: Sequence[Slice], finite: bool = False) -> list[Digest]:
        return [_digest(self.shards[i], self.load(i), span, finite) for i, span in slices]


def positions(shard: Shard, values: torch.Tensor, span: Span) -> torch.Tensor:
    if not shard.start <= span[0] <= span[1] <= shard.stop:
        raise ValueError(f"positions {span} are not all in {(shard.start, shard.stop)}")
    return values[:, span[0] - shard.start : span[1] - shard.start]


def redigested(snapshot: Snapshot, slices: Sequence[Slice], digests: list[Digest]) -> list[Digest]:
    """Returns `digests` in this process's algorithm, fetching the values of any in another."""
    foreign = [at for at, digest in enumerate(digests) if digest.algorithm != hashing.ALGORITHM]
    digests = list(digests)
    for at, values in zip(foreign, snapshot.values([slices[at][0] for at in foreign]), strict=True):
        index, span = slices[at]
        digests[at] = _digest(snapshot.shards[index], values, span, digests[at].finite is not None)
    return digests


def _digest(shard: Shard, values: torch.Tensor, span: Span, ask_finite: bool) -> Digest:
    part = shard.part
    bits = as_bits(positions(shard, values, span)).numpy()
    address = msgspec.json.encode((part.layer, part.name, span, part.lanes, part.dtype))
    seeds = hashing.seeds(address, part.head_range)
    rows_at_once = max(_PIECE_BYTES // (part.lanes * bits.itemsize), 1)
    heads_at_once = rows_at_once // max(bits.shape[1], 1)
    hashes: list[str] = []
    finite = ask_finite
    if not ask_finite and bits.flags.c_contiguous:
        # Nothing reads the bytes twice, and nothing is copied.
        heads_at_once = part.heads
    if heads_at_once:
        # Recurrent state has thousands of small heads, so each gets one call and no more.
        for first in range(0, part.heads, heads_at_once):
            heads = slice(first, first + heads_at_once)
            piece = np.ascontiguousarray(bits[heads])
            finite = finite and all_finite(piece, part.dtype)
            hashes += map(hashing.hexdigest, piece.view(np.uint8), seeds[heads])
    else:
        for rows, seed in zip(bits, seeds, strict=True):
            hasher = hashing.hasher(seed)
            for first in range(0, len(rows), rows_at_once):
                piece = np.ascontiguousarray(rows[first : first + rows_at_once])
                finite = finite and all_finite(piece, part.dtype)
                hasher.update(piece.view(np.uint8))
            hashes.append(hasher.hexdigest())
    return Digest(tuple(hashes), finite if ask_finite else None, hashing.ALGORITHM)
