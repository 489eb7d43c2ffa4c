"""Several routes in one report, and what HTTP alone can show. No engine."""

import itertools
import math

import msgspec
import pytest
from hybridkv_checks.verify.outputs import Answered, OutputLedger, distance

from hybridkv_checks.compare.counters import Sources, judge_reply, judge_sources, probe_absent
from hybridkv_checks.report.records import warning
from hybridkv_checks.tables.summary import TraceJudge
from hybridkv_checks.tables.trace import Begin
from hybridkv_checks.verify.driver import Route
from hybridkv_checks.verify.routes import join_routes
from tests.report.samples import request, transfer
from tests.tables.engine_model import PaperEngine
from tests.transfer.support import outcome

ROUTES = [
    Route(*ends) for ends in itertools.product(("prefill", "prefill-2"), ("decode", "decode-2"))
]
BYPASSED = request(first_query=0, transfer=None, recompute=None, continuation=None)


def joined(failing=(), **others):
    reports = {r: transfer(*[request()] * 9, *([BYPASSED] if r in failing else [])) for r in ROUTES}
    return join_routes(reports | {ROUTES[int(key[1:])]: one for key, one in others.items()})


def test_a_pass_rules_out_only_what_the_least_tried_route_does():
    report = joined(r0=transfer(*[request()] * 600))
    assert outcome(report) == ("pass", [])
    assert (report.evidence["requests"], report.evidence["rules_out_one_in"]) == (627, 3)


@pytest.mark.parametrize(
    ("failing", "suspects"),
    [([1], []), ([1, 3], ["decode-2"]), ([2, 3], ["prefill-2"]), ([0, 3], []), (range(4), [])],
)
def test_bad_routes_are_named_and_an_engine_only_if_it_explains_them(failing, suspects):
    bad = [ROUTES[index] for index in failing]
    report = joined(bad)
    assert (report.verdict, report.evidence["suspects"]) == ("fail", suspects)
    assert [f.where["route"] for f in report.findings] == [[r.prefill, r.decode] for r in bad]
    assert [c.name for c in report.checks if c.status == "fail"] == [str(r) for r in bad]
    assert report.summary.startswith(f"{len(bad)} of 4 routes fail")


def test_other_routes_do_not_make_up_for_one_that_proved_nothing():
    report = joined(r2=transfer())
    assert outcome(report) == ("inconclusive", ["nothing-compared"])
    assert report.summary.startswith("On prefill-2 to decode:")


def test_what_all_routes_share_is_said_once():
    gap = warning("interrupted", "The run was interrupted.")
    report = join_routes({route: transfer(request(), gaps=[gap]) for route in ROUTES})
    assert (*outcome(report), report.summary) == ("inconclusive", ["interrupted"], gap.message)


@pytest.mark.parametrize(
    ("sources", "lengths", "status"),
    [
        (Sources(1, 99), [100], "pass"),
        (Sources(4, 96), [100], "pass"),
        (Sources(100, 0), [100], "fail"),
        (Sources(84, 16), [100], "fail"),
        (Sources(2, 0), [2], "fail"),
        (Sources(1, 0), [1], "not-applicable"),
        # Beside another request: both moved, one of the two did, or neither.
        (Sources(2, 598), [100], "pass"),
        (Sources(101, 499), [100], "not-checked"),
        (Sources(600, 0), [100], "fail"),
        # One of a wave was computed, and the others' loads must not vouch for it.
        (Sources(107, 693), [100] * 8, "not-checked"),
        (Sources(90, 5670), [90] * 64, "not-checked"),
        (Sources(8, 792), [100] * 8, "pass"),
    ],
)
def test_counters_prove_a_transfer_only_where_no_other_story_fits(sources, lengths, status):
    assert judge_sources(sources, lengths, block_size=16) == status


def test_a_reply_that_counts_its_cached_tokens_settles_it():
    assert [judge_reply(cached, 100, 16) for cached in (99, 0)] == ["pass", "fail"]


def test_a_token_that_left_the_top_list_counts_as_far_as_it_must_have_fallen():
    assert distance({"a": -0.5, "b": -3.0}, {"a": -0.75, "b": -3.0}) == 0.25
    assert distance({"a": -0.5, "b": -3.0}, {"c": -2.0, "b": -3.0}) == 2.5
    assert distance({}, {"a": -1.0}) == math.inf


def over_http(*rows, noise=0.0, own_share=1.0, accepted=True):
    ledger = OutputLedger()
    ledger.noise, ledger.own_noise = noise, own_share * noise
    for moved, errors, *failure in rows:
        row = Answered(request=1, label="test", prompt_tokens=9, moved=moved)
        row.outputs, row.logprob_error = ledger.judge_errors(errors), min(errors)
        ledger.add(row, *failure)
    return ledger.report({}, [probe_absent("decode", accepted=accepted)])


GOOD = ("pass", [0.0])


def test_http_alone_passes_only_if_the_user_accepts_it_and_says_what_it_left():
    assert outcome(over_http(GOOD, accepted=False)) == ("inconclusive", ["probe-absent"])
    report = over_http(GOOD)
    assert outcome(report) == ("pass", ["probe-absent"])
    assert "state itself was not checked" in report.summary
    assert [c.status for c in report.checks] == ["pass"] * 2 + ["not-checked"] * 3


@pytest.mark.parametrize(
    ("rows", "noise", "verdict", "code"),
    [
        ([GOOD, ("fail", [0.0])], 0, "fail", "transfer-bypassed"),
        ([GOOD, ("pass", [0.5] * 3)], 0.1, "fail", "output-mismatch"),
        ([GOOD, ("pass", [0.0], "HTTP 500")], 0, "fail", "load-failed"),
        ([("pass", [0.0], "HTTP 500")], 0, "inconclusive", "connector-refused"),
        ([GOOD, ("pass", [0.5, 0.0])], 0.1, "inconclusive", "outputs-unsteady"),
        ([GOOD, ("not-checked", [0.0])], 0, "inconclusive", "transfer-not-seen"),
        ([("pass", [3.0])], 1.0, "inconclusive", "outputs-too-noisy"),
        ([("not-applicable", [0.0])], 0, "inconclusive", "nothing-compared"),
    ],
)
def test_each_thing_that_http_shows_withholds_the_pass(rows, noise, verdict, code):
    assert outcome(over_http(*rows, noise=noise)) == (verdict, [code, "probe-absent"])


def test_what_sets_the_engines_apart_is_not_taken_for_noise():
    off = ("pass", [1.5])
    assert over_http(off, noise=0.4, own_share=0.5).verdict == "pass"
    assert over_http(GOOD, noise=0.1, own_share=0).verdict == "pass"
    report = over_http(off, noise=0.4, own_share=0.01)
    assert outcome(report) == ("inconclusive", ["engines-disagree", "probe-absent"])


def test_a_guest_scan_needs_reuse_on_each_engine():
    def scan(*engines):
        judge = TraceJudge()
        judge.add(Begin({"attached": True}))
        for name, engine in zip(("decode", "decode-2"), engines, strict=True):
            for event in engine.trace()[1:-1]:
                judge.add(msgspec.structs.replace(event, role=name))
        return judge.report()

    quiet = PaperEngine()
    quiet.admit("a")
    quiet.step(a=20)
    quiet.release("a")
    busy = [PaperEngine().exercise() for _ in range(3)]
    assert outcome(scan(*busy[:2])) == ("pass", ["scanned-as-guest"])
    report = scan(busy[2], quiet)
    assert outcome(report) == ("inconclusive", ["not-exercised", "scanned-as-guest"])
    assert "no reuse on decode-2" in report.findings[0].text()
