"""Judges one sampled request, from its traces and then from its digests. It needs no engine."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Literal

from hybridkv.client.probe import HeldCapture, merged_trace
from hybridkv.state.address import Part, Span
from hybridkv.state.pairing import Pairing, Pairings, Scope
from hybridkv.state.snapshot import Digest, Slice
from hybridkv.state.values import DTYPES
from hybridkv_checks.compare.delivery import note_load
from hybridkv_checks.compare.differences import NullEntry
from hybridkv_checks.compare.evidence import RequestEvidence
from hybridkv_checks.live.matching import Leg, MatchedLegs
from hybridkv_checks.report.catalogue import Code
from hybridkv_checks.scenario.engines import Run

QUICK_ABORT_SECONDS = 3.0
STALL_SECONDS = 10.0
"""Both count from when P was done, since a D that is sent its leg early waits for P."""

MAYBE_BYPASSED = "maybe-bypassed"
SKIPS = {
    "nothing": "P's leg was not sampled: it came before the watch, or from an engine not given",
    "ambiguous": "several of P's legs could be meant",
    "over-budget": "the captures did not fit the memory budget",
    "unfinished": "the watch ended first",
    "given-up": "it waited on D for seconds, and was then aborted",
    "aborted-on-p": "D's load failed after P's leg was cut short, as when a client hangs up",
    MAYBE_BYPASSED: "D loaded nothing, and P's unused leg may be another request's",
    "lost": "an engine did not keep the capture",
}
_MIX_UPS = {
    "other-prompt": "D loaded state that P had computed for other tokens, salt or adapter",
    "other-ticket": "D loaded by another ticket than P gave for its prompt, as after a mix-up",
}


@dataclass(kw_only=True)
class SampleOutcome:
    """A skipped transfer slipped through. A blind one cannot be checked, and withholds the pass."""

    match: MatchedLegs
    status: Literal["pass", "fail", "not-applicable", "skipped", "blind"]
    reason: str = ""
    """This is a key of `SKIPS`, or words. A failure has a `code` instead."""
    code: Code | None = None
    evidence: RequestEvidence | None = None
    bytes_compared: int = 0
    layers: set[str] = field(default_factory=set)
    """These layers were compared."""
    parts: list[Part] = field(default_factory=list)
    """These parts are at fault."""
    unequal: list[Pairing] = field(default_factory=list)
    null: NullEntry | None = None


class OwedDigests:
    """Collects the digests that one engine owes for a comparison."""

    def __init__(self, leg: Leg, capture: HeldCapture, slices: list[Slice]) -> None:
        self.leg = leg
        self._ranks = [capture.origins[index][1] for index, _ in slices]
        self.slices: dict[int, list[tuple[int, Span]]] = defaultdict(list)
        for index, span in slices:
            local_index, rank = capture.origins[index]
            self.slices[rank].append((local_index, span))
        self.answers: dict[int, list[Digest] | None] = {}

    @property
    def is_answered(self) -> bool:
        return len(self.answers) == len(self.leg.ranks)

    def digests(self) -> list[Digest] | None:
        by_rank = {rank: self.answers[rank] or [] for rank in self.slices}
        if any(len(by_rank[rank]) != len(asked) for rank, asked in self.slices.items()):
            return None
        streams = {rank: iter(digests) for rank, digests in by_rank.items()}
        return [next(streams[rank]) for rank in self._ranks]


class DigestComparison:
    """Compares what D loaded: attention from its own prefix hit onward, and all recurrent state."""

    def __init__(
        self,
        match: MatchedLegs,
        evidence: RequestEvidence,
        prefilled: HeldCapture,
        resumed: HeldCapture,
    ) -> None:
        assert match.prefill is not None
        self.match, self._evidence = match, evidence
        self._in_step = prefilled.tokens == resumed.tokens
        scope = Scope(tokens=(evidence.local_hit, resumed.tokens))
        self._plan = plan = Pairings(prefilled.shards, resumed.shards, scope)
        self.sides = (
            OwedDigests(match.prefill, prefilled, plan.expected_slices),
            OwedDigests(match.decode, resumed, plan.actual_slices),
        )

    def conclude(self) -> SampleOutcome:
        """Call once both sides are answered."""
        outcome = SampleOutcome(match=self.match, status="pass", evidence=self._evidence)
        expected, actual = (side.digests() for side in self.sides)
        if expected is None or actual is None:
            return replace(outcome, status="skipped", reason="lost")
        if len({digest.algorithm for digest in (*expected, *actual)}) > 1:
            reason = "P and D hash in two ways, since only one of them has xxhash installed"
            return replace(outcome, status="blind", reason=reason)
        plan = self._plan
        plan.compare(expected, actual)
        # P's recurrent state is that of its last token, and says nothing about any other.
        astray = [p for p in plan.pairings if p.shard.part.is_recurrent and not self._in_step]
        compared = [p for p in plan.pairings if self._in_step or not p.shard.part.is_recurrent]
        outcome.bytes_compared = sum(map(_bytes, compared))
        outcome.layers = {pairing.shard.part.layer for pairing in compared}
        outcome.unequal = [pairing for pairing in compared if pairing.unequal]
        holds_final_state = not any(pairing.unequal for pairing in astray)
        faults: dict[Code, list[Part]] = {
            "kv-scales-differ": plan.rescaled,
            "transfer-mismatch": [pairing.shard.part for pairing in outcome.unequal],
            "state-step-count": [p.shard.part for p in astray if holds_final_state],
            # NaN is equal to itself byte for byte.
            "state-not-finite": plan.non_finite,
        }
        for code, parts in faults.items():
            if parts:
                return replace(outcome, status="fail", code=code, parts=parts)
        if self._evidence.bypassed and not self.match.is_sibling:
            return replace(outcome, status="fail", code="transfer-bypassed")
        if astray:
            reason = "D resumed at another token than P ended on, from another recurrent state"
            return replace(outcome, status="blind", reason=reason)
        if plan.uncovered:
            return replace(outcome, status="blind", reason=plan.uncovered[0])
        return (
            outcome
            if outcome.bytes_compared
            else replace(outcome, status="not-applicable", reason="nothing readable moved")
        )


def examine(
    match: MatchedLegs, largest_block: int, draft_tokens: int
) -> SampleOutcome | DigestComparison:
    """Returns what the traces alone decide, or else the comparison that is to be made."""
    decode, prefill = match.decode, match.prefill
    outcome = SampleOutcome(match=match, status="not-applicable")
    if decode.sample.stand != "ready":
        return unfinished(match)
    if not decode.ranks:
        return replace(outcome, status="skipped", reason="lost")
    trace = merged_trace(decode.place[1], decode.ranks)
    if trace.load and not trace.load.is_async:
        return replace(outcome, status="blind", reason="D loads during the forward pass")
    outcome.evidence = evidence = RequestEvidence(
        number=0,
        label="",
        prompt_tokens=trace.prompt_tokens,
        prefilled=prefill.ranks[0].prompt_tokens if prefill and prefill.ranks else 0,
        largest_block=largest_block,
    )
    if prefill and prefill.sample.declined and draft_tokens:
        # D keeps a draft's lookahead for itself, and P's state of one padded token is spoilt.
        evidence.prefill_padded = trace.prompt_tokens <= draft_tokens + 2
    note_load(evidence, Run("decode", trace))
    if evidence.load_failure and match.prefill_was_aborted:
        return replace(outcome, status="skipped", reason="aborted-on-p")
    if evidence.load_failure:
        return replace(outcome, status="fail", code="load-failed")
    if not evidence.moved:
        return _without_a_load(outcome, evidence)
    if match.basis in _MIX_UPS:
        return replace(outcome, status="blind", reason=_MIX_UPS[match.basis])
    if prefill is None or match.basis == "ambiguous":
        return replace(outcome, status="skipped", reason=match.basis)
    if any(rank.over_budget for rank in (*prefill.ranks, *decode.ranks)):
        return replace(outcome, status="skipped", reason="over-budget")
    if not prefill.ranks or not all(rank.captures for rank in (*prefill.ranks, *decode.ranks)):
        return replace(outcome, status="skipped", reason="lost")
    captures = HeldCapture("prefilled", prefill.ranks), HeldCapture("resumed", decode.ranks)
    for side, capture in zip("PD", captures, strict=True):
        if nulls := [NullEntry(side, s.part, at) for s in capture.shards for at in s.null_spans()]:
            outcome.parts, outcome.null = [null.part for null in nulls], nulls[0]
            return replace(outcome, status="fail", code="live-entry-null")
    return DigestComparison(match, evidence, *captures)


def unfinished(match: MatchedLegs) -> SampleOutcome:
    """Judges a request that was aborted before D began it, or that the watch cannot wait for."""
    decode, prefill = match.decode, match.prefill
    waited = decode.changed_at - decode.seen_at
    if prefill:
        is_done = prefill.sample.stand == "ready"
        waited = min(waited, decode.changed_at - prefill.changed_at) if is_done else 0
    is_ours = prefill or match.basis in _MIX_UPS
    if is_ours and min(waited, decode.sample.loading_seconds) >= STALL_SECONDS:
        reason = f"D's load had not ended after {STALL_SECONDS:g} s or more, and may have hung"
        return SampleOutcome(match=match, status="blind", reason=reason)
    if decode.sample.stand != "abandoned":
        return SampleOutcome(match=match, status="skipped", reason="unfinished")
    if waited >= QUICK_ABORT_SECONDS:
        return SampleOutcome(match=match, status="skipped", reason="given-up")
    return SampleOutcome(match=match, status="not-applicable", reason="given up before D began")


def _without_a_load(outcome: SampleOutcome, evidence: RequestEvidence) -> SampleOutcome:
    match = outcome.match
    if not match.decode.sample.may_load:
        return replace(outcome, reason="asked for the prompt's logprobs")
    if match.is_sibling:
        return replace(outcome, reason="a further answer to one prompt")
    refused = match.prefill and match.prefill.sample.declined and match.prefill.sample.may_load
    if evidence.bypassed and match.basis == "prompt" and not refused:
        # A request that was cancelled after P leaves a leg for any D that has its prompt.
        return replace(outcome, status="skipped", reason=MAYBE_BYPASSED)
    if evidence.bypassed:
        return replace(outcome, status="fail", code="transfer-bypassed")
    if max(evidence.local_hit, evidence.reported_hit) >= evidence.prompt_tokens - 1:
        return replace(outcome, reason="D had the prompt cached")
    # Without P's leg, nobody knows whether there was state that D ignored.
    if match.prefill is None and match.decode.sample.links:
        reason = match.basis if match.basis in SKIPS else "nothing"
        return replace(outcome, status="skipped", reason=reason)
    if match.prefill and match.prefill.sample.stand != "abandoned" and not match.prefill.ranks:
        return replace(outcome, status="skipped", reason="lost")
    return replace(outcome, reason="P handed over nothing that D lacked")


def _bytes(pairing: Pairing) -> int:
    part, (start, stop) = pairing.shard.part, pairing.span
    return int(part.heads * (stop - start) * part.lanes * DTYPES[part.dtype].itemsize)
