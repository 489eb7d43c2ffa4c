"""`--against` fails a known fault that has become larger, and excuses the same one again."""

import pytest

from hybridkv.state.capture_file import save_capture
from hybridkv.state.diff import Differ
from hybridkv_checks import diff_captures, judge_against, load_report
from hybridkv_checks.compare.evidence import Breach, Comparison, RuleCheck, WrongHeads
from tests.released.results import FILES
from tests.report.samples import request, scan, transfer
from tests.state.pools import Model, damaged, healthy
from tests.tables.engine_model import WINDOW


def off_by(error, tokens=1, lanes=None, length=9):
    """Head 0 of K is wrong in its first tokens."""
    model = Model(tokens=length)
    wrong = damaged(lambda truth: truth["k"][0, :tokens, :lanes].add_(error), model)
    return Comparison(rule="exact", diff=Differ(healthy(model), wrong).diff())


def run(*comparisons, seed=0):
    return transfer(*(request(transfer=each) for each in comparisons), evidence={"seed": seed})


def verdict(report, earlier):
    return judge_against(report, earlier).verdict


@pytest.mark.parametrize(
    ("error", "seed", "expected"),
    [(0.1, 0, "pass"), (0.2, 0, "fail"), (0.2, 1, "pass"), (300.0, 1, "fail")],
)
def test_a_larger_error_in_the_same_place_is_new(error, seed, expected):
    assert verdict(run(off_by(error), seed=seed), run(off_by(0.05))) == expected


def test_more_values_of_the_same_token_are_new():
    assert verdict(run(off_by(0.05)), run(off_by(0.05, lanes=1))) == "fail"


def test_more_tokens_of_a_later_request_are_new():
    small, wide = off_by(0.05), off_by(0.05, tokens=5)
    assert verdict(run(small, wide), run(small, small)) == "fail"
    assert verdict(run(small, small), run(small, wide)) == "pass"
    assert verdict(run(*[small] * 6), run(small, small)) == "pass"


def test_a_fault_that_follows_the_prompts_length_has_not_grown_on_a_longer_one():
    short, long = (
        request(2, transfer=off_by(0.05, length=1)),
        request(9, transfer=off_by(0.05, tokens=8, length=8)),
    )
    assert verdict(transfer(short, long), transfer(short)) == "pass"


@pytest.mark.parametrize("error", [300.0, float("inf")])
def test_a_larger_error_in_a_later_request_is_new(error):
    small = off_by(0.05)
    assert verdict(run(small, off_by(error)), run(small, small)) == "fail"
    assert verdict(run(small, small), run(small, small)) == "pass"


@pytest.mark.parametrize(("error", "expected"), [(1e-5, "pass"), (2.0, "fail")])
def test_changed_state_that_now_reaches_the_answer_is_new(error, expected):
    place = WrongHeads(healthy().shards[0].part, [0], (0, 1))
    kept = RuleCheck(breaches=[Breach(role="decode", step=2, position=10, places=[place])])

    def changed(logprob_error):
        return transfer(request(kept=kept, logprob_error=logprob_error))

    assert verdict(changed(error), changed(1e-6)) == expected


def test_a_larger_error_in_a_later_layer_of_a_capture_is_new(tmp_path):
    def diffed(error):
        def change(truth):
            truth["k"][0, 0].add_(0.05)
            truth["ssm"][0, 0].add_(error)

        save_capture(tmp_path / "a", healthy())
        save_capture(tmp_path / "b", damaged(change))
        return diff_captures(tmp_path / "a", tmp_path / "b")

    assert [verdict(diffed(error), diffed(0.05)) for error in (0.06, 300.0)] == ["pass", "fail"]


def test_a_table_fault_that_is_seen_far_more_often_is_new():
    def seen(times):
        report = scan(WINDOW)
        report.findings[0].where["sightings"] = times
        return report

    assert [verdict(seen(times), seen(10)) for times in (30, 300)] == ["pass", "fail"]


def test_a_released_report_excuses_no_larger_error():
    path = FILES / "transfer/report.json"
    report = load_report(path)
    report.findings[0].where["largest_error"] *= 100
    assert verdict(report, path) == "fail"


def test_a_finding_that_has_lost_its_size_excuses_nothing():
    earlier = run(off_by(0.05))
    del earlier.findings[0].where["largest_error"]
    assert verdict(run(off_by(0.05)), earlier) == "fail"
