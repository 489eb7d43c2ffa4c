"""One run of each command, as a user types it, for each release. tests/soak has that of `soak`."""

import json
import signal
import subprocess
import sys

import httpx
import pytest

from hybridkv.compat.releases import installed_vllm
from tests.transfer.support import mtp

pytestmark = [pytest.mark.slow, pytest.mark.every_release]

HYBRIDKV = (sys.executable, "-m", "hybridkv_cli")
ON_CPU = ("--device", "cpu")


def passing(command, out, *words):
    argv = [*HYBRIDKV, command, "--json", "--out", out, *words]
    done = subprocess.run(argv, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    for log in out.rglob("*.log"):
        # The host platform says so once for each kernel that it has left to the interpreter.
        assert "interpret" not in log.read_text(errors="replace"), log
    return json.loads(done.stdout)


def test_verify_transfer_beside_an_offloader_and_then_diff(tmp_path):
    words = ("toy:qwen3.5", "--connector", "bundled+offload", "--save", *ON_CPU, "--", *mtp(2))
    report = passing("verify-transfer", tmp_path / "run", *words)
    assert report["evidence"]["bytes_compared"] > 0
    assert report["environment"]["vllm"] == installed_vllm()
    assert report["environment"]["vllm_tested"]
    capture = max((tmp_path / "run/captures").glob("*.safetensors"))
    assert passing("diff", tmp_path / "diff", capture, capture)["evidence"]["bytes_compared"] > 0


def test_layout(tmp_path):
    groups = passing("layout", tmp_path, "--decode-tp", "2", *ON_CPU)["evidence"]["groups"]
    assert {group["kind"] for group in groups} == {"recurrent", "full-attention"}


def test_scan_tables(tmp_path):
    statuses = {c["name"]: c["status"] for c in passing("scan-tables", tmp_path, *ON_CPU)["checks"]}
    assert (statuses["state columns"], statuses["resumed state"]) == ("pass", "pass")


def test_selftest_with_the_fault_that_differs_between_releases(tmp_path):
    words = ("--plant", "state-wrong-position", "--healthy", "0", *ON_CPU)
    assert passing("selftest", tmp_path, *words)["evidence"]["faults_caught"] == 1


def test_sweep(tmp_path):
    subprocess.run([sys.executable, "-m", "tests.sweep.sums", tmp_path / "sums"], check=True)
    words = ("--model", "toy:granite", "--limit", "4", "--max-tokens", "8", *ON_CPU)
    report = passing("sweep", tmp_path / "run", *words, "--data", tmp_path / "sums")
    assert len(report["evidence"]["rows"]) == 1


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
