"""Makes the comparisons of one transferred request, running whatever references they need."""

import random
from collections.abc import Callable, Sequence
from functools import cache

from hybridkv.client.engine import Completion
from hybridkv.probe.capture.messages import OUTPUT_LAYER, Step
from hybridkv.probe.capture.watch import Stage
from hybridkv.state import Snapshot
from hybridkv.state.diff import Diff, Differ, Scope
from hybridkv_checks.compare.delivery import Save, compare_transfer, note_load
from hybridkv_checks.compare.differences import null_entries
from hybridkv_checks.compare.evidence import Comparison, RequestEvidence
from hybridkv_checks.compare.tolerance import Tolerance
from hybridkv_checks.scenario.engines import Engines, Run, Sent, may_have_padded
from hybridkv_checks.scenario.replicas import Replicas
from hybridkv_checks.scenario.workload import Case, random_tokens

_CALIBRATION_TOKENS = 100
_STEP_STAGES: tuple[Stage, ...] = ("resumed", "stepped")
# Each transfer leaves a slot in D's draft layers that no run without one has, and D caches it.
_NO_DRAFTS = Scope(known_tokens=0)


class Examiner:
    def __init__(self, engines: Engines, tolerance: Tolerance) -> None:
        self._engines = engines
        self._tolerance = tolerance
        self._replicas: Replicas = (0, 0)

    def examine(self, number: int, case: Case, sent: Sent, save: Save) -> RequestEvidence:
        """Call while the pair is otherwise idle, so that each reference runs alone."""
        prefill, decode = (self._engines.collect(role, sent) for role in ("prefill", "decode"))
        prefilled = prefill.snapshot("prefilled")
        save("prefill", prefilled)
        self._replicas = prefill.trace.replica, decode.trace.replica
        evidence = RequestEvidence(
            number=number,
            label=case.label,
            prompt_tokens=len(case.tokens),
            prefilled=prefilled.tokens,
            largest_block=max(self._engines.edges.block_sizes),
            replicas=self._replicas if self._engines.is_data_parallel else None,
            null_entries=null_entries("P", prefilled),
            prefill_padded=may_have_padded(self._engines.probes["prefill"], prefill.trace),
        )
        if not decode.trace.steps and (not decode.failure or (decode.failure.status or 500) < 500):
            decode.snapshot("resumed")  # Raises: this is no failure of the connector.
        note_load(evidence, decode)
        if evidence.first_query is None:
            return evidence
        resumed = decode.snapshot("resumed")
        if resumed.shards:
            save("decode", resumed)
        evidence.null_entries += null_entries("D", resumed)
        if not evidence.moved and (
            evidence.needed_state or evidence.hit_fell_back or evidence.load_failure
        ):
            return evidence

        step = range(resumed.tokens, decode.snapshot("stepped").tokens)
        cuts = [edge for chunk in prefill.trace.steps for edge in (chunk.start, chunk.stop)]

        @cache
        def recalibrate() -> None:
            # After a fault, the later comparisons only show its consequences.
            if not _shows_a_fault(evidence):
                self._calibrate(case.tokens, step)

        if evidence.moved:
            compare_transfer(evidence, prefilled, decode, save)
            with self._engines.holding():
                self._recompute(evidence, case.tokens, cuts, prefill, resumed, recalibrate, save)
        with self._engines.holding():
            self._continue(evidence, case.tokens, cuts, step, decode, recalibrate)
        evidence.disagreement = dict(self._tolerance.disagreement)
        if decode.failure and not evidence.load_failure and not _shows_a_fault(evidence):
            raise decode.failure
        return evidence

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
            again = self._engines.prefill_afresh(self._replicas, tokens[:length], cuts)
            return Differ(fresh, again.snapshot("prefilled")).identical

        scope = Scope(
            tokens=(evidence.local_hit, resumed.tokens),
            known_tokens=min(length, evidence.prefilled),
        )
        evidence.recompute = self._compare(
            [Differ(fresh, resumed, scope)],
            lambda: _same_steps(prefill.trace.steps, reference.trace.steps) and repeats(),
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

        def must_be_equal() -> bool:
            """Says whether it is the same step from the same bytes, on an engine that repeats
            itself.
            """
            if not _same_steps(decode.trace.steps[:1], reference.trace.steps[-1:]):
                return False
            if not Differ(before, decode.snapshot("resumed"), _NO_DRAFTS).identical:
                return False
            again = self._engines.replay("decode", self._replicas, tokens, cuts, step)
            return Differ(after, again.snapshot("stepped"), _NO_DRAFTS).identical

        # What D took from its own prefix cache feeds this step, and no other comparison sees it.
        cached = Scope(tokens=(0, evidence.local_hit), recurrent=not evidence.moved, known_tokens=0)
        evidence.continuation = self._compare(
            [
                Differ(before, decode.snapshot("resumed"), cached),
                Differ(after, decode.snapshot("stepped"), _NO_DRAFTS),
            ],
            must_be_equal,
            recalibrate,
        )
        if step.stop == len(tokens) and decode.completion and reference.completion:
            _compare_outputs(evidence, reference.completion, decode.completion)

    def _compare(
        self,
        differs: list[Differ],
        must_be_equal: Callable[[], bool],
        recalibrate: Callable[[], None],
    ) -> Comparison:
        with self._engines.holding():
            exact = all(differ.identical for differ in differs) or must_be_equal()
        if exact:
            return Comparison(rule="exact", diff=_joined([differ.diff() for differ in differs]))
        if not self._tolerance.healthy_runs:
            edges = self._engines.edges
            length = min(_CALIBRATION_TOKENS, edges.max_model_len - 1)
            tokens = random_tokens(random.Random(0), length, edges.vocab_size)
            self._calibrate(tokens, range(length - 1, length))
        diff = _joined([differ.diff(self._tolerance.limit) for differ in differs])
        if diff.differences:
            # Some prompts are noisier than others: measure this one before raising an alarm.
            recalibrate()
            diff = _joined([differ.diff(self._tolerance.limit) for differ in differs])
        wrong = [difference.part.layer for difference in diff.differences]
        if rerouted := self._tolerance.rerouted(wrong, self._engines.first_layer):
            diff.differences = []
        noisy = self._tolerance.too_noisy()
        coarse = self._tolerance.rerouted(noisy, self._engines.first_layer)
        unjudged = rerouted if coarse else [*noisy, *rerouted]
        return Comparison(rule="tolerance", diff=diff, too_noisy=unjudged, coarse=coarse)

    def _calibrate(self, tokens: list[int], step: range) -> None:
        """Runs the tokens with no transfer, in two chunkings and at both engines' TP."""
        # Single tokens at the end take the decode kernels, which round differently again.
        uneven = [step.start // 3 | 1, 2 * step.start // 3, *range(step.start - 3, step.start)]
        with self._engines.holding():
            whole = []
            for role in ("prefill", "decode"):
                whole.append(self._engines.replay(role, self._replicas, tokens, (), step))
                with self._engines.holding():
                    other = self._engines.replay(role, self._replicas, tokens, uneven, step)
                    self._tolerance.observe(_distance(whole[-1], other, step))
            shards = whole[0].snapshot("stepped").shards
            dtype = next(shard.part.dtype for shard in shards if shard.part.layer == OUTPUT_LAYER)
            self._tolerance.observe_between_engines(_distance(whole[0], whole[1], step), dtype)


def _distance(ours: Run, theirs: Run, step: range) -> dict[str, float]:
    scope = Scope(known_tokens=step.stop)
    before, after = (
        Differ(ours.snapshot(stage), theirs.snapshot(stage), scope).errors()
        for stage in _STEP_STAGES
    )
    return {layer: max(before.get(layer, 0), after.get(layer, 0)) for layer in before | after}


def _compare_outputs(evidence: RequestEvidence, expected: Completion, actual: Completion) -> None:
    ours, theirs = actual.first_logprobs, expected.first_logprobs
    errors = [abs(ours[token] - theirs[token]) for token in ours.keys() & theirs.keys()]
    evidence.logprob_error = max(errors, default=None)
    evidence.same_token = actual.token_ids[0] == expected.token_ids[0]


def _same_steps(ours: Sequence[Step], theirs: Sequence[Step]) -> bool:
    return list(ours) == list(theirs) and all(step.alone for step in ours)


def _shows_a_fault(evidence: RequestEvidence) -> bool:
    comparisons = filter(None, (evidence.transfer, evidence.recompute, evidence.continuation))
    return bool(evidence.null_entries) or any(
        c.diff.differences or c.diff.non_finite or c.diff.rescaled for c in comparisons
    )


def _joined(diffs: list[Diff]) -> Diff:
    return Diff(
        bytes_compared=sum(diff.bytes_compared for diff in diffs),
        differences=[difference for diff in diffs for difference in diff.differences],
        uncovered=[reason for diff in diffs for reason in diff.uncovered],
        non_finite=[part for diff in diffs for part in diff.non_finite],
        rescaled=[part for diff in diffs for part in diff.rescaled],
    )
