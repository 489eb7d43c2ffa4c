"""From evidence to a verdict, with no engine."""

import itertools
import math

import pytest
import torch
from msgspec.structs import replace

from hybridkv.state.diff import Diff, Differ
from hybridkv.state.values import POISON_BYTE
from hybridkv_checks.compare.differences import NullEntry
from hybridkv_checks.compare.evidence import Comparison, RequestEvidence
from hybridkv_checks.compare.ledger import MAX_ROWS, Ledger
from hybridkv_checks.compare.tolerance import CEILING, Tolerance
from hybridkv_checks.scenario.replicas import turns
from tests.state.pools import Layout, damaged, healthy


def compared(change, rule="exact"):
    diff = Differ(healthy(), damaged(change, layout=Layout(tp=2))).diff()
    return Comparison(rule=rule, diff=diff)


SAME = compared(lambda truth: None)
WRONG = compared(lambda truth: truth["conv.C"][1].zero_())
UNWRITTEN = compared(lambda truth: truth["ssm"].view(torch.uint8).fill_(POISON_BYTE))
PART = WRONG.diff.differences[0].part
CLEAN = RequestEvidence(
    number=1,
    label="test",
    prompt_tokens=10,
    prefilled=9,
    first_query=9,
    transfer=SAME,
    recompute=SAME,
    continuation=SAME,
)
NOTHING = {"transfer": None, "recompute": None, "continuation": None}
FULL_HIT = replace(CLEAN, local_hit=9, transfer=None, recompute=None)
FAILED_LOAD = replace(CLEAN, first_query=None, load_failure="HTTP 500: no such layout", **NOTHING)


def judge(*requests, **environment):
    ledger = Ledger()
    for evidence in requests:
        ledger.add(evidence)
    return ledger.report(environment, {})


def outcome(*requests):
    report = judge(*requests)
    return report.verdict, [finding.code for finding in report.findings]


def test_clean_requests_pass():
    report = judge(CLEAN, FULL_HIT)
    assert (report.verdict, report.findings) == ("pass", [])
    assert report.evidence["bytes_compared"] == 4 * SAME.diff.bytes_compared
    assert report.evidence["comparisons"]["moved"]["not_applicable"] == 1
    assert "2 requests, and moved in 1." in report.summary


@pytest.mark.parametrize(
    ("changes", "code"),
    [
        ({"transfer": WRONG, "recompute": WRONG, "continuation": WRONG}, "transfer-mismatch"),
        ({"transfer": WRONG, "arrival": SAME}, "overwritten-after-arrival"),
        ({"transfer": WRONG, "arrival": WRONG}, "transfer-mismatch"),
        ({"arrival": UNWRITTEN}, "reported-before-arrival"),
        ({"continuation": WRONG, "disagreement": {"mamba": 0.1}}, "engines-disagree"),
        ({"disagreement": {"mamba": 0.1}}, "engines-disagree"),
        ({"recompute": WRONG, "continuation": WRONG}, "recompute-mismatch"),
        ({"recompute": WRONG, "prefilled": 10, "holds_final_state": True}, "state-step-count"),
        ({"continuation": WRONG}, "continuation-mismatch"),
        (
            {"null_entries": [NullEntry("D", PART, (0, 3))], "continuation": WRONG},
            "live-entry-null",
        ),
        ({"first_query": 0, **NOTHING}, "transfer-bypassed"),
        ({"prompt_tokens": 1000, "prefilled": 999, "first_query": 16}, "transfer-bypassed"),
        ({"first_query": 4, "local_hit": 4, **NOTHING}, "transfer-bypassed"),
        ({"first_query": 0, "load_failure": "It failed.", **NOTHING}, "load-failed"),
        ({"transfer": WRONG, "load_failure": "It failed."}, "transfer-mismatch"),
        (
            {"transfer": replace(SAME, diff=replace(SAME.diff, non_finite=[PART]))},
            "state-not-finite",
        ),
    ],
)
def test_one_cause_gives_one_finding(changes, code):
    faulty = replace(CLEAN, **changes)
    assert outcome(CLEAN, faulty, faulty, faulty) == ("fail", [code])


