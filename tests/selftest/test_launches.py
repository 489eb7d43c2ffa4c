"""The order of imports and starts, with a stand-in for each pair."""

from contextlib import closing, contextmanager
from types import SimpleNamespace

import pytest

from hybridkv.errors import UsageError
from hybridkv.launch import PairConfig
from hybridkv_checks import run_selftest
from hybridkv_checks.selftest import launches

A, B, BAD = (PairConfig(model=name) for name in ("toy:qwen3", "toy:gemma3", "toy:absent"))


@pytest.fixture
def events(monkeypatch):
    seen = []

    @contextmanager
    def prepare(plan, folder):
        def start():
            seen.append(f"start {folder.name}")
            return SimpleNamespace(plan=plan)

        seen.append(f"import {folder.name}")
        yield start
        seen.append(f"stop {folder.name}")

    monkeypatch.setattr(launches, "prepare_pair", prepare)
    return seen


@pytest.fixture
def run(tmp_path):
    def run(*steps):
        with closing(launches.PairQueue(tmp_path, "cpu", lambda _: None)) as pairs:
            for config, then in steps:
                with pairs.launch(config, then) as pair:
                    assert pair.plan.config.model == config.model

    return run


def test_the_next_import_outlasts_a_relaunch_and_starts_only_in_its_turn(events, run):
    run((A, B), (A, B), (B, None))
    assert events == [
        *("import pair-1", "start pair-1", "import pair-2", "stop pair-1"),
        *("import pair-3", "start pair-3", "stop pair-3"),
        *("start pair-2", "stop pair-2"),
    ]


def test_an_import_whose_turn_never_comes_is_ended(events, run):
    run((A, B))
    assert events[-1] == "stop pair-2" and "start pair-2" not in events


def test_a_bad_pair_fails_in_its_own_turn(events, run):
    with pytest.raises(UsageError, match="absent"):
        run((A, BAD), (BAD, None))
    assert events == ["import pair-1", "start pair-1", "stop pair-1"]


def test_where_no_fault_can_be_planted_the_report_says_why(events, monkeypatch, tmp_path):
    monkeypatch.setenv("VLLM_PLUGINS", "another")
    report = run_selftest(tmp_path, faults=["stale-window"], healthy=0, device="cpu")
    assert (report.verdict, events) == ("inconclusive", [])
    assert any("VLLM_PLUGINS" in finding.message for finding in report.findings)
