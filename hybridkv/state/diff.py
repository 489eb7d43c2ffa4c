"""Compares two snapshots by address: digests first, and values only where those differ."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import msgspec
import numpy as np
import torch

from hybridkv.state.address import Location, Part, Shard, Span, overlap
from hybridkv.state.damage import Damage, find_damage
from hybridkv.state.pairing import EVERYTHING, Pairing, Pairings, Scope
from hybridkv.state.patterns import Pattern, find_pattern
from hybridkv.state.snapshot import Snapshot, positions, redigested
from hybridkv.state.tipping import Sides, untipped
from hybridkv.state.values import DTYPES, RAW


class Difference(msgspec.Struct, frozen=True, kw_only=True):
    """What differs in one shard. The spans enclose every differing value."""

    part: Part
    heads: Span
    positions: Span
    lanes: Span
    first: tuple[int, int, int]
    """The head, position and lane of the first differing value."""
    expected_at: Location
    actual_at: Location
    values: int
    values_compared: int
    bytes: int
    largest_error: float
    """The largest absolute error. It is infinite if either side of a wrong value is not finite."""
    pattern: Pattern | None
    by_head: tuple[int, ...] = ()
    by_position: tuple[int, ...] = ()
    """How many values differ at each index within `heads`, and within `positions`."""


class Diff(msgspec.Struct, kw_only=True):
    bytes_compared: int = 0
    compared: dict[Part, Span] = {}
    differences: list[Difference] = []
    uncovered: list[str] = []
    """Why some addresses in scope could not be compared."""
    non_finite: list[Part] = []
    """Parts that hold NaN or infinity on the expected side."""
    rescaled: list[Part] = []
    """Parts whose scales differ, so that the same bytes stand for other values."""


class Differ:
    """Building one compares digests; `diff` then fetches what differs, a shard at a time."""

    def __init__(self, expected: Snapshot, actual: Snapshot, scope: Scope = EVERYTHING) -> None:
        self._expected, self._actual = expected, actual
        self._plan = Pairings(expected.shards, actual.shards, scope)
        self._pairings = self._plan.pairings
        self._compare_digests()

    @property
    def identical(self) -> bool:
        return not any(pairing.unequal for pairing in self._pairings)

    def diff(self, limit: Callable[[Part], float] | None = None) -> Diff:
        """Compares byte for byte, or with a `limit` on each part's relative error.

        Raw bytes have no error to measure, so a limit leaves out those that differ.
        """
        plan = self._plan
        result = Diff(uncovered=plan.uncovered, non_finite=plan.non_finite, rescaled=plan.rescaled)
        pairings = self._pairings if limit is None else self._measurable()
        for pairing in pairings:
            itemsize = DTYPES[pairing.shard.part.dtype].itemsize
            result.bytes_compared += self._values_compared(pairing) * itemsize
            result.compared[pairing.shard.part] = pairing.span
        for pairing, damage in self._damages(pairings, rounded=limit is not None):
            if limit is not None:
                damage = damage.beyond(limit(damage.part))
            if damage.by_row.any():
                # Looking for the bytes elsewhere reads many shards, so only the first does it.
                pattern = find_pattern(damage, None if result.differences else self._expected)
                result.differences.append(self._describe(pairing, damage, pattern))
        return result

    def errors(self) -> dict[str, float]:
        """The largest relative error of each layer that differs."""
        errors: dict[str, float] = {}
        for _, damage in self._damages(self._measurable(), rounded=True):
            layer = damage.part.layer
            errors[layer] = max(errors.get(layer, 0), damage.largest_relative_error())
        return errors

    def _measurable(self) -> list[Pairing]:
        return [p for p in self._pairings if p.shard.part.dtype != RAW or not p.unequal]

    def _compare_digests(self) -> None:
        wanted, held = self._plan.expected_slices, self._plan.actual_slices
        # The two sides are usually two engines, and hashing lets go of the GIL where they are not.
        with ThreadPoolExecutor(1) as pool:
            pending = pool.submit(self._actual.digests, held)
            digests = self._expected.digests(wanted, finite=True)
        actual = pending.result()
        if len({digest.algorithm for digest in (*digests, *actual)}) > 1:
            digests = redigested(self._expected, wanted, digests)
            actual = redigested(self._actual, held, actual)
        self._plan.compare(digests, actual)

    def _source(self, index: int) -> Shard:
        return self._expected.shards[index]

    def _null_spans(self, pairing: Pairing) -> list[Span]:
        shards = (pairing.shard, *map(self._source, pairing.sources))
        return [null for shard in shards for null in shard.null_spans()]

    def _stored_positions(self, pairing: Pairing) -> torch.Tensor:
        """False where either table has the null block: a fault of the table, not of the bytes."""
        start, stop = pairing.span
        stored = torch.ones(stop - start, dtype=torch.bool)
        for null in self._null_spans(pairing):
            low, high = overlap(null, pairing.span)
            stored[low - start : high - start] = False
        return stored

    def _values_compared(self, pairing: Pairing) -> int:
        part = pairing.shard.part
        stored = pairing.span[1] - pairing.span[0]
        if self._null_spans(pairing):
            stored = int(self._stored_positions(pairing).sum())
        return part.heads * stored * part.lanes

    def _damages(self, pairings: list[Pairing], rounded: bool) -> Iterator[tuple[Pairing, Damage]]:
        """With `rounded`, the two sides may have rounded in other ways."""
        fetched = self._fetch(pairings)
        for pairing, expected, actual in untipped(fetched) if rounded else fetched:
            stored = self._stored_positions(pairing)
            part = pairing.shard.part
            unequal = [head - part.first_head for head in pairing.unequal]
            heads = slice(min(unequal), max(unequal) + 1)
            yield pairing, find_damage(part, pairing.span[0], expected, actual, stored, heads)

    def _fetch(self, pairings: list[Pairing]) -> Iterator[Sides]:
        pairings = [pairing for pairing in pairings if pairing.unequal]
        holders = [sorted(set(pairing.unequal.values())) for pairing in pairings]
        ours = self._actual.values([pairing.index for pairing in pairings])
        theirs = self._expected.values([source for sources in holders for source in sources])
        for pairing, sources, values in zip(pairings, holders, ours, strict=True):
            actual = positions(pairing.shard, values, pairing.span)
            expected = self._assemble(pairing, actual, {source: next(theirs) for source in sources})
            yield Sides(pairing, expected, actual)

    def _assemble(
        self, pairing: Pairing, actual: torch.Tensor, fetched: dict[int, torch.Tensor]
    ) -> torch.Tensor:
        """The expected values of the actual shard's heads."""
        part = pairing.shard.part
        held = {i: positions(self._source(i), fetched[i], pairing.span) for i in fetched}
        if len(held) == 1:
            ((source, values),) = held.items()
            first = part.first_head - self._source(source).part.first_head
            if 0 <= first <= len(values) - part.heads:
                return values[first : first + part.heads]
        expected = actual.clone()  # A head whose digest agreed equals the actual one.
        for head, source in pairing.unequal.items():
            first_head = self._source(source).part.first_head
            expected[head - part.first_head] = held[source][head - first_head]
        return expected

    def _describe(self, pairing: Pairing, damage: Damage, pattern: Pattern | None) -> Difference:
        part, by_row = damage.part, damage.by_row
        local_head, row, lane = damage.first()
        first = (part.first_head + local_head, damage.start + row, lane)
        heads, by_head = _extent(by_row.sum(axis=1), part.first_head)
        rows, by_position = _extent(by_row.sum(axis=0), damage.start)
        return Difference(
            part=part,
            heads=heads,
            positions=rows,
            lanes=_extent(damage.wrong_lanes(), 0)[0],
            first=first,
            expected_at=self._source(pairing.unequal[first[0]]).locate(*first),
            actual_at=pairing.shard.locate(*first),
            values=sum(by_head),
            values_compared=self._values_compared(pairing),
            bytes=damage.wrong_bytes(),
            largest_error=damage.largest_error(),
            pattern=pattern,
            by_head=by_head,
            by_position=by_position,
        )


def _extent(counts: np.ndarray, origin: int) -> tuple[Span, tuple[int, ...]]:
    """The span that encloses every count above zero, and the counts within it."""
    indices = np.flatnonzero(counts)
    start, stop = int(indices[0]), int(indices[-1]) + 1
    return (origin + start, origin + stop), tuple(counts[start:stop].tolist())
