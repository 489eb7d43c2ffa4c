"""Follows requests through the probes, and judges what needs no reference, however busy."""

import secrets
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import msgspec

from hybridkv.client.engine import RequestFailed
from hybridkv.client.probe import ProbeClient, Trace
from hybridkv.compat.known_bugs import Match
from hybridkv.errors import EngineError, UsageError
from hybridkv.launch import Deployment
from hybridkv.probe.caches.calls import CacheOrders
from hybridkv.probe.capture.watch import Arrival, Stage, Watch
from hybridkv.roles import ENGINE_ROLES
from hybridkv_checks.compare.coverage import Coverage
from hybridkv_checks.compare.delivery import Save, compare_transfer, note_load
from hybridkv_checks.compare.differences import null_entries
from hybridkv_checks.compare.evidence import ALONE, RequestEvidence
from hybridkv_checks.compare.findings import FindingGroup
from hybridkv_checks.compare.history import Leg, judge_kept
from hybridkv_checks.compare.judge import RequestFault, blind_spots, statuses
from hybridkv_checks.compare.known_bugs import explained_fault, known_bug
from hybridkv_checks.compare.paths import possible_paths
from hybridkv_checks.compare.weights import differing_weights
from hybridkv_checks.report.records import Finding, Status
from hybridkv_checks.scenario.budget import capture_bytes
from hybridkv_checks.scenario.engines import Probes, Run, edges_of, refusal
from hybridkv_checks.scenario.plans import read_pair_facts


@dataclass(frozen=True)
class Audited:
    """Describes one request with one prompt.

    Merge `fields` into its body, which both engines get.
    """

    tag: str
    captured: bool
    fields: dict[str, Any]


class AuditOutcome(msgspec.Struct, kw_only=True, omit_defaults=True):
    """Both statuses stay "not-checked" if the probe did not see the request through."""

    moved: Status = "not-checked"
    state: Status = "not-checked"
    """This is the transfer comparison, and `kept`.

    A request that moved and was only counted is "not-checked".
    """
    bytes_compared: int = 0
    finding: Finding | None = None
    blind: list[str] = []
    """This says why state that was to be compared was not."""
    load_failure: str | None = None
    route: tuple[str, str] | None = None


@dataclass(frozen=True)
class Seen:
    """Describes a request that the probes followed through a prefill and a decode engine."""

    engines: tuple[str, str]
    evidence: RequestEvidence
    coverage: Coverage
    over_budget: bool


