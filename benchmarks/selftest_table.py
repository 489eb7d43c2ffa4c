"""Runs the whole self-test, and prints its table.

python benchmarks/selftest_table.py > reports/selftest.md
"""

import os
import sys
import tempfile
import time

from hybridkv_checks import run_selftest


def main() -> None:
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        report = run_selftest(folder, progress=lambda line: print(line, file=sys.stderr))
    minutes = (time.monotonic() - start) / 60
    environment, evidence = report.environment, report.evidence
    print("# Planted faults\n")
    print(
        f"Written by `benchmarks/selftest_table.py` in {minutes:.1f} minutes, on {os.cpu_count()}"
    )
    print(
        f"cores, device {environment['device']}, vLLM {environment['vllm']}. All models are toys.\n"
    )
    print(f"**{report.verdict.upper()}.** {report.summary}\n")
    print(
        "| Fault | Check | Firings | Caught as | Where | Greedy output changed "
        "| Connector refuses it as |"
    )
    print("|---|---|---|---|---|---|---|")
    for row in evidence["faults"]:
        cells = [
            f"`{row['fault']}`",
            row["command"],
            f"{row['firings']:,}",
            f"`{row['expected_code']}`" if row["caught"] else "MISSED",
            ", ".join(f"{key} {value}" for key, value in row["where"].items()),
            {True: "yes", False: "no", None: "not repeatable"}[row["caught_by_output"]],
            f"`{row['refused_as']}`" if row["refused_as"] else "",
        ]
        print(f"| {' | '.join(cells)} |")
    print(f"\n## Healthy requests\n\nRuns that raised an error: {evidence['false_alarms']}.\n")
    print("| Set-up | Requests |\n|---|---|")
    for setup, requests in evidence["healthy_requests"].items():
        print(f"| {setup} | {requests:,} |")
    for finding in report.findings:
        print(f"\n```text\n{finding.text()}\n```")


if __name__ == "__main__":
    main()
