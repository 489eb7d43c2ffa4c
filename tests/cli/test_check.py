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


def test_a_dry_run_keeps_the_earlier_report_and_a_refusal_the_captures(tmp_path, capsys):
    (tmp_path / "report.json").write_text("an earlier pass")
    (tmp_path / "captures").mkdir()
    (tmp_path / "captures/1.safetensors").touch()
    words = ["verify-transfer", "--device", "cpu", "--save", "--out", str(tmp_path)]
    assert (main([*words, "--dry-run"]), main([*words, "--help"])) == (0, 0)
    assert (tmp_path / "report.json").exists()
    assert main(words) == 2
    assert "an earlier run's captures" in capsys.readouterr().err
    assert (tmp_path / "captures/1.safetensors").exists()


@pytest.mark.parametrize(
    "line",
    [
        "verify-transfer --no-such-option --out OUT",
        "verify-transfer --out=OUT --decode-tp 0 -- --out elsewhere",
        "verify-transfer toy:nothing --dry-run --out OUT",
        "verify-transfre --out OUT",
        "scan-tables --requests many --out OUT",
        "sweep --resume --limit 0 --out OUT",
        "soak --patience soon --out OUT",
        "layout --against missing.json --out OUT",
        "diff --out OUT",
        "selftest --plant nothing --out OUT",
        "doctor --only nothing --out OUT",
        "serve --port 0 --out OUT",
    ],
)
def test_bad_usage_sets_each_earlier_report_aside_and_loses_nothing(line, tmp_path):
    names = ["report.json", "report.html", "summary.md", "junit.xml", "share.md"]
    expected = {"journal": "answers"}
    (tmp_path / "journal").write_text("answers")
    for run in (1, 2):
        for name in names:
            (tmp_path / name).write_text(f"pass {run}")
            expected[f"{name}.earlier-{run}"] = f"pass {run}"
        assert main([word.replace("OUT", str(tmp_path)) for word in line.split()]) == 2
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == expected


def test_the_earlier_report_is_set_aside_before_anything_that_could_be_killed(
    tmp_path, monkeypatch
):
    seen = []
    (tmp_path / "report.json").write_text("an earlier pass")
    monkeypatch.setattr(
        "hybridkv_checks.sweep.plan.plan_sweep", lambda *_: seen.extend(tmp_path.iterdir())
    )
    assert main(["sweep", "--out", str(tmp_path)]) == 3
    assert seen == [tmp_path / "report.json.earlier-1"]
