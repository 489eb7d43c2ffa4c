"""Computes the axes on which a sweep's intervals are drawn. All rows share them."""

import math
from dataclasses import dataclass

import msgspec

from hybridkv_checks.report.evidence import Evidence
from hybridkv_checks.report.sweep_results import RowResult

_STEPS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.25, 0.5, 1.0)
_MOST_STEPS = 5


@dataclass(frozen=True)
class Axis:
    ticks: list[float]

    def at(self, value: float) -> float:
        """Returns the value's place as a share of the axis's length."""
        low, high = self.ticks[0], self.ticks[-1]
        return min(max((value - low) / (high - low), 0), 1)


def rows(evidence: Evidence) -> list[RowResult]:
    return msgspec.convert(evidence.get("rows", []), list[RowResult])


def score_axis() -> Axis:
    return Axis([0, 0.25, 0.5, 0.75, 1])


def difference_axis(results: list[RowResult]) -> Axis:
    values = [-0.01, 0.01]
    for row in results:
        if row.accuracy:
            values += [*row.accuracy.difference_interval, -row.accuracy.margin]
        if row.drafts:
            values += row.drafts.difference_interval
    low, high = max(min(values), -1), min(max(values), 1)
    spans = {step: range(math.floor(low / step), math.ceil(high / step) + 1) for step in _STEPS}
    step = next(step for step, span in spans.items() if len(span) - 1 <= _MOST_STEPS)
    return Axis([index * step for index in spans[step]])
