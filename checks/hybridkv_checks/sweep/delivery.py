"""Judges the gate's first two parts: every eligible request moved, and sampled state is exact."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TypeVar

from msgspec.structs import replace

from hybridkv_checks.compare.counters import UNDECIDED_HINT
from hybridkv_checks.report.builder import CheckBuilder
from hybridkv_checks.report.records import Finding, Status
from hybridkv_checks.report.sweep_results import StateResult, TransferResult
from hybridkv_checks.sweep.journal import Answer
from hybridkv_checks.sweep.statistics import score_interval
from hybridkv_checks.wording import counted, listed

_Item = TypeVar("_Item")

_UNSEEN_HINT = f"Give every engine behind the router. With no probe: {UNDECIDED_HINT}"


def judge_transfer(answers: Sequence[Answer]) -> tuple[TransferResult, CheckBuilder]:
    eligible = sum(answer.moved in ("pass", "fail") for answer in answers)
    moved = sum(answer.moved == "pass" for answer in answers)
    failed = [answer for answer in answers if answer.error is not None]
    findings = _one_for_each_code([a for a in answers if a.state != "fail"], len(answers))
    if unexplained := [answer for answer in failed if answer.finding is None]:
        finding = Finding.of(
            "request-failed",
            f"{len(unexplained):,} of {counted(len(answers), 'request')} failed.",
            "Nothing was retried. The logs of the router and the engines have more.",
            level="error",
            where={"request": unexplained[0].question},
            details=[f"The first was question {unexplained[0].question}. {unexplained[0].error}"],
        )
        findings.append(_with_rate(finding, len(unexplained), len(answers)))
    if unseen := [a for a in answers if a.moved == "not-checked" and a.error is None]:
        message = f"It is not known whether {counted(len(unseen), 'request')} moved."
        findings.append(Finding.of("transfer-not-seen", message, _UNSEEN_HINT))
    elif answers and not eligible and not failed:
        findings.append(Finding.of("nothing-moved", "No request had any state that D lacked."))

    status: Status = "pass" if moved else "not-checked"
    if moved != eligible or failed:
        status = "fail"
    summary = (
        f"{moved:,} of {counted(eligible, 'eligible request')} moved, "
        f"with {counted(len(failed), 'error')}"
    )
    part = CheckBuilder("transfer", summary, status, findings)
    result = TransferResult(
        status=part.check().status,
        requests=len(answers),
        eligible=eligible,
        moved=moved,
        errors=len(failed),
    )
    return result, part


def judge_state(
    answers: Sequence[Answer], remarks: Sequence[Finding], routes: Sequence[tuple[str, str]] = ()
) -> tuple[StateResult, CheckBuilder]:
    """Each of `routes` must have had a comparison of its own."""
    compared = [answer for answer in answers if answer.state in ("pass", "fail")]
    wrong = [answer for answer in compared if answer.state == "fail"]
    findings = [*_one_for_each_code(wrong, len(compared)), *remarks]
    if any(remark.code == "probe-absent" for remark in remarks):
        result = StateResult(status="not-checked", requests=0, bytes_compared=0)
        return result, CheckBuilder("state", "there is no probe", "not-checked", findings)
    if blind := [reason for answer in answers for reason in answer.blind]:
        findings.append(
            Finding.of("state-not-compared", f"Some state was not compared ({blind[0]}).")
        )
    elif not compared and any(answer.moved == "pass" for answer in answers):
        hint = "Raise --state-samples."
        findings.append(
            Finding.of("state-not-compared", "No sampled request moved any state.", hint)
        )
    elif compared and not wrong and (untried := {*routes} - {one.route for one in compared}):
        names = listed((f"{p} to {d}" for p, d in sorted(untried)), 4)
        hint = "Raise --state-samples, or leave --router out, so that each route gets its turn."
        findings.append(Finding.of("route-not-tried", f"No state was compared on {names}.", hint))

    status: Status = "fail" if wrong else "pass" if compared else "not-checked"
    size = sum(answer.bytes_compared for answer in compared)
    summary = (
        f"{len(compared) - len(wrong):,} of {counted(len(compared), 'sampled request')} exact, "
        f"over {counted(size, 'byte')}"
    )
    part = CheckBuilder("state", summary, status, findings)
    return StateResult(
        status=part.check().status, requests=len(compared), bytes_compared=size
    ), part


def _one_for_each_code(answers: Sequence[Answer], among: int) -> list[Finding]:
    by_code: dict[str, list[Finding]] = defaultdict(list)
    for answer in answers:
        if answer.finding:
            by_code[answer.finding.code].append(answer.finding)
    findings = []
    for first, *rest in by_code.values():
        struck = f"It struck {len(rest) + 1:,} of {counted(among, 'request')}."
        # Which prompts come first depends on timing, and says nothing about the fault.
        where = first.where.copy()
        where.pop("lengths", None)
        where.pop("prompt_tokens", None)
        places = [one.where for one in (first, *rest)]
        if "affected" in where:
            where["affected"] = _merged(place.get("affected", []) for place in places)
        if "wrong_heads" in where:
            where["wrong_heads"] = _merged(place.get("wrong_heads", []) for place in places)
        finding = replace(first, details=[*first.details, struck], where=where)
        findings.append(_with_rate(finding, len(rest) + 1, among))
    return findings


def _merged(lists: Iterable[list[_Item]]) -> list[_Item]:
    """Joins the lists, and keeps each item once."""
    return list({repr(item): item for items in lists for item in items}.values())


def _with_rate(finding: Finding, struck: int, among: int) -> Finding:
    """Returns the share that was spared, so that `--against` can tell a fault that has grown."""
    measure = [1 - struck / among, *score_interval(among - struck, among)]
    return replace(finding, where=finding.where | {"measure": measure})
