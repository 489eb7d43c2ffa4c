"""What the probe holds, who may read it, and how it goes away. Bad calls change none of that."""

import time
from types import SimpleNamespace

import msgspec
import pytest
import torch
from hypothesis import example, given, settings

from hybridkv.errors import UsageError
from hybridkv.probe.capture import watch as watches
from hybridkv.probe.capture.messages import GetDigests, GetTrace, GetValues, Release
from hybridkv.probe.capture.recorder import BatchRow
from hybridkv.probe.capture.watch import MAX_WATCH_BYTES, WATCH_ARGUMENT, Watch, watch_of
from hybridkv.probe.guard import Refusal
from hybridkv.probe.protocol import answered, unpack
from hybridkv.probe.samples import core
from hybridkv.probe.samples.calls import DigestJob, Poll, SampleCall, SampleUpdate, Stop
from hybridkv.probe.settings import TOKEN_VARIABLE
from tests.live.simulated import TOKENS, Engine, World, request
from tests.probe.fuzzing import near

FUZZ = settings(max_examples=50)
TaggedCall = GetTrace | GetDigests | GetValues | Release


def capture(engine, watch):
    (recorder,), (rank,) = engine.recorders, engine.ranks
    recorder.follow(watch.tag, watch, TOKENS)
    row = BatchRow(watch.tag, 0, TOKENS, 0, TOKENS, [torch.tensor(table) for table in rank.tables])
    recorder.before_forward(row)
    recorder.after_step(row)
    return recorder.by_tag[watch.tag]


def watching(tag="tag", **fields):
    return Watch(tag=tag, stages=("prefilled",), **{"memory_budget": 1000} | fields)


def order(key, **fields):
    settings = {"role": "prefill", "share": 1, "memory_budget": 1 << 20, "lease_seconds": 30}
    return msgspec.json.encode(Poll(key=key, **settings, **fields))


def serve(engine, body):
    return answered(lambda: core.answer(engine, body))


def poll(engine, key="key"):
    return unpack(serve(engine, order(key)), SampleUpdate)


def test_each_client_has_its_own_budget_and_can_release_all_of_it():
    engine = Engine()
    assert capture(engine, watching("a", owner="dead")).captures
    assert capture(engine, watching("b", owner="dead")).trace.over_budget
    assert capture(engine, watching("c", owner="alive")).captures
    engine.stores[0].answer(Release([], "dead"))
    assert list(engine.recorders[0].by_tag) == ["c"]


def test_captures_expire_unless_they_are_asked_for():
    engine = Engine()
    for tag in "ab":
        capture(engine, watching(tag, owner=tag)).used_at -= 800
    engine.stores[0].answer(GetTrace("b"))
    engine.recorders[0].expire(time.monotonic() + 200)
    assert list(engine.recorders[0].by_tag) == ["b"]


def test_an_aborted_request_is_no_longer_followed():
    (recorder,) = Engine().recorders
    recorder.follow("request", watching(), TOKENS)
    recorder.finished({"request", "another"})
    assert (recorder.by_request, list(recorder.by_tag)) == ({}, ["tag"])


def test_one_client_samples_at_a_time_and_a_dead_one_gives_way(monkeypatch):
    world, engine = World(monkeypatch), Engine()
    poll(engine, "dead")
    engine.prefill(1)
    with pytest.raises(Refusal, match="another client"):
        poll(engine, "next")
    serve(engine, msgspec.json.encode(Stop("stranger")))
    assert engine.recorders[0].by_tag and not engine.sampler.lapsed
    world.now += 31
    assert poll(engine, "next").samples == []
    assert not engine.recorders[0].by_tag
    serve(engine, msgspec.json.encode(Stop("next")))
    with pytest.raises(Refusal, match="has been stopped"):
        poll(engine, "next")


def test_a_sampled_request_cannot_be_read_by_its_tag():
    engine = Engine()
    poll(engine)
    engine.prefill(1)
    (sample,) = poll(engine).samples
    with pytest.raises(Refusal, match="does not leave the engine"):
        engine.stores[0].answer(GetValues(0, sample.id, "prefilled", {0: [0]}))


@pytest.mark.parametrize("params", ["text", {"do_remote_decode": 1, "transfer_id": "\ud800"}])
def test_odd_parameters_of_a_user_do_not_disturb_the_sampler(params, caplog):
    engine = Engine()
    poll(engine)
    engine.sampler.consider(request(1, params, cache_salt="\ud800"))
    assert (len(poll(engine).samples), caplog.text) == (isinstance(params, dict), "")


@pytest.fixture(scope="module")
def busy():
    return Engine()


def decoded(body, kind):
    """As the route does it."""
    try:
        return msgspec.json.decode(body, type=kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return None


def assert_answered_or_refused(packed):
    error = msgspec.msgpack.decode(packed)["error"]
    assert error is None or "Error: " not in error


@FUZZ
@given(near(TaggedCall))
def test_any_call_for_a_capture_is_answered_or_refused(busy, body):
    busy.stores[0].answer(Release(["tag"]))
    capture(busy, watching(memory_budget=1 << 20))
    if call := decoded(body, TaggedCall):
        assert_answered_or_refused(answered(lambda: busy.stores[0].answer(call)))


@FUZZ
@given(near(SampleCall))
@example(order("key", jobs=[DigestJob(2**64, 0, "gone", {})]))
def test_any_call_to_the_sampler_is_answered_or_refused(busy, body):
    if decoded(body, SampleCall):
        busy.scheduler.hybridkv_sampler = None
        assert_answered_or_refused(serve(busy, body))


@FUZZ
@given(near(Watch))
def test_only_a_signed_watch_counts_and_none_can_raise(busy, body):
    def read(signature):
        text = f"{signature}.{body.decode(errors='replace')}"
        return watch_of(SimpleNamespace(extra_args={WATCH_ARGUMENT: text}))

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(TOKEN_VARIABLE, "token")
        assert read(watches._signature("other", body)) is None
        watch = read(watches._signature("token", body))
    assert watch == decoded(body, Watch)
    if watch:
        busy.recorders[0].release([watch.tag])
        trace = capture(busy, watch).trace
        assert trace.steps and (trace.over_budget or trace.problem is None)


def test_a_watch_over_the_limit_is_refused_before_it_is_hashed(monkeypatch):
    with pytest.raises(UsageError, match="262,144 bytes"):
        watching(cuts=tuple(range(MAX_WATCH_BYTES // 4))).sign("token")
    monkeypatch.setenv(TOKEN_VARIABLE, "token")
    monkeypatch.delattr(watches, "_signature")
    long = SimpleNamespace(extra_args={WATCH_ARGUMENT: "." * (MAX_WATCH_BYTES + 1)})
    assert watch_of(long) is None
