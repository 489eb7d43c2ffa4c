"""Adds up a watch, in memory that is bounded however long it runs."""

import math
from collections import Counter, defaultdict
from typing import Any

from hybridkv_checks.compare.coverage import Coverage
from hybridkv_checks.compare.findings import FindingGroup
from hybridkv_checks.compare.judge import RequestFault, statuses
from hybridkv_checks.compare.ledger import tallied_check
from hybridkv_checks.live.findings import RouteFault
from hybridkv_checks.live.judge import MAYBE_BYPASSED, SKIPS, STILL_ANSWERING, SampleOutcome
from hybridkv_checks.live.matching import Leg, MatchedLegs, Place
from hybridkv_checks.report.builder import ReportBuilder
from hybridkv_checks.report.catalogue import Level
from hybridkv_checks.report.evidence import Evidence
from hybridkv_checks.report.records import Finding, Report
from hybridkv_checks.wording import counted, listed

_CONFIDENCE = 0.95
_MOST_PROMPTS = 1_000_000
_MOST_REASONS = 20
_FEWEST_SUSPECTS = 5
_CHECKS = ("moved", "transfer", "kept")
_NOT_COVERED = (
    "A watch sends nothing, so it has no reference: it does not check that state or answers are "
    "computed rightly, or that a cache hit is right."
)


