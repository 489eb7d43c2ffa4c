"""Write the table of what each check says of the push, Mooncake and offloading connectors.

    python benchmarks/other_connectors.py [--only WORD] [--seconds N] [--out FILE.md]

Everything runs in a network namespace, since Mooncake listens on every interface. A command that
has a report under --runs is not run again. Exits 1 unless every cell has been run.
"""

import argparse
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from connector_report import publish, table
from support_table import Result, Runner, result_of

from hybridkv.launch.namespaces import loopback_only

CONNECTORS = ("nixl-push", "mooncake", "bundled+offload")
QUESTIONS = "reports/runs/sums"
NOT_RUN = Result("not run")
ROWS = {
    "State: Mamba2 and attention": "verify-transfer toy:nemotron-h",
    "State: the same, TP 1 → 2": "verify-transfer toy:nemotron-h --decode-tp 2",
    "State: sliding windows": "verify-transfer toy:gemma3",
    "Block tables, with aborts and preemption": "scan-tables toy:nemotron-h",
    "Gated DeltaNet, through vllm-router": (
        f"sweep --model toy:qwen3.5 --limit 8 --data {QUESTIONS}"
    ),
}


class IsolatedRunner(Runner):
    def __init__(self, prefix: Sequence[str], runs: Path, only: list[str], seconds: float) -> None:
        super().__init__(runs, None, only, seconds)
        self._prefix = list(prefix)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", default=[], help="run commands with this word")
    parser.add_argument("--seconds", type=float, default=1e9, help="start no launch after so long")
    parser.add_argument("--runs", type=Path, default=Path("reports/runs/other-connectors"))
    parser.add_argument("--out", type=Path)
    options = parser.parse_args()
    subprocess.run([sys.executable, "-m", "tests.sweep.sums", QUESTIONS], check=True)

    rows, failures, complete = [], [], True
    with loopback_only() as prefix:
        runner = IsolatedRunner(prefix, options.runs, options.only, options.seconds)
        for title, words in ROWS.items():
            lines = [f"hybridkv {words} --connector {connector}" for connector in CONNECTORS]
            reports = map(runner.report, lines)
            results = [result_of(report) if report else NOT_RUN for report in reports]
            complete &= NOT_RUN not in results
            rows.append([title, f"`hybridkv {words}`", *(result.cell for result in results)])
            failures += [
                [f"`{line}`", *result]
                for line, result in zip(lines, results, strict=True)
                if result.reason
            ]

    # The heading shows the command that makes the page, without this run's pacing.
    sys.argv[1:] = ["--out", str(options.out)] if options.out else []
    publish(
        options.out,
        "Other connectors under each check",
        "Each cell is the verdict of the row's command with `--connector` set to the column's "
        "name, on a toy model with random weights. **No cell has run on a GPU or over RDMA.** "
        f"The sweep's questions are made up, by `python -m tests.sweep.sums {QUESTIONS}`, so it "
        "shows transfer and state, and nothing of accuracy.",
        table(["What", "Command", *CONNECTORS], rows),
        "## What did not pass",
        table(["To reproduce", "Verdict", "Reason"], failures),
    )
    return int(not complete)


if __name__ == "__main__":
    sys.exit(main())
