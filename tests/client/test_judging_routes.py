"""Several routes in one report, and what HTTP alone can show. No engine."""

import itertools

import msgspec
import pytest

from hybridkv_checks.compare.counters import Sources, judge_reply, judge_sources, probe_absent
from hybridkv_checks.compare.evidence import OutputCheck
from hybridkv_checks.compare.logprobs import LogprobNoise, noise_gaps
from hybridkv_checks.report.records import warning
from hybridkv_checks.tables.summary import TraceJudge
from hybridkv_checks.tables.trace import Begin
from hybridkv_checks.verify.driver import Route
from hybridkv_checks.verify.routes import join_routes
from tests.report.samples import answered, over_http, request, transfer
from tests.tables.engine_model import PaperEngine
from tests.transfer.support import outcome

ROUTES = [
    Route(*ends) for ends in itertools.product(("prefill", "prefill-2"), ("decode", "decode-2"))
]
BYPASSED = request(first_query=0, transfer=None, recompute=None, continuation=None)


def joined(failing=(), **others):
    reports = {r: transfer(*[request()] * 9, *([BYPASSED] if r in failing else [])) for r in ROUTES}
    return join_routes(reports | {ROUTES[int(key[1:])]: one for key, one in others.items()})


def test_a_pass_counts_its_requests_and_claims_no_rate_for_chosen_prompts():
    report = joined(r0=transfer(*[request()] * 600))
    assert outcome(report) == ("pass", [])
    assert (report.evidence["requests"], report.evidence["rules_out_one_in"]) == (627, None)
    assert "627 requests on 4 routes" in report.summary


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


def judged(*requests, own=0.0, between=0.0, accepted=True):
    noise = LogprobNoise()
    noise.own, noise.between = own, between
    remarks = [*noise_gaps(noise), probe_absent("decode", accepted=accepted)]
    return over_http(*requests, remarks=remarks)


GOOD = answered()
FAILED_LOAD = answered("not-applicable", outputs=None, load_failure="HTTP 500")
UNSTEADY = answered(outputs=OutputCheck(status="not-checked", tokens=2, limit=0.1, first_wrong=1))


def test_http_alone_passes_only_if_the_user_accepts_it_and_says_what_it_left():
    assert outcome(judged(GOOD, accepted=False)) == ("inconclusive", ["probe-absent"])
    report = judged(GOOD)
    assert outcome(report) == ("pass", ["probe-absent"])
    assert "state itself was not checked" in report.summary
    assert [c.name for c in report.checks if c.status != "not-checked"] == ["moved", "outputs"]


@pytest.mark.parametrize(
    ("requests", "noise", "verdict", "code"),
    [
        ([GOOD, answered("fail")], 0, "fail", "transfer-bypassed"),
        ([GOOD, answered(error=0.5, limit=0.4)], 0.1, "fail", "output-mismatch"),
        ([GOOD, FAILED_LOAD], 0, "fail", "load-failed"),
        ([FAILED_LOAD], 0, "inconclusive", "connector-refused"),
        ([GOOD, UNSTEADY], 0.1, "inconclusive", "outputs-unsteady"),
        ([GOOD, answered("not-checked")], 0, "inconclusive", "transfer-not-seen"),
        ([answered(error=3.0, limit=4.0)], 1.0, "inconclusive", "outputs-too-noisy"),
        ([answered("not-applicable")], 0, "inconclusive", "nothing-compared"),
    ],
)
def test_each_thing_that_http_shows_withholds_the_pass(requests, noise, verdict, code):
    assert outcome(judged(*requests, own=noise)) == (verdict, [code, "probe-absent"])


def test_what_sets_the_engines_apart_is_not_taken_for_noise():
    assert judged(GOOD, own=0.2, between=0.4).verdict == "pass"
    for own, between in ((0.004, 0.4), (0, 0.1)):
        report = judged(GOOD, own=own, between=between)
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
