"""Adds up a watch, in memory that is bounded however long it runs."""

import math
from collections import Counter, defaultdict
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

from hybridkv_checks.compare.coverage import Coverage
from hybridkv_checks.live.findings import SampledFindingGroup
from hybridkv_checks.live.judge import MAYBE_BYPASSED, SKIPS, SampleOutcome
from hybridkv_checks.live.matching import Place
from hybridkv_checks.report.builder import ReportBuilder
from hybridkv_checks.report.catalogue import Level
from hybridkv_checks.report.evidence import Evidence
from hybridkv_checks.report.records import Check, Finding, Report, Status
from hybridkv_checks.wording import counted, listed

_CONFIDENCE = 0.95
_MOST_PROMPTS = 1_000_000
_MOST_REASONS = 20
_FEWEST_SUSPECTS = 5
_NOT_MOVED = ("load-failed", "transfer-bypassed")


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
        self._causes: dict[tuple[str, str], SampledFindingGroup] = {}
        self._suspects: dict[str, SampledFindingGroup] = {}
        """This holds, by route, the bypasses that only a prompt speaks for."""
        self._reached: set[Place] = set()
        self._layers: set[str] = set()
        self._prompts: set[int] = set()
        self._bytes = self._longest = 0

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
        match, status = outcome.match, outcome.status
        self.statuses[status] += 1
        reason, reasons = outcome.code or outcome.reason, self._reasons[status]
        if reason in reasons or len(reasons) < _MOST_REASONS:
            reasons[reason] += 1
        if status not in ("pass", "fail") and outcome.reason != MAYBE_BYPASSED:
            return
        source = self.places[match.prefill.place] if match.prefill else "an unsampled P"
        route = f"{source} to {self.places[match.decode.place]}"
        now = datetime.now(UTC).isoformat(timespec="seconds")
        if outcome.reason == MAYBE_BYPASSED:
            first = replace(outcome, code="transfer-bypassed")
            self._suspects.setdefault(route, SampledFindingGroup(first, route, now)).add(outcome)
            return
        self._routes[route][status] += 1
        self._bytes += outcome.bytes_compared
        self._layers |= outcome.layers
        self._reached |= {leg.place for leg in (match.prefill, match.decode) if leg}
        if status == "fail":
            group = SampledFindingGroup(outcome, route, now)
            self._causes.setdefault((reason, route), group).add(outcome)
            return
        assert outcome.evidence is not None
        self._longest = max(self._longest, outcome.evidence.prompt_tokens)
        if len(self._prompts) < _MOST_PROMPTS:
            self._prompts.add(hash(match.decode.sample.prompt))

    def report(self, environment: dict[str, Any], settings: Evidence) -> Report:
        passes, prompts = self.statuses["pass"], len(self._prompts)
        findings = [
            cause.finding(self._routes[route].total()) for (_, route), cause in self._causes.items()
        ]
        bypassed = self._bypassed_routes()
        findings += [
            cause.finding(cause.count + self._judged_on(cause.route)) for cause in bypassed
        ]
        findings += [*self.remarks, *self.coverage.gaps(), *self._blind_spots()]
        # A sum would be too high: a request that one engine lost can be counted at the other too.
        lost = max(self.statuses["skipped"], self.traffic["untaken"], *self.passed_over.values())
        if missed := self._missed("gap" if lost > self.judged else "warning"):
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
        if one_in and one_in > 1:
            passed += (
                f"A fault in 1 of every {one_in:,} requests would have shown, at 95% confidence."
            )
        else:
            passed += "That is too few prompts to rule out a fault that comes and goes."
        if lost:
            passed += f" It says nothing of {lost:,} more that could not be compared."
        evidence: Evidence = {
            "watch": True,
            "requests": self.judged,
            "requests_seen": {role: self.traffic[role] for role in ("prefill", "decode")},
            "distinct_prompts": prompts,
            "longest_prompt": self._longest,
            "bytes_compared": self._bytes,
            "rules_out_one_in": one_in,
            "by_route": {route: dict(counts) for route, counts in sorted(self._routes.items())},
            "not_applicable": dict(self._reasons["not-applicable"]),
            "not_compared": dict(self._reasons["skipped"] + self._reasons["blind"]),
            "not_taken": self.traffic["untaken"],
            "passed_over": self.passed_over.total(),
            "layers": self.coverage.kinds,
            **settings,
        }
        unmoved = sum(self._reasons["fail"][code] for code in _NOT_MOVED)
        checks = [
            _check("moved", self.judged - unmoved, unmoved + sum(c.count for c in bypassed)),
            _check("transfer", passes, self.statuses["fail"] - unmoved),
        ]
        builder = ReportBuilder([*findings, *self.coverage.warnings()], checks, evidence)
        return builder.conclude("verify-transfer", environment, passed=passed)

    def _judged_on(self, route: str) -> int:
        return self._routes.get(route, Counter()).total()

    def _bypassed_routes(self) -> list[SampledFindingGroup]:
        """Cancelled requests can explain a few suspects, but not most of a route's traffic."""
        return [
            cause
            for route, cause in self._suspects.items()
            if cause.count >= max(_FEWEST_SUSPECTS, self._judged_on(route) + 1)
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
            f"In {counted(most, 'sampled request')} nothing was compared: {why}.",
            "Give every engine that serves this traffic. "
            "For long prompts or a high rate, raise --memory-budget or sample a smaller share.",
            level=level,
            details=[f"In {count:,}, {why}." for count, why in others],
        )


def _check(name: str, passed: int, failed: int) -> Check:
    status: Status = "fail" if failed else "pass" if passed else "not-checked"
    return Check(name=name, status=status, summary=f"{passed:,} passed, {failed:,} failed")


def rarest_fault_ruled_out(clean_requests: int) -> int:
    """Returns the largest N for which a fault in 1 request of N would very likely have shown."""
    return math.floor(1 / (1 - (1 - _CONFIDENCE) ** (1 / clean_requests)))
