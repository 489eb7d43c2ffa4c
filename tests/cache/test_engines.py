"""verify-cache on one real engine with vLLM's OffloadingConnector."""

import json

import pytest

from hybridkv.launch import attach
from hybridkv_checks import Workload, judge_against, verify_cache, write_report, write_share
from hybridkv_cli.main import main
from tests.transfer.support import outcome, probed_pair

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def undone(tmp_path_factory):
    (switch := tmp_path_factory.mktemp("undone") / "fix").write_text("")
    return switch


@pytest.fixture(scope="module")
def engine(undone):
    with probed_pair(
        one_engine=True,
        offloader="tests.cache.undone:OffloadingConnector",
        # Async scheduling frees blocks a step late, which hides the undoing of vllm#29870.
        vllm_args=["--no-async-scheduling"],
        decode_env={"UNDONE_FIX": undone},
    ) as engine:
        yield engine


def explained(report):
    return "\n".join(finding.text() for finding in report.findings)


def test_a_healthy_engine_passes_and_takes_every_path(engine):
    report = verify_cache(engine)
    assert outcome(report) == ("pass", []), explained(report)
    assert [path for path, count in report.evidence["paths"].items() if not count] == []
    assert all(tier["due"] > 10 for tier in report.evidence["hits"].values())
    assert list(report.evidence["scenarios_not_sent"]) == ["adapters", "images"]


def test_a_running_engine_loads_with_no_flood_and_keeps_other_users_blocks(
    engine, tmp_path, monkeypatch, capsys
):
    from hybridkv.client.engine import EngineClient
    from hybridkv.client.metrics import Metrics

    user, prompt = EngineClient(engine, "decode"), list(range(20, 149))
    user.complete(prompt)
    monkeypatch.setenv("HYBRIDKV_PROBE_TOKEN", engine.probe_token)
    line = f"verify-cache --engine {engine.decode_url} --scenario offloaded --scenario eviction"
    assert main([*line.split(), "--json", "--out", str(tmp_path)]) == 0
    report = json.loads(capsys.readouterr().out)
    assert [finding["code"] for finding in report["findings"]] == ["attached-not-flooded"]
    paths = report["evidence"]["paths"]
    assert paths["offloader's load"] > 0 == paths["return after an eviction"]
    before = Metrics.of(user).counters["tokens_hit"]
    user.complete(prompt)
    user.complete([1])
    assert Metrics.of(user).counters["tokens_hit"] == before + 128
    user.close()


@pytest.mark.parametrize(
    ("fix", "verdict", "codes"),
    [("", "pass", ["probe-absent"]), ("vllm#48425", "fail", ["output-mismatch", "probe-absent"])],
)
def test_with_no_probe_the_answers_are_judged(engine, undone, fix, verdict, codes):
    undone.write_text(fix)
    running = attach([], engine.decode_url, http_only=True)
    assert outcome(verify_cache(running, Workload(scenarios=["branches"]))) == (verdict, codes)


@pytest.mark.parametrize(
    ("fix", "scenario", "code"),
    [
        ("vllm#51100", "whole-blocks", "restored-mismatch"),
        ("vllm#29387", "twins", "restored-mismatch"),
        ("vllm#48425", "branches", "restored-mismatch"),
        ("vllm#51113", "block-edges", "restored-mismatch"),
        ("vllm#29870", "preemption", "restored-mismatch"),
    ],
)
def test_an_undone_fix_of_vllm_fails(engine, undone, fix, scenario, code):
    undone.write_text(fix)
    report = verify_cache(engine, Workload(scenarios=[scenario]))
    assert (report.verdict, report.findings[0].code) == ("fail", code), explained(report)


def test_a_failure_is_known_to_a_later_run_and_has_a_command_to_share(engine, undone, tmp_path):
    workload = Workload(scenarios=["whole-blocks"])
    undone.write_text("vllm#51100")
    first, again = (verify_cache(engine, workload) for _ in range(2))
    assert first.findings[0].where["cause"] == "other-tokens"
    assert judge_against(again, first).verdict == "pass"
    write_report(first, tmp_path)
    assert "hybridkv verify-cache toy:nemotron-h" in write_share(first, tmp_path).read_text()
    undone.write_text("")
    fixed = judge_against(verify_cache(engine, workload), first).against.fixed
    assert "restored-mismatch" in [finding.code for finding in fixed]
