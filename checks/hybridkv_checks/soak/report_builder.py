"""Where the judges of a soak write: each check's status follows from the findings made under it."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from hybridkv_checks.report.records import Check, Finding, Severity, Status
from hybridkv_checks.soak.records import Outcome, Round


class ReportBuilder:
    def __init__(self) -> None:
        self.checks: list[Check] = []
        self.findings: list[Finding] = []
        self.gaps: list[Finding] = []

    @contextmanager
    def check(self, name: str, summary: str, *, done: bool = True) -> Iterator[None]:
        self._name = name
        findings, gaps = len(self.findings), len(self.gaps)
        yield
        status: Status = "pass" if done and len(self.gaps) == gaps else "not-checked"
        if any(finding.severity == "error" for finding in self.findings[findings:]):
            status = "fail"
        self.checks.append(Check(name=name, status=status, summary=summary))

    def error(self, **fields: Any) -> None:
        self.findings.append(self._finding("error", fields))

    def warning(self, **fields: Any) -> None:
        self.findings.append(self._finding("warning", fields))

    def gap(self, **fields: Any) -> None:
        self.gaps.append(self._finding("warning", fields))

    def _finding(self, severity: Severity, fields: dict[str, Any]) -> Finding:
        return Finding(severity=severity, where={"check": self._name}, **fields)


def outcomes_of(rounds: Iterable[Round]) -> Counter[Outcome]:
    return sum((Counter(each.outcomes) for each in rounds), Counter())


def place(number: int, record: Round) -> str:
    return f"round {number} ({record.phase})"
