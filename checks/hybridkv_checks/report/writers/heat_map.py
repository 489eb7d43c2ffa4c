"""Lays a finding's `map` out as tables: a row for each layer, and a strip for each shard."""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import msgspec

from hybridkv_checks.report.where import ShardCounts
from hybridkv_checks.wording import spanned

LEVELS = ("none", "under 1%", "1% to 10%", "10% to 50%", "half or more")
_THRESHOLDS = (0.01, 0.1, 0.5)
# An exact shard with more heads is one cell, which keeps the page of a large model small.
_MOST_EXACT_CELLS = 16
_FEW_LAYERS = 3


class Cell(NamedTuple):
    level: int
    title: str


class Column(NamedTuple):
    part: str
    rank: int
    span: str


@dataclass
class Grid:
    """Describes layers that have the same shards."""

    columns: tuple[Column, ...]
    rows: dict[str, list[list[Cell]]]

    @property
    def parts(self) -> dict[str, list[Column]]:
        parts = defaultdict(list)
        for column in self.columns:
            parts[column.part].append(column)
        return parts

    @property
    def prefix(self) -> str:
        """Returns what comes before the number in every layer's name, if there are many."""
        starts = {re.split(r"(?<=\.)(?=\d+\.)", f"{layer}.")[0] for layer in self.rows}
        return starts.pop() if len(starts) == 1 and len(self.rows) > _FEW_LAYERS else ""

    def lines(self) -> Iterator[tuple[str, list[list[Cell]]]]:
        """Returns each layer's label and strips.

        A long run of layers with no difference is one line.
        """
        prefix = self.prefix
        rows = ((layer.removeprefix(prefix), strips) for layer, strips in self.rows.items())
        for differ, group in groupby(rows, lambda row: any(c.level for s in row[1] for c in s)):
            run = list(group)
            if differ or len(run) <= _FEW_LAYERS:
                yield from run
            else:
                yield f"{run[0][0]} to {run[-1][0]}", run[0][1]


def by_head(entries: list[ShardCounts]) -> list[Grid]:
    return _grids(entries, along_heads=True)


def by_position(entries: list[ShardCounts]) -> list[Grid]:
    """Returns only the layers, parts and ranks that differ, which leaves room for the tokens."""
    wrong = [entry for entry in entries if entry.get("by_head")]
    layers, shards = {e["layer"] for e in wrong}, {(e["part"], e["rank"]) for e in wrong}
    shown = [e for e in entries if e["layer"] in layers and (e["part"], e["rank"]) in shards]
    return _grids(shown, along_heads=False)


def _grids(entries: list[ShardCounts], along_heads: bool) -> list[Grid]:
    layers = defaultdict(list)
    for shard in msgspec.convert(entries, list[ShardCounts]):
        layers[shard["layer"]].append(shard)
    grids: dict[tuple[Column, ...], Grid] = {}
    for layer in sorted(layers, key=lambda name: re.sub(r"\d+", lambda n: n[0].zfill(9), name)):
        names = [shard["part"] for shard in layers[layer]]
        shards = sorted(
            layers[layer], key=lambda shard: (names.index(shard["part"]), shard["rank"])
        )
        columns = tuple(_column(shard, along_heads) for shard in shards)
        strips = [_head_cells(s) if along_heads else _position_cells(s) for s in shards]
        grids.setdefault(columns, Grid(columns, {})).rows[layer] = strips
    return list(grids.values())


def _column(shard: ShardCounts, along_heads: bool) -> Column:
    if along_heads:
        return Column(shard["part"], shard["rank"], spanned(_head(shard), shard["heads"]))
    return Column(shard["part"], shard["rank"], spanned(shard["axis"], shard["positions"]))


def _head(shard: ShardCounts) -> str:
    return "group" if shard["part"] in ("conv.B", "conv.C") else "head"


def _head_cells(shard: ShardCounts) -> list[Cell]:
    heads, size = range(*shard["heads"]), len(range(*shard["positions"])) * shard["lanes"]
    if not shard.get("by_head") and len(heads) > _MOST_EXACT_CELLS:
        return [_cell(shard, spanned(_head(shard), shard["heads"]), 0, size)]
    counts = zip(heads, shard.get("by_head") or [0] * len(heads), strict=True)
    return [_cell(shard, f"{_head(shard)} {head}", count, size) for head, count in counts]


def _position_cells(shard: ShardCounts) -> list[Cell]:
    (start, stop), size = shard["positions"], len(range(*shard["heads"])) * shard["lanes"]
    axis, step = shard["axis"], shard.get("step", 1)
    if not shard.get("by_position"):
        return [_cell(shard, spanned(axis, (start, stop)), 0, size)]
    spans = [(first, min(first + step, stop)) for first in range(start, stop, step)]
    return [
        _cell(shard, spanned(axis, span), count, size * len(range(*span)))
        for span, count in zip(spans, shard["by_position"], strict=True)
    ]


def _cell(shard: ShardCounts, place: str, count: int, size: int) -> Cell:
    title = f"{shard['part']}, rank {shard['rank']}, {place}"
    if not count:
        return Cell(0, f"{title}: no difference")
    level = 1 + bisect_right(_THRESHOLDS, count / size)
    return Cell(level, f"{title}: {count:,} of {size:,} values differ")
