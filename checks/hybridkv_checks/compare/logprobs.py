"""Holds an answer's logprobs to a reference's. Greedy text alone hides most damage to state."""

import math
import statistics
from collections import deque
from collections.abc import Iterable, Sequence

from hybridkv.client.completion import Token
from hybridkv_checks.compare.evidence import OutputCheck
from hybridkv_checks.compare.tolerance import MARGIN
from hybridkv_checks.report.records import Finding, Status

SMALLEST_LIMIT = 1e-3
# Unrelated prompts give about this much, so a wider limit could catch nothing.
WIDEST_LIMIT = 2.0
_LISTED = 5
_MOST_SAMPLES = 4096
# Where two kernels only round otherwise, most logits lie within so many steps of their type, in a
# model of so many layers.
_TYPICAL_STEPS, _TYPICAL_LAYERS = 3, 4
# Logits in float32 show no steps, and those of kernels that multiply in TF32 lie so close.
_TYPICAL_IN_FLOAT32 = 2**-7


def token_error(expected: Token, actual: Token) -> float:
    """Returns the least error in a logprob that explains both lists. NaN gives infinity."""
    values = (*expected.logprobs.values(), *actual.logprobs.values())
    if actual.chosen not in actual.logprobs or not all(map(math.isfinite, values)):
        return math.inf
    worst = 0.0
    for one, other in ((expected.logprobs, actual.logprobs), (actual.logprobs, expected.logprobs)):
        # A token that the other side does not list lies at or below the last of its likeliest.
        floor = sorted(other.values(), reverse=True)[:_LISTED][-1]
        for token, value in one.items():
            worst = max(worst, abs(value - other[token]) if token in other else value - floor)
    return worst


def token_errors(reference: Sequence[Token], answer: Sequence[Token]) -> list[float]:
    """Returns the error of each token of a greedy answer, as far as the reference has its text.

    After a tie that fell the other way the two are different texts, and the rest says nothing.
    """
    errors = []
    for expected, actual in zip(reference, answer, strict=False):
        error = token_error(expected, actual)
        if math.isfinite(error):
            error = max(error, max(actual.logprobs.values()) - actual.logprobs[actual.chosen])
        errors.append(error)
        if expected.chosen != actual.chosen:
            break
    return errors


def distance(ours: Iterable[Token], theirs: Iterable[Token]) -> float:
    """Returns how far two runs that were given the same tokens lie apart."""
    return max(map(token_error, ours, theirs), default=0.0)


def _logit_step(token: Token) -> float:
    """Returns the step of the logits' type, or 0 for float32.

    Logprobs differ by what their logits do, so in a 16-bit type by whole steps of it.
    """
    gaps = [value - max(token.logprobs.values()) for value in token.logprobs.values()]
    steps = (2.0**-exponent for exponent in range(2, 11))
    return next((s for s in steps if all(abs(math.remainder(g, s)) < 1e-5 for g in gaps)), 0.0)


class LogprobNoise:
    """Gathers how far runs with no transfer and no cache have lain apart."""

    def __init__(self, layers: int = 0, rounding: float = 0.0, quantum: float = 0.0) -> None:
        """Only the probe knows these.

        `rounding` is the relative step of a 16-bit model's type, and `quantum` that of MLA's cache,
        if it is quantized.
        """
        self._layers, self._rounding, self._quantum = layers, rounding, quantum
        self.own = 0.0
        """This is the noise within one engine, which is rounding and nothing else."""
        self.between = 0.0
        self._decoded: deque[float] = deque(maxlen=_MOST_SAMPLES)
        self._logit_steps: deque[float] = deque(maxlen=_MOST_SAMPLES)

    def observe_decoding(self, errors: Iterable[float], prefilled: Iterable[Token]) -> None:
        """Takes in how far one-token steps lay from a prefill of the same tokens."""
        self._decoded.extend(errors)
        self._logit_steps.extend(map(_logit_step, prefilled))

    @property
    def logit_step(self) -> float:
        return statistics.median_low(self._logit_steps or [0.0])

    @property
    def _few_steps(self) -> float:
        # A head in float32, or a scale after it, hides the steps. Logits are then taken as 2 to 4.
        return _TYPICAL_STEPS * (self.logit_step or 2 * self._rounding)

    @property
    def unexplained(self) -> float:
        """Returns how far decoding typically lies from a prefill, if rounding cannot explain that.

        The median passes over the few tokens that rounding sends to another expert.
        """
        typical = statistics.median_low(self._decoded or [0.0])
        explained = self._few_steps
        if self._rounding:
            # Each layer rounds again, and such errors add up as a random walk.
            explained *= math.sqrt(max(self._layers / _TYPICAL_LAYERS, 1))
        # MLA's prefill reads its own tokens as computed, and its decoding reads them quantized.
        return typical if typical > max(explained, self._quantum, _TYPICAL_IN_FLOAT32) else 0

    @property
    def limit(self) -> float:
        # All runs so far may have rounded alike, and a step of another size need not.
        floor = self._few_steps if self._rounding else 0
        return max(MARGIN * self.own, MARGIN * self.between, floor, SMALLEST_LIMIT)

    @property
    def engines_disagree(self) -> bool:
        """The limit would then excuse whatever sets the engines apart, and four times as much."""
        return self.between > max(MARGIN * self.own, SMALLEST_LIMIT)


def judge_outputs(errors: Sequence[float], limit: float) -> OutputCheck:
    first = next((place for place, error in enumerate(errors) if not error <= limit), None)
    status: Status = "pass" if first is None else "fail"
    return OutputCheck(status=status, tokens=len(errors), limit=limit, first_wrong=first)


def decoding_gaps(noise: LogprobNoise) -> list[Finding]:
    if not noise.unexplained:
        return []
    message = (
        f"With no transfer, D's decoding lies {noise.unexplained:.2g} from its own prefill of the "
        "same tokens, which is more than rounding explains."
    )
    hint = "Its decode kernels may be wrong. Try `-- --enforce-eager`, or another backend."
    return [Finding.of("outputs-too-noisy", message, hint)]


def noise_gaps(noise: LogprobNoise) -> list[Finding]:
    """Says why outputs that are within the limit are no pass, where nothing else vouches."""
    if gaps := decoding_gaps(noise):
        return gaps
    if noise.limit > WIDEST_LIMIT:
        message = (
            f"With no transfer, logprobs already lie {noise.limit / MARGIN:.2g} apart, so outputs "
            "can show nothing."
        )
        hint = "Compare the engines' weights and flags, or send real text with --prompts."
        return [Finding.of("outputs-too-noisy", message, hint)]
    if noise.engines_disagree:
        message = (
            f"With no transfer, the engines' logprobs lie {noise.between:.2g} apart, where D's "
            f"own lie within {noise.own:.2g}. That could hide a fault."
        )
        hint = "Compare the engines' weights and flags. If they are meant so, use the probe."
        return [Finding.of("engines-disagree", message, hint, level="gap")]
    return []
