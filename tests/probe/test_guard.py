"""An error in any hook costs the probe, and neither the engine nor an answer."""

import os
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest

from hybridkv.client.engine import EngineClient
from hybridkv.launch import PairConfig, attach, launch_pair, plan_pair
from hybridkv.probe.guard import Refusal, guard
from hybridkv_checks import Workload, run_doctor, scan_tables, verify_cache, verify_transfer
from tests.compat.edited_vllm import add_plugin
from tests.live.traffic import prompt_of, send, watched
from tests.transfer.support import mtp

OFF = "The hybridkv probe is off after"


def fail(*_, **__):
    raise KeyError("moved")


@pytest.mark.parametrize("moment", ["before", "after"])
def test_the_method_runs_once_and_the_error_is_logged_once(moment, caplog):
    calls, seen = [], []
    engine = SimpleNamespace(step=lambda number: calls.append(number) or number, other=lambda: 0)
    guard.wrap(engine, "step", **{moment: fail})
    guard.wrap(engine, "other", before=lambda: seen.append("hook"))
    guard.wrap(engine, "other", before=fail, even_when_off=True)
    assert [engine.step(1), engine.step(2), engine.other()] == [1, 2, 0]
    assert (calls, seen, caplog.text.count(OFF)) == ([1, 2], [], 1)
    with pytest.raises(Refusal, match=r"its hook on step \(KeyError: 'moved'\)"):
        guard.refuse_if_off()
    guard.problem = None


def test_a_changed_signature_costs_the_hook_alone():
    engine = SimpleNamespace(step=lambda stream, request: request)
    guard.wrap(engine, "step", before=lambda request: None)
    assert engine.step("stream", request="request") == "request"
    assert "TypeError" in guard.problem
    guard.problem = None


def test_the_engines_own_error_stays_its_own():
    engine = SimpleNamespace(step=fail)
    guard.wrap(engine, "step", before=lambda: None)
    with pytest.raises(KeyError):
        engine.step()


def test_a_hook_leaves_an_iterator_for_the_engine():
    pool, seen = SimpleNamespace(free=lambda blocks: list(blocks)), []
    unhook = guard.wrap(
        pool, "free", before=lambda blocks: seen.extend(blocks), lists_iterators=True
    )
    assert (pool.free(reversed([1, 2])), pool.free(blocks=iter([3]))) == ([2, 1], [3])
    unhook()
    pool.free([4])
    assert seen == [2, 1, 3]


def transfer(pair):
    return verify_transfer(pair, Workload(lengths=(70,)))


def scan(pair):
    return scan_tables(pair, requests=32, allow=["padded-one-token-prompt"])


def caches(pair):
    decode = attach([], pair.decode_url, probe_token=pair.probe_token)
    return verify_cache(decode, Workload(scenarios=["salts"]))


def watch(pair):
    with watched(pair) as watching:
        send(pair, [{"prompt": prompt_of(70, os.urandom(4))}])
    return watching.report


# Each hook by its function's name, with a check that makes it run.
HOOKS = {
    **dict.fromkeys(["announce", "cut_chunk", "note_hit", "note", "note_requests"], transfer),
    **dict.fromkeys(["capture_before_forward", "keep_output", "capture_after_step"], transfer),
    **dict.fromkeys(
        ["capture_on_arrival", "read_after_forward", "is_due_for_preemption", "poison_loads"],
        transfer,
    ),
    **dict.fromkeys(["note_arrival", "hold_early_requests", "return_held_requests"], transfer),
    **dict.fromkeys(["before_lookup", "list_offloaded", "abort_what_is_due"], caches),
    **dict.fromkeys(["note_freed", "reuse_what_was_freed"], caches),
    **dict.fromkeys(["consider", "note_end", "note_loads"], watch),
    **dict.fromkeys(["note_allocation", "note_release", "note_references"], scan),
    **dict.fromkeys(["note_admission", "note_loading", "note_aborts"], scan),
    **dict.fromkeys(["note_planning", "note_plan", "before_step", "before_forward"], scan),
    **dict.fromkeys(["after_forward", "after_drafting", "start_clock", "after_sampling"], scan),
}
# It cannot fail on one rank alone: all that it reads comes from the scheduler.
BARRIER = "note_step", "wait_after_poison"


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    folder = tmp_path_factory.mktemp("guard")
    add_plugin(folder, (Path(__file__).parent / "sabotage.py").read_text())
    (target := folder / "sabotage").write_text("")
    path = os.pathsep.join([str(folder), *filter(None, [os.environ.get("PYTHONPATH")])])
    env = {"PYTHONPATH": path, "SABOTAGE": str(target)}
    config = PairConfig(
        model="toy:qwen3.5",
        device="cpu",
        probe=True,
        decode_tp=2,
        vllm_args=mtp(2),
        prefill_env=env,
        decode_env=env,
    )
    with launch_pair(plan_pair(config), folder) as pair:
        yield SimpleNamespace(pair=pair, target=target, answers=answers(pair))


def answers(pair):
    body = {"prompt": prompt_of(150, 0), "max_tokens": 12, "cache_salt": os.urandom(8).hex()}
    with closing(EngineClient(pair, "decode")) as decode:
        alone = decode.complete(body["prompt"], 12, cache_salt=os.urandom(8).hex()).token_ids
    return send(pair, [body])[0][0]["text"], alone


def times_logged(pair):
    return [pair.logs[name].read_text().count(OFF) for name in ("prefill", "decode")]


@pytest.mark.slow
@pytest.mark.parametrize("hook", HOOKS)
def test_an_error_in_a_hook_makes_the_check_inconclusive_and_the_engine_answers(rig, hook):
    logged = times_logged(rig.pair)
    rig.target.write_text(hook)
    report = HOOKS[hook](rig.pair)
    assert report.verdict == "inconclusive", report.summary
    assert "switched itself off" in report.summary and f"KeyError: '{hook}'" in report.summary
    assert answers(rig.pair) == rig.answers
    rig.pair.raise_if_dead()
    more = [now - then for now, then in zip(times_logged(rig.pair), logged, strict=True)]
    assert more == [0, 1]


@pytest.mark.slow
def test_every_hook_has_been_tried_and_doctor_says_that_the_probe_is_off(rig):
    rig.target.write_text("")
    assert [check(rig.pair).verdict for check in (transfer, scan)] == ["pass", "pass"]
    with watched(rig.pair):
        pass
    assert set(rig.target.with_name("hooks").read_text().split()) == {*HOOKS, *BARRIER}

    rig.target.write_text("announce")
    transfer(rig.pair)
    url = rig.pair.endpoints["decode"].url
    report = run_doctor(decode=url, probe_token=rig.pair.probe_token, only=["engines"])
    assert (report.verdict, report.findings[0].code) == ("fail", "probe-refused")
