"""Judges the rule `computed` at a request's end: its final state, and every token's logprobs."""

import math
import random
import statistics
from collections.abc import Sequence

from hybridkv.client.completion import Token
from hybridkv.state import Snapshot
from hybridkv.state.diff import Diff, Differ
from hybridkv.state.values import rounding_step
from hybridkv_checks.compare.evidence import Comparison, RequestEvidence
from hybridkv_checks.compare.history import Leg
from hybridkv_checks.compare.judge import first_fault
from hybridkv_checks.compare.logprobs import (
    WIDEST_LIMIT,
    LogprobNoise,
    distance,
    judge_outputs,
    token_error,
    token_errors,
)
from hybridkv_checks.compare.tolerance import Tolerance, is_quantized
from hybridkv_checks.scenario.engines import Ending, Engines
from hybridkv_checks.scenario.records import random_tokens
from hybridkv_checks.scenario.replicas import Replicas
from hybridkv_checks.scenario.runner import Sent

_CALIBRATION_PROMPTS = 4
_CALIBRATION_PROMPT, _CALIBRATION_ANSWER = 60, 16


class AnswerExaminer:
    """A reference computes the answer as a prompt. Its steps never match, so noise counts."""

    def __init__(self, engines: Engines, tolerance: Tolerance, noise: LogprobNoise) -> None:
        self._engines, self._tolerance, self.noise = engines, tolerance, noise
        self._has_calibrated = False

    def examine(self, evidence: RequestEvidence, sent: Sent, legs: tuple[Leg, Leg]) -> None:
        prefill, decode = legs
        assert sent.completion is not None
        replicas, start = (prefill.trace.replica, decode.trace.replica), len(sent.prompt)
        final, answer = decode.trace.snapshots.get("finished"), sent.completion.answer
        if final is None:
            unseen = Diff(uncovered=[f"the probe on {decode.engine} kept no final state"])
            evidence.computed = Comparison(rule="tolerance", diff=unseen)
        tokens = sent.tokens + sent.completion.token_ids[:-1]
        # Under async scheduling a request may run a step beyond its answer.
        if final and final.tokens > len(tokens):
            tokens = decode.stints[-1].tokens[: final.tokens]
        if len(tokens) >= self._engines.edges.max_model_len:
            tokens, final = sent.tokens + sent.completion.token_ids[:-1], None
        end = final.tokens if final else len(tokens)
        with self._engines.holding():
            reference = self._engines.finish("decode", replicas, tokens, start, end)
            errors = token_errors(reference.predicted, answer) or [float("inf")]
            differ = Differ(reference.final, final) if final else None

            def is_beyond_noise() -> bool:
                beyond = differ and differ.diff(self._tolerance.limit).differences
                return bool(beyond) or max(errors) > self.noise.limit

            # After a fault, these comparisons only show its consequences.
            if is_beyond_noise() and first_fault(evidence) is None:
                # Some prompts are noisier than others: measure this one before raising an alarm.
                chunks = [step.stop for step in prefill.trace.steps]
                self._calibrate(replicas, tokens, start, end, reference, chunks)
                if (is_beyond_noise() or self.noise.unexplained) and not self._has_calibrated:
                    self._calibrate_on_other_prompts(replicas)
            if differ:
                evidence.computed = self._by_tolerance(differ)
            limit = self.noise.limit
            if differ and max(errors) > limit:
                limit = max(limit, self._tipped(differ))
        self._judge_outputs(evidence, errors, limit, decode)
        evidence.same_token = _likeliest(reference.predicted[0]) == sent.completion.token_ids[0]

    def _by_tolerance(self, differ: Differ) -> Comparison:
        tolerance = self._tolerance
        diff = differ.diff(tolerance.limit)
        wrong = [difference.part.layer for difference in diff.differences]
        # Over a whole answer some token is likely to go to another expert, and its K/V with it.
        if rerouted := tolerance.rerouted(wrong):
            diff.differences = []
        noisy = tolerance.too_noisy()
        coarse = tolerance.rerouted(noisy)
        unjudged = [] if coarse else noisy
        return Comparison(rule="tolerance", diff=diff, too_noisy=unjudged, coarse=coarse + rerouted)

    def _tipped(self, differ: Differ) -> float:
        """Returns a step of the cache's type, if one of its quantized values differs.

        The sizes of a request's own batches can tip one over, and no rerun has those.
        """
        exact = differ.diff(lambda part: 0 if is_quantized(part.dtype) else math.inf)
        dtypes = (difference.part.dtype for difference in exact.differences)
        return max(map(rounding_step, filter(is_quantized, dtypes)), default=0)

    def _judge_outputs(
        self, evidence: RequestEvidence, errors: list[float], limit: float, decode: Leg
    ) -> None:
        check = evidence.outputs = judge_outputs(errors, limit)
        evidence.logprob_error = max(errors)
        # Another expert moves the logprobs of a few tokens far, and wrong state those of most.
        is_rare = statistics.median_low(errors) <= max(limit, WIDEST_LIMIT / 2)
        if self._tolerance.reroutes and is_rare and max(errors) < float("inf"):
            check.status, check.first_wrong = "pass", None
        if check.first_wrong is not None:
            computed = decode.trace.prompt_tokens + check.first_wrong
            steps = (step for stint in decode.stints for step in stint.steps)
            check.step = next((n for n, s in enumerate(steps, 1) if s.stop >= computed), None)

    def _calibrate(
        self,
        replicas: Replicas,
        tokens: list[int],
        start: int,
        end: int,
        whole: Ending,
        chunks: Sequence[int] = (),
    ) -> None:
        """Runs the tokens again with no transfer: on D with the answer token by token, and on P."""
        engines, tolerance = self._engines, self._tolerance
        cuts = [*chunks, start // 3 | 1, *range(start - 1, len(tokens))]
        with engines.holding():
            stepped = engines.finish("decode", replicas, tokens, start, end, cuts)
            apart = list(map(token_error, whole.predicted, stepped.predicted))
            self.noise.observe_decoding(apart, whole.predicted)
            steps = len(tokens) - start + 1
            if tolerance.observe_decoding(_errors(whole.final, stepped.final), steps):
                self.noise.own = max(self.noise.own, *apart)
            on_prefill = engines.finish("prefill", replicas, tokens, start, end)
            tolerance.observe_between_engines(_errors(whole.final, on_prefill.final))
        if engines.rounds_otherwise and not tolerance.disagreement:
            between = distance(whole.predicted, on_prefill.predicted)
            self.noise.between = max(self.noise.between, between)

    def _calibrate_on_other_prompts(self, replicas: Replicas) -> None:
        """This runs before the first alarm, so that none rests on the noise of one prompt."""
        self._has_calibrated, edges, rng = True, self._engines.edges, random.Random(0)
        length = min(_CALIBRATION_PROMPT + _CALIBRATION_ANSWER, edges.max_model_len - 1)
        start = max(length - _CALIBRATION_ANSWER, 2)
        for _ in range(_CALIBRATION_PROMPTS):
            tokens = random_tokens(rng, length, edges.vocab_size)
            with self._engines.holding():
                whole = self._engines.finish("decode", replicas, tokens, start, length)
                self._calibrate(replicas, tokens, start, length, whole)


def _errors(ours: Snapshot, theirs: Snapshot) -> dict[str, float]:
    return Differ(ours, theirs).errors()


def _likeliest(token: Token) -> int:
    return max(token.logprobs, key=token.logprobs.__getitem__)
