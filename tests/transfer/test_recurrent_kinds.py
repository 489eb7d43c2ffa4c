"""The recurrent layers that no toy has, on a real pair at unequal TP, under every check."""

from contextlib import closing
from types import SimpleNamespace

import msgspec
import pytest

from hybridkv.client.engine import EngineClient
from hybridkv.faults import FaultSwitch
from hybridkv.launch import PairConfig, launch_pair, plan_pair
from hybridkv.probe.cache_plan.records import CachePlan
from hybridkv_checks import Workload, read_layout, scan_tables, verify_transfer
from tests.host import recurrent_models
from tests.transfer.support import assert_clean, outcome

pytestmark = [pytest.mark.slow, pytest.mark.matrix]

DELTA, LATENT = "conv.q conv.k conv.v ssm", "latent rope"
PRODUCT = "conv.v0 conv.v1 conv.v2 conv.k0 conv.k1 conv.k2 conv.q ssm"
KIMI = "Kimi delta attention"
# Each model's family, its parts, and a fault that must be found in the recurrent ones.
KINDS = {
    "kimi-linear": (KIMI, f"{DELTA} {LATENT}", "tp-reshard"),
    "kimi-k3": (KIMI, f"{DELTA} {LATENT}", "tp-reshard"),
    "bailing-v3": (KIMI, f"{DELTA} {LATENT}", "tp-reshard"),
    "bailing-linear": ("linear attention", f"ssm {LATENT}", "region-alias"),
    "olmo-hybrid": ("Gated DeltaNet", f"{DELTA} k v", "tp-reshard"),
    "nemotron4": ("Gated DeltaProduct", f"{PRODUCT} k v", "tp-reshard"),
    "zaya": ("compressed conv", "ring delayed k v", "region-alias"),
    "lfm3": ("short conv", "conv k v", "region-alias"),
}
LENGTHS = [3, 40, 129, 300]
STALE_STARTS = {"bailing-linear": ["linear-attention-stale-start"], "zaya": ["zaya-stale-start"]}


@pytest.fixture(scope="module", params=KINDS)
def running(request, tmp_path_factory):
    name, folder = request.param, tmp_path_factory.mktemp("kind")
    config = PairConfig(
        model=str(recurrent_models.build(name, folder / "model")),
        connector="bundled",
        decode_tp=2,
        vllm_args=recurrent_models.flags(name),
        device="cpu",
        probe=True,
        router=False,
    )
    switch = FaultSwitch(folder / "fault")
    with launch_pair(plan_pair(switch.wire(config)), folder / "logs") as pair:
        family, parts, fault = KINDS[name]
        yield SimpleNamespace(
            name=name, pair=pair, switch=switch, family=family, parts=parts.split(), fault=fault
        )


def test_the_transfer_passes(running):
    report = verify_transfer(running.pair, Workload(lengths=LENGTHS, concurrency=2))
    assert_clean(report)
    assert running.family in report.evidence["layers"].values()


def test_a_first_step_of_one_token_ignores_what_the_block_held(running):
    report = verify_transfer(running.pair, Workload(lengths=[1, 2, 3]))
    bugs = {name for one in report.findings for name in one.where.get("known_bugs", [one.code])}
    assert [*bugs] == STALE_STARTS.get(running.name, []), [one.text() for one in report.findings]


def test_the_state_is_read_as_transformers_has_it(running, tmp_path):
    from tests.transfer.witness import check_against_transformers

    if running.name in ("bailing-linear", "nemotron4"):
        pytest.skip("transformers has no such model")
    model = None
    if running.name == "kimi-k3":
        model = recurrent_models.build("kimi-linear", tmp_path / "model")
    checked = check_against_transformers(running.pair, tmp_path / "captures", model=model)
    assert checked["decode"] == {(name, rank) for name in running.parts for rank in (0, 1)}


def test_layout_puts_each_part_where_the_probe_finds_it(running):
    from hybridkv.client.probe import ProbeClient

    report = read_layout(running.pair)
    assert (report.verdict, report.evidence["transfer"]["outcome"]) == ("pass", "possible")
    plan = msgspec.convert(report.evidence["engines"]["decode"], CachePlan)
    assert running.family in {page.family for _, page in plan.pages}
    with closing(EngineClient(running.pair, "decode")) as engine:
        views = ProbeClient(engine, running.pair.probe_token).ranks[0].parts
    assert {view.name for view in views} == set(running.parts)
    assert {(view.layer, view.name): view.placement.offset for view in views} == {
        (layer, part.name): part.offset
        for _, page in plan.pages
        for layer in page.layers
        for part in page.parts
    }


def test_a_poisoned_scan_passes(running):
    bugs = STALE_STARTS.get(running.name, [])
    report = scan_tables(running.pair, requests=16, poison=True, allow=bugs)
    expected = "pass", ["known-bug-allowed"] * len(bugs)
    assert outcome(report) == expected, [finding.text() for finding in report.findings]


def test_planted_faults_are_caught(running):
    def first_finding(fault):
        running.switch.plant(fault)
        try:
            report = verify_transfer(running.pair, Workload(lengths=[40]))
        finally:
            running.switch.plant(None)
        assert report.verdict == "fail"
        return report.findings[0]

    found = first_finding(running.fault)
    assert found.code == "transfer-mismatch"
    assert found.where["part"] not in ("k", "v", "latent", "rope")
    assert first_finding("state-step-count").code == "state-step-count"
