"""What counts as noise, what a GPU adds to it, and what must never hide in it."""

import itertools
import math
import random

import pytest
import torch
from msgspec.structs import replace

from hybridkv.client.completion import Token
from hybridkv.probe.capture.messages import RankInfo
from hybridkv.probe.capture.weights import weight_sums
from hybridkv.state.diff import Differ, Scope
from hybridkv_checks.compare.logprobs import (
    LogprobNoise,
    judge_outputs,
    noise_gaps,
    token_error,
    token_errors,
)
from hybridkv_checks.compare.tolerance import Tolerance
from hybridkv_checks.compare.weights import differing_weights
from hybridkv_checks.scenario.budget import capture_bytes, fitting_values, history_bytes
from hybridkv_checks.scenario.default import default_scenario
from hybridkv_checks.scenario.records import Edges, Round, longest_of
from hybridkv_checks.scenario.workload import DEFAULT_MEMORY_BUDGET
from hybridkv_checks.verify.repeats import Repeatability
from tests.client.stand_ins import facts
from tests.report.samples import request, transfer
from tests.state.pools import Layout, Model, engine, healthy, snapshot

K, *_, SSM = (shard.part for shard in healthy().shards)


def rank_info(parts=(), token_bytes=0, state_bytes=0, tp=1, **changes):
    return RankInfo(
        engine=facts("kv_both", tp=tp, **changes),
        arithmetic={"TP": str(tp), "expert parallelism": "False"},
        replica=0,
        parts=list(parts),
        bytes_per_token=token_bytes,
        recurrent_bytes=state_bytes,
        **{name: {} for name in ("kinds", "opaque", "unchecked")},
    )


def test_a_token_that_left_the_top_list_counts_as_far_as_it_must_have_fallen():
    ours = Token(2, {1: -0.5, 2: -3.0})
    assert token_error(ours, Token(2, {1: -0.75, 2: -3.0})) == 0.25
    assert token_error(ours, Token(2, {3: -2.0, 2: -3.0})) == 2.5
    assert token_error(ours, Token(2, {2: math.nan})) == math.inf


def test_a_forced_token_far_below_the_likeliest_does_not_widen_a_tie_for_fifth_place():
    top = {n: -1.0 - n for n in range(4)} | {9: -20.0}
    assert token_error(Token(9, top | {4: -5.0}), Token(9, top | {5: -5.0})) == 0


def test_every_token_of_an_answer_is_judged_and_the_first_wrong_one_is_named():
    right = [Token(1, {1: -0.1, 2: -3.0})] * 70
    answer = [*right[:68], Token(1, {1: -0.1, 2: -3.1}), right[0]]
    assert judge_outputs(token_errors(right, right), 1e-3).status == "pass"
    check = judge_outputs(token_errors(right, answer), 1e-3)
    assert (check.status, check.first_wrong, check.tokens) == ("fail", 68, 70)
    assert transfer(request(outputs=check, logprob_error=0.1)).findings[0].code == "output-mismatch"


def test_a_token_that_is_not_the_likeliest_is_no_greedy_answer():
    token = Token(2, {1: -0.1, 2: -3.0})
    assert token_errors([token], [token]) == [2.9]


@pytest.mark.parametrize(("otherwise", "disagrees"), [(False, True), (True, False)])
def test_engines_with_the_same_settings_have_no_further_allowance(otherwise, disagrees):
    tolerance = Tolerance(
        model_dtype="bfloat16", layers=[*"abcde", "mamba"], rounds_otherwise=otherwise
    )
    tolerance.observe({"mamba": 0.004})
    tolerance.observe_between_engines({"mamba": 0.04})
    assert bool(tolerance.disagreement) == disagrees


def test_what_another_tp_explains_grows_with_the_depth_of_a_layer():
    tolerance = Tolerance(
        model_dtype="bfloat16", layers=["first", *"abcd", "last"], rounds_otherwise=True
    )
    tolerance.observe_between_engines({"first": 0.04, "last": 0.04})
    assert tolerance.disagreement == {"first": 0.04}


@pytest.mark.parametrize(("distance", "disagrees"), [(0.056, False), (0.12, True)])
def test_the_largest_healthy_distance_at_another_tp_is_noise(distance, disagrees):
    """The first is what toy:nemotron-h shows in bfloat16, between TP 2 and TP 1."""
    tolerance = Tolerance(model_dtype="bfloat16", layers=["a", "mamba"], rounds_otherwise=True)
    tolerance.observe_between_engines({"mamba": distance})
    assert bool(tolerance.disagreement) == disagrees


