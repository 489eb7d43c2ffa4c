"""The gate's first two parts: every eligible request moved, and the sampled state is exact."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from hybridkv_checks.compare.counters import UNDECIDED_HINT
from hybridkv_checks.report.records import Finding, Status
from hybridkv_checks.report.sweep_results import State, Transfer
from hybridkv_checks.sweep.journal import Answer
from hybridkv_checks.sweep.statistics import score_interval
from hybridkv_checks.wording import counted, listed

_UNSEEN_HINT = f"Give every engine behind the router. With no probe: {UNDECIDED_HINT}"


@dataclass
class GatePart:
    """One part of the gate, for one row. A finding with `gap` set withholds the pass."""

    status: Status
    summary: str
    findings: list[Finding] = field(default_factory=list)


def gap(code: str, message: str, hint: str = "") -> Finding:
    return Finding(code=code, severity="warning", message=message, hint=hint, gap=True)


def judge_transfer(answers: Sequence[Answer]) -> tuple[Transfer, GatePart]:
    eligible = sum(answer.moved in ("pass", "fail") for answer in answers)
    moved = sum(answer.moved == "pass" for answer in answers)
    failed = [answer for answer in answers if answer.error is not None]
    findings = _one_for_each_code([a for a in answers if a.state != "fail"], len(answers))
    if unexplained := [answer for answer in failed if answer.finding is None]:
        finding = Finding(
            code="request-failed",
            severity="error",
            message=f"{len(unexplained):,} of {counted(len(answers), 'request')} failed.",
            hint="Nothing was retried. The logs of the router and the engines have more.",
            where={"request": unexplained[0].question},
            details=[f"The first was question {unexplained[0].question}. {unexplained[0].error}"],
        )
        findings.append(_with_rate(finding, len(unexplained), len(answers)))
    if unseen := [a for a in answers if a.moved == "not-checked" and a.error is None]:
        message = f"It is not known whether {counted(len(unseen), 'request')} moved."
        findings.append(gap("transfer-not-seen", message, _UNSEEN_HINT))
    elif answers and not eligible and not failed:
        findings.append(gap("nothing-moved", "No request had any state that D lacked."))

    status = _status(findings, moved > 0) if moved == eligible and not failed else "fail"
    summary = (
        f"{moved:,} of {counted(eligible, 'eligible request')} moved, "
        f"with {counted(len(failed), 'error')}"
    )
    result = Transfer(
        status=status, requests=len(answers), eligible=eligible, moved=moved, errors=len(failed)
    )
    return result, GatePart(status, summary, findings)


def judge_state(
    answers: Sequence[Answer], remarks: Sequence[Finding], routes: Sequence[tuple[str, str]] = ()
) -> tuple[State, GatePart]:
    """Each of `routes` must have had a comparison of its own."""
    compared = [answer for answer in answers if answer.state in ("pass", "fail")]
    wrong = [answer for answer in compared if answer.state == "fail"]
    findings = [*_one_for_each_code(wrong, len(compared)), *remarks]
    if any(remark.code == "probe-absent" for remark in remarks):
        result = State(status="not-checked", requests=0, bytes_compared=0)
        return result, GatePart("not-checked", "there is no probe", findings)
    if blind := [reason for answer in answers for reason in answer.blind]:
        findings.append(gap("state-not-compared", f"Some state was not compared ({blind[0]})."))
    elif not compared and any(answer.moved == "pass" for answer in answers):
        hint = "Raise --state-samples."
        findings.append(gap("state-not-compared", "No sampled request moved any state.", hint))
    elif compared and not wrong and (untried := {*routes} - {one.route for one in compared}):
        names = listed((f"{p} to {d}" for p, d in sorted(untried)), 4)
        hint = "Raise --state-samples, or leave --router out, so that each route gets its turn."
        findings.append(gap("route-not-tried", f"No state was compared on {names}.", hint))

    status = "fail" if wrong else _status(findings, bool(compared))
    size = sum(answer.bytes_compared for answer in compared)
    summary = (
        f"{len(compared) - len(wrong):,} of {counted(len(compared), 'sampled request')} exact, "
        f"over {counted(size, 'byte')}"
    )
    result = State(status=status, requests=len(compared), bytes_compared=size)
    return result, GatePart(status, summary, findings)


def _status(findings: Sequence[Finding], has_evidence: bool) -> Status:
    if any(finding.severity == "error" for finding in findings):
        return "fail"
    return "pass" if has_evidence and not any(f.gap for f in findings) else "not-checked"


def _one_for_each_code(answers: Sequence[Answer], among: int) -> list[Finding]:
    by_code: dict[str, list[Finding]] = defaultdict(list)
    for answer in answers:
        if answer.finding:
            by_code[answer.finding.code].append(answer.finding)
    findings = []
    for first, *rest in by_code.values():
        struck = f"It struck {len(rest) + 1:,} of {counted(among, 'request')}."
        # Which prompts come first depends on timing, and says nothing about the fault.
        where = {k: v for k, v in first.where.items() if k not in ("lengths", "prompt_tokens")}
        for key in where.keys() & {"affected", "wrong_heads"}:
            places = [place for one in (first, *rest) for place in one.where.get(key, ())]
            where[key] = list({repr(place): place for place in places}.values())
        finding = replace(first, details=[*first.details, struck], where=where)
        findings.append(_with_rate(finding, len(rest) + 1, among))
    return findings


def _with_rate(finding: Finding, struck: int, among: int) -> Finding:
    """The share that was spared, so that `--against` can tell a fault that has grown."""
    measure = [1 - struck / among, *score_interval(among - struck, among)]
    return replace(finding, where=finding.where | {"measure": measure})
