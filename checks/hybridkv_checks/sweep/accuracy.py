"""Holds the gate's rules for accuracy and for draft acceptance. They need only counts."""

from collections.abc import Sequence
from dataclasses import dataclass

from hybridkv_checks.report.sweep_results import Confirmation, Drafts, Interval
from hybridkv_checks.sweep import statistics

LEVEL = 0.05
"""This is the most that a healthy sweep's chance of an `accuracy-drop` can be, over all of its
rows.
"""
# Drafts get little of the false alarms that a sweep can afford, since their faults are large.
_DRAFT_ALARM_CONFIDENCE = 0.998
# The draft's last slot comes from a token that P sampled, which costs a healthy pair a little.
_DRAFT_SLACK = 0.01


@dataclass(frozen=True, kw_only=True)
class PairedCounts:
    """Holds one row's answers. `right` is the baseline's count; the pair lost and gained some."""

    questions: int
    right: int
    lost: int
    gained: int
    expected: float | None = None
    band: float = 0.05


@dataclass(frozen=True, kw_only=True)
class Ruling:
    p_value: float
    p_adjusted: float
    baseline_interval: Interval
    pair_interval: Interval
    difference_interval: Interval
    smallest_visible_drop: float | None
    dropped: bool
    below_band: bool
    near_zero: bool
    status: Confirmation
    lacks_questions: bool
    """The model can answer, but even equal scores would not have been confirmed."""


def rule_on_accuracy(tallies: Sequence[PairedCounts], margin: float) -> list[Ruling]:
    """Judges all rows at once, since each row's threshold depends on the others."""
    p_values = [statistics.drop_p_value(tally.lost, tally.gained) for tally in tallies]
    return [
        _rule(tally, p_value, adjusted, margin, LEVEL / len(tallies))
        for tally, p_value, adjusted in zip(
            tallies, p_values, statistics.holm(p_values), strict=True
        )
    ]


def _rule(
    tally: PairedCounts, p_value: float, adjusted: float, margin: float, level: float
) -> Ruling:
    questions, right, lost, gained = tally.questions, tally.right, tally.lost, tally.gained
    baseline = statistics.score_interval(right, questions)
    pair = statistics.score_interval(right - lost + gained, questions)
    difference = statistics.difference_interval(lost, gained, questions)
    dropped = adjusted <= LEVEL
    below_band = tally.expected is not None and pair[1] < tally.expected - tally.band
    # A score that has no room to fall by the margin would "exclude" that drop on any pair.
    near_zero = baseline[0] <= margin
    confirmed = difference[0] > -margin and not near_zero
    return Ruling(
        p_value=p_value,
        p_adjusted=adjusted,
        baseline_interval=baseline,
        pair_interval=pair,
        difference_interval=difference,
        smallest_visible_drop=statistics.smallest_visible_drop(gained, right, questions, level),
        dropped=dropped,
        below_band=below_band,
        near_zero=near_zero,
        status="fail" if dropped or below_band else "confirmed" if confirmed else "unconfirmed",
        lacks_questions=not near_zero and difference[1] - difference[0] >= 2 * margin,
    )


def count_drafts(
    accepted: Sequence[int], drafted: Sequence[int], *, resumed: bool
) -> tuple[int, int]:
    """Returns one request's accepted and drafted tokens, from those of each step.

    vLLM pads the first step after a transfer with placeholders, and counts them as drafts that were
    rejected. Left in, they would cost every healthy pair a point or two.
    """
    padding = drafted[0] if resumed and drafted and not accepted[0] else 0
    return sum(accepted), sum(drafted) - padding


def rule_on_drafts(
    baseline: Sequence[tuple[int, int]], pair: Sequence[tuple[int, int]], margin: float
) -> Drafts | None:
    """Takes each question's (accepted, drafted) tokens.

    Returns None if the baseline drafted none.
    """
    if not any(drafted for _, drafted in baseline):
        return None
    if not any(drafted for _, drafted in pair):
        # It has stopped speculating, and so accepts none of what it should have drafted.
        pair = [(0, drafted) for _, drafted in baseline]
    before, after = (sum(a for a, _ in arm) / sum(d for _, d in arm) for arm in (baseline, pair))
    interval = statistics.rate_difference_interval(baseline, pair, statistics.CONFIDENCE)
    alarm = statistics.rate_difference_interval(baseline, pair, _DRAFT_ALARM_CONFIDENCE)
    status: Confirmation = "unconfirmed"
    if alarm[1] < -_DRAFT_SLACK:
        status = "fail"
    elif interval[0] > -margin and before > margin:
        status = "confirmed"
    return Drafts(
        status=status,
        questions=len(pair),
        baseline=before,
        pair=after,
        difference_interval=interval,
    )
