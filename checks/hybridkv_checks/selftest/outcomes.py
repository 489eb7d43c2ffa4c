"""Judges what the checks said of planted faults and of healthy runs. It needs no engine."""

from dataclasses import dataclass, field
from typing import Any

import msgspec
from msgspec.structs import replace

from hybridkv.faults import Fault
from hybridkv_checks.report.builder import ReportBuilder
from hybridkv_checks.report.catalogue import Code
from hybridkv_checks.report.evidence import Evidence
from hybridkv_checks.report.firings import never_fired
from hybridkv_checks.report.records import Check, Finding, Report, Status
from hybridkv_checks.report.where import Where
from hybridkv_checks.wording import counted, listed

_PLACE_KEYS = ("layer", "part", "rank", "group", "column", "block", "pattern", "step")

_OUTPUT = {True: "output changed", False: "output unchanged", None: "output not repeatable"}


class FaultResult(msgspec.Struct, kw_only=True):
    fault: str
    command: str
    expected_code: str
    codes: list[str]
    caught: bool
    firings: int
    """The fault changed something so many times during the check."""
    where: dict[str, Any]
    message: str
    caught_by_output: bool | None
    """This is true if greedy answers changed or a request failed, and None if healthy ones vary."""
    refused_as: str | None = None
    """This is the bundled connector's cause for refusing the state, with its own checks left on."""


@dataclass
class Outcomes:
    rows: list[FaultResult] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    healthy: dict[str, int] = field(default_factory=dict)
    """This counts the healthy requests of each set-up."""
    false_alarms: int = 0
    allowed: dict[str, int] = field(default_factory=dict)
    """This has each known bug that a healthy run allowed, and how often it struck."""

    def add_planted(
        self,
        fault: Fault,
        report: Report,
        *,
        firings: int,
        output_changed: bool | None,
        guarded: Report | None,
    ) -> FaultResult:
        errors = [finding for finding in report.findings if finding.severity == "error"]
        own = next((finding for finding in errors if _is_own(finding, fault)), None)
        place = dict(own.where) if own else {}
        row = FaultResult(
            fault=fault.name,
            command=fault.command,
            expected_code=fault.code,
            codes=[finding.code for finding in errors],
            caught=own is not None and firings > 0,
            firings=firings,
            where={key: place[key] for key in _PLACE_KEYS if place.get(key) is not None},
            message=own.message if own else report.summary,
            caught_by_output=output_changed,
        )
        self.rows.append(row)
        if not firings:
            # Whatever the check has said, it was not about this fault.
            gap = never_fired(fault.name)
            self.findings.append(replace(gap, where={"fault": fault.name}))
            return row
        if own is None:
            found = f"found {listed(row.codes)}" if errors else f"gave the verdict {report.verdict}"
            wanted = fault.code
            if fault.pattern:
                wanted += f" with the pattern {fault.pattern}"
            if fault.cause:
                wanted += f" with the cause {fault.cause}"
            if fault.step:
                wanted += f" at step {fault.step}"
            message = f"With {fault.name} planted, {fault.command} {found}, not {wanted}."
            self._error("fault-missed", message, report, {"fault": fault.name})
        if guarded is not None:
            row.refused_as = _refusal(guarded)
            if row.refused_as != fault.refusal:
                message = f"The bundled connector did not refuse {fault.name} as {fault.refusal}."
                self._error("refusal-missed", message, guarded, {"fault": fault.name})
        return row

    def add_healthy(self, setup: str, report: Report) -> bool:
        """Says whether the run passed, as it must."""
        self.healthy[setup] = self.healthy.get(setup, 0) + report.evidence.get("requests", 0)
        for bug in report.environment.get("allowed", ()):
            self.allowed[bug] = self.allowed.get(bug, 0) + _strikes(bug, report)
        if report.verdict == "fail":
            self.false_alarms += 1
            message = f"With nothing planted, {report.command} failed on {setup}."
            self._error("false-alarm", message, report, {"setup": setup})
        elif report.verdict == "inconclusive":
            self.add_gap(
                "engine-error", f"{report.command} could not check {setup}. {report.summary}"
            )
        return report.verdict == "pass"

    def add_gap(self, code: Code, message: str, hint: str = "") -> None:
        gap = Finding.of(code, message, hint, level="gap")
        if gap not in self.findings:
            self.findings.append(gap)

    def report(self, environment: dict[str, Any], wanted: list[str]) -> Report:
        findings = list(self.findings)
        if untried := [name for name in wanted if name not in {row.fault for row in self.rows}]:
            message = f"Never planted: {listed(untried)}."
            findings.append(Finding.of("fault-not-tried", message))
        requests = sum(self.healthy.values())
        by_output = sum(bool(row.caught_by_output) for row in self.rows)
        statuses: dict[str | None, Status] = {
            finding.where.get("fault"): "not-checked" if finding.gap else "fail"
            for finding in self.findings
        }
        checks = [
            Check(name=row.fault, status=statuses.get(row.fault, "pass"), summary=_line(row))
            for row in self.rows
        ]
        allowances = [f"{bug} struck {counted(n, 'time')}" for bug, n in self.allowed.items()]
        allowed = (
            f" Known bugs of vLLM were allowed: {'; '.join(allowances)}." if allowances else ""
        )
        healthy = f"{counted(requests, 'request')} in {counted(len(self.healthy), 'set-up')}"
        checks.append(
            Check(
                name="healthy",
                status="fail" if self.false_alarms else "pass" if requests else "not-checked",
                summary="; ".join([healthy, *(f"{words} (allowed)" for words in allowances)]),
            )
        )
        evidence: Evidence = {
            "requests": requests,
            "healthy_requests": self.healthy,
            "false_alarms": self.false_alarms,
            "allowed_bugs": self.allowed,
            "faults_caught": sum(row.caught for row in self.rows),
            "faults_caught_by_output": by_output,
            "faults": msgspec.to_builtins(self.rows),
        }
        return ReportBuilder(findings, checks, evidence).conclude(
            "selftest",
            environment | ({"allowed": list(self.allowed)} if self.allowed else {}),
            passed=f"The checks caught {len(self.rows)} of {counted(len(self.rows), 'fault')}, "
            f"where greedy output alone shows {by_output}, and raised no error in "
            f"{counted(requests, 'healthy request')}.{allowed}",
        )

    def _error(self, code: Code, message: str, report: Report, where: Where) -> None:
        details = [line for finding in report.findings for line in finding.text().splitlines()]
        place = where | {"found": [f.code for f in report.findings if f.severity == "error"]}
        self.findings.append(Finding.of(code, message, level="error", where=place, details=details))


