"""What the first release wrote still opens, and gives what that release gave on it."""

import json
import shutil
from pathlib import Path

import pytest

from hybridkv.launch import PairConfig
from hybridkv_checks import (
    Matrix,
    Row,
    SweepOptions,
    load_report,
    run_sweep,
    write_report,
    write_share,
)
from tests.released.results import FILES, READERS, outcome
from tests.sweep.sums import write_sums

RELEASED = json.loads(Path(__file__).with_name("results.json").read_text())
ROW = "granite-1-1"


def narrowed(now, then):
    """Drops the keys that a later release has added. One that is gone still makes a difference."""
    if isinstance(now, dict) and isinstance(then, dict):
        return {key: narrowed(now[key], then[key]) for key in then if key in now}
    if isinstance(now, list) and isinstance(then, list) and len(now) == len(then):
        return list(map(narrowed, now, then))
    return now


@pytest.mark.parametrize("name", READERS)
def test_a_released_file_gives_the_released_result(name):
    assert narrowed(READERS[name](), RELEASED[name]) == RELEASED[name]


@pytest.mark.parametrize("command", ["transfer", "scan", "sweep"])
def test_a_released_report_is_written_again_with_nothing_lost(tmp_path, command):
    stored = FILES / command / "report.json"
    write_report(report := load_report(stored), tmp_path)
    write_share(report, tmp_path)
    then, now = (json.loads(path.read_text()) for path in (stored, tmp_path / "report.json"))
    assert narrowed(now, then) == then


@pytest.mark.parametrize("baseline_cached", [0, 4], ids=["journals", "cached-baseline"])
def test_a_released_sweep_resumes_to_the_same_scores(tmp_path, monkeypatch, baseline_cached):
    folder = shutil.copytree(FILES / "sweep", tmp_path / "sweep")
    monkeypatch.setenv("HYBRIDKV_CACHE", str(shutil.copytree(FILES / "cache", tmp_path / "cache")))
    journals = {arm: folder / f"rows/{ROW}/{arm}.jsonl" for arm in ("pair", "baseline")}
    keys = {arm: json.loads(p.read_text().splitlines()[0])["key"] for arm, p in journals.items()}
    if baseline_cached:
        journals["baseline"].unlink()
    # A launched row's key covers the machine and hybridkv's own source, so it is given here.
    # tests/sweep/test_keeping.py holds the keys of attached engines to their released values.
    sources = "hybridkv_checks.sweep.sources"
    monkeypatch.setattr(f"{sources}.LaunchedEngines.key", lambda self, arm, settings: keys[arm])
    monkeypatch.setattr(f"{sources}.launch_pair", None)

    matrix = Matrix(name="m", rows=[Row(name=ROW, config=PairConfig(model="toy:granite"))])
    data = write_sums(tmp_path / "sums")
    options = SweepOptions(data=data, limit=4, max_tokens=8, resume=True, device="cpu")
    now = outcome(run_sweep(matrix, folder, options))

    then = outcome(load_report(FILES / "sweep/report.json"))
    [row] = then["evidence"]["rows"]
    del then["evidence"]["seconds"], row["seconds"]
    row |= {"resumed": 4, "baseline_cached": baseline_cached}
    then["findings"] = [{"code": "answers-resumed", "severity": "note"}]
    assert narrowed(now, then) == then
