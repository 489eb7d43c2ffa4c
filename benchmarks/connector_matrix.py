"""Run verify-transfer on the bundled connector for four toys, at each TP, block size and layout.

    python benchmarks/connector_matrix.py [--launches N] [--runs DIR] [--out FILE.md]

Rows that already have a report under --runs are not run again, so the matrix can be done in pieces.
Exits 1 unless every row has passed.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

from connector_report import publish, table

from hybridkv.launch import PairConfig, keep_imports, launch_pair, plan_pair
from hybridkv_checks import Report, Workload, load_report, verify_transfer

TOYS = ("nemotron-h", "granite", "falcon-h1", "gemma3")
_OTHER_LAYOUTS = {"VLLM_KV_CACHE_LAYOUT": "LBNHC", "VLLM_SSM_CONV_STATE_LAYOUT": "SD"}
_LARGE_BLOCKS = ("--block-size", "80")
_NGRAM = '{"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 3}'

Row = tuple[str, str, dict[str, Any], Workload]


def rows() -> list[Row]:
    setups: list[tuple[str, dict[str, Any]]] = [
        *(("defaults", {"prefill_tp": p, "decode_tp": d}) for p in (1, 2) for d in (1, 2)),
        (
            "P: larger blocks, token-major, SD",
            {"decode_tp": 2, "prefill_args": _LARGE_BLOCKS, "prefill_env": _OTHER_LAYOUTS},
        ),
        (
            "D: larger blocks, token-major, SD",
            {"prefill_tp": 2, "decode_args": _LARGE_BLOCKS, "decode_env": _OTHER_LAYOUTS},
        ),
    ]
    loaded = Workload(concurrency=8, requests=120)
    small_pool = ("--num-gpu-blocks-override", "48")
    return [
        *((toy, label, config, Workload()) for toy in TOYS for label, config in setups),
        (
            "nemotron-h",
            "8 at once in 48 blocks",
            {"prefill_tp": 2, "decode_tp": 2, "vllm_args": small_pool},
            loaded,
        ),
        (
            "falcon-h1",
            "bfloat16, no prefix caching",
            {"decode_tp": 2, "vllm_args": ("--dtype", "bfloat16", "--no-enable-prefix-caching")},
            Workload(),
        ),
        ("falcon-h1", "more ranks than KV heads", {"decode_tp": 4}, Workload()),
        (
            "nemotron-h",
            "D: n-gram speculation",
            {"decode_args": ("--speculative-config", _NGRAM)},
            Workload(),
        ),
    ]


def describe(toy: str, label: str, report: Report) -> list[str]:
    sides = [report.environment[role] for role in ("prefill", "decode")]
    transfer = report.evidence["comparisons"]["transfer"]
    return [
        toy,
        " → ".join(str(side["tp"]) for side in sides),
        " → ".join("/".join(map(str, side["block_sizes"])) for side in sides),
        label,
        f"{report.evidence['requests_moved']} of {report.evidence['requests']}",
        f"{transfer['differing_bytes']:,} of {transfer['bytes_compared']:,}",
        report.verdict,
    ]


@keep_imports()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--launches", type=int, default=sys.maxsize, help="stop after so many")
    parser.add_argument("--runs", type=Path, default=Path("reports/runs/connector-matrix"))
    parser.add_argument("--out", type=Path)
    options = parser.parse_args()
    lines, launches = [], 0
    for index, (toy, label, config, workload) in enumerate(rows()):
        path = options.runs / f"{index:02}-{toy}" / "report.json"
        if not path.exists():
            if launches == options.launches:
                print(f"{index} of {len(rows())} rows are done.")
                return 1
            launches += 1
            asked = PairConfig(
                model=f"toy:{toy}", connector="bundled", probe=True, router=False, **config
            )
            with launch_pair(plan_pair(asked), path.parent) as pair:
                report = verify_transfer(pair, workload)
            path.write_text(report.to_json())
            print(f"{path.parent.name}, {label}: {report.verdict}. {report.summary}", flush=True)
        lines.append(describe(toy, label, load_report(path)))
    columns = ["Toy", "TP", "Blocks", "Set-up", "Requests moved", "Bytes that differ", "Verdict"]
    publish(
        options.out,
        "verify-transfer on the bundled connector",
        "Defaults are head-major attention, DS conv state, float32, prefix caching and async "
        "scheduling. A one-token prompt or a full prefix hit moves nothing.",
        table(columns, lines),
    )
    return int(any(line[-1] != "pass" for line in lines))


if __name__ == "__main__":
    sys.exit(main())
