"""The gate, on made-up answers that the real lm-eval marks."""

from dataclasses import replace

import msgspec
import pytest

from hybridkv.launch import PairConfig
from hybridkv_checks import (
    Finding,
    Row,
    SweepOptions,
    judge_against,
    load_report,
    write_report,
)
from hybridkv_checks.sweep.eval_task import EvalTask
from hybridkv_checks.sweep.gate import judge_sweep
from hybridkv_checks.sweep.journal import Answer
from hybridkv_checks.sweep.plan import RowPlan, SweepPlan
from hybridkv_checks.sweep.record import RowRecord, reason_to_stop, sample
from hybridkv_checks.sweep.run import sweep_environment


@pytest.fixture(scope="module")
def eval_task(sums):
    return EvalTask("gsm8k", SweepOptions(data=sums, shots=0))


def answers(eval_task, right=range(100), **fields):
    return [
        Answer(
            question=q.number,
            request=q.digest,
            text=q.target if q.number in right else "#### 0",
            **fields,
        )
        for q in eval_task.questions
    ]


def record(eval_task, right=range(100), baseline=range(100), changes=(), **fields):
    pair = answers(eval_task, right, moved="pass", state="pass", bytes_compared=10, **fields)
    for number, change in dict(changes).items():
        pair[number] = msgspec.structs.replace(pair[number], **change)
    return RowRecord(ending="finished", pair=pair, baseline=answers(eval_task, baseline, **fields))


def judge(eval_task, *records, expected=None, speculates=False, **options):
    rows = [
        RowPlan(
            row=Row(name=f"r{n}", config=PairConfig(), expected=expected), speculates=speculates
        )
        for n in range(len(records))
    ]
    plan = SweepPlan(matrix="m", task="gsm8k", options=SweepOptions(**options), gpus=[], rows=rows)
    return judge_sweep(plan, eval_task, records, sweep_environment(plan), 1.0)


def outcome(report):
    return report.verdict, [finding.code for finding in report.findings]


def error(code):
    return Finding(code=code, severity="error", message=code)


def test_a_healthy_row_passes_with_confirmed_accuracy(eval_task, tmp_path):
    report = judge(eval_task, record(eval_task), expected=0.5)
    assert outcome(report) == ("pass", [])
    assert [check.status for check in report.checks] == ["pass"] * 3
    assert (report.evidence["requests"], report.evidence["bytes_compared"]) == (200, 2000)
    write_report(report, tmp_path)
    assert load_report(tmp_path / "report.json").evidence["rows"][0]["accuracy"]["pair"] == 0.5


@pytest.mark.parametrize(
    ("change", "verdict", "code"),
    [
        ({"moved": "fail", "finding": error("transfer-bypassed")}, "fail", "transfer-bypassed"),
        ({"state": "fail", "finding": error("transfer-mismatch")}, "fail", "transfer-mismatch"),
        ({"text": None, "error": "HTTP 500", "moved": "not-checked"}, "fail", "request-failed"),
        ({"moved": "not-checked", "state": "not-checked"}, "inconclusive", "transfer-not-seen"),
        ({"state": "not-checked", "blind": ["no room"]}, "inconclusive", "state-not-compared"),
    ],
)
def test_one_request_in_two_hundred_decides(eval_task, change, verdict, code):
    report = judge(eval_task, record(eval_task), record(eval_task, changes={150: change}))
    assert outcome(report) == (verdict, [code])
    assert [row["verdict"] for row in report.evidence["rows"]] == ["pass", verdict]
    assert report.findings[0].where["row"] == "r1"


def test_a_row_whose_planted_fault_never_fired_is_no_pass(eval_task, monkeypatch):
    monkeypatch.setattr(RowPlan, "planted", "tp-reshard")
    report = judge(eval_task, replace(record(eval_task), fault_firings=5), record(eval_task))
    assert outcome(report) == ("inconclusive", ["fault-never-fired"])
    assert [row["verdict"] for row in report.evidence["rows"]] == ["pass", "inconclusive"]
    assert report.evidence["fault_firings"] == 5


def test_an_error_still_counts_once_its_question_is_answered(eval_task):
    row = record(eval_task)
    row.pair.insert(0, Answer(question=3, request=eval_task.questions[3].digest, error="HTTP 500"))
    assert outcome(judge(eval_task, row)) == ("fail", ["request-failed"])


