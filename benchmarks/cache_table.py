"""Runs `verify-cache` on healthy engines, and prints a table of its verdicts.

python benchmarks/cache_table.py OUT [--only N...]

A run that does not pass leaves its report in OUT.
"""

import argparse
import json
import shlex
import subprocess
import sys
import time
from pathlib import Path

from hybridkv.toys import TOY_NAMES

CONNECTORS = ("none", "offload", "simple-offload")
MTP = """-sc '{"method":"mtp","num_speculative_tokens":2}'"""
UNIT, JUNCTIONS = "--prefix-match-unit 16", "--enable-mamba-shared-prefix-checkpoint"
DENSE = "--prefix-cache-retention-interval None"
COMMANDS = (
    *(f"toy:{toy} --connector {connector}" for toy in TOY_NAMES for connector in CONNECTORS),
    *(f"toy:qwen3.5 --connector {connector} -- {MTP}" for connector in CONNECTORS),
    f"toy:qwen3.5 --connector offload --tp 2 -- {MTP} {UNIT} {JUNCTIONS}",
    f"toy:nemotron-h --connector simple-offload -- {UNIT} {JUNCTIONS}",
    f"toy:nemotron-h --connector offload -- {DENSE} --dtype bfloat16",
    f"toy:falcon-h1 --connector simple-offload --tp 2 -- {DENSE}",
    f"toy:gemma3 --connector simple-offload -- {DENSE}",
    "toy:gemma3 --connector offload -- --prefix-cache-retention-interval 128 --dtype bfloat16",
)


def measure(command: str, out: Path) -> str:
    argv = [sys.executable, "-m", "hybridkv_cli", "verify-cache", "--json", "--out", str(out)]
    started = time.monotonic()
    run = subprocess.run([*argv, *shlex.split(command)], capture_output=True, text=True)
    if not run.stdout:
        return f"| `{command}` | exit {run.returncode} | | | | |"
    report = json.loads(run.stdout)
    evidence, causes = report["evidence"], [finding["code"] for finding in report["findings"][:1]]
    verdict = "pass" if report["verdict"] == "pass" else f"{report['verdict']}: {causes[0]}"
    hits = (evidence.get("hits", {}).get(tier) for tier in ("prefix cache", "offloader"))
    cells = [f"`{command}`", verdict, str(evidence["requests"])]
    cells += [f"{one['due'] - one['missed']} of {one['due']}" if one else "" for one in hits]
    return f"| {' | '.join(cells)} | {time.monotonic() - started:.0f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--only", type=int, nargs="*", help="the commands' numbers, from 0")
    options = parser.parse_args()
    print("| `hybridkv verify-cache` | Verdict | Requests | Prefix cache | Offloader | Seconds |")
    print("|---|---|---|---|---|---|")
    for number in options.only or range(len(COMMANDS)):
        print(measure(COMMANDS[number], options.out / str(number)), flush=True)


if __name__ == "__main__":
    main()
