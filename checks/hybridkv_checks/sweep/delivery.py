"""Judges the gate's first two parts: every eligible request moved, and the state is right."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import TypeVar

from msgspec.structs import replace

from hybridkv_checks.compare.counters import UNDECIDED_HINT
from hybridkv_checks.report.builder import CheckBuilder
from hybridkv_checks.report.records import Finding, Status
from hybridkv_checks.report.sizes import added_up
from hybridkv_checks.report.sweep_results import StateResult, TransferResult
from hybridkv_checks.sweep.journal import Answer, ScenarioRun
from hybridkv_checks.sweep.statistics import score_interval
from hybridkv_checks.wording import counted, listed

_Item = TypeVar("_Item")

_UNSEEN_HINT = f"Give every engine behind the router. With no probe: {UNDECIDED_HINT}"


def judge_transfer(answers: Sequence[Answer]) -> tuple[TransferResult, CheckBuilder]:
    eligible = sum(answer.moved in ("pass", "fail") for answer in answers)
    moved = sum(answer.moved == "pass" for answer in answers)
    failed = [answer for answer in answers if answer.error is not None]
    found = [a.finding for a in answers if a.finding and not _is_about_state(a)]
    findings = _one_for_each_cause(found, len(answers))
    if unexplained := [a for a in failed if not a.finding or a.finding.severity != "error"]:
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
    answers: Sequence[Answer],
    remarks: Sequence[Finding],
    routes: Sequence[tuple[str, str]] = (),
    scenario: ScenarioRun | None = None,
    told: Collection[str] = (),
) -> tuple[StateResult, CheckBuilder]:
    """Each of `routes` must have had a comparison of its own.

    The codes `told` are those that the row's transfer check reports already.
    """
    compared = [answer for answer in answers if answer.state in ("pass", "fail")]
    wrong = [answer for answer in compared if answer.state == "fail"]
    found = [a.finding for a in answers if a.finding and _is_about_state(a)]
    of_scenario = _news_of(scenario, remarks, told) if scenario else []
    among = len(compared) + len(found) - len(wrong)
    findings = [*_one_for_each_cause(found, among, of_scenario), *remarks]
    before = ""
    if scenario:
        before = f"{counted(scenario.result.requests, 'request')} of the default scenario; "
    if any(remark.code == "probe-absent" for remark in remarks):
        part = CheckBuilder("state", f"{before}there is no probe", "not-checked", findings)
        return StateResult(status=part.check().status, requests=0, bytes_compared=0), part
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
        f"{before}{len(compared) - len(wrong):,} of {counted(len(compared), 'sampled request')} "
        f"exact, over {counted(size, 'byte')}"
    )
    if not answers:
        summary = f"{before}no question was asked"
    part = CheckBuilder("state", summary, status, findings)
    return StateResult(
        status=part.check().status, requests=len(compared), bytes_compared=size
    ), part


def _is_about_state(answer: Answer) -> bool:
    return answer.state == "fail" or bool(answer.finding and "known_bugs" in answer.finding.where)


def _news_of(
    scenario: ScenarioRun, remarks: Sequence[Finding], told: Collection[str]
) -> list[Finding]:
    """Returns the scenario's findings, without those that the row has from its questions."""
    codes = {*told, "connector-refused"} if "load-failed" in told else told
    messages = {remark.message for remark in remarks}
    return [
        replace(finding, message=f"In the default scenario: {finding.message}")
        for finding in scenario.findings
        if finding.code not in codes and finding.message not in messages
    ]


def _one_for_each_cause(
    of_questions: Sequence[Finding], among: int, of_scenario: Sequence[Finding] = ()
) -> list[Finding]:
    """A journal keeps findings and not their evidence, so this does what `FindingGroup` does."""
    by_cause: dict[tuple[str, ...], list[Finding]] = defaultdict(list)
    for finding in (*of_scenario, *of_questions):
        by_cause[_cause(finding)].append(finding)
    struck = Counter(map(_cause, of_questions))
    findings = []
    for cause, (first, *rest) in by_cause.items():
        where, places = first.where.copy(), [one.where for one in (first, *rest)]
        if first not in of_scenario:
            # Which questions come first depends on timing, and says nothing about the fault.
            where.pop("lengths", None)
            where.pop("prompt_tokens", None)
        if "affected" in where:
            where["affected"] = _merged(place.get("affected", []) for place in places)
        if "wrong_heads" in where:
            where["wrong_heads"] = _merged(place.get("wrong_heads", []) for place in places)
        if sizes := added_up(size for place in places for size in place.get("sizes", [])):
            where["sizes"] = sizes
        details = [*first.details, *(one.message for one in rest if one in of_scenario)]
        finding = replace(first, details=details, where=where)
        if count := struck[cause]:
            details.append(f"It struck {count:,} of {counted(among, 'question')}.")
            finding = _with_rate(finding, count, among)
        findings.append(finding)
    return findings


def _cause(finding: Finding) -> tuple[str, ...]:
    """A known bug stays apart from another fault with its code, and a gap from an error."""
    return finding.code, finding.severity, str(finding.gap), *finding.where.get("known_bugs", [])


def _merged(lists: Iterable[list[_Item]]) -> list[_Item]:
    """Joins the lists, and keeps each item once."""
    return list({repr(item): item for items in lists for item in items}.values())


def _with_rate(finding: Finding, struck: int, among: int) -> Finding:
    """Returns the share that was spared, so that `--against` can tell a fault that has grown."""
    measure = [1 - struck / among, *score_interval(among - struck, among)]
    return replace(finding, where=finding.where | {"measure": measure})
