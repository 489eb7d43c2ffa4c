"""Hangs, aborts, retries and mix-ups: which of them withhold the pass, and which must not."""

from types import SimpleNamespace

import pytest
import torch

from hybridkv.client.sample_probe import SampleProbe
from hybridkv.probe.capture.store import PIECES_PER_SHARD
from hybridkv.probe.samples import sampler
from hybridkv.probe.samples.calls import DigestJob, Poll
from hybridkv_checks.live import run
from tests.live import simulated
from tests.live.test_watching import VALUE, sending
from tests.transfer.support import outcome

CLEAN, WARNED = ("pass", []), ("pass", ["samples-not-compared"])
BLIND = ("inconclusive", ["state-not-checked"])
NOTHING = {"remote_num_tokens": 0}


@pytest.fixture
def watch(world, p, d):
    """Beside three healthy requests. A number among the steps lets so many seconds go by."""

    def watch(*steps):
        rounds = [[step] if callable(step) else [int] * (2 * step) for step in steps]
        return world.watch(sending(p, d, range(100, 103)), *(r for some in rounds for r in some))

    return watch


@pytest.mark.parametrize(
    ("loading", "seconds", "expected"), [(True, 12, BLIND), (False, 12, WARNED), (True, 1, CLEAN)]
)
def test_only_a_quick_abort_is_excused(watch, p, d, loading, seconds, expected):
    held = []
    report = watch(
        lambda: held.append(d.wait(1, p.prefill(1), loading=loading)),
        seconds,
        lambda: d.abort(*held),
    )
    assert outcome(report) == expected


@pytest.mark.parametrize("reply", [True, False])
def test_a_load_that_still_hangs_at_the_end_withholds_the_pass(watch, p, d, reply):
    report = watch(lambda: d.wait(1, p.prefill(1, reply=reply, name="a"), name="a"), 2)
    assert (outcome(report), "may have hung" in report.summary) == (BLIND, True)


def test_a_load_that_ended_did_not_hang_however_long_it_then_queues(watch, p, d):
    held = []
    report = watch(
        lambda: held.append(d.wait(1, p.prefill(1))),
        12,
        lambda: d.sampler.loads_ended([held[0].request_id]),
    )
    assert outcome(report) == WARNED


def test_a_pushed_request_that_waits_for_p_did_not_hang(watch, p, d):
    held = []

    def both_legs():
        held.append(p.wait(1, {"do_remote_decode": True}, loading=False, name="a"))
        held.append(d.wait(1, {"remote_request_id": "a"}, name="a"))

    assert outcome(watch(both_legs, 12, lambda: [p.abort(held[0]), d.abort(held[1])])) == CLEAN


def test_a_p_that_hands_over_nothing_fails_unless_drafts_explain_it(watch, p, d, monkeypatch):
    def declined():
        d.decode(1, p.prefill(1, reply=NOTHING), stop=0)

    report = watch(declined)
    assert outcome(report) == ("fail", ["transfer-bypassed"])
    assert "nothing to load" in report.findings[0].text()
    monkeypatch.setattr(simulated, "DRAFT_TOKENS", simulated.TOKENS)
    assert outcome(watch(declined)) == CLEAN


@pytest.mark.parametrize("link", ["a-0123abcd", "a"], ids=["pull", "push"])
def test_a_retry_on_a_p_that_was_not_given_is_no_mismatch(watch, p, d, link):
    def retry():
        p.prefill(1, reply={"remote_request_id": "a", "remote_engine_id": p.name}, name="a")
        d.flip(*VALUE)
        d.decode(1, {"remote_request_id": link, "remote_engine_id": "elsewhere"}, name="a")

    assert outcome(watch(retry)) == WARNED


def test_a_pushed_request_is_still_matched_by_its_id(watch, p, d):
    def push():
        d.flip(*VALUE)
        d.decode(1, p.prefill(1, name="a") | {"remote_request_id": "a"}, name="a")

    assert outcome(watch(push)) == ("fail", ["transfer-mismatch"])


PUSHED = {"remote_request_id": "a"}


@pytest.mark.parametrize("is_sampled", [True, False])
@pytest.mark.parametrize("link", ["a", "cmpl-a"])
def test_a_pushed_retry_is_not_compared_with_the_first_run(
    watch, p, d, monkeypatch, is_sampled, link
):
    held, reply = [], {"remote_request_id": link}

    def retry():
        with monkeypatch.context() as patch:
            patch.setattr(sampler, "MAX_HELD", sampler.MAX_HELD * is_sampled)
            p.prefill(1, reply=reply, name="a")
        d.flip(*VALUE)
        d.load(*held)

    report = watch(
        lambda: p.prefill(1, reply=reply, name="a"),
        lambda: held.append(d.wait(1, PUSHED, name="a")),
        retry,
    )
    assert report.verdict == "pass" and "several of P's legs" in report.findings[0].text()


