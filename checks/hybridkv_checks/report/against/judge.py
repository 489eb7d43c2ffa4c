"""Sorts findings into new, known and fixed, and gives the verdict that follows.

It needs no engine.
"""

import os
from collections import defaultdict

from msgspec.structs import replace

from hybridkv.errors import UsageError
from hybridkv_checks.report.against.baseline import Baseline
from hybridkv_checks.report.against.identity import Kind, kind_of, novelty
from hybridkv_checks.report.against.recheck import hidden_by_known, was_rechecked
from hybridkv_checks.report.against.records import (
    SIZED_COMMANDS,
    evidence_of,
    statuses_by_route,
    where_of,
)
from hybridkv_checks.report.records import Against, Check, Finding, Report, Verdict, load_report
from hybridkv_checks.wording import counted, listed


def judge_against(report: Report, earlier: Report | Baseline | str | os.PathLike[str]) -> Report:
    """Returns `report` with its findings marked new or known, and a verdict that only new errors
    fail.

    Raises `UsageError` if `earlier` is damaged, or of another command or set-up.
    """
    if report.against is not None:
        raise UsageError("This report has been judged against an earlier one already.")
    if isinstance(earlier, Report):
        earlier = Baseline(earlier)
    elif not isinstance(earlier, Baseline):
        earlier = Baseline(load_report(earlier), os.fspath(earlier))
    earlier.check_fits(report.command, report.environment)

    findings = _marked(report, earlier.report)
    known = [f for f in findings if f.severity == "error" and f.standing == "known"]
    if known:
        findings += _behind_known(report, earlier.report, findings)
    new = [f for f in findings if f.severity == "error" and f.standing == "new"]
    gaps = [finding for finding in findings if finding.gap]
    verdict: Verdict = report.verdict
    summary = report.summary
    if new or gaps:
        verdict, summary = "fail" if new else "inconclusive", (new or gaps)[0].message
    elif known:
        verdict = "pass"
        verb = "remains" if len(known) == 1 else "remain"
        summary = (
            f"No new error. {counted(len(known), 'known error')} {verb}: "
            f"{listed(dict.fromkeys(finding.code for finding in known))}."
        )
    return replace(
        report,
        verdict=verdict,
        summary=summary,
        findings=sorted(findings, key=lambda finding: (finding not in new, not finding.gap)),
        against=_what_is_gone(report, earlier),
    )


def _marked(report: Report, earlier: Report) -> list[Finding]:
    """A gap is neither new nor known: nothing excuses it."""
    now, before = evidence_of(report), evidence_of(earlier)
    candidates: dict[Kind, list[Finding]] = defaultdict(list)
    for finding in earlier.findings:
        candidates[kind_of(finding)].append(finding)

    planted = earlier.environment.get("planted")

    def mark(finding: Finding) -> Finding:
        reasons = [novelty(finding, now, old, before) for old in candidates[kind_of(finding)]]
        if reasons and planted and planted != report.environment.get("planted"):
            reasons = [f"That run had {planted} planted, which excuses nothing here."]
        elif reasons and "planted" in report.environment.keys() - earlier.environment.keys():
            reasons = ["That report does not say whether a fault was planted."]
        elif None in reasons and report.command not in SIZED_COMMANDS:
            # Nothing else tells one wrong answer from a thousand.
            sayings = [(old.message, old.details) for old in candidates[kind_of(finding)]]
            if (finding.message, finding.details) not in sayings:
                reasons = [f"It said: {sayings[0][0]}"]
        if None in reasons:
            return replace(finding, standing="known")
        lines = [f"The earlier report has this code too. {reason}" for reason in reasons[:1]]
        return replace(finding, standing="new", details=[*lines, *finding.details])

    return [finding if finding.gap else mark(finding) for finding in report.findings]


def _behind_known(report: Report, earlier: Report, findings: list[Finding]) -> list[Finding]:
    """One fault gives one finding, so a second one may show in the checks alone."""
    if any(f.severity == "error" and f.standing == "new" for f in findings):
        return []
    before = {check.name: check.status for check in earlier.checks}
    failing = [c for c in report.checks if c.status == "fail" != before.get(c.name)]
    # Among several routes, each is one check, which has failed already.
    statuses = statuses_by_route(evidence_of(earlier))
    failing += [
        Check(name=f"{name} on {route}", status="fail", summary="some requests failed")
        for (route, name), seen in statuses_by_route(evidence_of(report)).items()
        if "fail" in seen - statuses.get((route, name), set())
    ]
    if failing:
        error = Finding.of(
            "check-newly-fails",
            f"Every error is known, but {listed(check.name for check in failing)} did not "
            "fail before.",
            details=[f"{check.name}: {check.summary}" for check in failing],
        )
        return [replace(error, standing="new")]
    if not any(finding.gap for finding in findings) and (reason := hidden_by_known(report)):
        return [Finding.of("hidden-by-known", reason)]
    return []


def _what_is_gone(report: Report, earlier: Baseline) -> Against:
    old = earlier.report
    against = Against(path=earlier.path, verdict=old.verdict, vllm=old.environment.get("vllm"))
    kinds = {kind_of(finding) for finding in report.findings}
    effects = {code for finding in report.findings for code in where_of(finding).get("effects", [])}
    for finding in old.findings:
        if finding.gap or finding.severity == "note" or kind_of(finding) in kinds:
            continue
        is_fixed = finding.code not in effects and was_rechecked(finding, old, report)
        # These two keys are bulky, and nothing draws a finding that is gone.
        where = finding.where.copy()
        where.pop("map", None)
        where.pop("wrong_heads", None)
        gone = replace(finding, standing=None, where=where)
        (against.fixed if is_fixed else against.not_rechecked).append(gone)
    return against
