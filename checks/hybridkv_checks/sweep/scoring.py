"""Judges the gate's last two parts, accuracy and draft acceptance, against the baseline."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from hybridkv_checks.report.builder import CheckBuilder
from hybridkv_checks.report.records import Finding, Status
from hybridkv_checks.report.sweep_results import (
    Accuracy,
    Confirmation,
    Drafts,
    Flip,
    Interval,
    Scores,
)
from hybridkv_checks.sweep.accuracy import PairedCounts, Ruling, rule_on_drafts
from hybridkv_checks.sweep.eval_task import EvalTask
from hybridkv_checks.sweep.journal import Answer
from hybridkv_checks.sweep.matrix import Row
from hybridkv_checks.sweep.record import RowRecord, answered
from hybridkv_checks.wording import counted

_STATUS: dict[Confirmation, Status] = {
    "confirmed": "pass",
    "unconfirmed": "not-checked",
    "fail": "fail",
}


@dataclass(frozen=True)
class Paired:
    """Holds the questions that both arms answered, with their marks by filter and question."""

    baseline: list[Answer]
    pair: list[Answer]
    baseline_marks: dict[str, dict[int, bool]]
    pair_marks: dict[str, dict[int, bool]]
    tally: PairedCounts


def pair_up(row: Row, record: RowRecord, eval_task: EvalTask) -> Paired | None:
    """It ends at the first question that an arm has yet to answer: short answers come back first,
    and to count those alone would be to choose questions by their outcome."""
    tried = {a.question for a in record.pair} & {a.question for a in record.baseline}
    arms = answered(record.baseline), answered(record.pair)
    reached = itertools.takewhile(tried.__contains__, range(len(eval_task.questions)))
    if not (numbers := [number for number in reached if all(number in arm for arm in arms)]):
        return None
    marks = [
        eval_task.marks({number: arm[number].text or "" for number in numbers}) for arm in arms
    ]
    before, after = (arm[eval_task.filter] for arm in marks)
    tally = PairedCounts(
        questions=len(numbers),
        right=sum(before.values()),
        lost=sum(before[number] > after[number] for number in numbers),
        gained=sum(before[number] < after[number] for number in numbers),
        expected=row.expected,
        band=row.band,
    )
    baseline, pair = ([arm[number] for number in numbers] for arm in arms)
    return Paired(baseline, pair, marks[0], marks[1], tally)


def judge_accuracy(
    paired: Paired, ruling: Ruling, eval_task: EvalTask, margin: float
) -> tuple[Accuracy, CheckBuilder]:
    tally, both = paired.tally, list(zip(paired.baseline, paired.pair, strict=True))
    before, after = paired.baseline_marks[eval_task.filter], paired.pair_marks[eval_task.filter]
    by_filter = {
        name: Scores(
            baseline=sum(paired.baseline_marks[name].values()) / tally.questions,
            pair=sum(paired.pair_marks[name].values()) / tally.questions,
        )
        for name in eval_task.filters
    }
    result = Accuracy(
        status=ruling.status,
        questions=tally.questions,
        baseline=by_filter[eval_task.filter].baseline,
        baseline_interval=ruling.baseline_interval,
        pair=by_filter[eval_task.filter].pair,
        pair_interval=ruling.pair_interval,
        difference=(tally.gained - tally.lost) / tally.questions,
        difference_interval=ruling.difference_interval,
        margin=margin,
        lost=tally.lost,
        gained=tally.gained,
        p_value=ruling.p_value,
        p_adjusted=ruling.p_adjusted,
        smallest_visible_drop=ruling.smallest_visible_drop,
        expected=tally.expected,
        band=tally.band,
        by_filter=by_filter,
        same_text=sum(a.text == b.text for a, b in both) / tally.questions,
        flips=[
            Flip(
                question=a.question,
                lost=before[a.question],
                text=eval_task.questions[a.question].text,
                target=eval_task.questions[a.question].target,
                baseline=a.text or "",
                pair=b.text or "",
            )
            for a, b in both
            if before[a.question] != after[a.question]
        ],
    )
    summary = (
        f"{result.pair:.3f} against {result.baseline:.3f} on "
        f"{counted(tally.questions, 'question')}, "
        f"{_change(result.difference, ruling.difference_interval)}; "
        f"{result.same_text:.0%} same text"
    )
    if ruling.status == "unconfirmed":
        summary += f"; {why_unconfirmed(result)}"
    errors = _accuracy_errors(result, ruling)
    if ruling.dropped and any(answer.cached for answer in paired.baseline):
        errors[0].details.append("The baseline was cached. --fresh-baselines rules out its luck.")
    return result, CheckBuilder("accuracy", summary, _STATUS[ruling.status], errors)


def why_unconfirmed(accuracy: Accuracy) -> str:
    near_zero = accuracy.baseline_interval[0] <= accuracy.margin
    cause = "the baseline is near zero" if near_zero else "there are too few questions"
    if (drop := accuracy.smallest_visible_drop) is None:
        return f"{cause}, so no drop could have shown"
    return f"{cause}, so the smallest drop that could have shown is {100 * drop:.1f} points"


def _accuracy_errors(result: Accuracy, ruling: Ruling) -> list[Finding]:
    findings = []
    if ruling.dropped:
        findings.append(
            Finding.of(
                "accuracy-drop",
                f"The pair scores {result.pair:.3f}, where a plain engine scores "
                f"{result.baseline:.3f}.",
                where={"measure": [result.difference, *result.difference_interval]},
                details=[
                    f"It lost {result.lost:,} of {counted(result.questions, 'answer')} and gained "
                    f"{result.gained:,}: {_change(result.difference, result.difference_interval)}, "
                    f"p = {result.p_adjusted:.2g} after Holm's correction."
                ],
            )
        )
    if ruling.below_band and result.expected is not None:
        low, high = result.pair_interval
        hint = ""
        if result.baseline_interval[1] < result.expected - result.band:
            hint = (
                "The plain engine is below the band too, so look at the model, the flags and "
                "the data before the transfer."
            )
        findings.append(
            Finding.of(
                "below-expected",
                f"The pair scores {result.pair:.3f} ({low:.3f} to {high:.3f}), where "
                f"{result.expected:g} ± {result.band:g} is expected.",
                hint,
                where={"measure": [result.pair, low, high]},
            )
        )
    return findings


def judge_drafts(paired: Paired, margin: float) -> tuple[Drafts | None, CheckBuilder]:
    def counts(arm: Sequence[Answer]) -> list[tuple[int, int]]:
        return [answer.drafts or (0, 0) for answer in arm]

    result = rule_on_drafts(counts(paired.baseline), counts(paired.pair), margin)
    if result is None:
        message = "The row speculates, but the plain engine reported no draft token."
        hint = "An engine that runs already needs --per-request-spec-decode-metrics detailed."
        uncounted = Finding.of("drafts-not-counted", message, hint)
        return None, CheckBuilder("drafts", "no draft tokens", "not-checked", [uncounted])
    change = _change(result.pair - result.baseline, result.difference_interval)
    summary = f"{result.pair:.1%} accepted against {result.baseline:.1%}, {change}"
    part = CheckBuilder("drafts", summary, _STATUS[result.status])
    if result.status == "fail":
        part.findings.append(
            Finding.of(
                "draft-acceptance-drop",
                f"The pair accepts {result.pair:.1%} of its draft tokens, where a plain "
                f"engine accepts {result.baseline:.1%}.",
                where={"measure": [result.pair - result.baseline, *result.difference_interval]},
                details=[f"Over {counted(result.questions, 'question')}: {change}."],
            )
        )
    return result, part


def _change(difference: float, interval: Interval) -> str:
    low, high = (100 * limit for limit in interval)
    return f"{100 * difference:+.1f} points ({low:+.1f} to {high:+.1f})"