class SampleLedger:
    def __init__(self) -> None:
        self.remarks: list[Finding] = []
        """These findings come from the run itself, as when an engine is lost."""
        self.coverage = Coverage.of([])
        self.places: dict[Place, str] = {}
        """This gives each replica of each engine its name in the report."""
        self.lapsed: set[str] = set()
        """These are the engines whose lease ran out during the watch."""
        self.traffic: Counter[str] = Counter()
        self.passed_over: Counter[str] = Counter()
        """This counts, by role, the chosen requests that an engine had no room for."""
        self.statuses: Counter[str] = Counter()
        self._reasons: dict[str, Counter[str]] = defaultdict(Counter)
        self._routes: dict[str, Counter[str]] = defaultdict(Counter)
        self._causes: dict[tuple[str, str], RouteFault] = {}
        self._suspects: dict[str, RouteFault] = {}
        """This holds, by route, the bypasses that only a prompt speaks for."""
        self._tallies: dict[str, Counter[str]] = {name: Counter() for name in _CHECKS}
        self._reached: set[Place] = set()
        self._layers: set[str] = set()
        self._prompts: set[int] = set()
        self._bytes = self._bytes_kept = self._longest = 0

    @property
    def judged(self) -> int:
        return self.statuses["pass"] + self.statuses["fail"]

    @property
    def unchecked(self) -> int:
        return self.statuses["skipped"] + self.statuses["blind"]

    @property
    def has_failed(self) -> bool:
        return bool(self._causes or self._bypassed_routes())

    def add(self, outcome: SampleOutcome) -> None:
        match, status, evidence = outcome.match, outcome.status, outcome.evidence
        self.statuses[status] += 1
        reasons = self._reasons[status]
        if outcome.reason in reasons or len(reasons) < _MOST_REASONS:
            reasons[outcome.reason] += 1
        if status not in ("pass", "fail") and outcome.reason != MAYBE_BYPASSED:
            return
        assert evidence is not None
        source = self.places[match.prefill.place] if match.prefill else "an unsampled P"
        route = f"{source} to {self.places[match.decode.place]}"
        if outcome.reason == MAYBE_BYPASSED:
            fault = RequestFault("transfer-bypassed", evidence, [])
            suspect = self._suspects.setdefault(
                route, RouteFault(FindingGroup(fault), route, match)
            )
            suspect.group.add(fault)
            return
        self._routes[route][status] += 1
        self._reached |= {leg.place for leg in (match.prefill, match.decode) if leg}
        made = statuses(evidence)
        if evidence.null_entries or evidence.holds_final_state:
            made["transfer"] = "fail"
        if outcome.fault and outcome.fault.breach and not evidence.moved:
            made["moved"] = "not-applicable"  # D may have had its reasons to load nothing.
        for name, tally in self._tallies.items():
            if made[name] in ("pass", "fail"):
                tally[made[name]] += 1
        if evidence.transfer:
            self._bytes += evidence.transfer.diff.bytes_compared
            self._layers |= {part.layer for part in evidence.transfer.diff.compared}
        self._bytes_kept += evidence.kept.bytes_compared if evidence.kept else 0
        if outcome.fault:
            self._note_fault(outcome.fault, route, match)
            return
        self._longest = max(self._longest, evidence.prompt_tokens)
        if len(self._prompts) < _MOST_PROMPTS:
            self._prompts.add(hash(match.decode.sample.prompt))

    def add_untaken(self, prefill: Leg, fault: RequestFault) -> None:
        """Notes a fault of P in a request that no sampled D came for."""
        route = f"{self.places[prefill.place]} to an unsampled D"
        self.statuses["fail"] += 1
        self._routes[route]["fail"] += 1
        self._tallies["kept"]["fail"] += 1
        self._note_fault(fault, route, prefill)

    def _note_fault(self, fault: RequestFault, route: str, legs: MatchedLegs | Leg) -> None:
        first = RouteFault(FindingGroup(fault), route, legs)
        self._causes.setdefault((fault.code, route), first).group.add(fault)

    def report(self, environment: dict[str, Any], settings: Evidence) -> Report:
        passes, prompts = self.statuses["pass"], len(self._prompts)
        findings = [
            cause.finding(self._routes[route].total()) for (_, route), cause in self._causes.items()
        ]
        bypassed = self._bypassed_routes()
        findings += [
            cause.finding(cause.group.requests + self._judged_on(cause.route)) for cause in bypassed
        ]
        findings += [*self.remarks, *self.coverage.gaps(), *self._blind_spots()]
        # Long answers are always in flight at the end, so they say nothing of the watch's reach.
        answering = self._reasons["skipped"][STILL_ANSWERING]
        skipped = self.statuses["skipped"] - answering
        # A sum would be too high: a request that one engine lost can be counted at the other too.
        lost = max(skipped, self.traffic["untaken"], *self.passed_over.values())
        if missed := self._missed("gap" if lost > self.judged or not self.judged else "warning"):
            findings.append(missed)
        if not self.judged and not any(finding.gap for finding in findings):
            message = (
                f"No transfer was sampled, so nothing was proved: P saw "
                f"{counted(self.traffic['prefill'], 'request')} to hand over, and D saw "
                f"{counted(self.traffic['decode'], 'request')}."
            )
            hint = "--watch sends no requests. Watch for longer, or sample a larger share."
            findings.append(Finding.of("nothing-compared", message, hint))
        # A prompt is sampled always or never, so its repeats say nothing about other prompts.
        one_in = rarest_fault_ruled_out(prompts) if prompts and not self.has_failed else None
        passed = f"State moved intact in {counted(passes, 'sampled request')}"
        if prompts < passes:
            passed += f" with {counted(prompts, 'distinct prompt')}"
        passed += f": the digests of {counted(self._bytes, 'byte')} agree. "
        if kept := self._tallies["kept"]["pass"]:
            passed += (
                f"Each later step found it as it was left, in the {kept:,} that took several. "
            )
        if one_in and one_in > 1:
            passed += (
                f"A fault in 1 of every {one_in:,} requests would have shown, at 95% confidence."
            )
        else:
            passed += "That is too few prompts to rule out a fault that comes and goes."
        if lost:
            passed += f" It says nothing of {lost:,} more that could not be compared."
        if answering:
            passed += f" It leaves out {answering:,} whose answers outlasted the watch."
        passed += f" {_NOT_COVERED}"
        evidence: Evidence = {
            "watch": True,
            "requests": self.judged,
            "requests_seen": {role: self.traffic[role] for role in ("prefill", "decode")},
            "distinct_prompts": prompts,
            "longest_prompt": self._longest,
            "bytes_compared": self._bytes + self._bytes_kept,
            "rules_out_one_in": one_in,
            "by_route": {route: dict(counts) for route, counts in sorted(self._routes.items())},
            "not_applicable": dict(self._reasons["not-applicable"]),
            "not_compared": dict(self._reasons["skipped"] + self._reasons["blind"]),
            "not_taken": self.traffic["untaken"],
            "passed_over": self.passed_over.total(),
            "layers": self.coverage.kinds,
            **settings,
        }
        tallies = {name: tally.copy() for name, tally in self._tallies.items()}
        tallies["moved"]["fail"] += sum(cause.group.requests for cause in bypassed)
        if not tallies["kept"]:
            tallies["kept"]["not-applicable"] = passes
        checks = [tallied_check(name, tally) for name, tally in tallies.items()]
        builder = ReportBuilder([*findings, *self.coverage.warnings()], checks, evidence)
        return builder.conclude("verify-transfer", environment, passed=passed)

    def _judged_on(self, route: str) -> int:
        return self._routes.get(route, Counter()).total()

    def _bypassed_routes(self) -> list[RouteFault]:
        """Cancelled requests can explain a few suspects, but not most of a route's traffic."""
        return [
            cause
            for route, cause in self._suspects.items()
            if cause.group.requests >= max(_FEWEST_SUSPECTS, self._judged_on(route) + 1)
        ]

    def _blind_spots(self) -> list[Finding]:
        reasons = [
            f"Not checked in {counted(count, 'request')}: {reason}."
            for reason, count in self._reasons["blind"].items()
        ]
        if self.judged and (unreached := self.coverage.opaque.keys() - self._layers):
            reasons.append(f"No transfer held a whole block of {listed(sorted(unreached), 4)}.")
        gaps = [
            Finding.of("state-not-checked", first, details=reasons[1:]) for first in reasons[:1]
        ]
        if self.lapsed:
            message = f"The sampling lapsed for a time on {listed(sorted(self.lapsed))}."
            hint = "An engine, the network or this command stalled, or an engine was restarted."
            gaps.append(Finding.of("samples-not-compared", message, hint, level="gap"))
        idle = [name for place, name in self.places.items() if place not in self._reached]
        if self.judged and idle:
            message = f"No sampled transfer went through {listed(idle)}."
            hint = "Watch for longer, or leave out engines that get no traffic."
            gaps.append(Finding.of("replica-not-tried", message, hint))
        return gaps

    def _missed(self, level: Level) -> Finding | None:
        counts = {SKIPS[reason]: count for reason, count in self._reasons["skipped"].items()}
        counts["no D that was given came for what P handed over"] = self.traffic["untaken"]
        counts["an engine held too many samples already"] = max([0, *self.passed_over.values()])
        causes = [(count, why) for why, count in counts.items() if count]
        if not causes:
            return None
        (most, why), *others = sorted(causes, reverse=True)
        return Finding.of(
            "samples-not-compared",
            f"Of {counted(most, 'sampled request')} there is no verdict: {why}.",
            "Give every engine that serves this traffic, and watch for longer than its answers "
            "take. For long prompts or a high rate, raise --memory-budget or sample a smaller "
            "share.",
            level=level,
            details=[f"In {count:,}, {why}." for count, why in others],
        )


def rarest_fault_ruled_out(clean_requests: int) -> int:
    """Returns the largest N for which a fault in 1 request of N would very likely have shown."""
    return math.floor(1 / (1 - (1 - _CONFIDENCE) ** (1 / clean_requests)))
