"""Makes the comparisons of one request that need reference runs."""

import random
from collections.abc import Callable, Sequence
from functools import cache

from msgspec.structs import replace

from hybridkv.probe.capture.messages import Step
from hybridkv.probe.capture.watch import Stage
from hybridkv.state import Snapshot
from hybridkv.state.diff import Differ, Scope
from hybridkv_checks.compare.delivery import Save
from hybridkv_checks.compare.differences import null_entries
from hybridkv_checks.compare.evidence import Comparison, RequestEvidence
from hybridkv_checks.compare.judge import first_fault
from hybridkv_checks.compare.logprobs import decoding_gaps
from hybridkv_checks.report.evidence import Evidence
from hybridkv_checks.report.records import Finding
from hybridkv_checks.scenario.engines import Engines, Run
from hybridkv_checks.scenario.records import random_tokens
from hybridkv_checks.scenario.replicas import Replicas
from hybridkv_checks.verify.answers import AnswerExaminer
from hybridkv_checks.verify.calibration import Calibrations, calibration_of
from hybridkv_checks.verify.witness import Witnessed

_CALIBRATION_TOKENS = 100
_STEP_STAGES: tuple[Stage, ...] = ("resumed", "stepped")
# Each transfer leaves a slot in D's draft layers that no run without one has, and D caches it.
_NO_DRAFTS = Scope(known_tokens=0)


