"""What one of doctor's checks found."""

from dataclasses import dataclass, field
from typing import Any

from hybridkv_checks.report.records import Check, Finding, Severity, Status
from hybridkv_checks.wording import counted


@dataclass
class CheckOutcome:
    name: str
    summary: str = ""
    """What was seen to work."""
    status: Status = "pass"
    """Where there is neither an error nor a gap."""
    findings: list[Finding] = field(default_factory=list)
    facts: dict[str, Any] = field(default_factory=dict)

    def add(
        self,
        severity: Severity,
        message: str,
        hint: str,
        *,
        code: str,
        gap: bool = False,
        details: list[str] | None = None,
        **where: str,
    ) -> None:
        self.findings.append(
            Finding(
                code=code,
                severity=severity,
                message=message,
                hint=hint,
                where={"check": self.name, **where},
                details=details or [],
                gap=gap,
            )
        )

    def check(self) -> Check:
        if errors := [finding for finding in self.findings if finding.severity == "error"]:
            return Check(name=self.name, status="fail", summary=counted(len(errors), "error"))
        if gaps := [finding for finding in self.findings if finding.gap]:
            return Check(name=self.name, status="not-checked", summary=gaps[0].message)
        return Check(name=self.name, status=self.status, summary=self.summary)
