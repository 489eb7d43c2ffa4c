"""Withholds the pass from a run whose planted fault never changed anything."""

from msgspec.structs import replace

from hybridkv.faults import FAULTS
from hybridkv.launch.planning.planting import SWITCHED
from hybridkv_checks.report.records import Finding, Report


def never_fired(planted: str) -> Finding:
    """`planted` is a fault's name, or FAULT@ENGINE."""
    fault = FAULTS.get(planted.partition("@")[0])
    hint = f"It needs {fault.needs}." if fault and fault.needs else None
    message = f"The planted fault {planted} never fired, so this run says nothing about it."
    return Finding.of("fault-never-fired", message, hint)


def with_firings(report: Report, firings: int) -> Report:
    """Adds the count if a fault was planted for the whole run. An error still fails the run."""
    planted = report.environment.get("planted")
    if planted in (None, SWITCHED):
        return report
    report = replace(report, evidence=report.evidence | {"fault_firings": firings})
    if firings:
        return report
    gap = never_fired(str(planted))
    if report.verdict != "pass":
        return replace(report, findings=[*report.findings, gap])
    findings = [gap, *report.findings]
    return replace(report, verdict="inconclusive", summary=gap.message, findings=findings)