def test_a_finding_says_where():
    (finding,) = judge(CLEAN, replace(CLEAN, number=2, transfer=WRONG)).findings
    assert "conv.C on rank 1; all else is exact" in finding.message
    place = {key: finding.where[key] for key in ("request", "layer", "part", "rank", "pattern")}
    assert place == {
        "request": 2,
        "layer": "mamba",
        "part": "conv.C",
        "rank": 1,
        "pattern": "zeros",
    }
    assert (finding.where["channels"], finding.where["taps"]) == ([3, 6], [0, 3])
    assert finding.where["expected"]["byte_offset"] == (8 + 6 + 3) * 3 * 4
    assert finding.where["actual"]["byte_offset"] == (4 + 3) * 3 * 4


def test_a_hit_on_a_bad_transfer_is_the_same_cause():
    bad, hit = replace(CLEAN, transfer=WRONG, prefix=7), replace(FULL_HIT, continuation=WRONG)
    assert outcome(bad, replace(hit, prefix=7)) == ("fail", ["transfer-mismatch"])
    assert outcome(bad, hit) == ("fail", ["transfer-mismatch", "continuation-mismatch"])


@pytest.mark.parametrize(
    "requests",
    [
        [],
        [FULL_HIT],
        [replace(FULL_HIT, prompt_tokens=1, prefilled=1, first_query=0, local_hit=0)],
        [replace(CLEAN, transfer=Comparison(rule="exact", diff=Diff()))],
    ],
)
def test_nothing_compared_is_never_a_pass(requests):
    assert outcome(*requests) == ("inconclusive", ["nothing-compared"])


@pytest.mark.parametrize(
    "blind",
    [
        replace(SAME, diff=replace(SAME.diff, uncovered=["a layer is float16 on one side"])),
        replace(SAME, rule="tolerance", too_noisy=["mamba"]),
    ],
)
def test_a_blind_spot_withholds_the_pass(blind):
    assert outcome(CLEAN, replace(CLEAN, recompute=blind)) == (
        "inconclusive",
        ["state-not-checked"],
    )


def test_a_limit_that_routing_widens_qualifies_the_pass():
    coarse = replace(SAME, rule="tolerance", coarse=["mamba"])
    assert outcome(replace(CLEAN, continuation=coarse)) == ("pass", ["tolerance-at-ceiling"])


@pytest.mark.parametrize(
    "tolerance",
    [
        Tolerance(has_experts=True, first_layer="mamba", model_dtype="bfloat16"),
        Tolerance(["float8_e4m3fn"], before_quantized=["mamba"], model_dtype="bfloat16"),
    ],
)
def test_nothing_widens_the_limit_of_a_layer_that_comes_before_it(tolerance):
    tolerance.observe({"mamba": 0.004, "later": 0.2})
    tolerance.observe_between_engines({"mamba": 0.2, "later": 0.2})
    assert (tolerance.disagreement, tolerance.limit(PART)) == ({"mamba": 0.2}, 0.016)


def test_a_connector_that_never_works_has_refused():
    report = judge(FAILED_LOAD)
    assert (report.verdict, report.findings[0].code) == ("inconclusive", "connector-refused")
    assert "no such layout" in report.summary


def test_a_checkpoint_that_only_the_recompute_vouches_for_is_a_warning():
    checkpoint = replace(CLEAN, first_query=8, holds_final_state=False)
    assert outcome(checkpoint) == ("pass", ["recurrent-state-recomputed-only"])


def test_a_hit_that_vllm_drops_is_no_bypass_and_no_proof():
    dropped = replace(CLEAN, first_query=0, reported_hit=9, **NOTHING)
    assert outcome(CLEAN, dropped) == ("pass", ["partial-hit-recomputed"])
    assert outcome(dropped)[0] == "inconclusive"
    assert outcome(CLEAN, replace(dropped, reported_hit=8)) == ("fail", ["transfer-bypassed"])


def test_a_long_run_keeps_its_late_failures_in_bounded_rows():
    report = judge(*[CLEAN] * (MAX_ROWS + 50), replace(CLEAN, transfer=WRONG))
    assert report.evidence["requests"] == MAX_ROWS + 51
    assert len(report.evidence["by_request"]) == MAX_ROWS + 1
    assert report.evidence["by_request"][-1]["finding"] == "transfer-mismatch"


def test_a_tolerance_follows_each_layers_noise_up_to_a_ceiling():
    tolerance = Tolerance(["bfloat16"])
    floor = tolerance.limit(PART)
    tolerance.observe({"attention": 0.1})
    assert tolerance.limit(PART) == floor < 1e-5
    tolerance.observe({"mamba": 0.01})
    tolerance.observe({"mamba": 0.001})
    assert tolerance.limit(PART) == pytest.approx(0.04)
    assert tolerance.too_noisy() == []
    tolerance.observe({"mamba": math.inf})
    assert (tolerance.limit(PART), tolerance.too_noisy()) == (CEILING, ["mamba"])


