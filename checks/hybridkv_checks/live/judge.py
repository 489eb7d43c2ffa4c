"""Judges one sampled request, from its traces and then from its digests. It needs no engine."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch

from hybridkv.client.probe import HeldCapture, Trace, merged_trace
from hybridkv.probe.capture.watch import Stage
from hybridkv.state.address import Span
from hybridkv.state.pairing import Pairings
from hybridkv.state.snapshot import Digest, Slice
from hybridkv_checks.compare.delivery import compare_transfer, note_load, transfer_scope
from hybridkv_checks.compare.differences import null_entries
from hybridkv_checks.compare.evidence import RequestEvidence
from hybridkv_checks.compare.judge import RequestFault, blind_spots, first_fault
from hybridkv_checks.live.matching import Leg, MatchedLegs
from hybridkv_checks.scenario.engines import Run

QUICK_ABORT_SECONDS = 3.0
STALL_SECONDS = 10.0
"""Both count from when P was done, since a D that is sent its leg early waits for P."""

MAYBE_BYPASSED = "maybe-bypassed"
STILL_ANSWERING = "still-answering"
SKIPS = {
    "nothing": "P's leg was not sampled: it came before the watch, or from an engine not given",
    "ambiguous": "several of P's legs could be meant",
    "over-budget": "the captures did not fit the memory budget",
    "unfinished": "the watch ended first",
    STILL_ANSWERING: "the watch ended before its answer did, with all its state right so far",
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
    """This is a key of `SKIPS`, or words. A failure has a `fault` instead."""
    evidence: RequestEvidence | None = None
    fault: RequestFault | None = None


class DigestsOnly(HeldCapture):
    """A snapshot of a user's state. Its digests are asked for in one poll, and come in another."""

    def __init__(self, stage: Stage, leg: Leg) -> None:
        super().__init__(stage, leg.ranks, leg.tp)
        self.leg = leg
        self.answers: dict[int, list[Digest] | None] = {}
        self._asked: dict[int, list[Slice]] = defaultdict(list)

    def ask_for(self, slices: Sequence[Slice]) -> None:
        for index, span in slices:
            self._asked[self.origins[index][1]].append((index, span))

    @property
    def job_slices(self) -> dict[int, list[tuple[int, Span]]]:
        """These are the slices that were asked for, as each rank numbers its shards."""
        return {
            rank: [(self.origins[index][0], span) for index, span in asked]
            for rank, asked in self._asked.items()
        }

    @property
    def is_answered(self) -> bool:
        return len(self.answers) == len(self.leg.ranks)

    @property
    def is_lost(self) -> bool:
        return any(len(self.answers[r] or ()) != len(asked) for r, asked in self._asked.items())

    def digests(self, slices: Sequence[Slice], finite: bool = False) -> list[Digest]:
        known: dict[Slice, Digest] = {}
        for rank, asked in self._asked.items():
            known.update(zip(asked, self.answers[rank] or (), strict=True))
        return [known[piece] for piece in slices]

    def values(self, indices: Sequence[int]) -> Iterator[torch.Tensor]:
        raise AssertionError("the values of a user's state do not leave the engine")


class PendingTransfer:
    """Waits for the digests that the transfer comparison needs."""

    def __init__(
        self, outcome: SampleOutcome, prefilled: DigestsOnly, resumed: DigestsOnly
    ) -> None:
        assert outcome.evidence is not None
        self.match, self._outcome, self._evidence = outcome.match, outcome, outcome.evidence
        self.sides = prefilled, resumed
        scope = transfer_scope(self._evidence, resumed.tokens)
        plan = Pairings(prefilled.shards, resumed.shards, scope)
        prefilled.ask_for(plan.expected_slices)
        resumed.ask_for(plan.actual_slices)

    def conclude(self) -> SampleOutcome:
        """Call once both sides are answered."""
        outcome, evidence, (prefilled, resumed) = self._outcome, self._evidence, self.sides
        if prefilled.is_lost or resumed.is_lost:
            return replace(outcome, status="skipped", reason="lost")
        decode = Run("decode", Trace(snapshots={"resumed": resumed}))
        compare_transfer(evidence, prefilled, decode, fetch_values=False)
        if self.match.is_sibling and evidence.bypassed:
            # P owed this answer nothing, since its state went to the first.
            evidence.prefilled = evidence.first_query or 0
        if first_fault(evidence):
            return _failed(outcome, evidence)
        if blind := blind_spots(evidence):
            return replace(outcome, status="blind", reason=blind[0].removeprefix("transfer: "))
        if evidence.transfer and evidence.transfer.diff.bytes_compared:
            return replace(outcome, status="pass")
        return replace(outcome, reason="nothing readable moved")


def examine(
    match: MatchedLegs, largest_block: int, draft_tokens: int, other_weights: list[str]
) -> SampleOutcome | PendingTransfer:
    """Returns what the traces alone decide, or else the comparison that is to be made.

    `other_weights` are the parameters that differ between the two legs' engines.
    """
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
        return _failed(outcome, evidence)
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
    evidence.other_weights = other_weights
    prefilled, resumed = DigestsOnly("prefilled", prefill), DigestsOnly("resumed", decode)
    evidence.null_entries = null_entries("P", prefilled) + null_entries("D", resumed)
    if evidence.null_entries:
        return _failed(outcome, evidence)
    return PendingTransfer(outcome, prefilled, resumed)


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
        return _failed(outcome, evidence)
    if max(evidence.local_hit, evidence.reported_hit) >= evidence.prompt_tokens - 1:
        return replace(outcome, reason="D had the prompt cached")
    # Without P's leg, nobody knows whether there was state that D ignored.
    if match.prefill is None and match.decode.sample.links:
        reason = match.basis if match.basis in SKIPS else "nothing"
        return replace(outcome, status="skipped", reason=reason)
    if match.prefill and match.prefill.sample.stand != "abandoned" and not match.prefill.ranks:
        return replace(outcome, status="skipped", reason="lost")
    return replace(outcome, reason="P handed over nothing that D lacked")


def _failed(outcome: SampleOutcome, evidence: RequestEvidence) -> SampleOutcome:
    return replace(outcome, status="fail", fault=first_fault(evidence))
