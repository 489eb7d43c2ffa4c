"""How the state of a prefix hit is judged, against an engine that plays back prepared snapshots."""

from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from hybridkv.client.probe import Trace
from hybridkv.probe.capture.messages import Step
from hybridkv.probe.history.records import Forward, History, Rows, Stint
from hybridkv.roles import ENGINE_ROLES
from hybridkv_checks.compare.history import ComputedState, Leg
from hybridkv_checks.scenario.engines import Run
from hybridkv_checks.scenario.records import Request
from hybridkv_checks.scenario.runner import Sent
from hybridkv_checks.tables.resume import HitComparer, judge_hit
from hybridkv_checks.verify.examine import Examiner
from tests.state.pools import Model, damaged, healthy

FULL, HALF = Model(), Model(dtype=torch.bfloat16)
PROMPT, HIT = [30] * 20, 16


def doubled(name, model=FULL):
    return damaged(lambda truth: truth[name].mul_(2), model)


def trace_of(state, start, fingerprint=7, **fields):
    """Every head of its first part has this fingerprint, for each of the tokens before `HIT`."""
    values = np.full((HIT, state.shards[0].part.heads), fingerprint, "<i8")
    rows = {"restored" if start else "written": [Rows(0, 0, HIT, 8, values.tobytes())]}
    stint = Stint(tokens=PROMPT, first_step=1, steps=[Forward(start, 20, 20, 0, False)], **rows)
    traced = {"histories": [History(bundles=[[0]], stints=[stint])], "steps": [Step(start, 20, 99)]}
    snapshots = dict.fromkeys(("resumed", "stepped"), state)
    return Trace(request_id="r", first_query=start, **traced | {"snapshots": snapshots} | fields)


def rank_of(state, has_experts=False, opaque=()):
    parts = [shard.part for shard in state.shards]
    facts = {"has_experts": has_experts, "device": "cpu", "tp": 1, "prefix_caching": True}
    engine = SimpleNamespace(dtype=parts[0].dtype, **facts)
    sizes = {"bytes_per_token": 1, "recurrent_bytes": 1, "poison": []}
    return SimpleNamespace(parts=parts, engine=engine, opaque=opaque, unchecked={}, **sizes)


def judge(hit, fresh, rechunked=None, *, restored=7, kept=True, **model):
    """`rechunked` is what fresh runs give with uneven chunks."""
    rank = rank_of(hit, **model)

    def replay(role, replicas, tokens, cuts, step):
        state = rechunked if rechunked and len(cuts) > 2 else fresh
        return Run(role, trace_of(state, 0))

    probe = SimpleNamespace(facts=rank.engine, model=rank, engine=SimpleNamespace(name="decode"))
    engines = SimpleNamespace(
        probes=dict.fromkeys(ENGINE_ROLES, probe),
        edges=SimpleNamespace(max_model_len=100, vocab_size=100),
        rounds_otherwise=False,
        holding=nullcontext,
        replay=replay,
    )
    trace = trace_of(hit, HIT, restored, **({} if kept else {"snapshots": {}}))
    computed, leg = ComputedState(), Leg("decode", "decode", [rank], trace)
    computed.add(Leg("decode", "decode", [rank], trace_of(hit, 0)))
    computed.add(leg)
    return judge_hit(Sent(Request("hit", PROMPT), PROMPT, "hit"), leg, computed, Examiner(engines))


def test_a_hit_that_equals_a_fresh_run_is_judged_sound():
    result = judge(healthy(), healthy())
    assert (result.where, result.unjudged) == (None, None)
    assert result.bytes_compared > 0


def test_state_that_no_request_computed_is_wrong_however_little_it_differs():
    result = judge(healthy(HALF), healthy(HALF), restored=8, has_experts=True)
    assert (result.where["part"], result.where["rule"], result.unjudged) == ("k", "exact", None)


@pytest.mark.parametrize(
    ("name", "model", "has_experts"),
    [("ssm", HALF, False), ("ssm", FULL, True), ("k", HALF, True)],
    ids=["no experts", "experts in float32", "before the first expert"],
)
def test_wrong_state_that_nothing_excuses_is_located(name, model, has_experts):
    result = judge(doubled(name, model), healthy(model), has_experts=has_experts)
    assert (result.where["part"], result.unjudged) == (name, None)


@pytest.mark.parametrize(
    ("states", "model", "words"),
    [
        ((doubled("ssm"), healthy(), doubled("ssm")), {}, "runs of mamba differ too much"),
        ((doubled("ssm", HALF), healthy(HALF)), {"has_experts": True}, "mamba differ too much"),
        ((healthy(), healthy()), {"kept": False}, "kept no state"),
        ((healthy(), healthy(Model(window=4))), {}, "attention"),
        ((healthy(), healthy()), {"opaque": {"mamba": "no family"}}, "mamba is opaque"),
    ],
)
def test_a_hit_that_cannot_be_judged_says_why(states, model, words):
    result = judge(*states, **model)
    assert result.where is None
    assert words in result.unjudged


def test_the_captures_of_a_conversation_are_released():
    released = []
    probe = SimpleNamespace(
        ranks=[rank_of(healthy())], trace=lambda *_, **__: Trace(), release=released.extend
    )
    engine = SimpleNamespace(name="decode", replica=None, endpoint=SimpleNamespace(role="decode"))
    conversation = [Request(label, PROMPT, legs="decode") for label in ("first", "hit")]
    comparer = HitComparer({"decode": probe})
    comparer.consider(conversation, SimpleNamespace(prefill=None, decode=engine))
    comparer.note([Sent(request, PROMPT, request.label) for request in conversation])
    assert (list(comparer.compare()), released) == ([], ["first", "hit"])