class TransferAudit:
    """Makes the comparisons `moved`, `transfer` and `kept`. Safe to use from several threads.

    Build it before the first request: that installs the probe's hooks. No outcome repeats what
    `coverage` says of the engines as a whole.
    """

    def __init__(
        self, engines: Deployment | Probes, memory_budget: int, route: Sequence[str] = ()
    ) -> None:
        """Requests may take any route, unless one is given."""
        self._pool = engines if isinstance(engines, Probes) else Probes(engines)
        self.memory_budget = memory_budget
        names = [[name] for name in route] or map(self._pool.deployment.names, ENGINE_ROLES)
        self._sides = [[self._pool[name] for name in side] for side in names]
        if not all(self._sides):
            raise UsageError("One engine alone has no transfer to verify.")
        self.is_alone = len(route) == 2 and route[0] == route[1]
        """One engine has both roles, and nothing is transferred."""
        self._probes = [probe for side in self._sides for probe in side]
        self.ranks = [probe.ranks for probe in self._probes]
        self.edges = edges_of(self._probes)
        self.coverage = Coverage.of([rank for ranks in self.ranks for rank in ranks])
        self.possible_paths = possible_paths(self._probes[0].model, self._probes[-1].model)
        self._weights = {p.engine.name: p.weights for p in self._probes if not self.is_alone}
        self._pair_facts = cache(partial(read_pair_facts, self._pool.deployment))

    def close(self) -> None:
        self._pool.close()

    def budget_share(self, tokens: int) -> float:
        """At most this much of the memory budget goes to one capture of so many tokens."""
        return capture_bytes(self.ranks, tokens) / self.memory_budget

    def watch(
        self,
        *,
        capture: bool,
        tag: str = "",
        history: bool = False,
        finished: bool = False,
        preempt_at: int = 0,
        arrival: Arrival | None = None,
        cache: CacheOrders | None = None,
    ) -> Audited:
        """Without `capture` no state is copied or poisoned. With it, `history` is implied."""
        stages: list[Stage] = ["arrived", "resumed"] if capture else []
        if finished:
            stages += ["stepped", "finished"] if capture else ["finished"]
        watch = Watch(
            tag=tag or secrets.token_hex(8),
            stages=tuple(stages),
            first_leg_stages=("prefilled",) if capture else (),
            history=history or capture,
            preempt_at=preempt_at,
            # Each replica would wait for the requests that went to the others.
            arrival=None if any(len(probe.replicas) > 1 for probe in self._probes) else arrival,
            cache=cache,
            memory_budget=self.memory_budget // max(map(len, self.ranks)),
        )
        return Audited(watch.tag, capture, self._probes[0].arguments(watch))

    def find(self, tag: str) -> tuple[Leg, Leg] | None:
        """Returns None unless the request ran on exactly one engine of each role."""
        sides = [
            [
                leg
                for leg in (_leg(probe, tag, partial=True) for probe in side)
                if leg.trace.request_id
            ]
            for side in self._sides
        ]
        # After a router's retry, nothing tells which try of P gave D its state.
        if any(len(found) != 1 or found[0].trace.repeated for found in sides):
            return None
        (prefill,), (decode,) = sides
        # A request that was given up during a sound load is no fault of the connector.
        if not prefill.trace.steps or not (decode.trace.steps or decode.trace.load_failed):
            return None
        return prefill, decode

    def on_the_one_route(self, tag: str) -> tuple[Leg, Leg]:
        """Raises `EngineError` if the captures did not fit the budget."""
        (prefill,), (decode,) = self._sides
        if self.is_alone:
            leg = replace(_leg(decode, tag, partial=False), role=ALONE)
            return leg, leg
        return _leg(prefill, tag, partial=False), _leg(decode, tag, partial=False)

    def release(self, tags: list[str]) -> None:
        for probe in self._probes:
            with suppress(EngineError):  # A dead engine holds nothing.
                probe.release(tags)

    def evidence(
        self,
        legs: tuple[Leg, Leg],
        number: int,
        label: str,
        failure: RequestFailed | None,
        *,
        captured: bool,
        save: Save = lambda *_: None,
    ) -> RequestEvidence:
        prefill, decode = legs
        if self.is_alone:
            return _alone(decode, number, label, failure)
        p, d = self._pool[prefill.engine], self._pool[decode.engine]
        weights = (self._weights[leg.engine][leg.trace.replica] for leg in legs)
        evidence = RequestEvidence(
            number=number,
            label=label,
            # The worker of a D whose load has failed may never have heard of the request.
            prompt_tokens=decode.trace.prompt_tokens or prefill.trace.prompt_tokens,
            prefilled=prefill.trace.steps[-1].stop,
            largest_block=max(self.edges.block_sizes),
            prefill_padded=_was_padded(prefill),
            decode_padded=_was_padded(decode),
            short_start=any(map(_started_short, legs)),
            hit_on_prefill=prefill.trace.first_query or 0,
            other_weights=differing_weights(p.model, d.model, *weights),
        )
        if len(p.replicas) > 1 or len(d.replicas) > 1:
            evidence.replicas = prefill.trace.replica, decode.trace.replica
        request_id = decode.trace.request_id or prefill.trace.request_id.rpartition("-")[0]
        run = Run("decode", decode.trace, failure, refusal(d, decode.trace, request_id))
        note_load(evidence, run)
        if captured and not (prefill.trace.over_budget or decode.trace.over_budget):
            _compare(evidence, prefill.trace, run, save)
        return evidence

    def judge(
        self,
        audited: Audited,
        number: int,
        label: str,
        failure: RequestFailed | None = None,
        allowed: Collection[str] = (),
    ) -> AuditOutcome:
        """Does what `examine` does, for a caller that keeps no ledger."""
        if (seen := self.examine(audited, number, label, failure)) is None:
            return AuditOutcome()
        fault, bug = explained_fault(
            seen.evidence, lambda one: known_bug(one, self._pair_facts(seen.engines)), allowed
        )
        outcome = _outcome(seen, fault, bug, allowed)
        if outcome.finding and len(self._probes) > 2:
            outcome.finding.where["route"] = list(seen.engines)
            outcome.finding.details.append("It went from {} to {}.".format(*seen.engines))
        return outcome

    def examine(
        self, audited: Audited, number: int, label: str, failure: RequestFailed | None = None
    ) -> Seen | None:
        """Call once for each watch, after the reply or the failure. Releases what was held.

        Raises `EngineError` if an engine is lost.
        """
        try:
            if (legs := self.find(audited.tag)) is None:
                return None
            evidence = self.evidence(legs, number, label, failure, captured=audited.captured)
            if audited.captured:
                evidence.kept = judge_kept(legs)
            dropped = any(leg.trace.over_budget for leg in legs)
            return Seen((legs[0].engine, legs[1].engine), evidence, self.coverage, dropped)
        finally:
            self.release([audited.tag])


