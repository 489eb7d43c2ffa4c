"""Holds the tests and intervals for two arms that answered the same questions."""

import math
from collections.abc import Sequence

import numpy as np
from scipy import optimize, stats

from hybridkv_checks.report.sweep_results import Interval

CONFIDENCE = 0.95
_Z = float(stats.norm.ppf((1 + CONFIDENCE) / 2))
_FEWEST_QUESTIONS = 8


def drop_p_value(lost: int, gained: int) -> float:
    """This is McNemar's exact test, one-sided: a pair that beats its baseline is no fault."""
    return float(stats.binom.cdf(gained, lost + gained, 0.5))


def holm(p_values: Sequence[float]) -> list[float]:
    adjusted = [0.0] * len(p_values)
    highest = 0.0
    for place, index in enumerate(np.argsort(p_values)):
        highest = max(highest, min(1.0, (len(p_values) - place) * p_values[index]))
        adjusted[index] = highest
    return adjusted


def score_interval(right: int, questions: int) -> Interval:
    """Returns Clopper and Pearson's interval, which never covers less than it says."""
    tail, wrong = (1 - CONFIDENCE) / 2, questions - right
    low = stats.beta.ppf(tail, right, wrong + 1) if right else 0.0
    high = stats.beta.isf(tail, right + 1, wrong) if wrong else 1.0
    return float(low), float(high)


def difference_interval(lost: int, gained: int, questions: int) -> Interval:
    """Returns Tango's score interval for the pair's score less the baseline's."""
    return -_upper_limit(gained, lost, questions), _upper_limit(lost, gained, questions)


def _upper_limit(lost: int, gained: int, questions: int) -> float:
    def excess(difference: float) -> float:
        # The likeliest chance of a lost answer, given this difference, solves a quadratic.
        b = (2 * questions - gained + lost) * difference - lost - gained
        c = -lost * difference * (1 - difference)
        chance = (math.sqrt(max(b * b - 8 * questions * c, 0)) - b) / (4 * questions)
        variance = questions * (2 * chance + difference * (1 - difference))
        return questions * difference - (gained - lost) - _Z * math.sqrt(max(variance, 0))

    if gained == questions:
        return 1.0
    # With no variance at the estimate itself, it is a root too.
    return float(optimize.brentq(excess, (gained - lost) / questions + 1e-9, 1.0))


def smallest_visible_drop(gained: int, right: int, questions: int, level: float) -> float | None:
    """Returns the least drop that is significant beside `gained` answers, of a baseline with
    `right`.
    """
    lost = np.arange(gained + 1, right + 1)
    visible = lost[stats.binom.cdf(gained, lost + gained, 0.5) <= level]
    return float(visible[0] - gained) / questions if len(visible) else None


def rate_difference_interval(
    baseline: Sequence[tuple[int, int]], pair: Sequence[tuple[int, int]], confidence: float
) -> Interval:
    """Compares two pooled rates, from each question's (hits, tries) in both arms.

    The tries of one question are far from independent, so the question is the unit.
    """
    questions = len(baseline)
    if questions < _FEWEST_QUESTIONS:
        return -1.0, 1.0
    rates, residuals = [], []
    for arm in (baseline, pair):
        hits, tries = np.array(arm, dtype=float).T
        rates.append(hits.sum() / tries.sum())
        residuals.append((hits - rates[-1] * tries) / tries.mean())
    error = np.std(residuals[1] - residuals[0], ddof=1) / math.sqrt(questions)
    # Questions that all changed alike have no spread, yet a rate is no finer than one try.
    error = max(error, 1 / tries.sum())
    reach = stats.t.ppf((1 + confidence) / 2, questions - 1) * error
    difference = rates[1] - rates[0]
    return float(max(difference - reach, -1)), float(min(difference + reach, 1))
