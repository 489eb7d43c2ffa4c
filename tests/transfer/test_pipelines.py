"""Pipeline parallelism on either side, where each rank holds only some of the layers."""

import pytest

from hybridkv.errors import EngineError
from hybridkv.faults import FaultSwitch
from hybridkv.launch import PairConfig, plan_pair
from hybridkv_checks import Workload, verify_cache, verify_transfer
from hybridkv_cli.main import main
from tests.host.forking import opt_in
from tests.transfer.support import assert_clean, mtp, outcome, probed_pair

STAGES = ("--pipeline-parallel-size", "2")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sides", "lengths"),
    [
        ({"prefill_args": STAGES, "decode_args": STAGES}, [65, 200]),
        opt_in({"prefill_args": STAGES, "decode_tp": 2}, ()),
        opt_in({"decode_args": STAGES, "decode_tp": 2}, [65, 200]),
    ],
    ids=["both", "prefill", "decode"],
)
def test_every_stage_is_moved_and_checked(sides, lengths, tmp_path):
    from tests.transfer.witness import check_against_transformers

    switch = FaultSwitch(tmp_path / "fault")
    with probed_pair("toy:granite", "bundled", wire=switch.wire, **sides) as pair:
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
        ({"connector": "bundled-push", "prefill_args": STAGES}, "in push mode"),
        ({"connector": "nixl", "decode_args": STAGES}, "only on a prefill engine"),
        ({"model": "toy:qwen3.5", "vllm_args": (*STAGES, *mtp(1))}, "speculative decoding"),
    ],
)
def test_what_a_pipeline_cannot_do_is_refused_before_launch(fields, words):
    plan = plan_pair(PairConfig(**{"model": "toy:granite", "device": "cpu"} | fields))
    with pytest.raises(EngineError, match=words):
        plan.check_connector(print)


def test_a_scan_of_a_pipeline_is_refused_before_launch(capsys):
    assert main(["scan-tables", "--device", "cpu", "--dry-run", "--", *STAGES]) == 2
    assert "pipeline parallelism" in capsys.readouterr().err
