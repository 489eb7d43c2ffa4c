"""Turns the rows' records into one report. It starts nothing and reads no file."""

from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from hybridkv_checks.report.builder import CheckBuilder, ReportBuilder
from hybridkv_checks.report.catalogue import Code
from hybridkv_checks.report.evidence import Evidence
from hybridkv_checks.report.firings import never_fired
from hybridkv_checks.report.known_bugs import left_out
from hybridkv_checks.report.records import Finding, Report
from hybridkv_checks.report.sweep_results import RowResult
from hybridkv_checks.sweep import scoring
from hybridkv_checks.sweep.accuracy import Ruling, rule_on_accuracy
from hybridkv_checks.sweep.delivery import judge_state, judge_transfer
from hybridkv_checks.sweep.eval_task import EvalTask
from hybridkv_checks.sweep.options import SweepOptions
from hybridkv_checks.sweep.plan import RowPlan, SweepPlan
from hybridkv_checks.sweep.record import RowRecord, answered
from hybridkv_checks.wording import counted

_RESUME = "The same command with --resume and this --out goes on from here."


def judge_sweep(
    plan: SweepPlan,
    eval_task: EvalTask,
    records: Sequence[RowRecord],
    environment: dict[str, Any],
    seconds: float,
) -> Report:
    rows = [
        _RowJudge(row, record, eval_task) for row, record in zip(plan.rows, records, strict=True)
    ]
    tallies = {row: row.paired.tally for row in rows if row.paired}
    rulings = dict(
        zip(tallies, rule_on_accuracy([*tallies.values()], plan.options.margin), strict=True)
    )
    for row in rows:
        row.judge(rulings.get(row), plan.options)

    results = [row.result for row in rows]
    findings = [finding for row in rows for finding in row.builder.findings]
    if all(result.ending == "skipped" for result in results):
        findings.append(Finding.of("nothing-ran", "This machine can hold none of the rows."))
    findings += _notes(plan, results)
    evidence: Evidence = {
        "task": eval_task.name,
        "metric": eval_task.metric,
        "filter": eval_task.filter,
        "shots": eval_task.shots,
        "fixed_shots": plan.options.fixed_shots,
        "max_tokens": eval_task.max_tokens,
        "concurrency": plan.options.concurrency,
        "requests": sum(result.transfer.requests for result in results if result.transfer),
        "bytes_compared": sum(
            part.bytes_compared for row in results for part in (row.scenario, row.state) if part
        ),
        "seconds": round(seconds, 1),
        "rows": msgspec.to_builtins(results),
    }
    if scenarios := [result.scenario for result in results if result.scenario]:
        paths = dict.fromkeys(path for scenario in scenarios for path in scenario.paths)
        evidence["paths"] = {p: sum(one.paths.get(p, 0) for one in scenarios) for p in paths}
    if firings := [r.fault_firings for r in results if r.fault_firings is not None]:
        evidence["fault_firings"] = sum(firings)
    checks = [check for row in rows for check in row.builder.checks]
    builder = ReportBuilder(findings, checks, evidence)
    return builder.conclude("sweep", environment, passed=_passed(results) + left_out(findings))


