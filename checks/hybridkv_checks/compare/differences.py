"""Puts differences and null table entries into words, and into a finding's `where`."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import cast

import msgspec

from hybridkv.state.address import Location, Part, Span
from hybridkv.state.diff import Difference
from hybridkv.state.snapshot import Snapshot
from hybridkv_checks.report.where import AffectedLayers, Where
from hybridkv_checks.wording import counted, listed, spanned


class NullEntry(msgspec.Struct, frozen=True):
    """Describes live state whose table entry is the null block."""

    side: str
    part: Part
    positions: Span

    def where(self) -> Where:
        place = part_where(self.part) | {"side": self.side, "block": 0}
        if not self.part.is_recurrent and self.part.placement:
            column = self.positions[0] // self.part.placement.block_size
            place |= {"tokens": list(self.positions), "column": column}
        return place

    def text(self) -> str:
        place = f"{self.part.layer} on rank {self.part.rank}"
        if self.part.is_recurrent:
            return f"{place}: the recurrent state"
        kind = "chunk" if self.part.is_chunked else "window"
        window = f", inside its {kind} of {self.part.window}" if self.part.window else ""
        return f"{place}: {spanned('token', self.positions)}{window}"


def null_entries(side: str, snapshot: Snapshot) -> list[NullEntry]:
    return [NullEntry(side, s.part, span) for s in snapshot.shards for span in s.null_spans()]


def part_where(part: Part) -> Where:
    return {"layer": part.layer, "part": part.name, "rank": part.rank}


def spans_where(spans: dict[str, Span]) -> Where:
    """Puts each span under the plural of its noun: head, channel, token, tap, row or lane."""
    return cast(Where, {f"{noun}s": list(span) for noun, span in spans.items()})


def parts_by_rank(parts: Iterable[Part]) -> str:
    """Returns a text such as "conv.C on rank 0, and conv.B and conv.C on rank 1"."""
    names: dict[int, set[str]] = defaultdict(set)
    for part in parts:
        names[part.rank].add(part.name)
    ranks: dict[str, list[int]] = defaultdict(list)
    for rank in sorted(names):
        ranks[listed(sorted(names[rank], key=str.lower))].append(rank)
    return ", and ".join(
        f"{text} on {'ranks' if len(group) > 1 else 'rank'} {listed(group)}"
        for text, group in ranks.items()
    )


def affected(parts: Iterable[Part]) -> list[AffectedLayers]:
    layers: dict[tuple[int, str], list[str]] = defaultdict(list)
    for part in dict.fromkeys(parts):
        layers[part.rank, part.name].append(part.layer)
    return [{"rank": r, "part": name, "layers": layers[r, name]} for r, name in sorted(layers)]


def difference_where(difference: Difference) -> Where:
    error = difference.largest_error
    return {
        **part_where(difference.part),
        **spans_where(_ranges(difference)),
        "expected": msgspec.to_builtins(difference.expected_at),
        "actual": msgspec.to_builtins(difference.actual_at),
        "values": difference.values,
        "largest_error": error if math.isfinite(error) else None,
        "pattern": difference.pattern.kind if difference.pattern else None,
    }


def difference_lines(difference: Difference, expected: str, actual: str) -> list[str]:
    """`expected` and `actual` name the two sides."""
    part, error = difference.part, difference.largest_error
    ranges = ", ".join(spanned(noun, span) for noun, span in _ranges(difference).items())
    largest = f"{error:.3g}" if math.isfinite(error) else "not finite"
    lines = [
        f"First in {part.layer}, {part.name}, rank {part.rank}: {ranges}.",
        f"{difference.values:,} of its {counted(difference.values_compared, 'value')} "
        f"{'differs' if difference.values == 1 else 'differ'}, and the largest error is {largest}.",
    ]
    if difference.actual_at.block is not None:
        lines.append(
            f"The first is at {_place(difference.expected_at)} in {expected}, "
            f"and at {_place(difference.actual_at)} in {actual}."
        )
    if difference.pattern:
        lines.append(f"Pattern: {difference.pattern.text}.")
    return lines


def _ranges(difference: Difference) -> dict[str, Span]:
    part, heads, lanes = difference.part, difference.heads, difference.lanes
    if part.axis != "tap":
        return {"head": heads, part.axis: difference.positions, "lane": lanes}
    channels = heads[0] * part.lanes + lanes[0], (heads[1] - 1) * part.lanes + lanes[1]
    return {"channel": channels, "tap": difference.positions}


def _place(location: Location) -> str:
    return f"rank {location.rank}, block {location.block}, byte {location.byte_offset}"
