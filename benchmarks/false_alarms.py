"""Sends the default scenario to healthy pairs, and counts the runs that did not pass.

python benchmarks/false_alarms.py OUT [--requests N] [--only N...]
"""

import argparse
import json
import time
from dataclasses import replace
from pathlib import Path

from hybridkv.launch import Pair, PairConfig, keep_imports, launch_pair, plan_pair
from hybridkv_checks import Workload, verify_transfer, write_report

BFLOAT16 = ("--dtype", "bfloat16")
NO_CACHE = ("--no-enable-prefix-caching",)
IN_STEP = ("--no-async-scheduling",)
SMALL_POOL = ("--num-gpu-blocks-override", "60")
ALLOWED = ("padded-one-token-prompt", "nixl-window-edge")
LOADS = (1, 4, 12)


def mtp(drafts: int) -> tuple[str, str]:
    return "-sc", json.dumps({"method": "mtp", "num_speculative_tokens": drafts})


def pair(toy: str, connector: str, tps: str, *flags: str) -> PairConfig:
    prefill_tp, decode_tp = map(int, tps.split("-"))
    return PairConfig(
        model=f"toy:{toy}",
        connector=connector,
        prefill_tp=prefill_tp,
        decode_tp=decode_tp,
        vllm_args=flags,
        probe=True,
        router=False,
    )


PAIRS = (
    pair("nemotron-h", "bundled", "1-1", *SMALL_POOL),
    pair("nemotron-h", "nixl", "2-1", *BFLOAT16),
    pair("nemotron-h", "nixl+offload", "1-1", "--prefix-match-unit", "16"),
    pair("nemotron-moe", "bundled-push", "1-1"),
    pair("nemotron-moe", "bundled", "1-2", *BFLOAT16),
    pair("granite", "nixl", "1-2", *NO_CACHE),
    pair("granite", "bundled", "1-1", *BFLOAT16, "--kv-cache-dtype", "fp8"),
    pair("granite-moe", "nixl", "1-1", *IN_STEP),
    pair("granite-moe", "bundled", "1-1", *BFLOAT16),
    pair("falcon-h1", "bundled", "2-1"),
    pair("falcon-h1", "nixl", "1-1", *BFLOAT16),
    pair("mamba2", "bundled", "1-1"),
    pair("mamba2", "bundled", "1-1", *BFLOAT16),
    pair("lfm2", "bundled", "1-1", "--prefix-match-unit", "16"),
    pair("lfm2", "bundled", "1-2", *BFLOAT16),
    pair("qwen3.5", "bundled", "1-1", *mtp(3), "--prefix-match-unit", "16"),
    pair("qwen3.5", "nixl", "1-2", *mtp(2), *BFLOAT16),
    pair("qwen3.5", "nixl", "1-1", *mtp(1), *NO_CACHE, *IN_STEP),
    pair("qwen3", "nixl-push", "1-1"),
    pair("qwen3", "bundled", "1-2", *BFLOAT16),
    pair("gemma3", "nixl", "1-1"),
    pair("gemma3", "bundled", "1-1", *BFLOAT16),
    pair("gemma4", "bundled", "1-1"),
    pair("gemma4", "bundled", "2-1", *BFLOAT16),
    pair("deepseek-v3", "nixl", "1-1"),
    pair("deepseek-v3", "bundled", "1-1", *BFLOAT16),
)


def measure(engines: Pair, requests: int, out: Path) -> str:
    """Returns a row of the table. A run that does not pass leaves its report in `out`."""
    sent, struck, unpassed, limits = 0, set[str](), list[str](), [0.0]
    config = engines.plan.config
    started = time.monotonic()
    for seed in range(1 << 20):
        workload = Workload(concurrency=LOADS[seed % len(LOADS)], seed=seed, allow=ALLOWED)
        report = verify_transfer(engines, workload)
        struck.update(bug for f in report.findings for bug in f.where.get("known_bugs", []))
        limits.append(report.evidence["logprob_limit"])
        if report.verdict != "pass":
            unpassed.append(report.findings[0].code)
            write_report(report, out / f"seed-{seed}")
        if (sent := sent + max(report.evidence["requests"], 1)) >= requests or unpassed[2:]:
            break
    seconds = time.monotonic() - started
    flags = " ".join(config.vllm_args)
    cells = [config.model, config.connector, f"{config.prefill_tp} to {config.decode_tp}"]
    cells += [f"`{flags}`" if flags else "", str(sent), ", ".join(unpassed) or "0"]
    cells += [f"{max(limits):.2g}", ", ".join(sorted(struck)), f"{seconds:.0f}"]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--requests", type=int, default=180, help="for each pair, at least")
    parser.add_argument("--only", type=int, nargs="*", help="the pairs' numbers, from 0")
    options = parser.parse_args()
    numbers = options.only or range(len(PAIRS))
    with keep_imports():
        for number in numbers:
            plan = plan_pair(replace(PAIRS[number], probe=True, router=False))
            with launch_pair(plan, options.out / f"pair-{number}") as engines:
                print(measure(engines, options.requests, options.out / str(number)), flush=True)


if __name__ == "__main__":
    main()