def _leg(probe: ProbeClient, tag: str, *, partial: bool) -> Leg:
    engine = probe.engine
    return Leg(engine.name, engine.endpoint.role, probe.ranks, probe.trace(tag, partial=partial))


def _alone(leg: Leg, number: int, label: str, failure: RequestFailed | None) -> RequestEvidence:
    trace = leg.trace
    evidence = RequestEvidence(
        number=number,
        label=label,
        prompt_tokens=trace.prompt_tokens,
        prefilled=0,
        first_query=trace.first_query,
        local_hit=trace.first_query or 0,
        offloaded=leg.stints[0].admission.offloaded if leg.stints else 0,
        alone_on=leg.engine,
        decode_padded=_was_padded(leg),
        short_start=_started_short(leg),
    )
    if trace.load_failed or (failure and trace.load and not trace.steps):
        evidence.load_failure = failure.message if failure else "The offloader reported it."
    return evidence


def _started_short(leg: Leg) -> bool:
    firsts = [step for stint in leg.stints for step in stint.steps[:1]]
    return any((step.start, step.stop) == (0, 1) for step in firsts)


def _was_padded(leg: Leg) -> bool:
    """vLLM pads a lone token with drafts where it joins a batch that decodes."""
    if not leg.trace.steps or not leg.model.recurrent_bytes:
        return False
    if leg.stints:
        first = leg.stints[0].steps[0]
        return first.start == 0 and first.drafts > 0
    last = leg.trace.steps[-1]
    return bool(leg.ranks[0].engine.draft_tokens) and last.stop == 1 and not last.alone


def _compare(evidence: RequestEvidence, prefill: Trace, decode: Run, save: Save) -> None:
    prefilled = Run("prefill", prefill).snapshot("prefilled")
    save("prefill", prefilled)
    evidence.null_entries = null_entries("P", prefilled)
    if not decode.trace.steps:
        return
    if (resumed := decode.snapshot("resumed")).shards:
        save("decode", resumed)
    evidence.null_entries += null_entries("D", resumed)
    if evidence.moved:
        compare_transfer(evidence, prefilled, decode, save)


def _outcome(
    seen: Seen, fault: RequestFault | None, bug: Match | None, allowed: Collection[str]
) -> AuditOutcome:
    evidence, coverage, dropped = seen.evidence, seen.coverage, seen.over_budget
    status = statuses(evidence)
    outcome = AuditOutcome(
        moved=status["moved"],
        state=status["transfer"],
        bytes_compared=evidence.transfer.diff.bytes_compared if evidence.transfer else 0,
        blind=blind_spots(evidence),
        load_failure=evidence.load_failure,
        route=seen.engines,
    )
    if evidence.transfer and (unreached := coverage.unreached(evidence.transfer.diff)):
        outcome.blind.append(f"transfer: nothing of the opaque {min(unreached)} was compared")
    if dropped and evidence.moved:
        outcome.blind.append("transfer: the captures did not fit the memory budget")
    if outcome.blind and outcome.state == "pass":
        outcome.state = "not-checked"
    if fault:
        cause = FindingGroup(fault, bug)
        cause.add(fault)
        outcome.finding = cause.finding(
            all_requests=None,
            failed_loads=bool(evidence.load_failure),
            compared_all=not outcome.blind and evidence.holds_final_state is None,
            allowed=allowed,
        )
        if bug and bug.bug.name in allowed:
            # The request proves nothing either way.
            outcome.state, outcome.blind = "not-applicable", []
        elif fault.code not in ("load-failed", "transfer-bypassed"):
            outcome.state = "fail"
    return outcome
