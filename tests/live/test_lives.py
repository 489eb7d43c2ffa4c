"""A sampled request is held to `kept` to its last step, however long its answer takes."""

import msgspec
import pytest

from hybridkv.probe.capture.messages import RankTrace
from hybridkv.probe.protocol import unpack
from hybridkv.probe.samples.calls import SampleUpdate
from hybridkv_checks.live import run
from tests.live.simulated import TOKENS
from tests.live.test_watching import VALUE, sending
from tests.state.pools import Layout
from tests.transfer.support import outcome

STATE = ("ssm", 0, 0, 0)
CHANGED = ("fail", ["state-changed"])


class Answer:
    """One request on D, whose steps a test spreads over the rounds of a watch."""

    def __init__(self, p, d, prompt=1):
        self.p, self.d, self.prompt = p, d, prompt

    def begin(self):
        self.asked = self.d.begin(self.prompt, self.p.prefill(self.prompt))

    def step(self):
        self.d.step(self.asked)

    def end(self):
        self.d.end(self.asked)


def checks(report):
    return {check.name: check.status for check in report.checks}


def test_a_healthy_answer_passes_at_its_end_and_the_summary_says_what_is_left_out(world, p, d):
    answer, held = Answer(p, d), []

    def look():
        held.extend(one.captures for one in d.recorders[0].by_tag.values())

    report = world.watch(answer.begin, *[answer.step] * 8, look, answer.end)
    assert outcome(report) == ("pass", [])
    assert checks(report) == {"moved": "pass", "transfer": "pass", "kept": "pass"}
    assert "no reference" in report.summary
    assert held == [{}], "a long answer holds no capture"


@pytest.mark.parametrize("place", [STATE, VALUE])
@pytest.mark.parametrize("step", [2, 12])
def test_a_change_between_two_steps_of_d_names_its_step(world, p, place, step):
    d = world.add("decode", Layout(tp=2))
    answer = Answer(p, d)
    healthy = [answer.step] * (step - 2)
    report = world.watch(answer.begin, *healthy, lambda: d.flip(*place), answer.step, answer.end)
    assert outcome(report) == CHANGED
    where = report.findings[0].where
    assert (where["side"], where["step"], where["part"]) == ("D", step, place[0])
    assert checks(report) == {"moved": "pass", "transfer": "pass", "kept": "fail"}


@pytest.mark.parametrize("is_taken", [True, False])
def test_a_change_between_two_chunks_of_p_fails_though_d_gets_the_same_bytes(world, p, d, is_taken):
    def traffic():
        asked = p.wait(1, {"do_remote_decode": True}, loading=False)
        p.schedule(asked, TOKENS)
        p.step(asked, 0, 7)
        p.flip(*VALUE)
        d.flip(*VALUE)
        p.step(asked, 7, TOKENS)
        ticket = {"remote_request_id": asked.request_id}
        p.sampler.finished(asked, ticket)
        if is_taken:
            d.decode(1, ticket)

    report = world.watch(traffic)
    where = report.findings[0].where
    assert (report.findings[0].code, where["side"], where["step"]) == ("state-changed", "P", 2)


def test_a_request_that_needed_no_transfer_is_held_to_kept_too(world, p, d):
    def traffic():
        asked = d.wait(2, None, loading=False)
        d.schedule(asked, TOKENS + 1)
        d.step(asked, 0, TOKENS + 1)
        d.flip(*STATE)
        d.step(asked)
        d.end(asked)

    assert outcome(world.watch(sending(p, d), traffic)) == CHANGED


def test_a_preempted_request_is_followed_again_and_raises_no_alarm(world, p, d):
    answer = Answer(p, d)

    def resume():
        d.flip(*STATE)
        d.schedule(answer.asked, TOKENS + 1)
        d.step(answer.asked, 0, TOKENS + 2)

    steps = answer.begin, answer.step, int, int, resume, answer.step
    assert outcome(world.watch(*steps, answer.end)) == ("pass", [])
    d.flip(*STATE)
    report = world.watch(*steps, lambda: d.flip(*STATE), answer.step, answer.end)
    assert (outcome(report), report.findings[0].where["step"]) == (CHANGED, 5)


def test_a_change_is_reported_while_the_answer_runs_on(world, p, d):
    answer = Answer(p, d)
    steps = answer.begin, int, int, lambda: d.flip(*STATE), answer.step
    assert outcome(world.watch(*steps, until_fail=True, duration=100)) == CHANGED
    assert world.now < 5


def test_answers_that_outlast_the_watch_neither_hold_it_up_nor_count_as_passes(world, p, d):
    long = [Answer(p, d, prompt).begin for prompt in (2, 3)]
    report = world.watch(sending(p, d), *long)
    assert outcome(report) == ("pass", ["samples-not-compared"])
    assert report.evidence["requests"] == 1 and "leaves out 2" in report.summary
    assert report.evidence["not_compared"] == {"still-answering": 2}
    assert world.now < 2 + run._DRAIN_SECONDS
    assert not any(one.by_tag or one.living for one in d.recorders)
    assert outcome(world.watch(*long)) == ("inconclusive", ["samples-not-compared"])


def test_an_answer_that_outgrows_the_budget_is_no_pass(world, p, d):
    answer, budget = Answer(p, d), 20_000

    def long_answer():
        for _ in range(budget // 50):
            answer.step()
            assert sum(one.nbytes for one in d.recorders[0].by_tag.values()) <= 1.1 * budget

    report = world.watch(answer.begin, int, int, int, long_answer, answer.end, memory_budget=budget)
    assert (report.verdict, report.evidence["not_compared"]) == ("inconclusive", {"over-budget": 1})


def test_no_token_or_fingerprint_of_an_answer_leaves_the_engine(world, p, d):
    answer = Answer(p, d)
    world.watch(answer.begin, answer.step, lambda: d.flip(*STATE), answer.step, answer.end)
    traces: list[RankTrace] = []
    for packed in (*p.sent, *d.sent):
        try:
            news = unpack(packed, SampleUpdate)
        except msgspec.ValidationError:
            continue
        traces += [trace for rank in news.ranks for trace in rank.traces.values()]
    stints = [stint for trace in traces for stint in trace.history.stints]
    assert any(stint.changes for stint in stints)
    assert not any(stint.tokens or stint.restored or stint.written for stint in stints)


def test_other_weights_fail_only_the_routes_that_join_them(world, p, d):
    drifted = world.add("decode-2")
    drifted.model.weight[0, 0] += 1e-6
    report = world.watch(sending(p, d), sending(p, drifted, (2,)))
    assert outcome(report) == ("fail", ["engines-disagree"])
    assert report.findings[0].where["route"] == ["prefill", "decode-2"]
    assert report.evidence["by_route"]["prefill to decode"] == {"pass": 1}


def test_a_head_need_equal_only_one_of_its_replicas_on_p(world, d):
    p = world.add("prefill", Layout(tp=4))
    for rank, verdict in zip(p.ranks[2:], ("pass", "fail"), strict=True):
        (index,) = (index for index, at in rank.live.items() if at == VALUE)
        rank.pool[index] += 1
        assert world.watch(sending(p, d)).verdict == verdict
