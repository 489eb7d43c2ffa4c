from hybridkv_checks import run_selftest
from hybridkv_checks.selftest import run


def test_where_no_fault_can_be_planted_the_report_says_why(monkeypatch, tmp_path):
    monkeypatch.setattr(run, "launch_pair", None)
    monkeypatch.setenv("VLLM_PLUGINS", "another")
    report = run_selftest(tmp_path, faults=["stale-window"], healthy=0, device="cpu")
    assert report.verdict == "inconclusive"
    assert any("VLLM_PLUGINS" in finding.message for finding in report.findings)
