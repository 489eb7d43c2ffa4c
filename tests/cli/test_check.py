"""`run_check`, with a launch that fails in place of engines."""

import pytest

from hybridkv.errors import EngineError, UsageError
from hybridkv_checks import load_report
from hybridkv_checks.selftest.run import SelfTest
from hybridkv_cli import check, target
from hybridkv_cli.main import main


def run_until(error, command, out, monkeypatch):
    def fail(*arguments):
        assert not (out / "report.json").exists()
        raise error

    (out / "report.json").write_text("an earlier pass")
    monkeypatch.setattr(target, "launch_pair", fail)
    monkeypatch.setattr(SelfTest, "run", fail)
    monkeypatch.setattr(check, "require", lambda *features: None)
    return main([command, "--device", "cpu", "--out", str(out), "--share"])


@pytest.mark.parametrize("command", ["verify-transfer", "scan-tables", "selftest"])
@pytest.mark.parametrize(
    ("error", "exit_code", "code"),
    [(EngineError("It died."), 3, "engine-error"), (KeyboardInterrupt(), 130, "interrupted")],
)
def test_a_run_that_ends_early_reports_no_pass(
    command, error, exit_code, code, tmp_path, monkeypatch
):
    assert run_until(error, command, tmp_path, monkeypatch) == exit_code
    report = load_report(tmp_path / "report.json")
    assert (report.verdict, report.findings[0].code) == ("inconclusive", code)
    assert (tmp_path / "share.md").exists()


@pytest.mark.parametrize("command", ["verify-transfer", "scan-tables", "selftest"])
def test_bad_usage_during_a_run_leaves_no_report(command, tmp_path, monkeypatch):
    assert run_until(UsageError("No."), command, tmp_path, monkeypatch) == 2
    assert not (tmp_path / "report.json").exists()


def test_a_dry_run_and_a_refusal_keep_the_earlier_files(tmp_path, capsys):
    (tmp_path / "report.json").write_text("an earlier pass")
    (tmp_path / "captures").mkdir()
    (tmp_path / "captures/1.safetensors").touch()
    words = ["verify-transfer", "--device", "cpu", "--save", "--out", str(tmp_path)]
    assert (main([*words, "--dry-run"]), main(words)) == (0, 2)
    assert "an earlier run's captures" in capsys.readouterr().err
    assert (tmp_path / "report.json").exists()
