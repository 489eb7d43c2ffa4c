"""Judges requests that someone else sends through a router, while the pair is busy."""

import secrets
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec

from hybridkv.client.engine import RequestFailed
from hybridkv.client.probe import ProbeClient, Trace
from hybridkv.errors import EngineError, UsageError
from hybridkv.launch import Deployment
from hybridkv.probe.capture.watch import Watch
from hybridkv.roles import ENGINE_ROLES
from hybridkv_checks.compare.coverage import Coverage
from hybridkv_checks.compare.delivery import compare_transfer, note_load
from hybridkv_checks.compare.differences import null_entries
from hybridkv_checks.compare.evidence import RequestEvidence
from hybridkv_checks.compare.findings import FindingGroup
from hybridkv_checks.compare.judge import blind_spots, first_fault, statuses
from hybridkv_checks.report.records import Finding, Status
from hybridkv_checks.scenario.engines import (
    Probes,
    Run,
    budget_share,
    edges_of,
    may_have_padded,
    refusal,
)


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
    """This is the transfer comparison.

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
    """Makes the `moved` and `transfer` comparisons alone. Safe to use from several threads.

    Build it before the first request: that installs the probe's hooks. No outcome repeats what
    `coverage` says of the engines as a whole.
    """

    def __init__(self, engines: Deployment | Probes, memory_budget: int) -> None:
        self._pool = engines if isinstance(engines, Probes) else Probes(engines)
        self._memory_budget = memory_budget
        deployment = self._pool.deployment
        self._sides = [[self._pool[name] for name in deployment.names(r)] for r in ENGINE_ROLES]
        if not all(self._sides):
            raise UsageError("One engine alone has no transfer to verify.")
        self._probes = [probe for side in self._sides for probe in side]
        self.edges = edges_of(self._probes)
        self.coverage = Coverage.of([rank for probe in self._probes for rank in probe.ranks])

    def close(self) -> None:
        self._pool.close()

    def budget_share(self, tokens: int) -> float:
        return budget_share(self._probes, self._memory_budget, tokens)

    def watch(self, *, capture: bool) -> Audited:
        """Without `capture` the request is only counted: no state is copied or poisoned."""
        watch = Watch(
            tag=secrets.token_hex(8),
            stages=("arrived", "resumed") if capture else (),
            first_leg_stages=("prefilled",) if capture else (),
            memory_budget=self._memory_budget // max(len(probe.ranks) for probe in self._probes),
        )
        return Audited(watch.tag, capture, self._probes[0].arguments(watch))

    def judge(
        self, audited: Audited, number: int, label: str, failure: RequestFailed | None = None
    ) -> AuditOutcome:
        """Does what `examine` does, for a caller that keeps no ledger."""
        seen = self.examine(audited, number, label, failure)
        outcome = AuditOutcome() if seen is None else _outcome(seen)
        if seen and outcome.finding and len(self._probes) > 2:
            outcome.finding.where["route"] = list(seen.engines)
            outcome.finding.details.append("It went from {} to {}.".format(*seen.engines))
        return outcome

    def examine(
        self, audited: Audited, number: int, label: str, failure: RequestFailed | None = None
    ) -> Seen | None:
        """Call once for each watch, after the reply or the failure. Releases what was held.

        Raises `EngineError` if an engine is lost.
        """
        holders: list[ProbeClient] = []

        def find(side: list[ProbeClient]) -> list[tuple[ProbeClient, Trace]]:
            found = []
            for probe in side:
                holders.append(probe)
                trace = probe.trace(audited.tag, release=not audited.captured, partial=True)
                if trace.request_id:
                    found.append((probe, trace))
                if not (audited.captured and trace.request_id):
                    holders.pop()
            return found

        try:
            sides = [find(side) for side in self._sides]
            # After a router's retry, nothing tells which try of P gave D its state.
            if any(len(found) != 1 or found[0][1].repeated for found in sides):
                return None
            (p, prefill), (d, decode) = (found[0] for found in sides)
            # A request that was given up during a sound load is no fault of the connector.
            if not prefill.steps or not (decode.steps or decode.load_failed):
                return None
            run = Run("decode", decode, None, failure, refusal(d, decode, decode.request_id))
            evidence = RequestEvidence(
                number=number,
                label=label,
                prompt_tokens=decode.prompt_tokens,
                prefilled=prefill.steps[-1].stop,
                largest_block=max(self.edges.block_sizes),
                prefill_padded=may_have_padded(p, prefill),
            )
            if len(p.replicas) > 1 or len(d.replicas) > 1:
                evidence.replicas = prefill.replica, decode.replica
            note_load(evidence, run)
            dropped = prefill.over_budget or decode.over_budget
            if audited.captured and decode.steps and not dropped:
                _compare(evidence, prefill, run)
            return Seen((p.engine.name, d.engine.name), evidence, self.coverage, dropped)
        finally:
            for probe in holders:
                with suppress(EngineError):  # A dead engine holds nothing.
                    probe.release([audited.tag])


def _compare(evidence: RequestEvidence, prefill: Trace, decode: Run) -> None:
    prefilled = Run("prefill", prefill).snapshot("prefilled")
    evidence.null_entries = null_entries("P", prefilled)
    evidence.null_entries += null_entries("D", decode.snapshot("resumed"))
    if evidence.moved:
        compare_transfer(evidence, prefilled, decode)


def _outcome(seen: Seen) -> AuditOutcome:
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
    if fault := first_fault(evidence):
        cause = FindingGroup(fault)
        cause.add(fault)
        outcome.finding = cause.finding(
            all_requests=None,
            failed_loads=bool(evidence.load_failure),
            compared_all=not outcome.blind and evidence.holds_final_state is None,
        )
        if fault.code not in ("load-failed", "transfer-bypassed"):
            outcome.state = "fail"
    return outcome
