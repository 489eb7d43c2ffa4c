import json
from pathlib import Path

import pytest

from hybridkv.faults import planting
from hybridkv.launch import PairConfig
from hybridkv_checks.soak.options import SoakOptions, plan_soak

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("link")]

# P's lease bounds each rest, and the longest of the three bounds the cut.
TIMERS = {"lease_seconds": 4, "peer_timeout_seconds": 4, "read_timeout_seconds": 4}


def soak(folder, fault=None, connector="bundled", **options):
    from hybridkv_checks.soak.run import run_soak

    transfer = json.dumps({"kv_connector_extra_config": TIMERS})
    flags = ["--kv-transfer-config", transfer, "--max-num-batched-tokens", "512"]
    config = PairConfig(device="cpu", connector=connector, vllm_args=flags)
    wanted = SoakOptions(requests=300, concurrency=24, **options)
    return run_soak(plan_soak(planting(config, fault) if fault else config, wanted), wanted, folder)


def test_a_short_soak_loses_nothing(tmp_path):
    report = soak(tmp_path)
    assert report.verdict == "pass", [finding.text() for finding in report.findings]
    assert {check.status for check in report.checks} == {"pass"}
    (kill,) = (each["blow"] for each in report.evidence["rounds"] if each["phase"] == "kill")
    assert kill["held"] == kill["failed"] == 8


def test_a_planted_fault_fails_both_witnesses(tmp_path):
    report = soak(tmp_path, "region-alias", update=False)
    assert report.verdict == "fail"
    assert {"wrong-answer", "transfer-mismatch"} <= {finding.code for finding in report.findings}


@pytest.mark.matrix
def test_a_connector_that_leaks_fails_each_of_the_holdings(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=":")
    # A leak needs rests to show, and no fault.
    monkeypatch.setattr(SoakOptions, "_fault_phases", ["calm"] * 3)
    report = soak(tmp_path, connector="leaky:HybridKVConnector", patience=4, update=False)
    failed = {check.name for check in report.checks if check.status == "fail"}
    assert failed >= {"blocks", "memory", "threads", "file descriptors"}, report.checks
