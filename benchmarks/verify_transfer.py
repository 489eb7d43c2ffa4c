"""Runs `hybridkv verify-transfer` as a user would, and tabulates verdicts, time and memory.

    python benchmarks/verify_transfer.py

Memory is the peak proportional set size of the command and all its processes, sampled every second.
Run it on an idle machine, after one earlier run has built the toys.
"""

import importlib.metadata
import os
import shlex
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from hybridkv.launch import PairConfig, launch_pair, plan_pair
from hybridkv_checks import Report, load_report, verify_transfer

TEXT = (
    "The lighthouse keeper climbed the stairs twice each night, once to wind the clockwork and "
    "once to trim the wick, and wrote the weather in a book that nobody else ever read.\n"
    "A baker sells 12 loaves an hour for 7 hours and gives 9 away. How many leave the shop?\n"
    "Explain in two sentences why a cache that is copied between machines should be checked.\n"
)
RUNS = (
    "",
    "--connector nixl",
    "toy:granite --connector nixl --decode-tp 2",
    "toy:qwen3.5 --allow padded-one-token-prompt -- --speculative-config.method mtp "
    "--speculative-config.num_speculative_tokens 1",
    "HuggingFaceTB/SmolLM2-135M-Instruct --connector nixl --prompts text.txt",
    "toy:gemma3 --connector nixl --lengths 78,79,80,126,127,128",
    "toy:gemma3 --connector nixl --prefill-args=--block-size=32",
)


def tree_memory(root: psutil.Process) -> int:
    total = 0
    with suppress(psutil.Error):
        for process in (root, *root.children(recursive=True)):
            with suppress(psutil.Error):
                total += process.memory_full_info().pss
    return total


def run(arguments: str) -> tuple[int, float, float, Report]:
    """The exit code, seconds, GiB and report."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "text.txt").write_text(TEXT)
        command = [sys.executable, "-m", "hybridkv_cli", "verify-transfer", "--out", folder]
        start, peak = time.monotonic(), 0
        child = subprocess.Popen([*command, *shlex.split(arguments)], cwd=folder, stdout=sys.stderr)
        while child.poll() is None:
            peak = max(peak, tree_memory(psutil.Process(child.pid)))
            with suppress(subprocess.TimeoutExpired):
                child.wait(1)
        seconds = time.monotonic() - start
        return child.returncode, seconds, peak / 2**30, load_report(Path(folder, "report.json"))


def against_a_running_pair() -> list[float]:
    """Seconds for the default check as a library call, three times over on one pair."""
    times = []
    plan = plan_pair(PairConfig(probe=True, router=False))
    with tempfile.TemporaryDirectory() as folder, launch_pair(plan, folder) as pair:
        for _ in range(3):
            start = time.monotonic()
            assert verify_transfer(pair).verdict == "pass"
            times.append(time.monotonic() - start)
    return times


def main() -> None:
    first, *later = against_a_running_pair()
    results = {arguments: run(arguments) for arguments in RUNS}
    device = results[""][3].environment["device"]
    print("# verify-transfer, end to end\n")
    print(f"Written by `benchmarks/verify_transfer.py` on {os.cpu_count()} cores, device {device},")
    print(f"vLLM {importlib.metadata.version('vllm')}. A `toy:` model has random weights.\n")
    print("| Arguments | Exit | Requests | Bytes compared | Differing | Seconds | Peak GiB |")
    print("|---|---|---|---|---|---|---|")
    for arguments, (code, seconds, memory, report) in results.items():
        counts = (report.evidence[key] for key in ("requests", "bytes_compared", "differing_bytes"))
        cells = [f"`{arguments}`" if arguments else "none", code, *(f"{n:,}" for n in counts)]
        print(f"| {' | '.join(map(str, cells))} | {seconds:.0f} | {memory:.1f} |")
    print(f"\nAgainst a running pair, the default check took {first:.1f} s as a process's first")
    print(f"call, with its imports, and then {' and '.join(f'{s:.1f}' for s in later)} s.")
    for arguments, (*_, report) in results.items():
        for finding in report.findings:
            print(f"\n## `{arguments}`\n\n```text\n{finding.text()}\n```")
            if finding.code == "live-entry-null":
                print("\n| Prompt tokens | Logprob error | Same greedy token |\n|---|---|---|")
                for row in report.evidence["by_request"]:
                    same = "yes" if row["same_token"] else "no"
                    print(f"| {row['prompt_tokens']} | {row['logprob_error']:.1e} | {same} |")


if __name__ == "__main__":
    main()
