"""Doctor with the real NIXL and vLLM."""

from types import SimpleNamespace

import pytest

from hybridkv.compat.differences import chunk_limiter
from hybridkv_checks.doctor.run import run_doctor
from hybridkv_checks.doctor.trials import judge_internals, judge_nixl
from tests.doctor.stand_ins import outcome
from tests.host.forking import on_host

pytestmark = pytest.mark.slow


def finished(result):
    return SimpleNamespace(device="cpu", finish=lambda: (result, ""), last_lines=list)


def test_this_machine_passes():
    report = run_doctor(device="cpu")
    statuses = [check.status for check in report.checks]
    assert statuses == ["pass"] * 6, [finding.text() for finding in report.findings]


def test_a_transport_that_ucx_lacks_is_blamed_on_its_variable(monkeypatch):
    monkeypatch.setenv("UCX_TLS", "no_such_transport")
    report = run_doctor(only=["nixl"], device="cpu")
    assert outcome(report) == ("fail", "nixl: nixl-broken")
    assert "UCX_TLS" in report.findings[0].hint


@pytest.mark.parametrize(
    ("crash", "expected"),
    [
        ("atexit.register(os.abort)", "pass"),
        ("Transport.close = lambda _: os.abort()", "fail"),
    ],
    ids=["in an exit handler", "in NIXL's clean-up"],
)
def test_only_a_crash_before_the_trial_is_over_counts(crash, expected, tmp_path, monkeypatch):
    imports = "import atexit, os\nfrom hybridkv.connector.transport import Transport\n"
    (tmp_path / "sitecustomize.py").write_text(imports + crash)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert outcome(run_doctor(only=["nixl"], device="cpu"))[0] == expected


@on_host
def test_a_read_that_moves_nothing_fails():
    import torch

    from hybridkv_checks.doctor import nixl_trial

    nixl_trial.Transfers.start = lambda *_: None
    (finding,) = judge_nixl(finished(nixl_trial.read_over_loopback(torch.device("cpu")))).findings
    assert "4,194,304 of 4,194,304 bytes arrived wrong" in finding.message


@on_host
def test_internals_that_vllm_has_lost_are_named():
    from vllm.config import kv_transfer
    from vllm.v1.core.sched.scheduler import Scheduler

    from hybridkv_checks.doctor.internals_trial import survey

    del kv_transfer.KVCacheAccess
    delattr(Scheduler, chunk_limiter(Scheduler))
    connector, probe = judge_internals(finished(survey("cpu"))).findings
    assert (connector.severity, probe.severity) == ("error", "error")
    assert connector.details == ["vllm.config.kv_transfer.KVCacheAccess is missing"]
    assert probe.details == [
        "vllm.v1.core.sched.scheduler.Scheduler._clip_prefill_chunk_end is missing"
    ]


@on_host
def test_internals_that_one_feature_needs_are_a_warning():
    from vllm.model_executor.layers.attention import chunked_local_attention
    from vllm.v1.engine.core import EngineCore
    from vllm.v1.worker.utils import KVBlockZeroer

    from hybridkv_checks.doctor.internals_trial import survey

    del chunked_local_attention.ChunkedLocalAttention
    del EngineCore._initialize_kv_caches
    KVBlockZeroer.zero_block_ids = lambda self, block_ids, stream: None
    findings = judge_internals(finished(survey("cpu"))).findings
    assert {finding.severity for finding in findings} == {"warning"}
    by_feature = {finding.where["area"]: finding.details for finding in findings}
    faults = ["preempted-state-wiped", "hit-block-zeroed", "leftover-nan"]
    assert list(by_feature) == ["scan-tables", "planner", *faults]
    assert by_feature["planner"] == [
        "vllm.v1.engine.core.EngineCore._initialize_kv_caches is missing"
    ]
    assert "takes (block_ids, stream)" in by_feature["leftover-nan"][0]


@on_host
def test_a_failed_import_that_the_contract_does_not_explain_is_named():
    import sys

    from hybridkv_checks.doctor.internals_trial import survey

    sys.modules["hybridkv.connector.control.wire"] = None
    finding, *_ = judge_internals(finished(survey("cpu"))).findings
    assert (finding.severity, finding.where["area"]) == ("error", "connector")
    assert "hybridkv.connector.control.wire" in finding.details[0]
