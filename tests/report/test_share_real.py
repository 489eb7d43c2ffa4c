"""A real failing run with canaries for prompts, paths and keys, and then its own reproducer."""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

from hybridkv_checks import load_report
from tests.report.test_share import commands

pytestmark = [pytest.mark.slow, pytest.mark.matrix]

KEY, HUB_TOKEN, TEXT = "key7Canary", "hf_7Canary", "my7Canary"
IDS = [171, 172, 173, 174] * 5
PROBE_TOKEN = "CanaryProbeToken"
PROGRAM = f"""
from hybridkv.launch.process import pair
from hybridkv_cli.main import run

pair._probe_token = lambda config: {PROBE_TOKEN!r}
run()
"""


def run(words, folder):
    """The exit code, the output, and its processes' command lines once it had begun."""
    log, lines, program = folder / "output", set(), folder / "program.py"
    program.write_text(PROGRAM)
    with log.open("w") as output:
        process = psutil.Popen(
            [sys.executable, program, *words],
            stdout=output,
            stderr=subprocess.STDOUT,
            cwd=folder,
        )
    try:
        while process.poll() is None:
            with suppress(psutil.Error):
                processes = [process, *process.children(recursive=True)] if log.read_text() else []
                for each in processes:
                    lines.add(" ".join(each.cmdline()))
            time.sleep(0.5)
    finally:
        with suppress(psutil.Error):
            process.terminate()
    return process.returncode, log.read_text(), lines


def test_no_canary_shows_and_the_reproducer_finds_the_same_fault(tmp_path):
    prompts, first = tmp_path / f"{TEXT}.jsonl", tmp_path / TEXT
    prompts.write_text("\n".join(map(json.dumps, [f"{TEXT} is the plan. " * 3, IDS])))
    options = ["--prompts", str(prompts), "--plant", "success-wrong-bytes", "--device", "cpu"]
    flags = ["--api-key", KEY, "--hf-tok", HUB_TOKEN, "--served-model-name", TEXT]
    flags += ["--max-num-seqs", "4"]
    code, output, lines = run(
        ["verify-transfer", *options, "--share", "--out", str(first), "--", *flags], tmp_path
    )
    assert code == 1, output
    report = load_report(first / "report.json")
    text = (first / "share.md").read_text()

    assert TEXT in report.to_json() and any("EngineCore" in line for line in lines)
    private = ["Canary", "171, 172", str(tmp_path), os.path.expanduser("~/"), "127.0.0.1", "://"]
    assert [word for word in private if word in text] == []

    ((_, name, *words),) = commands(text)
    code, rerun, *_ = run([name, "--out", "again", *words], tmp_path)
    assert code == 1, rerun
    again = load_report(tmp_path / "again/report.json")
    found, refound = report.findings[0], again.findings[0]
    assert (refound.code, refound.where["lengths"]) == (found.code, found.where["lengths"])
    assert again.environment["decode"]["flags"] == ["--max-num-seqs", "4"]

    places = {path.name: path.read_text(errors="replace") for path in first.iterdir()}
    places |= {"the output": output, "the process list": "\n".join(lines)}
    for secret in (KEY, HUB_TOKEN, PROBE_TOKEN):
        assert [name for name, content in places.items() if secret in content] == []
