"""Turns findings into the status of each check, and into the verdict of the run."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from hybridkv_checks.report.catalogue import Code, Level
from hybridkv_checks.report.evidence import Evidence
from hybridkv_checks.report.records import Check, Finding, Report, Status, Verdict
from hybridkv_checks.report.where import Where


@dataclass
class CheckBuilder:
    """Gathers the findings of one check. An error fails it, and a gap leaves it not checked."""

    name: str
    summary: str = ""
    status: Status = "pass"
    """The check has this status unless its findings give a worse one."""
    findings: list[Finding] = field(default_factory=list)
    evidence: Evidence = field(default_factory=lambda: Evidence())
    """These keys are added to the report's evidence."""

    def add(
        self,
        code: Code,
        message: str,
        hint: str | None = None,
        *,
        level: Level | None = None,
        where: Where | None = None,
        details: Sequence[str] = (),
    ) -> None:
        """Adds the finding that `Finding.of` makes of the same arguments."""
        finding = Finding.of(code, message, hint, level=level, where=where, details=details)
        self.findings.append(finding)

    def check(self) -> Check:
        status = self.status
        if any(finding.severity == "error" for finding in self.findings):
            status = "fail"
        elif status != "fail" and any(finding.gap for finding in self.findings):
            status = "not-checked"
        return Check(name=self.name, status=status, summary=self.summary)


@dataclass
class ReportBuilder:
    """Every command makes its report with this. A finding need not belong to a check."""

    findings: list[Finding] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    evidence: Evidence = field(default_factory=lambda: Evidence())

    def add_check(self, check: CheckBuilder) -> None:
        """Adds the check, its evidence, and its findings with its name in `where["check"]`."""
        self.checks.append(check.check())
        self.evidence |= check.evidence
        for finding in check.findings:
            self.findings.append(replace(finding, where=finding.where | {"check": check.name}))

    @contextmanager
    def check(self, name: str, summary: str, *, done: bool = True) -> Iterator[CheckBuilder]:
        """Adds a check when the block ends. A check that is not `done` cannot pass."""
        check = CheckBuilder(name, summary, "pass" if done else "not-checked")
        yield check
        self.add_check(check)

    def conclude(self, command: str, environment: dict[str, Any], *, passed: str) -> Report:
        """Any error fails the run. Short of that, any gap in the evidence withholds the pass.

        The summary is the first error's message, or else the first gap's, or else `passed`.
        """
        errors = [finding for finding in self.findings if finding.severity == "error"]
        others = [finding for finding in self.findings if finding.severity != "error"]
        gaps = [finding for finding in others if finding.gap]
        verdict: Verdict = "fail" if errors else "inconclusive" if gaps else "pass"
        return Report(
            command=command,
            verdict=verdict,
            summary=(errors or gaps)[0].message if errors or gaps else passed,
            environment=environment,
            evidence=self.evidence,
            checks=list(self.checks),
            findings=[*errors, *gaps, *(finding for finding in others if not finding.gap)],
        )