class _RowJudge:
    def __init__(self, plan: RowPlan, record: RowRecord, eval_task: EvalTask) -> None:
        self._plan, self._record, self._eval_task = plan, record, eval_task
        self.paired = scoring.pair_up(plan.row, record, eval_task)
        self.builder = ReportBuilder()
        settings = plan.settings()
        self.result = RowResult(
            name=plan.row.name,
            model=plan.row.config.model,
            stands_in_for=plan.stands_in_for,
            prefill_tp=settings["prefill"]["tp"],
            decode_tp=settings["decode"]["tp"],
            connector=plan.connector,
            prefill_flags=settings["prefill"]["flags"],
            decode_flags=settings["decode"]["flags"],
            verdict="inconclusive",
            ending=record.ending,
            reason=record.reason,
            questions=len(eval_task.questions),
            answered=len(answered(record.pair)),
            resumed=record.resumed,
            baseline_cached=sum(answer.cached for answer in answered(record.baseline).values()),
            seconds=round(record.seconds, 1),
            fault_firings=record.fault_firings if plan.planted else None,
            allowed=list(plan.row.allow),
            scenario=record.scenario.result if record.scenario else None,
        )

    def judge(self, ruling: Ruling | None, options: SweepOptions) -> None:
        record, result = self._record, self.result
        names = ["transfer", "state", "accuracy"]
        if self._plan.speculates:
            names.append("drafts")
        reason = record.reason or "no answers"
        parts = {name: CheckBuilder(name, reason, "not-checked") for name in names}
        if record.pair:
            result.transfer, parts["transfer"] = judge_transfer(record.pair)
        if record.pair or record.scenario:
            # The latest death is the row's own ending, and is reported as that.
            remarks = [
                r for r in record.remarks if not (record.reason and record.reason in r.message)
            ]
            routes = self._plan.attached.routes() if self._plan.attached else []
            told = [finding.code for finding in parts["transfer"].findings]
            result.state, parts["state"] = judge_state(
                record.pair, remarks, routes, record.scenario, told
            )
        if self.paired and ruling:
            result.accuracy, parts["accuracy"] = scoring.judge_accuracy(
                self.paired, ruling, self._eval_task, options.margin
            )
            # Chance leaves one healthy row in 14 unconfirmed even on all of gsm8k.
            asked_too_few = ruling.lacks_questions and record.ending == "finished"
            if ruling.status == "unconfirmed" and (options.require_accuracy or asked_too_few):
                message = f"Accuracy is unconfirmed: {scoring.why_unconfirmed(result.accuracy)}."
                parts["accuracy"].findings.append(Finding.of("accuracy-unconfirmed", message))
            if self._plan.speculates:
                result.drafts, parts["drafts"] = scoring.judge_drafts(self.paired, options.margin)

        for part in parts.values():
            part.name, part.findings = f"{result.name}: {part.name}", self._named(part.findings)
            self.builder.add_check(part)
        self.builder.findings += self._named(self._shortfalls(options))
        if self._plan.planted and record.pair and not record.fault_firings:
            self.builder.findings += self._named([never_fired(self._plan.planted)])
        if any(check.status == "fail" for check in self.builder.checks):
            result.verdict = "fail"
        elif record.ending == "skipped":
            result.verdict = "skipped"
        elif not any(finding.gap for finding in self.builder.findings):
            result.verdict = "pass"

    def _named(self, findings: Sequence[Finding]) -> list[Finding]:
        """Returns the findings with the row's name in their message and their `where`."""
        name = self.result.name
        return [
            replace(f, message=f"{name}: {f.message}", where=f.where | {"row": name})
            for f in findings
        ]

    def _shortfalls(self, options: SweepOptions) -> list[Finding]:
        record, result = self._record, self.result
        match record.ending:
            case "skipped":
                message = f"Skipped. {record.reason}"
                if options.allow_skips:
                    return [Finding.of("row-skipped", message, level="warning")]
                hint = "--allow-skips lets the other rows decide."
                return [Finding.of("row-skipped", message, hint, level="gap")]
            case "error":
                return [Finding.of("row-error", record.reason, record.hint)]
            case "stopped":
                return [Finding.of("row-stopped", record.reason)]
            case "unfinished":
                message = (
                    f"{record.reason} Of {counted(result.questions, 'question')}, the pair has "
                    f"answered {result.answered:,} and the plain engine "
                    f"{len(answered(record.baseline)):,}."
                )
                return [Finding.of("row-unfinished", message, _RESUME)]
        if missing := result.questions - len(answered(record.baseline)):
            errors = [answer.error for answer in record.baseline if answer.error]
            message = f"The plain engine left {counted(missing, 'question')} unanswered."
            return [Finding.of("baseline-failed", message, _RESUME, details=errors[-1:])]
        return []


def _notes(plan: SweepPlan, results: Sequence[RowResult]) -> list[Finding]:
    notes: dict[Code, str] = {}
    if plan.unexpected_by:
        notes["expected-not-applied"] = (
            f"No row is held to its expected score, because {plan.unexpected_by} changes the task."
        )
    if resumed := sum(result.resumed for result in results):
        asked = sum(result.answered for result in results)
        notes["answers-resumed"] = (
            f"{resumed:,} of the pairs' {counted(asked, 'answer')} come from an earlier run in "
            "this folder."
        )
    return [Finding.of(code, text, level="note") for code, text in notes.items()]


def _passed(results: Sequence[RowResult]) -> str:
    ran = [result for result in results if result.ending != "skipped"]
    moved = sum(result.transfer.moved for result in ran if result.transfer)
    exact = sum(result.state.requests for result in ran if result.state)
    confirmed = sum(bool(r.accuracy and r.accuracy.status == "confirmed") for r in ran)
    state = f"it is exact in the {exact:,} that were sampled" if exact else "none was compared"
    summary = (
        f"In {counted(len(ran), 'row')}, state moved for all {moved:,} requests that needed it, "
        f"and {state}."
    )
    if sent := sum(result.scenario.requests for result in ran if result.scenario):
        summary += f" The default scenario passed, with {counted(sent, 'request')}."
    if confirmed == len(ran):
        summary += " Accuracy is confirmed."
    else:
        summary += (
            f" Accuracy is unconfirmed in {counted(len(ran) - confirmed, 'row')}, "
            "so the pass rests on transfer and state."
        )
    if skipped := len(results) - len(ran):
        summary += f" This machine could not hold {counted(skipped, 'more row')}."
    return summary