def test_nothing_moved_or_compared_is_no_pass(eval_task):
    idle = {n: {"moved": "not-applicable", "state": "not-applicable"} for n in range(200)}
    assert outcome(judge(eval_task, record(eval_task, changes=idle))) == (
        "inconclusive",
        ["nothing-moved"],
    )
    unsampled = {number: {"state": "not-checked"} for number in range(200)}
    assert outcome(judge(eval_task, record(eval_task, changes=unsampled)))[1] == [
        "state-not-compared"
    ]


def test_layers_that_the_probe_cannot_read_withhold_the_pass(eval_task):
    unread = Finding(code="state-not-checked", severity="warning", message="m", gap=True)
    report = judge(eval_task, replace(record(eval_task), remarks=[unread]))
    assert outcome(report) == ("inconclusive", ["state-not-checked"])
    assert report.checks[1].status == "not-checked"


def test_a_drop_fails_and_shows_the_flipped_answers(eval_task):
    report = judge(eval_task, record(eval_task, right=range(12, 101)))
    assert outcome(report) == ("fail", ["accuracy-drop"])
    accuracy = report.evidence["rows"][0]["accuracy"]
    assert (accuracy["lost"], accuracy["gained"], len(accuracy["flips"])) == (12, 1, 13)
    first = accuracy["flips"][0]
    assert (first["baseline"], first["pair"]) == (eval_task.questions[0].target, "#### 0")
    assert first["text"].startswith("Question: Café 0")


def test_a_score_below_the_band_fails_even_if_the_baseline_shares_it(eval_task):
    report = judge(eval_task, record(eval_task), expected=0.77)
    assert outcome(report) == ("fail", ["below-expected"])
    assert "plain engine is below the band too" in report.findings[0].hint


def test_other_text_with_the_same_marks_is_only_advice(eval_task):
    reworded = {q.number: {"text": f"So. {q.target}"} for q in eval_task.questions[:100]}
    report = judge(eval_task, record(eval_task, changes=reworded))
    assert report.verdict == "pass"
    assert report.evidence["rows"][0]["accuracy"]["same_text"] == 0.5


def test_unconfirmed_accuracy_is_said_and_can_be_required(eval_task):
    toy = record(eval_task, right=(), baseline=())
    report = judge(eval_task, toy)
    assert report.verdict == "pass"
    assert "unconfirmed" in report.summary
    assert report.checks[2].status == "not-checked"
    assert "no drop could have shown" in report.checks[2].summary
    assert outcome(judge(eval_task, toy, require_accuracy=True)) == (
        "inconclusive",
        ["accuracy-unconfirmed"],
    )
    noisy = judge(eval_task, record(eval_task, right=range(10, 110)))
    assert "smallest drop that could have shown is 5.0 points" in noisy.checks[2].summary


def test_too_few_questions_for_the_margin_withhold_the_pass(eval_task):
    noisy = record(eval_task, right=range(10, 110))
    assert outcome(judge(eval_task, noisy)) == ("inconclusive", ["accuracy-unconfirmed"])
    assert outcome(judge(eval_task, noisy, margin=0.05)) == ("pass", [])


def test_drafts_are_gated_though_the_text_is_the_same(eval_task):
    healthy = record(eval_task, drafts=(41, 100))
    assert judge(eval_task, healthy, speculates=True).checks[3].status == "pass"
    damaged = replace(record(eval_task, drafts=(29, 100)), baseline=healthy.baseline)
    assert outcome(judge(eval_task, damaged, speculates=True)) == (
        "fail",
        ["draft-acceptance-drop"],
    )
    assert outcome(judge(eval_task, record(eval_task), speculates=True))[1] == [
        "drafts-not-counted"
    ]


def test_skips_are_inconclusive_unless_allowed_and_something_ran(eval_task):
    skipped = RowRecord(ending="skipped", reason="It needs 2 GPUs.")
    assert outcome(judge(eval_task, record(eval_task), skipped)) == (
        "inconclusive",
        ["row-skipped"],
    )
    assert outcome(judge(eval_task, record(eval_task), skipped, allow_skips=True)) == (
        "pass",
        ["row-skipped"],
    )
    assert judge(eval_task, skipped, allow_skips=True).verdict == "inconclusive"
    dead = RowRecord(ending="error", reason="It died.")
    assert judge(eval_task, record(eval_task), dead, allow_skips=True).verdict == "inconclusive"


