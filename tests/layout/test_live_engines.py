"""Weightless plans against running engines: every toy, most at TP 1 on one side and 2 on the other.

`-m matrix` starts the wider set of pairs, and scans each while it is up.
"""

import json
from contextlib import closing

import msgspec
import pytest

from hybridkv.client.engine import EngineClient
from hybridkv.errors import UsageError
from hybridkv.launch import PairConfig, attach, launch_pair, plan_pair
from hybridkv.probe.cache_plan.records import CachePlan
from hybridkv.toys import TOY_NAMES, get_toy
from hybridkv_checks import Workload, read_layout, scan_tables, verify_transfer
from hybridkv_checks.layout.setup import set_up
from hybridkv_checks.selftest.cases import drafting
from hybridkv_cli.main import main
from tests.layout.support import plan_all, report_of

pytestmark = pytest.mark.slow

ROLES = ("prefill", "decode")
LENGTHS = (1, 2, 64, 65, 200)
PAIRS = {
    "nemotron-h": {"prefill_tp": 2, "decode_args": ("--num-gpu-blocks-override", "200")},
}
BF16, DP = ("--dtype", "bfloat16"), ("--data-parallel-size", "2")
WIDER = {
    "gemma3": {"decode_tp": 2, "decode_args": ("--block-size", "32")},
    "granite": {
        "decode_tp": 2,
        "vllm_args": (*BF16, "--mamba-ssm-cache-dtype", "float32"),
        "prefill_args": ("--no-enable-prefix-caching",),
    },
    "qwen3.5/mtp": {"decode_tp": 2, "prefill_args": drafting(1), "decode_args": drafting(3)},
    "falcon-h1": {"decode_tp": 2, "prefill_env": {"VLLM_SSM_CONV_STATE_LAYOUT": "SD"}},
    "qwen3": {"prefill_tp": 2},
    "qwen3.5": {"prefill_tp": 2},
    "qwen3.5/mtp-no-cache": {"vllm_args": (*drafting(2), "--no-enable-prefix-caching")},
    "qwen3.5-vision": {"decode_tp": 2},
    "lfm2": {"decode_tp": 2},
    "mamba2": {"prefill_tp": 2},
    "mamba2/no-cache": {"vllm_args": ("--no-enable-prefix-caching",)},
    "nemotron-moe": {"decode_tp": 2},
    "granite-moe": {"prefill_tp": 2},
    "deepseek-v3": {"decode_tp": 2},
    "gemma4": {"decode_tp": 2},
    "granite/fp8": {"decode_tp": 2, "vllm_args": ("--kv-cache-dtype", "fp8")},
    "granite/int8": {"decode_tp": 2, "vllm_args": ("--kv-cache-dtype", "int8_per_token_head")},
    "granite/fp8-scales": {"vllm_args": ("--kv-cache-dtype", "fp8_per_token_head")},
    "nemotron-h/fp16": {"decode_tp": 2, "vllm_args": (*BF16, "--mamba-ssm-cache-dtype", "float16")},
    "qwen3.5/dp": {"prefill_args": DP},
    "nemotron-moe/dp": {"decode_args": DP},
}


def config_of(name):
    fixed = {"connector": "bundled", "device": "cpu", "probe": True, "router": False}
    return PairConfig(model=f"toy:{name.partition('/')[0]}", **fixed, **(PAIRS | WIDER)[name])


@pytest.fixture(scope="module")
def all_plans(request, tmp_path_factory):
    """Of the pairs that this run will start, from one import of vLLM."""
    items = [item for item in request.session.items if "all_plans" in item.fixturenames]
    commands = {}
    for name in {item.callspec.params["running"] for item in items}:
        get_toy(name.partition("/")[0]).build()
        commands |= {key_of(name, c.role): c for c in set_up(config_of(name)).commands}
    return plan_all(commands, None, tmp_path_factory.mktemp("plans"))


def key_of(name, role):
    return f"{name.replace('/', '-')}-{role}"


@pytest.fixture(
    scope="module",
    params=[*PAIRS, *(pytest.param(name, marks=pytest.mark.matrix) for name in WIDER)],
)
def running(request, all_plans, tmp_path_factory):
    name = request.param
    with launch_pair(plan_pair(config_of(name)), tmp_path_factory.mktemp("pair")) as pair:
        yield pair, {role: all_plans[key_of(name, role)] for role in ROLES}


def test_every_toy_has_a_pair():
    assert {name.partition("/")[0] for name in PAIRS | WIDER} == set(TOY_NAMES)


def test_the_plan_equals_the_running_engines(running):
    pair, plans = running
    report = read_layout(pair)
    live = msgspec.convert(report.evidence["engines"], dict[str, CachePlan])
    for role, plan in plans.items():
        assert live[role].num_blocks > 1
        sized = msgspec.structs.replace(plan, num_blocks=plan.num_blocks or live[role].num_blocks)
        assert sized == live[role]
    config = pair.plan.config
    assert [plan.tp for plan in plans.values()] == [config.prefill_tp, config.decode_tp]
    assert (report.verdict, report.evidence["transfer"]["outcome"]) == ("pass", "possible")


def test_parts_lie_where_the_layers_own_tensors_put_them(running):
    from hybridkv.client.probe import ProbeClient
    from hybridkv.state.values import DTYPES

    pair, plans = running
    for role, plan in plans.items():
        with closing(EngineClient(pair, role)) as engine:
            views = ProbeClient(engine, pair.probe_token).ranks[0].parts
        planned = {
            (layer, part.name): part
            for _, page in plan.pages
            for layer in page.layers
            for part in page.parts
        }
        assert planned.keys() == {(view.layer, view.name) for view in views}
        for view in views:
            part = planned[view.layer, view.name]
            strides = dict(zip(part.axes, part.strides, strict=True))
            *_, position, lane = view.placement.strides
            assert (part.item_bytes, part.heads or view.heads) == (
                DTYPES[view.dtype].itemsize,
                view.heads,
            )
            assert part.dtype == view.dtype or part.item_bytes == 1
            assert part.offset == view.placement.offset
            assert (strides[view.axis], strides.get("lane") or strides["channel"]) == (
                position,
                lane,
            )


def test_a_prompt_moves_the_bytes_that_verify_transfer_compares(running):
    pair, plans = running
    measured = verify_transfer(pair, Workload(lengths=LENGTHS))
    assert measured.verdict == "pass", measured.summary
    predicted = report_of(plans["prefill"], plans["decode"], LENGTHS).evidence["prompts"]
    compared = measured.evidence["comparisons"]["transfer"]["bytes_compared"]
    assert sum(row["bytes"] for row in predicted) == compared


def test_the_command_reads_one_engine_only_with_its_token(running, tmp_path, capsys):
    pair, plans = running
    (tmp_path / "token").write_text(pair.probe_token + "\r\n")
    words = ["layout", "--decode", f"{pair.decode_url}/v1", "--out", str(tmp_path)]
    assert main([*words, "--token-file", str(tmp_path / "token")]) == 0
    assert f"Engine: {plans['decode'].architecture}" in capsys.readouterr().out
    groups = json.loads((tmp_path / "report.json").read_text())["evidence"]["groups"]
    assert [g["page_bytes"] for g in groups] == [g.page_bytes for g in plans["decode"].groups]
    with pytest.raises(UsageError, match="refused the probe's token"):
        attach((), pair.decode_url, probe_token="another")


@pytest.mark.matrix
def test_a_poisoned_scan_passes_every_check_that_applies(running):
    report = scan_tables(running[0], requests=32, poison=True)
    assert (report.verdict, report.findings) == ("pass", []), [f.text() for f in report.findings]
