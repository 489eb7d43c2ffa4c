import subprocess
import sys

import pytest
from msgspec.structs import replace

from hybridkv_checks import Finding
from hybridkv_checks.hunt.case import load_case
from hybridkv_checks.hunt.setups import Setup
from hybridkv_checks.hunt.trial import Trial
from tests.cli.support import run_for_report
from tests.hunt.samples import FINDING, SETUP, case, script_of, turn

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
    from hybridkv_checks.hunt.drafts import files_of

    def run(length):
        turns = turn(30, 1, new_tokens=8), turn(length)
        shown = case(script=script_of(*turns, arrivals=(0, 3)), finding=finding)
        text = files_of(shown, finding)[f"{shown.name}.py"]
        words = [sys.executable, "-I", "-S", "-", pair.decode_url, "--prefill", pair.prefill_url]
        return subprocess.run(words, input=text, text=True, capture_output=True)

    with Trial(SETUP.config("cpu"), lambda: tmp_path) as trial:
        pair, (finding,) = trial.start(), trial.send(script_of(turn(79))).errors
        healthy, struck = run(78), run(79)
    assert (healthy.returncode, healthy.stderr) == (0, "")
    assert (struck.returncode, struck.stderr) == (1, "")


@pytest.mark.matrix
def test_an_fp8_value_that_a_preemption_tips_over_is_no_alarm(tmp_path):
    flags = ("--kv-cache-dtype=fp8",)
    setup = Setup(model="toy:nemotron-h", connector="none", one_engine=True, flags=flags)
    with Trial(setup.config("cpu"), lambda: tmp_path) as trial:
        plain, tipped = (
            trial.send(script_of(turn(1, 977892, new_tokens=12, preempt_at=step)))
            for step in (0, 5)
        )
    assert (plain.report.verdict, tipped.report.verdict) == ("pass", "pass")
    assert plain.requests[0].outputs.limit == 1e-3
    if tipped.requests[0].logprob_error <= 1e-3:
        pytest.skip("This processor rounds otherwise, and tips no value over.")
    assert tipped.requests[0].outputs.limit == 1 / 8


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


@pytest.mark.matrix
def test_a_kernel_that_the_host_lacks_is_no_failure(tmp_path, monkeypatch):
    (switch := tmp_path / "fault").write_text("kernel")
    monkeypatch.setenv("FAULT_FILE", str(switch))
    path = tmp_path / "case.json"
    path.write_text(case(replace(SETUP, connector=FAULTY)).to_json())
    words = "--trust", FAULTY, "--bisect", "--device", "cpu", "--out", tmp_path / "out"
    code, report = run_for_report("replay", path, *words)
    assert code == 125 and "cannot run this kernel" in report["summary"]


def test_a_crash_at_the_start_is_a_failure_only_of_its_own_case(tmp_path, monkeypatch):
    (switch := tmp_path / "fault").write_text("start")
    monkeypatch.setenv("FAULT_FILE", str(switch))
    setup, path = replace(SETUP, connector=FAULTY), tmp_path / "case.json"

    def replay(finding):
        path.write_text(case(setup, finding=finding).to_json())
        words = "--trust", FAULTY, "--bisect", "--device", "cpu", "--out", tmp_path / "out"
        return run_for_report("replay", path, *words)[0]

    crash = Finding.of("start-crashed", "It crashed.")
    assert (replay(crash), replay(FINDING)) == (1, 125)
    switch.write_text("refusal")
    assert replay(crash) == 125