class Examiner:
    def __init__(self, engines: Engines, calibrations: Calibrations | None = None) -> None:
        self._engines = engines
        calibration = calibration_of(engines, {} if calibrations is None else calibrations)
        self._tolerance, self._repeatability = calibration.tolerance, calibration.repeatability
        self._answers = AnswerExaminer(engines, self._tolerance, calibration.noise)
        self._replicas: Replicas = (0, 0)

    def limits(self) -> Evidence:
        return {"tolerance": self._tolerance.table(), "logprob_limit": self._answers.noise.limit}

    def gaps(self) -> list[Finding]:
        return decoding_gaps(self._answers.noise)

    def examine(self, evidence: RequestEvidence, seen: Witnessed, save: Save) -> None:
        """Call while the pair is otherwise idle, so that each reference runs alone."""
        assert seen.legs is not None
        sent, (prefill, decode) = seen.sent, seen.legs
        self._replicas = prefill.trace.replica, decode.trace.replica
        self._engines.request = sent.request
        if evidence.first_query is None or (evidence.load_failure and not sent.completion):
            return
        evidence.not_due += ["recompute", "continuation", "computed", "outputs"]
        if not self._tolerance.healthy_runs:
            edges = self._engines.edges
            length = min(_CALIBRATION_TOKENS, edges.max_model_len - 1)
            tokens = random_tokens(random.Random(0), length, edges.vocab_size)
            self._calibrate(tokens, range(length - 1, length))
        # These references place a fault at or before D's first step.
        is_due = sent.request.first_step or first_fault(evidence) is not None
        if is_due and seen.has_values:
            self._examine_first_step(evidence, seen, save)
        if sent.completion and not sent.request.is_aborted:
            self._answers.examine(evidence, sent, seen.legs)
        if not is_due and seen.has_values and first_fault(evidence):
            self._examine_first_step(evidence, seen, save)
        evidence.disagreement = dict(self._tolerance.disagreement)
        if sent.failure and first_fault(evidence) is None:
            raise sent.failure

    def _examine_first_step(self, evidence: RequestEvidence, seen: Witnessed, save: Save) -> None:
        assert seen.legs is not None
        if not evidence.moved and (
            evidence.needed_state or evidence.hit_fell_back or evidence.load_failure
        ):
            return
        prefill, decode = (Run(leg.role, leg.trace) for leg in seen.legs)
        tokens, resumed = seen.sent.tokens, decode.snapshot("resumed")
        step = range(resumed.tokens, decode.snapshot("stepped").tokens)
        cuts = [edge for chunk in prefill.trace.steps for edge in (chunk.start, chunk.stop)]

        @cache
        def recalibrate() -> None:
            # After a fault, the later comparisons only show its consequences.
            if not _shows_a_fault(evidence):
                self._calibrate(tokens, step)

        if evidence.moved:
            with self._engines.holding():
                self._recompute(evidence, tokens, cuts, prefill, resumed, recalibrate, save)
        with self._engines.holding():
            self._continue(evidence, tokens, cuts, step, decode, recalibrate)

    def _recompute(
        self,
        evidence: RequestEvidence,
        tokens: list[int],
        cuts: list[int],
        prefill: Run,
        resumed: Snapshot,
        recalibrate: Callable[[], None],
        save: Save,
    ) -> None:
        # K and V are the same for any longer prompt, and P's own length gives P's own chunks.
        length = resumed.tokens
        if not self._engines.has_recurrent_state:
            length = max(length, evidence.prefilled)
        reference = self._engines.prefill_afresh(self._replicas, tokens[:length], cuts)
        fresh = reference.snapshot("prefilled")
        save("recomputed", fresh)
        evidence.null_entries += null_entries("P", fresh)

        def repeats() -> bool:
            with self._engines.holding():
                again = self._engines.prefill_afresh(self._replicas, tokens[:length], cuts)
                return Differ(fresh, again.snapshot("prefilled")).identical

        scope = Scope(
            tokens=(evidence.local_hit, resumed.tokens),
            known_tokens=min(length, evidence.prefilled),
            any_replica=True,
        )
        evidence.recompute = self._compare(
            Differ(fresh, resumed, scope),
            lambda: (
                _same_steps(prefill.trace.steps, reference.trace.steps)
                and self._repeatability["prefill"].holds(repeats)
            ),
            recalibrate,
        )

    def _continue(
        self,
        evidence: RequestEvidence,
        tokens: list[int],
        cuts: list[int],
        step: range,
        decode: Run,
        recalibrate: Callable[[], None],
    ) -> None:
        reference = self._engines.replay("decode", self._replicas, tokens, cuts, step)
        before, after = (reference.snapshot(stage) for stage in _STEP_STAGES)
        evidence.null_entries += null_entries("D", before)
        evidence.null_entries += null_entries("D", decode.snapshot("stepped"))

        def repeats() -> bool:
            with self._engines.holding():
                again = self._engines.replay("decode", self._replicas, tokens, cuts, step)
                return Differ(after, again.snapshot("stepped"), _NO_DRAFTS).identical

        def must_be_equal() -> bool:
            """Says whether it is the same step from the same bytes, on a repeatable engine."""
            if not _same_steps(decode.trace.steps[:1], reference.trace.steps[-1:]):
                return False
            if not Differ(before, decode.snapshot("resumed"), _NO_DRAFTS).identical:
                return False
            return self._repeatability["decode"].holds(repeats)

        evidence.continuation = self._compare(
            Differ(after, decode.snapshot("stepped"), _NO_DRAFTS), must_be_equal, recalibrate
        )

    def _compare(
        self,
        differ: Differ,
        must_be_equal: Callable[[], bool],
        recalibrate: Callable[[], None],
    ) -> Comparison:
        if differ.identical or must_be_equal():
            return Comparison(rule="exact", diff=differ.diff())
        diff = differ.diff(self._tolerance.limit)
        if diff.differences:
            # Some prompts are noisier than others: measure this one before raising an alarm.
            recalibrate()
            diff = differ.diff(self._tolerance.limit)
        wrong = [difference.part.layer for difference in diff.differences]
        if rerouted := self._tolerance.rerouted(wrong):
            diff.differences = []
        noisy = self._tolerance.too_noisy()
        coarse = self._tolerance.rerouted(noisy)
        unjudged = rerouted if coarse else [*noisy, *rerouted]
        return Comparison(rule="tolerance", diff=diff, too_noisy=unjudged, coarse=coarse)

    def _calibrate(self, tokens: list[int], step: range) -> None:
        """Runs the tokens with no transfer, in two chunkings and at both engines' TP."""
        tolerance, uneven = self._tolerance, [step.start // 3 | 1, 2 * step.start // 3]
        # Single tokens at the end take the decode kernels, which round differently again.
        stepped = [*uneven, *range(step.start - 3, step.start)]
        # Only the first prompt is chosen so that none of its uneven chunks is a single token.
        is_first = not tolerance.healthy_runs
        with self._engines.holding():
            whole = []
            for role in ("prefill", "decode"):
                whole.append(self._engines.replay(role, self._replicas, tokens, (), step))
                if is_first:
                    with self._engines.holding():
                        other = self._engines.replay(role, self._replicas, tokens, uneven, step)
                        tolerance.observe(_distance(whole[-1], other, step))
                with self._engines.holding():
                    other = self._engines.replay(role, self._replicas, tokens, stepped, step)
                    tolerance.observe_decoding(_distance(whole[-1], other, step))
            self._tolerance.observe_between_engines(_distance(whole[0], whole[1], step))


def _distance(ours: Run, theirs: Run, step: range) -> dict[str, float]:
    scope = Scope(known_tokens=step.stop)
    before, after = (
        Differ(ours.snapshot(stage), theirs.snapshot(stage), scope).errors()
        for stage in _STEP_STAGES
    )
    return {layer: max(before.get(layer, 0), after.get(layer, 0)) for layer in before | after}


def _same_steps(ours: Sequence[Step], theirs: Sequence[Step]) -> bool:
    return list(ours) == list(theirs) and all(step.alone for step in ours)


def _shows_a_fault(evidence: RequestEvidence) -> bool:
    """What was only beyond a tolerance at the request's end may yet prove to be noise."""
    return first_fault(replace(evidence, computed=None, outputs=None)) is not None