@pytest.mark.parametrize(("steps", "is_noise"), [(4, False), (72, True)])
def test_a_long_answer_rounds_a_16_bit_state_at_every_step(steps, is_noise):
    assert Tolerance(["bfloat16"]).observe_decoding({"mamba": 0.03}, steps) == is_noise


def test_a_distance_between_equal_engines_never_widens_the_limit():
    tolerance = Tolerance()
    tolerance.observe({"mamba": 1e-5})
    tolerance.observe_between_engines({"mamba": 3e-5})
    assert (tolerance.limit(SSM), tolerance.disagreement) == (4e-5, {})


def test_more_noise_than_float32_can_have_is_too_much():
    tolerance = Tolerance(["float32"])
    tolerance.observe({"mamba": 0.02})
    assert tolerance.too_noisy() == ["mamba"]


@pytest.mark.parametrize(
    ("dtype", "prefill", "decoding", "is_noise"),
    [
        ("bfloat16", 0.004, 0.02, True),
        ("bfloat16", 0.004, 0.06, False),
        ("bfloat16", 0.02, 0.06, True),
        ("float32", 1e-6, 2e-5, True),
        ("float32", 1e-6, 1e-3, False),
    ],
)
def test_a_wrong_decode_kernel_is_not_learnt_as_noise(dtype, prefill, decoding, is_noise):
    tolerance = Tolerance(model_dtype=dtype, layers=["first", "mamba"])
    tolerance.observe({"mamba": prefill})
    assert tolerance.observe_decoding({"mamba": decoding}) is is_noise
    assert (tolerance.limit(SSM) > decoding, not tolerance.too_noisy()) == (is_noise, is_noise)


@pytest.mark.parametrize(
    ("dtype", "error", "is_noise"),
    [(torch.bfloat16, 0.06, True), (torch.bfloat16, 0.25, False), (torch.float32, 0.06, False)],
)
def test_logprobs_alone_show_how_much_rounding_can_explain(dtype, error, is_noise):
    logits = 2 * torch.randn(30, 500, generator=torch.Generator().manual_seed(0))
    tops = logits.to(dtype).float().log_softmax(1).topk(5).values.tolist()
    reference = [Token(0, dict(enumerate(top))) for top in tops]
    noise = LogprobNoise()
    noise.observe_decoding([error] * 29 + [3.0], reference)
    assert [gap.code for gap in noise_gaps(noise)] == ([] if is_noise else ["outputs-too-noisy"])


@pytest.mark.parametrize(
    ("layers", "dtype", "error", "is_noise"),
    [
        (4, torch.bfloat16, 0.15, False),
        (36, torch.bfloat16, 0.15, True),
        (36, torch.bfloat16, 0.4, False),
        (4, torch.float32, 0.03, True),
        (4, torch.float32, 0.06, False),
    ],
)
def test_a_16_bit_model_rounds_in_each_layer_whatever_its_head_does(layers, dtype, error, is_noise):
    logits = 2 * torch.randn(30, 500, generator=torch.Generator().manual_seed(0))
    tops = logits.to(dtype).float().log_softmax(1).topk(5).values.tolist()
    noise = LogprobNoise(layers, torch.finfo(torch.bfloat16).eps)
    noise.observe_decoding([error] * 30, [Token(0, dict(enumerate(top))) for top in tops])
    assert bool(noise.unexplained) != is_noise


def sums(tp, drift=0.0):
    """A split matrix, a copied one, and one that is part split and part copied."""
    whole = torch.randn(3, 8, 8, generator=torch.Generator().manual_seed(0))
    noise = torch.randn(3, 8, 8, generator=torch.Generator().manual_seed(1))
    split, copied, mixed = (whole + drift * noise).bfloat16()
    shards = [
        {"split": a, "copied": copied, "mixed": torch.cat([b, mixed[6:]])}
        for a, b in zip(split.chunk(tp, 1), mixed[:4].chunk(tp), strict=True)
    ]
    return [weight_sums(torch.nn.ParameterDict(shard)) for shard in shards]


@pytest.mark.parametrize(("prefill", "decode"), list(itertools.product((1, 2, 4), repeat=2)))
def test_other_weights_show_at_any_tp_and_equal_ones_never_do(prefill, decode):
    ranks = rank_info(tp=prefill), rank_info(tp=decode)
    assert differing_weights(*ranks, sums(prefill), sums(decode)) == []
    differing = differing_weights(*ranks, sums(prefill), sums(decode, drift=0.005))
    assert {"split", "copied"} <= set(differing)
    assert transfer(request(other_weights=differing)).findings[0].code == "engines-disagree"


