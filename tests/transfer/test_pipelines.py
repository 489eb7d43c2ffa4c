"""Pipeline parallelism on either side, where each rank holds only some of the layers."""

from collections import Counter

import msgspec
import pytest

from hybridkv.errors import EngineError
from hybridkv.faults import FAULTS, FaultSwitch
from hybridkv.launch import PairConfig, launch_pair, plan_pair
from hybridkv.probe.cache_plan.records import CachePlan
from hybridkv.probe.tables.records import Forward
from hybridkv_checks import (
    Workload,
    read_layout,
    scan_tables,
    scan_trace,
    verify_cache,
    verify_transfer,
)
from hybridkv_checks.layout.planner import plan_commands
from hybridkv_checks.layout.setup import set_up
from hybridkv_checks.tables.trace import Steps, read_trace
from tests.host.forking import opt_in
from tests.live.traffic import prompt_of, send, watched
from tests.transfer.support import assert_clean, mtp, outcome, probed_pair

STAGES = ("--pipeline-parallel-size", "2")
# The first stage has one layer. In granite that is recurrent, and in gemma3 it has a window.
UNEVEN = {"VLLM_PP_LAYER_PARTITION": "1,3"}
PUSHING = {"connector": "bundled-push", "prefill_env": UNEVEN}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sides", "lengths"),
    [
        ({"prefill_args": STAGES, "decode_args": STAGES}, [65, 200]),
        opt_in({"prefill_args": STAGES, "decode_tp": 2}, ()),
        opt_in({"decode_args": STAGES, "decode_tp": 2}, [65, 200]),
        opt_in(PUSHING | {"prefill_args": STAGES, "decode_args": STAGES}, ()),
        opt_in(PUSHING | {"decode_args": STAGES, "decode_tp": 2}, [65, 200]),
    ],
    ids=["both", "prefill", "decode", "push-both", "push-decode"],
)
def test_every_stage_is_moved_and_checked(sides, lengths, tmp_path):
    from tests.transfer.witness import check_against_transformers

    switch = FaultSwitch(tmp_path / "fault")
    with probed_pair("toy:granite", wire=switch.wire, **{"connector": "bundled"} | sides) as pair:
        report = verify_transfer(pair, Workload(lengths=lengths))
        assert_clean(report)
        checked = check_against_transformers(pair, tmp_path)
        switch.plant("success-wrong-bytes")
        broken = verify_transfer(pair, Workload(lengths=[70], seed=1))
    ranks = sides.get("decode_tp", 1) * (2 if "decode_args" in sides else 1)
    assert {rank for _, rank in checked["decode"]} == set(range(ranks))
    assert len(report.evidence["layers"]) == 4
    assert outcome(broken) == ("fail", ["transfer-mismatch"])


@pytest.mark.slow
@pytest.mark.matrix
def test_the_caches_of_a_pipeline_pass():
    with probed_pair("toy:granite", one_engine=True, offloader="offload", vllm_args=STAGES) as one:
        report = verify_cache(one)
    assert outcome(report) == ("pass", []), "\n".join(f.text() for f in report.findings)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"connector": "nixl", "decode_args": STAGES}, "only on a prefill engine"),
        ({"model": "toy:qwen3.5", "vllm_args": (*STAGES, *mtp(1))}, "speculative decoding"),
    ],
)
def test_what_a_pipeline_cannot_do_is_refused_before_launch(fields, words):
    plan = plan_pair(PairConfig(**{"model": "toy:granite", "device": "cpu"} | fields))
    with pytest.raises(EngineError, match=words):
        plan.check_connector(print)


@pytest.mark.slow
@pytest.mark.matrix
class TestAnUnevenPair:
    @pytest.fixture(scope="class")
    @classmethod
    def rig(cls, tmp_path_factory):
        folder = tmp_path_factory.mktemp("stages")
        switch = FaultSwitch(folder / "fault")
        config = PairConfig(
            model="toy:granite", device="cpu", probe=True, vllm_args=STAGES, decode_env=UNEVEN
        )
        with launch_pair(plan_pair(switch.wire(config)), folder) as pair:
            yield pair, switch, config

    def test_the_plan_equals_the_running_engines(self, rig, tmp_path):
        pair, _, config = rig
        plans = plan_commands(set_up(config).commands, None, tmp_path, timeout=300)
        report = read_layout(pair)
        live = msgspec.convert(report.evidence["engines"], dict[str, CachePlan])
        assert {
            role: msgspec.structs.replace(live[role], num_blocks=None) for role in live
        } == plans
        assert (report.verdict, report.evidence["transfer"]["outcome"]) == ("pass", "possible")
        assert [len(stage.layers) for stage in live["decode"].stages] == [1, 3]

    def test_a_watch_passes_healthy_traffic_and_catches_a_bad_transfer(self, rig):
        pair, switch, _ = rig
        with watched(pair) as healthy:
            send(pair, [{"prompt": prompt_of(length, 0)} for length in (17, 49, 300)])
        assert outcome(healthy.report) == ("pass", []), healthy.report.to_json()
        with watched(pair) as broken:
            switch.plant("success-wrong-bytes")
            send(pair, [{"prompt": prompt_of(70, 1)}])
            switch.plant(None)
        assert outcome(broken.report) == ("fail", ["transfer-mismatch"])

    def test_a_poisoned_scan_passes(self, rig):
        report = scan_tables(rig[0], requests=16, poison=True)
        assert outcome(report) == ("pass", []), [f.text() for f in report.findings]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "flags", "ranks_by_fault"),
    [
        ("toy:granite", ["--async-scheduling"], {}),
        opt_in("toy:granite", ["--async-scheduling"], {"null-block-nan": 1}),
        opt_in("toy:granite", ["--no-async-scheduling"], {"resume-column": 0, "null-block-nan": 1}),
        opt_in("toy:gemma3", [], {"window-cutoff": 0}),
    ],
    ids=["healthy", "async", "sync", "windows"],
)
def test_a_scan_judges_every_stage(model, flags, ranks_by_fault, tmp_path):
    switch = FaultSwitch(tmp_path / "fault")
    fields = {"one_engine": True, "decode_args": (*STAGES, *flags), "decode_env": UNEVEN}
    with probed_pair(model, wire=switch.wire, **fields) as engine:
        report = scan_tables(engine, requests=16, poison=True, save_to=tmp_path / "trace")
        assert outcome(report) == ("pass", []), [f.text() for f in report.findings]
        for fault, rank in ranks_by_fault.items():
            switch.plant(fault)
            found = scan_tables(engine, requests=8).findings[0]
            assert (found.code, found.where["rank"]) == (FAULTS[fault].code, rank)
    assert scan_trace(tmp_path / "trace").evidence == report.evidence
    idle = Counter(
        record.rank
        for event in read_trace(tmp_path / "trace")
        if isinstance(event, Steps)
        for record in event.records
        if isinstance(record, Forward) and not record.requests
    )
    assert len(idle) > 1 and len(set(idle.values())) == 1
