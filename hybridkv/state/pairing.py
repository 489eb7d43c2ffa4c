"""Pairs the shards of two snapshots by address, and compares their digests. It reads no value."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

from hybridkv.state.address import Part, Shard, Span, overlap
from hybridkv.state.snapshot import Digest, Slice


class Scope(msgspec.Struct, frozen=True, kw_only=True):
    """Which of the actual snapshot's addresses to compare."""

    tokens: Span = (0, 1 << 62)
    recurrent: bool = True
    known_tokens: int | None = None
    """If set, a draft layer's slots that depend on any token past this count are left out."""
    any_replica: bool = False
    """A head need equal only one of its replicas. On a GPU those may differ in rounding."""

    def of(self, shard: Shard) -> Span:
        part, span = shard.part, (shard.start, shard.stop)
        if part.is_recurrent:
            return span if self.recurrent else (0, 0)
        if part.lookahead and self.known_tokens is not None:
            span = overlap(span, (0, self.known_tokens - part.lookahead))
        return overlap(span, self.tokens)


EVERYTHING = Scope()


@dataclass
class Pairing:
    """A shard of the actual snapshot, and the expected shards that hold its heads."""

    index: int
    shard: Shard
    span: Span
    sources: list[int]
    unequal: dict[int, int]
    """By head, an expected shard with another digest."""


class Pairings:
    """Names the slices that each side must digest. `compare` takes the digests in that order."""

    def __init__(self, expected: Sequence[Shard], actual: Sequence[Shard], scope: Scope) -> None:
        self._expected, self._any_replica = expected, scope.any_replica
        self.uncovered: list[str] = []
        self.non_finite: list[Part] = []
        self.rescaled: list[Part] = []
        self.pairings = self._pair(actual, scope)
        self.expected_slices: list[Slice] = sorted(
            {(source, pairing.span) for pairing in self.pairings for source in pairing.sources}
        )
        self.actual_slices: list[Slice] = [(p.index, p.span) for p in self.pairings]

    def compare(self, expected: Sequence[Digest], actual: Sequence[Digest]) -> None:
        """Fills in `non_finite`, and each pairing's `unequal`."""
        by_slice = dict(zip(self.expected_slices, expected, strict=True))
        self.non_finite = [
            self._expected[source].part
            for (source, _), digest in by_slice.items()
            if not digest.finite
        ]
        for pairing, digest in zip(self.pairings, actual, strict=True):
            own_heads = pairing.shard.part.head_range
            ours = dict(zip(own_heads, digest.heads, strict=True))
            matched: set[int] = set()
            for source in pairing.sources:
                heads = self._expected[source].part.head_range
                hashes = by_slice[source, pairing.span].heads
                if (heads, hashes) == (own_heads, digest.heads):
                    matched.update(heads)
                    continue
                for head, theirs in zip(heads, hashes, strict=True):
                    if ours.get(head, theirs) != theirs:
                        pairing.unequal.setdefault(head, source)
                    else:
                        matched.add(head)
            if self._any_replica:
                pairing.unequal = {h: s for h, s in pairing.unequal.items() if h not in matched}

    def _pair(self, actual: Sequence[Shard], scope: Scope) -> list[Pairing]:
        by_name = defaultdict(list)
        for index, shard in enumerate(self._expected):
            by_name[shard.part.layer, shard.part.name].append(index)
        pairings = []
        for index, shard in enumerate(actual):
            part, wanted = shard.part, scope.of(shard)
            if wanted[0] == wanted[1]:
                continue
            sources = [
                source
                for source in by_name[part.layer, part.name]
                if _is_counterpart(part, self._expected[source].part)
            ]
            held = [self._expected[source] for source in sources]
            label = f"{part.layer} {part.name} on rank {part.rank}"
            if reason := _mismatch(part, [other.part for other in held]):
                self.uncovered.append(f"{label} {reason}")
                continue
            if any(_scales_differ(part, other.part) for other in held):
                self.rescaled.append(part)
            span = overlap(wanted, *((other.start, other.stop) for other in held))
            if span != wanted:
                self.uncovered.append(
                    f"{label} has {part.axis}s {wanted[0]} to {wanted[1] - 1}, "
                    f"and the other side only {span[1] - span[0]} of them"
                )
            if span[0] < span[1]:
                pairings.append(Pairing(index, shard, span, sources, {}))
        return pairings


def _is_counterpart(part: Part, other: Part) -> bool:
    """Under another packing, head numbers say nothing: `_mismatch` then names that."""
    start, stop = overlap(*((p.head_range.start, p.head_range.stop) for p in (part, other)))
    return start < stop or part.packing != other.packing


def _scales_differ(part: Part, other: Part) -> bool:
    if not part.scales and not other.scales:
        return False
    ours = dict(zip(part.head_range, part.scales, strict=False))
    theirs = dict(zip(other.head_range, other.scales, strict=False))
    return any(ours.get(h) != theirs.get(h) for h in part.head_range if h in other.head_range)


def _mismatch(part: Part, others: list[Part]) -> str | None:
    for other in others:
        if other.packing != part.packing:
            return f"is opaque, and stored in two ways: {part.packing}; and {other.packing}"
    if not set(part.head_range) <= set().union(*(other.head_range for other in others)):
        return "has heads that the other side lacks"
    for other in others:
        if (other.dtype, other.lanes, other.axis) != (part.dtype, part.lanes, part.axis):
            return (
                f"is {part.lanes} {part.dtype} values per {part.axis}, "
                f"and the other side {other.lanes} {other.dtype} per {other.axis}"
            )
    return None
