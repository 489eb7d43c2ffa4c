"""`hybridkv sweep` as a user runs it, on real engines behind the real router."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest

from hybridkv.faults.settings import PLANT_VARIABLE
from hybridkv_checks import load_report

pytestmark = [pytest.mark.slow, pytest.mark.matrix]


def start(out, sums, *words):
    command = [sys.executable, "-m", "hybridkv_cli", "sweep", "--device", "cpu", "--shots", "1"]
    return subprocess.Popen(
        [*command, "--data", sums, "--out", out, *words],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(process, code):
    output, _ = process.communicate(timeout=600)
    assert process.returncode == code, output
    return output


def entries(path):
    lines = path.read_text().split("\n")[1:-1] if path.exists() else []
    return [entry for entry in map(json.loads, lines) if entry.get("question", -1) >= 0]


def wait_for_answers(process, path, count):
    while len(entries(path)) < count:
        assert process.poll() is None, process.stdout.read()
        time.sleep(0.02)


@pytest.fixture(scope="module")
def faults(tmp_path_factory, sums):
    """One sweep in which each row goes wrong in its own way."""
    out = tmp_path_factory.mktemp("faults")
    (out / "m.toml").write_text(f"""
        model = "toy:nemotron-h"
        [[row]]
        name = "dead"
        args = "--no-such-flag"
        [[row]]
        name = "short"
        args = "--max-model-len 64"
        [[row]]
        name = "steps"
        env = {{{PLANT_VARIABLE} = "state-step-count"}}
        [[row]]
        name = "bypassed"
        env = {{{PLANT_VARIABLE} = "transfer-bypassed"}}
        [[row]]
        name = "stale"
        env = {{{PLANT_VARIABLE} = "stale-peer"}}
    """)
    words = ["--matrix", out / "m.toml", "--limit", "12", "--max-tokens", "8", "--concurrency", "2"]
    finish(start(out, sums, *words), 1)
    report = load_report(out / "report.json")
    rows = {row["name"]: row | {"codes": []} for row in report.evidence["rows"]}
    for finding in report.findings:
        rows[finding.where["row"]]["codes"].append(finding.code)
    return rows


def test_a_dead_row_gives_its_cause_and_the_rest_run(faults):
    assert (faults["dead"]["verdict"], faults["dead"]["codes"]) == ("inconclusive", ["row-error"])
    assert "--no-such-flag" in faults["dead"]["reason"]


def test_a_prompt_that_is_too_long_is_neither_cut_nor_called_a_fault(faults):
    assert faults["short"]["verdict"] == "inconclusive"
    assert "the engines hold 64" in faults["short"]["reason"]


def test_wrong_state_ends_the_row_at_once(faults):
    row = faults["steps"]
    assert (row["verdict"], row["codes"]) == ("fail", ["state-step-count", "row-stopped"])
    assert row["answered"] < 12
    assert row["state"]["status"] == "fail" and row["scenario"]["paths"]["transfer"] > 0


def test_a_bypassed_transfer_fails_although_every_answer_is_the_baselines(faults):
    row = faults["bypassed"]
    assert (row["verdict"], row["codes"]) == ("fail", ["transfer-bypassed"])
    assert (row["transfer"]["moved"], row["accuracy"]["same_text"]) == (0, 1)


def test_failed_requests_are_counted_and_not_retried(faults):
    row = faults["stale"]
    assert (row["verdict"], row["codes"]) == ("fail", ["load-failed"])
    assert row["transfer"]["errors"] == 12 - row["answered"] > 0
    assert row["transfer"]["requests"] == 12


def test_a_damaged_draft_cache_lowers_acceptance_and_spares_the_text(tmp_path, sums):
    words = ["--hybrid-ssm", "--only", "mtp", "--plant", "draft-layer-skipped", "--keep-going"]
    output = finish(start(tmp_path, sums, *words, "--max-tokens", "24", "--state-samples", "1"), 1)
    report = load_report(tmp_path / "report.json")
    assert "draft-acceptance-drop" in [finding.code for finding in report.findings]
    assert report.evidence["rows"][0]["accuracy"]["same_text"] == 1
    pages = [(tmp_path / name).read_text() for name in ("report.html", "summary.md", "junit.xml")]
    assert all("Qwen/Qwen3.5-0.8B" in page.replace("\\", "") for page in [output, *pages])


def test_a_killed_sweep_resumes_with_nothing_lost_or_asked_twice(tmp_path, sums):
    words = ["--model", "toy:granite", "--limit", "24", "--max-tokens", "24", "--concurrency", "2"]
    words += ["--fixed-shots", "--shots", "3", "--fresh-baselines"]
    pair, baseline = (tmp_path / f"rows/granite-1-1/{arm}.jsonl" for arm in ("pair", "baseline"))

    process = start(tmp_path, sums, *words)
    wait_for_answers(process, pair, 4)
    os.kill(process.pid, signal.SIGKILL)
    finish(process, -signal.SIGKILL)
    kept = entries(pair)
    assert len(kept) < 24
    assert "--resume" in finish(start(tmp_path, sums, *words), 2)
    assert "the flags changed" in finish(
        start(tmp_path, sums, *words, "--resume", "--", "--seed", "5"), 2
    )

    process = start(tmp_path, sums, *words, "--resume")
    wait_for_answers(process, baseline, 2)
    process.send_signal(signal.SIGINT)
    finish(process, 130)
    codes = [finding.code for finding in load_report(tmp_path / "report.json").findings]
    assert codes == ["row-unfinished", "answers-resumed"]

    assert "pair: starting" not in finish(start(tmp_path, sums, *words, "--resume"), 0)
    assert entries(pair)[: len(kept)] == kept
    for arm in (pair, baseline):
        assert sorted(entry["question"] for entry in entries(arm)) == list(range(24))

    baseline.unlink()
    words.remove("--fresh-baselines")
    assert "starting" not in finish(start(tmp_path, sums, *words, "--resume"), 0)
    [row] = load_report(tmp_path / "report.json").evidence["rows"]
    assert (row["resumed"], row["baseline_cached"], row["accuracy"]["same_text"]) == (24, 24, 1)


def test_the_budget_ends_a_sweep_with_a_report(tmp_path, sums):
    finish(start(tmp_path, sums, "--tp", "--budget", "18s"), 3)
    report = load_report(tmp_path / "report.json")
    assert report.evidence["rows"][-1]["reason"] == "The budget ran out."
    assert {finding.code for finding in report.findings} == {"row-unfinished"}