def test_a_distance_between_the_engines_is_learnt_only_if_rounding_explains_it():
    tolerance = Tolerance(layers=["attention", "mamba"], rounds_otherwise=True)
    tolerance.observe({"mamba": 1e-6})
    tolerance.observe_between_engines({"mamba": 1e-5})
    assert (tolerance.limit(PART), tolerance.disagreement) == (4e-5, {})
    tolerance.observe_between_engines({"mamba": 0.02})
    assert (tolerance.limit(PART), tolerance.disagreement) == (4e-5, {"mamba": 0.02})


def test_bytes_that_a_connector_puts_in_order_after_arrival_are_no_fault():
    assert outcome(replace(CLEAN, arrival=WRONG)) == ("pass", [])


def test_state_that_was_not_compared_is_not_called_exact():
    partial = replace(WRONG, diff=replace(WRONG.diff, uncovered=["another dtype"]))
    assert "all else that was compared is exact" in judge(replace(CLEAN, transfer=partial)).summary


def test_one_failed_load_is_not_yet_a_refusal():
    ledger = Ledger()
    gave_up = [(ledger.add(FAILED_LOAD), ledger.hopeless)[1] for _ in range(3)]
    assert gave_up == [False, False, True]
    assert outcome(FAILED_LOAD, CLEAN) == ("fail", ["load-failed"])


def test_equal_bytes_under_other_scales_fail():
    rescaled = replace(SAME, diff=replace(SAME.diff, rescaled=[PART]))
    assert outcome(replace(CLEAN, transfer=rescaled, continuation=WRONG)) == (
        "fail",
        ["kv-scales-differ"],
    )


def test_a_quantized_cache_widens_every_layers_floor_by_its_step():
    assert Tolerance(["float32", "float8_e4m3fn"]).limit(PART) == 0.125
    assert Tolerance(["float32", "uint8"]).limit(PART) == Tolerance().limit(PART)


@pytest.mark.parametrize(("dtype", "disagrees"), [("float32", True), ("bfloat16", False)])
def test_a_distance_that_routing_can_explain_is_no_verdict_either_way(dtype, disagrees):
    tolerance = Tolerance(
        has_experts=True, first_layer="first", model_dtype=dtype, rounds_otherwise=True
    )
    tolerance.observe_between_engines({"mamba": 0.4})
    assert (bool(tolerance.disagreement), bool(tolerance.too_noisy())) == (disagrees, not disagrees)
    assert tolerance.rerouted(["later"]) == ([] if disagrees else ["later"])
    assert tolerance.rerouted(["first", "later"]) == []


def test_experts_excuse_no_state_of_the_first_decoder_layer():
    layers = ["layers.0.conv", "layers.0.attn", "layers.1.conv", "layers.1.attn"]
    tolerance = Tolerance(
        has_experts=True, first_layer=layers[0], model_dtype="bfloat16", layers=layers
    )
    assert [layer for layer in layers if tolerance.rerouted([layer])] == layers[2:]


def test_an_indexers_choice_excuses_only_the_layers_after_it():
    layers = ["index0", "latent0", "index1", "latent1"]
    tolerance = Tolerance(first_layer="latent0", indexes=layers[::2], layers=layers)
    assert [layer for layer in layers if tolerance.rerouted([layer])] == ["index1", "latent1"]
    assert Tolerance(first_layer="latent0", layers=layers).rerouted(["latent1"]) == []


@pytest.mark.parametrize(("prefill", "decode"), [(1, 1), (1, 3), (2, 2), (4, 2), (2, 3)])
def test_requests_reach_every_replica_first_and_then_every_route(prefill, decode):
    ways = list(itertools.islice(turns(range(prefill), range(decode)), prefill * decode))
    assert len(set(ways)) == prefill * decode
    first = ways[: max(prefill, decode)]
    assert (len({p for p, _ in first}), len({d for _, d in first})) == (prefill, decode)


def test_a_lone_token_that_vllm_padded_need_not_move():
    kept = replace(CLEAN, prompt_tokens=2, prefilled=1, first_query=0, **NOTHING)
    assert outcome(CLEAN, kept) == ("fail", ["transfer-bypassed"])
    assert outcome(CLEAN, replace(kept, prefill_padded=True)) == ("pass", [])
