"""Decides whether an answer is that of its reference.

Greedy text alone hides most damage to state.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

# Healthy runs are few, so the next one may lie further out than those seen.
_MARGIN = 10
_FLOOR = 2e-4


class Token(NamedTuple):
    chosen: int
    logprobs: dict[int, float]
    """These are the logprobs of the likeliest few tokens, and of the chosen one."""


def logprob_error(reference: list[Token], answer: list[Token]) -> float:
    """Returns the least error that explains `answer`, as far as both go. NaN gives infinity.

    After a tie that fell the other way the two are different texts, and the rest says nothing.
    """
    worst = 0.0
    for expected, actual in zip(reference, answer, strict=False):
        if actual.chosen not in actual.logprobs:
            return math.inf
        if not all(map(math.isfinite, (*expected.logprobs.values(), *actual.logprobs.values()))):
            return math.inf
        for one, other in (
            (expected.logprobs, actual.logprobs),
            (actual.logprobs, expected.logprobs),
        ):
            # A token that the other side does not list lies at or below its last.
            floor = min(other.values())
            for token, value in one.items():
                worst = max(worst, abs(value - other[token]) if token in other else value - floor)
        worst = max(worst, max(actual.logprobs.values()) - actual.logprobs[actual.chosen])
        if expected.chosen != actual.chosen:
            break
    return worst


def tolerance_for(noise: Iterable[float]) -> float:
    return max(_MARGIN * max(noise), _FLOOR)