@pytest.mark.parametrize(("decode_tp", "differing"), [(1, ["norm"]), (2, [])])
def test_another_norm_shows_where_both_engines_load_it_alike(decode_tp, differing):
    def norm(value):
        return weight_sums(torch.nn.ParameterDict({"norm": torch.full([8], value).bfloat16()}))

    ranks = rank_info(tp=1), rank_info(tp=decode_tp)
    assert differing_weights(*ranks, [norm(1.0)], [norm(1.01)] * decode_tp) == differing


def test_replicas_that_differ_in_a_bit_are_each_a_right_source():
    model = Model(groups=1)
    prefill = engine(model, Layout(tp=2))
    index = next(at for at, (name, *_) in prefill[1].live.items() if name == "conv.B")
    prefill[1].pool.view(torch.int32)[index] ^= 1
    source, scope = snapshot(prefill), Scope(any_replica=True)
    assert Differ(source, healthy(model), scope).identical
    assert not Differ(source, healthy(model)).identical
    neither = engine(model, Layout())
    neither[0].parts[3].pages.mul_(2)
    assert not Differ(source, snapshot(neither), scope).identical


@pytest.mark.parametrize(
    ("device", "tp", "reruns", "holds"),
    [
        ("cpu", 2, [True] * 8, True),
        ("cuda", 1, [True] * 5 + [False], False),
        ("cuda", 2, [], False),
    ],
    ids=["steady", "differs now and then", "fused all-reduce"],
)
def test_exact_bytes_are_demanded_only_of_an_engine_that_keeps_repeating(device, tp, reruns, holds):
    repeatability = Repeatability(facts("kv_both", device=device, tp=tp))
    assert repeatability.holds(iter(reruns).__next__) is holds
    assert repeatability.holds(lambda: True) is holds


@pytest.mark.parametrize(
    ("layers", "kv_heads", "state_layers", "block"),
    [(28, 8, 0, 16), (6, 2, 23, 1088), (80, 8, 0, 16)],
    ids=["Qwen3-0.6B", "Nemotron-3-Nano", "80 dense layers"],
)
def test_the_default_scenario_fits_the_default_budget_on_a_gpu(
    layers, kv_heads, state_layers, block
):
    parts = [replace(K, heads=kv_heads)] * 2 * layers + [replace(SSM, heads=144)] * state_layers
    sizes = {"max_model_len": 1 << 17, "max_batched_tokens": 8192}
    engines = [[rank_info(parts, layers * kv_heads * 512, state_layers * 1_085_440, **sizes)]]
    edges = Edges(
        block_sizes=frozenset({block}),
        windows=frozenset(),
        chunk=8192,
        max_model_len=1 << 17,
        vocab_size=1000,
    )
    scenario, captured = default_scenario(edges, random.Random(0)), []
    for one in [*(Round([[single]]) for single in scenario.singles), *scenario.rounds]:
        fitting, needed, largest = fitting_values(one, engines, DEFAULT_MEMORY_BUDGET), 0, 0
        for conversation in one.conversations:
            for tokens, sent in zip(longest_of(conversation), conversation, strict=True):
                size = capture_bytes(engines, tokens) if id(sent) in fitting else 0
                needed += 3 * size + history_bytes(engines, tokens, sent.new_tokens)
                largest = max(largest, size)
                captured.append(size > 0)
        assert needed + 6 * largest <= DEFAULT_MEMORY_BUDGET
    assert sum(captured) > len(captured) / 2


@pytest.mark.parametrize(
    ("quantum", "error", "is_noise"), [(0, 0.08, 0), (1 / 8, 0.08, 1), (1 / 8, 0.3, 0)]
)
def test_a_quantized_cache_explains_one_step_between_decoding_and_prefill(quantum, error, is_noise):
    noise = LogprobNoise(4, 0, quantum)
    noise.observe_decoding([error] * 3, [])
    assert bool(noise.unexplained) != is_noise


def test_a_16_bit_model_that_has_shown_no_noise_may_still_round_a_logit_otherwise():
    assert LogprobNoise(4).limit == 1e-3
    assert 2**-5 < LogprobNoise(4, torch.finfo(torch.bfloat16).eps).limit < 2**-4