@pytest.mark.parametrize(
    ("aborted", "ticket", "expected"),
    [
        ("a", PUSHED, WARNED),
        ("b", PUSHED, ("fail", ["load-failed"])),
        ("a", {"remote_lease": "of a later run"}, ("fail", ["load-failed"])),
    ],
)
def test_a_failed_push_is_excused_only_by_the_abort_of_its_own_leg(
    watch, p, d, aborted, ticket, expected
):
    def hang_up():
        p.abort(p.wait(1, {"do_remote_decode": True}, loading=False, name=aborted))
        d.decode(1, ticket, failed=True, name="a")

    assert outcome(watch(hang_up)) == expected


def test_a_retry_that_comes_once_p_has_stopped_sampling_is_not_compared(world, p, d):
    def first_run():
        sending(p, d, range(100, 103))()
        p.prefill(1, reply=PUSHED, name="a")

    def retry():
        assert p.sampler.order.share == 0
        d.flip(*VALUE)
        d.decode(1, PUSHED, name="a")

    assert outcome(world.watch(first_run, retry, duration=0.5)) == WARNED


def test_an_abort_excuses_neither_an_earlier_failure_nor_that_of_a_retry(watch, p, d):
    held = []

    def begin():
        held.append(p.wait(1, {"do_remote_decode": True}, loading=False, name="a"))

    def abort():
        p.abort(held.pop())

    def fail():
        d.decode(1, PUSHED, failed=True, name="a")

    assert watch(begin, fail, 1, abort).verdict == "fail"
    assert watch(begin, abort, lambda: p.prefill(1, reply=PUSHED, name="a"), fail).verdict == "fail"


@pytest.mark.parametrize("name", ["a", None])
def test_the_ticket_of_a_request_that_was_not_sampled_never_passes(watch, p, d, name):
    def mix_up():
        d.flip(*VALUE)
        d.decode(1, p.prefill(1, name=name) | {"remote_request_id": "b-0123abcd"}, name=name)

    report = watch(mix_up, 1)
    assert (report.verdict, "another ticket" in report.summary) == ("inconclusive", True)


@pytest.mark.parametrize(
    "field", [{"lora_request": SimpleNamespace(lora_name="a")}, {"prompt_embeds": torch.ones(2, 2)}]
)
def test_state_of_another_adapter_or_embedding_never_passes(watch, p, d, field):
    assert outcome(watch(lambda: d.decode(1, p.prefill(1, **field), **field))) == CLEAN
    assert watch(lambda: d.decode(1, p.prefill(1, **field))).verdict == "inconclusive"


def test_a_bypass_by_the_prompt_alone_fails_only_as_most_of_a_route(watch, p, d):
    def cancelled_then_sent_to_d(count):
        return watch(
            lambda: [p.prefill(prompt) for prompt in range(count)],
            4,
            lambda: [d.decode(prompt, None, stop=0) for prompt in range(count)],
        )

    assert outcome(cancelled_then_sent_to_d(1)) == WARNED
    report = cancelled_then_sent_to_d(5)
    assert (report.verdict, report.findings[0].code) == ("fail", "transfer-bypassed")
    assert "5 of 8" in report.summary and report.checks[0].status == "fail"


def test_a_lease_that_ran_out_withholds_the_pass(world, watch):
    report = watch(2, lambda: setattr(world, "now", world.now + run.LEASE_SECONDS))
    assert (report.verdict, "lapsed" in report.summary) == ("inconclusive", True)


def test_a_load_that_fails_while_the_watch_ends_is_kept(world, p, d):
    def late():
        assert p.sampler.order.share == 0
        d.decode(2, p.prefill(2), failed=True)

    report = world.watch(lambda: p.prefill(1), late, duration=0.5)
    assert (report.verdict, report.findings[0].code) == ("fail", "load-failed")


def test_a_capture_is_digested_only_so_often(p):
    order = Poll(key="k", role="prefill", share=1, memory_budget=1 << 20, lease_seconds=30)
    probe = SampleProbe(p, "token", order)
    probe.poll()
    p.prefill(1)
    ((tag, trace),) = probe.poll()[0].ranks[0].traces.items()
    shards = trace.captures["prefilled"].shards
    piece = (0, (shards[0].start, shards[0].stop))
    most = PIECES_PER_SHARD * len(shards)
    probe.jobs = [DigestJob(at, 0, tag, {0: [piece] * count}) for at, count in enumerate((most, 1))]
    digests = probe.poll()[0].ranks[0].digests | probe.poll()[0].ranks[0].digests
    assert (len(digests[0]), digests[1]) == (most, None)