def test_an_unfinished_row_is_marked_only_up_to_its_first_hole(eval_task):
    row = replace(record(eval_task), ending="unfinished", reason="The budget ran out.")
    del row.pair[30]
    report = judge(eval_task, row)
    assert outcome(report) == ("inconclusive", ["row-unfinished"])
    assert report.evidence["rows"][0]["accuracy"]["questions"] == 30


def test_a_baseline_with_errors_withholds_the_pass(eval_task):
    row = record(eval_task)
    row.baseline[5] = Answer(question=5, request=eval_task.questions[5].digest, error="HTTP 500")
    assert outcome(judge(eval_task, row)) == ("inconclusive", ["baseline-failed"])


def test_a_known_drop_passes_and_a_deeper_one_does_not(eval_task):
    earlier = judge(eval_task, record(eval_task, right=range(12, 100)))
    assert (
        judge_against(judge(eval_task, record(eval_task, right=range(13, 100))), earlier).verdict
        == "pass"
    )
    assert (
        judge_against(judge(eval_task, record(eval_task, right=range(70, 100))), earlier).verdict
        == "fail"
    )


def test_a_known_mismatch_hides_no_new_one_of_a_later_request(eval_task):
    def wrong(layer):
        where = {"affected": [{"rank": 0, "part": "k", "layers": [layer]}]}
        finding = msgspec.structs.replace(error("transfer-mismatch"), where=where)
        return {"state": "fail", "finding": finding}

    def report(later):
        return judge(eval_task, record(eval_task, changes={0: wrong("a"), 9: wrong(later)}))

    assert judge_against(report("a"), report("a")).verdict == "pass"
    assert judge_against(report("b"), report("a")).verdict == "fail"


def test_a_row_stops_for_wrong_state_and_for_a_storm_of_errors():
    failed = Answer(question=0, request="", error="HTTP 500")
    assert reason_to_stop([failed] * 49) is None
    assert "50 failed" in reason_to_stop([failed] * 50)
    assert "wrong state" in reason_to_stop([Answer(question=0, request="", state="fail")])


def test_the_sample_starts_with_the_first_question_and_spans_the_run():
    assert sample(1319, 4) == {0, 329, 659, 989}
    assert sample(3, 32) == {0, 1, 2}


def test_the_sizes_of_a_fault_add_up_over_its_questions(eval_task):
    def wrong(error_size):
        size = {"layer": "a", "part": "k", "rank": 0, "requests": 1, "values": 2}
        where = {"sizes": [size | {"values_compared": 9, "largest_error": error_size}]}
        return {"state": "fail", "finding": Finding.of("transfer-mismatch", "m", where=where)}

    def report(later):
        return judge(eval_task, record(eval_task, changes={0: wrong(0.01), 9: wrong(later)}))

    [size] = report(500.0).findings[0].where["sizes"]
    assert (size["requests"], size["values"], size["largest_error"]) == (2, 4, 500.0)
    assert judge_against(report(500.0), report(0.01)).verdict == "fail"


def test_an_allowed_bug_in_a_question_excuses_nothing_else(eval_task):
    def struck(code, state):
        where = {"known_bugs": ["nixl-window-edge"]}
        return {"state": state, "finding": Finding.of(code, "m", where=where)}

    allowed = struck("known-bug-allowed", "not-applicable")
    report = judge(eval_task, record(eval_task, changes={3: allowed}))
    assert outcome(report) == ("pass", ["known-bug-allowed"])
    assert "nixl-window-edge (allowed)" in report.summary
    failed = allowed | {"text": None, "error": "HTTP 500"}
    assert judge(eval_task, record(eval_task, changes={3: failed})).verdict == "fail"
    other = {"state": "fail", "finding": error("live-entry-null")}
    changes = {3: struck("live-entry-null", "fail"), 4: other}
    assert (
        outcome(judge(eval_task, record(eval_task, changes=changes)))[1] == ["live-entry-null"] * 2
    )