def _is_own(finding: Finding, fault: Fault) -> bool:
    return (
        finding.code == fault.code
        and fault.pattern in (None, finding.where.get("pattern"))
        and fault.cause in (None, finding.where.get("cause"))
        and fault.step in (None, finding.where.get("step"))
    )


def _strikes(bug: str, report: Report) -> int:
    """Counts the requests that an allowed bug struck or, in a scan, its sightings."""
    places = [
        finding.where
        for finding in report.findings
        if finding.code == "known-bug-allowed" and bug in finding.where["known_bugs"]
    ]
    if report.command == "scan-tables":
        return sum(where["sightings"] for where in places)
    lengths = {length for where in places for length in where["lengths"]}
    rows = report.evidence.get("by_request", ())
    return sum(1 for row in rows if row["finding"] and row["prompt_tokens"] in lengths)


def _refusal(report: Report) -> str | None:
    """Returns the connector's cause, provided that no wrong state got past it."""
    if any(f.severity == "error" and f.code != "load-failed" for f in report.findings):
        return None
    return next((f.where["cause"] for f in report.findings if "cause" in f.where), None)


def _line(row: FaultResult) -> str:
    place = ", ".join(f"{key} {value}" for key, value in row.where.items())
    found = f"{row.command}: {listed(row.codes) or 'no error'}"
    words = [f"{found} ({place})" if place else found]
    words += [f"fired {counted(row.firings, 'time')}", _OUTPUT[row.caught_by_output]]
    if row.refused_as:
        words.append(f"connector refuses it ({row.refused_as})")
    return "; ".join(words)
