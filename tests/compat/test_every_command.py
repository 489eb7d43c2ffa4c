"""One run of each command, as a user types it, for each release. `soak` is in tests/soak."""

import json
import signal
import subprocess
import sys

import httpx
import pytest

from hybridkv.compat.releases import NEWEST, installed_vllm, release_of
from tests.cli.support import run_for_report
from tests.launch.support import assert_no_kernel_was_interpreted
from tests.sweep.sums import write_sums
from tests.transfer.support import mtp

pytestmark = [pytest.mark.slow, pytest.mark.every_release]

HYBRIDKV = (sys.executable, "-m", "hybridkv_cli")
ON_CPU = ("--device", "cpu")


def repeated_on_the_newest(test):
    """The whole suite runs on the newest release, and tests in the command's folder do the like."""
    return pytest.mark.matrix(test) if release_of(installed_vllm()) == NEWEST else test


def passing(command, out, *words):
    code, report = run_for_report(command, "--out", out, *words)
    assert code == 0, report["findings"]
    assert_no_kernel_was_interpreted(out)
    return report


@repeated_on_the_newest
def test_verify_transfer_beside_an_offloader_and_then_diff(tmp_path):
    words = ("toy:qwen3.5", "--connector", "bundled+offload", "--save", *ON_CPU, "--", *mtp(2))
    allow = ("--allow", "padded-one-token-prompt")
    report = passing("verify-transfer", tmp_path / "run", *allow, *words)
    assert report["evidence"]["bytes_compared"] > 0
    assert report["environment"]["vllm"] == installed_vllm()
    assert report["environment"]["vllm_tested"]
    capture = max((tmp_path / "run/captures").glob("*.safetensors"))
    assert passing("diff", tmp_path / "diff", capture, capture)["evidence"]["bytes_compared"] > 0


@repeated_on_the_newest
def test_verify_cache_with_the_simple_offloader(tmp_path):
    words = ("--connector", "simple-offload", "--scenario", "offloaded", "--scenario", "branches")
    hits = passing("verify-cache", tmp_path, *words, *ON_CPU)["evidence"]["hits"]
    assert hits["offloader"]["due"] and hits["prefix cache"]["due"]


def test_layout(tmp_path):
    groups = passing("layout", tmp_path, "--decode-tp", "2", *ON_CPU)["evidence"]["groups"]
    assert {group["kind"] for group in groups} == {"recurrent", "full-attention"}


@repeated_on_the_newest
def test_scan_tables(tmp_path):
    statuses = {c["name"]: c["status"] for c in passing("scan-tables", tmp_path, *ON_CPU)["checks"]}
    assert (statuses["state columns"], statuses["resumed state"]) == ("pass", "pass")


@repeated_on_the_newest
def test_selftest_with_the_fault_that_differs_between_releases(tmp_path):
    words = ("--plant", "state-wrong-position", "--healthy", "0", *ON_CPU)
    assert passing("selftest", tmp_path, *words)["evidence"]["faults_caught"] == 1


def test_sweep(tmp_path):
    """This is hybridkv's own gate: a row of a real suite, on made-up questions."""
    write_sums(tmp_path / "sums")
    words = ("--hybrid-ssm", "--only", "qwen3.5-1-1-mtp", "--limit", "8", *ON_CPU)
    report = passing("sweep", tmp_path / "run", *words, "--data", tmp_path / "sums")
    assert len(report["evidence"]["rows"]) == 1


@repeated_on_the_newest
def test_serve_and_doctor(tmp_path):
    argv = [*HYBRIDKV, "serve", "--json", "--out", tmp_path / "serve", *ON_CPU]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True) as serve:
        try:
            ready = json.loads(serve.stdout.readline())
            body = {"model": ready["model"], "prompt": "one two three", "max_tokens": 3}
            reply = httpx.post(
                f"{ready['urls']['router']}/v1/completions", json=body, trust_env=False, timeout=60
            )
            assert reply.json()["usage"]["completion_tokens"] == 3
            assert passing("doctor", tmp_path / "doctor", *ON_CPU)["findings"] == []
        finally:
            serve.send_signal(signal.SIGINT)
