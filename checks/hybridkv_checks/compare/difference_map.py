"""Says where values differ, in the forms that the heat map and `--against` read."""

from collections import defaultdict
from typing import TYPE_CHECKING

from hybridkv_checks.report.where import DifferingHeads, ShardCounts

if TYPE_CHECKING:
    from hybridkv.state.address import Part
    from hybridkv.state.diff import Diff

_MOST_BINS = 64


def difference_map(diff: "Diff") -> list[ShardCounts]:
    """Returns one entry for each shard that was compared. An exact one has no counts."""
    differences = {difference.part: difference for difference in diff.differences}
    spans = {part: d.positions for part, d in differences.items() if part not in diff.compared}
    entries = []
    for part, (start, stop) in (diff.compared | spans).items():
        step = -(-(stop - start) // _MOST_BINS)
        entry: ShardCounts = {
            "layer": part.layer,
            "part": part.name,
            "rank": part.rank,
            "axis": part.axis,
            "heads": [part.first_head, part.first_head + part.heads],
            "positions": [start, stop],
            "lanes": part.lanes,
        }
        if difference := differences.get(part):
            by_head, by_position = [0] * part.heads, [0] * len(range(start, stop, step))
            for head, count in enumerate(difference.by_head, difference.heads[0]):
                by_head[head - part.first_head] = count
            for position, count in enumerate(difference.by_position, difference.positions[0]):
                by_position[(position - start) // step] += count
            entry |= {"step": step, "by_head": by_head, "by_position": by_position}
        entries.append(entry)
    return entries


class DifferingHeadSet:
    """Gathers every head that has differed, by comparison, so that no fault hides behind
    another.
    """

    def __init__(self) -> None:
        self._heads: dict[tuple[str, str, str, int], set[int]] = defaultdict(set)

    def add(self, comparison: str, diff: "Diff") -> None:
        for difference in diff.differences:
            counts = enumerate(difference.by_head, difference.heads[0])
            self.add_heads(comparison, difference.part, [head for head, count in counts if count])

    def add_heads(self, comparison: str, part: "Part", heads: list[int]) -> None:
        self._heads[comparison, part.layer, part.name, part.rank].update(heads)

    def entries(self) -> list[DifferingHeads]:
        return [
            DifferingHeads(
                comparison=comparison, layer=layer, part=part, rank=rank, heads=sorted(heads)
            )
            for (comparison, layer, part, rank), heads in self._heads.items()
        ]
