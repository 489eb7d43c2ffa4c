"""Real engines. Selftest plants every fault; these are the healthy runs, and one fault's damage."""

import json
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import httpx
import pytest

from hybridkv.client.engine import EngineClient
from hybridkv.client.table_probe import TableProbe
from hybridkv.errors import UsageError
from hybridkv.faults import FaultSwitch
from hybridkv.host.traits import trait_environment
from hybridkv.launch import PairConfig, launch_pair, plan_pair
from hybridkv.probe.protocol import TABLES_ROUTE
from hybridkv_checks import scan_tables, scan_trace
from hybridkv_checks.selftest.cases import drafting
from hybridkv_checks.tables.workload import Conversation, Planner, Request
from hybridkv_cli.main import main
from tests.launch.support import assert_no_kernel_was_interpreted

pytestmark = pytest.mark.slow


@contextmanager
def launched(model, wire=lambda config: config, **fields):
    config = PairConfig(model=model, device="cpu", probe=True, router=False, **fields)
    with tempfile.TemporaryDirectory() as logs, launch_pair(plan_pair(wire(config)), logs) as pair:
        yield pair


def passing(report):
    assert (report.verdict, report.findings) == ("pass", []), [f.text() for f in report.findings]
    return report.evidence


def assert_healthy(pair):
    plain = passing(scan_tables(pair, requests=32))
    poisoned = passing(scan_tables(pair, requests=32, poison=True))
    assert plain["poisoned_blocks"] == 0 < poisoned["poisoned_blocks"]
    assert plain["outputs_digest"] == poisoned["outputs_digest"]
    return plain


class TestOneEngineWithWholeTiles:
    @pytest.fixture(scope="class")
    @classmethod
    def switch(cls, tmp_path_factory):
        return FaultSwitch(tmp_path_factory.mktemp("switch") / "fault")

    @pytest.fixture(scope="class")
    @classmethod
    def engine(cls, switch):
        env = trait_environment(whole_tiles=True)
        with launched("toy:gemma3", switch.wire, one_engine=True, decode_env=env) as pair:
            yield pair

    def test_a_stale_window_with_poison_changes_the_answers_and_is_named(
        self, engine, switch, tmp_path
    ):
        healthy = assert_healthy(engine)
        assert healthy["window_crossings"] > 0 and list(healthy["engines"]) == ["decode"]
        switch.plant("stale-window")
        try:
            report = scan_tables(engine, requests=32, poison=True, save_to=tmp_path / "trace")
        finally:
            switch.plant(None)
        (error,) = [finding for finding in report.findings if finding.severity == "error"]
        assert error.code == "stale-window-entry" and "output-not-finite" in error.where["effects"]
        assert error.where["column"] < error.where["cutoff"] and error.where["block"] > 0
        assert report.evidence["outputs_digest"] != healthy["outputs_digest"]
        assert "a model of GPU kernels" in report.environment["kernels"]
        assert scan_trace(tmp_path / "trace") == report
        assert passing(scan_tables(engine, requests=32))["leaked_blocks"] == 0

    def test_a_pool_too_small_for_one_request_is_bad_usage(self, engine, tmp_path):
        with pytest.raises(UsageError, match="--pool-blocks must be"):
            scan_tables(engine, pool_blocks=3, save_to=tmp_path / "trace")
        assert not (tmp_path / "trace").exists()

    def test_requests_that_wait_for_blocks_for_good_are_a_stall(self, engine, monkeypatch):
        """The scan is told of room for its requests, and the engine keeps one block in play."""
        start = TableProbe.start
        monkeypatch.setattr(TableProbe, "start", lambda probe, _, **more: start(probe, 1, **more))
        monkeypatch.setattr("hybridkv_checks.tables.run._STALL_SECONDS", 1.0)
        report = scan_tables(engine, requests=8)
        assert (report.verdict, report.findings[0].code) == ("inconclusive", "workload-stalled")

    def test_tracing_needs_the_token(self, engine):
        call = {"type": "Start", "pool_blocks": 1}
        response = httpx.post(engine.decode_url + TABLES_ROUTE, json=call, trust_env=False)
        assert response.status_code == 403


def test_the_command_passes_a_healthy_pair_and_saves_its_trace(tmp_path, capsys):
    words = ["--device", "cpu", "--decode-tp", "2", "--requests", "32", "--poison", "--save"]
    assert main(["scan-tables", *words, "--json", "--out", str(tmp_path)]) == 0
    report = json.loads(capsys.readouterr().out)
    evidence, statuses = report["evidence"], {c["name"]: c["status"] for c in report["checks"]}
    assert (statuses["state columns"], statuses["resumed state"]) == ("pass", "pass")
    assert_no_kernel_was_interpreted(tmp_path)
    for count in (
        "loads",
        "state_seeds",
        "resumed_states",
        "reuses",
        "preemptions",
        "aborted_loads",
    ):
        assert evidence[count] > 0, count
    assert scan_trace(tmp_path / "tables.trace").evidence == evidence


@pytest.mark.matrix
def test_split_blocks_and_hits_inside_a_block_are_healthy():
    env = trait_environment(kernel_block=16)
    flags = ("--prefix-match-unit", "16")
    with launched("toy:granite", one_engine=True, decode_env=env, vllm_args=flags) as engine:
        assert assert_healthy(engine)["kernel_entries"] > 0


@pytest.mark.matrix
def test_vllm_folds_placeholders_into_the_state_of_a_one_token_prompt_in_a_busy_batch(monkeypatch):
    def with_one_token_prompts(planner, requests):
        long = [Conversation("decode", [Request([20 + n] * 9, 100)]) for n in range(2)]
        return [*long, Conversation("decode", [Request([token], 6) for token in range(30, 36)])]

    with launched("toy:qwen3.5", one_engine=True, vllm_args=drafting(2)) as engine:
        with closing(EngineClient(engine, "decode")) as decode, ThreadPoolExecutor(1) as pool:
            alone = [decode.complete([token], 6).token_ids for token in range(30, 36)]
            other = pool.submit(decode.complete, [20] * 9, 300)
            assert [decode.complete([token], 6).token_ids for token in range(30, 36)] != alone
            other.result()
        monkeypatch.setattr(Planner, "crowd", with_one_token_prompts)
        (error,) = scan_tables(engine).findings
    assert error.code == "drafts-in-state"
    assert "after 1 tokens" in error.message and "state after 3" in error.message


@pytest.mark.matrix
def test_nixl_is_healthy_and_only_a_lease_of_the_scan_itself_counts_as_a_leak(monkeypatch):
    def lease_that_nobody_takes(line):
        if line.startswith("prefill: tracing"):
            with closing(EngineClient(pair, "prefill")) as prefill:
                prefill.prefill([20] * 9, request_id="untaken")

    with launched("toy:falcon-h1", connector="nixl") as pair:
        with monkeypatch.context() as patch:
            patch.setattr("hybridkv_checks.tables.run._longest_lease", lambda _: 2)
            report = scan_tables(pair, requests=8, progress=lease_that_nobody_takes)
        assert report.findings[0].code == "lease-never-released"
        assert "untaken" in report.findings[0].where["request"]
        assert assert_healthy(pair)["loads"] > 0


@pytest.mark.matrix
def test_nixl_leaves_a_live_entry_null_at_the_windows_edge():
    with launched("toy:gemma3", connector="nixl") as pair:
        (error,) = scan_tables(pair, requests=16).findings
    assert (error.code, error.where["engine"]) == ("live-entry-null", "decode")
    assert error.where["queries"] == [78, 79]
