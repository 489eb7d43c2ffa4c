import subprocess
import sys

import pytest
from msgspec.structs import replace

from hybridkv_checks.hunt.case import load_case
from hybridkv_checks.hunt.trial import Trial
from tests.cli.support import run_for_report
from tests.hunt.samples import SETUP, script_of, turn

pytestmark = pytest.mark.slow

FAULTY = "tests.hunt.faulty:Faulty"


def codes(outcome):
    return [finding.code for finding in outcome.errors]


def test_a_hunt_finds_a_bug_whose_case_fails_until_it_is_mended(tmp_path):
    words = "toy:gemma3", "--connector", "nixl", "--until-fail", "--device", "cpu"
    pinned = "--block-size", "16", "--tensor-parallel-size", "1", "--dtype", "float32"
    pinned += "--kv-cache-dtype", "auto"
    words += "--allow", "nixl-edited-history"
    code, report = run_for_report("hunt", *words, "--out", tmp_path / "hunt", "--", *pinned)
    assert code == 1 and report["evidence"]["bytes_compared"] > 0
    (finding,) = (one for one in report["findings"] if one["severity"] == "error")
    path = tmp_path / "hunt" / finding["where"]["case"]
    found = load_case(path)
    assert (found.known_bug, found.is_confirmed) == ("nixl-window-edge", True)
    assert {one.stem for one in path.parent.iterdir()} == {path.stem}

    def replay(name):
        words = "--device", "cpu", "--out", tmp_path / name
        return run_for_report("replay", path, *words)[0]

    assert replay("broken") == 1
    path.write_text(
        replace(found, setup=replace(SETUP, connector="bundled", flags=pinned)).to_json()
    )
    assert replay("mended") == 0


def test_the_script_beside_a_case_needs_no_probe(tmp_path):
    from hybridkv_checks.hunt.case import case_of
    from hybridkv_checks.hunt.drafts import files_of

    def run(length):
        case = case_of(SETUP, script_of(turn(length)), finding, "")
        text = files_of(case, finding)[f"{case.name}.py"]
        words = [sys.executable, "-I", "-S", "-", pair.decode_url, "--prefill", pair.prefill_url]
        return subprocess.run(words, input=text, text=True, capture_output=True)

    with Trial(SETUP.config("cpu"), lambda: tmp_path) as trial:
        pair, (finding,) = trial.start(), trial.send(script_of(turn(79))).errors
        healthy, struck = run(78), run(79)
    assert (healthy.returncode, healthy.stderr) == (0, "")
    assert (struck.returncode, struck.stderr) == (1, "")


def test_a_crash_and_a_hang_are_failures_and_the_engines_start_again(tmp_path, monkeypatch):
    (switch := tmp_path / "fault").write_text("crash")
    monkeypatch.setenv("FAULT_FILE", str(switch))
    config = replace(SETUP, connector=FAULTY).config("cpu")
    with Trial(config, lambda: tmp_path / switch.read_text()) as trial:
        assert codes(trial.send(script_of(turn(71)))) == ["engine-died"]
        switch.write_text("hang")
        assert trial.send(script_of(turn(70))).report.verdict == "pass"
        trial.patience = 3
        assert codes(trial.send(script_of(turn(71)))) == ["request-hung"]
