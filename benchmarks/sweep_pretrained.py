"""Sweeps a pretrained model, healthy and with a planted fault, and checks it with plain lm_eval.

python benchmarks/sweep_pretrained.py --data DIR --out reports/sweep-smollm2.md

Each step keeps its result in --work, so the same command goes on after an interruption.
"""

import argparse
import importlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from importlib.resources import files
from pathlib import Path
from typing import Any

import msgspec
from connector_report import publish, table

from hybridkv.client.engine import EngineClient
from hybridkv.faults import FAULTS, planting
from hybridkv.launch import Pair, PairConfig, keep_imports, launch_pair, plan_pair
from hybridkv_checks import Matrix, Row, SweepOptions, Workload, run_sweep, verify_transfer
from hybridkv_checks.sweep.eval_task import EvalTask

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
FAULT = "layout-mismatch"
CONCURRENCY = 64
FLAGS = (
    f"--dtype float32 --max-model-len 2048 --max-num-seqs {CONCURRENCY} "
    "--max-num-batched-tokens 2048 --kv-cache-memory-bytes 3221225472"
)
THREADS = {"HYBRIDKV_HOST_THREADS": "2"}
CONFIG = PairConfig(model=MODEL, vllm_args=FLAGS.split(), prefill_env=THREADS, decode_env=THREADS)
FILTERS = ("strict-match", "flexible-extract")


class Study:
    def __init__(self, work: Path, data: Path, limit: int, planted_limit: int) -> None:
        self.planted_limit = min(limit, planted_limit)
        self.work, self.data = work.absolute(), data.absolute()
        self.options = SweepOptions(
            data=data,
            limit=limit,
            fixed_shots=True,
            concurrency=CONCURRENCY,
            keep_going=True,
            resume=True,
        )

    def kept(self, name: str, step: Callable[[Path], Any]) -> Any:
        result = self.work / f"{name}.json"
        if not result.exists():
            (self.work / name).mkdir(parents=True, exist_ok=True)
            result.write_bytes(msgspec.json.encode(step(self.work / name)))
        return json.loads(result.read_text())

    def sweep(self, folder: Path, plant: str | None) -> Any:
        matrix = Matrix(name=MODEL, rows=[Row(name="smollm2", config=CONFIG)])
        report = run_sweep(matrix, folder, replace(self.options, plant=plant), progress=say)
        [row] = report.evidence["rows"]
        if row["ending"] != "finished" or row["transfer"]["errors"]:
            sys.exit(report.summary)
        return report

    def endpoint(self, folder: Path, config: PairConfig) -> dict[str, Any]:
        started = time.monotonic()
        with launch_pair(plan_pair(config), folder, say) as pair:
            result: dict[str, Any] = {"launch_seconds": time.monotonic() - started}
            if config.probe:
                importlib.import_module("hybridkv_checks.verify.run")
                started = time.monotonic()
                report = verify_transfer(pair, Workload(until_fail=True))
                result["verify"] = {"seconds": time.monotonic() - started, "report": report}
            return result | self.plain_lm_eval(
                pair, folder, self.planted_limit if config.probe else self.options.limit
            )

    def plain_lm_eval(self, pair: Pair, folder: Path, limit: int | None) -> dict[str, Any]:
        prompts = [
            question.body["prompt"] for question in EvalTask("gsm8k", self.options).questions
        ]
        shots = os.path.commonprefix(prompts)  # noqa: RUF071 (they are not paths)
        with closing(EngineClient(pair, "router" if pair.router_url else "decode")) as client:
            body = {"model": MODEL, "prompt": shots, "max_tokens": 1}
            client.post("/v1/completions", json.dumps(body).encode())
        task = {
            "include": str(files("lm_eval") / "tasks/gsm8k/gsm8k.yaml"),
            "task": "gsm8k_local",
            "dataset_path": "json",
            "dataset_name": None,
            "dataset_kwargs": {
                "data_files": {s: str(self.data / f"{s}.jsonl") for s in ("train", "test")}
            },
            "fewshot_config": {"sampler": "first_n"},
        }
        (folder / "task.yaml").write_text(json.dumps(task))
        settings = (
            f"base_url={pair.router_url or pair.decode_url}/v1/completions,model={MODEL},"
            f"num_concurrent={CONCURRENCY},max_retries=1,timeout=1800,tokenizer_backend=None"
        )
        command = [
            *(sys.executable, "-m", "lm_eval", "--model", "local-completions"),
            *("--model_args", settings, "--tasks", str(folder / "task.yaml")),
            *("--limit", str(limit), "--log_samples", "--output_path", str(folder)),
        ]
        environment = os.environ | {"HF_DATASETS_OFFLINE": "1"}
        with (folder / "lm_eval.log").open("w") as log:
            subprocess.run(command, check=True, stdout=log, stderr=log, env=environment)
        lines = max(folder.rglob("samples_*.jsonl")).read_bytes().splitlines()
        samples = sorted(map(json.loads, lines), key=lambda sample: sample["doc_id"])
        by_filter = {name: [s for s in samples if s["filter"] == name] for name in FILTERS}
        strict = by_filter[FILTERS[0]]
        return {
            "same_prompts": [s["arguments"]["gen_args_0"]["arg_0"] for s in strict]
            == prompts[:limit],
            "texts": [sample["resps"][0][0] for sample in strict],
            "marks": {name: [s["exact_match"] for s in by_filter[name]] for name in FILTERS},
        }

    def texts(self, sweep: str, arm: str) -> dict[int, str]:
        lines = (self.work / sweep / "rows/smollm2" / f"{arm}.jsonl").read_bytes().splitlines()
        return {e["question"]: e["text"] for e in map(json.loads, lines) if "text" in e}


def say(line: str) -> None:
    print(time.strftime("%X"), line, file=sys.stderr, flush=True)


def scores(study: Study, sweeps: dict[str, Any], plain: dict[str, Any]) -> str:
    rows = []
    for title, name, arm, other in (
        ("Baseline", "healthy", "baseline", "baseline"),
        ("Healthy pair", "healthy", "pair", "healthy"),
        (f"Pair with `{FAULT}`", "planted", "pair", "planted"),
    ):
        ours = sweeps[name]["evidence"]["rows"][0]["accuracy"]["by_filter"]
        theirs, texts = plain[other], study.texts(name, arm)
        same = sum(texts[number] == text for number, text in enumerate(theirs["texts"]))
        rows.append(
            [
                title,
                " / ".join(f"{ours[name][arm]:.3f}" for name in FILTERS),
                " / ".join(f"{sum(m) / len(m):.3f}" for m in theirs["marks"].values())
                + f" on {len(theirs['texts'])}",
                "yes" if theirs["same_prompts"] else "NO",
                f"{same} of {len(theirs['texts'])}",
            ]
        )
    columns = [
        "Engines",
        "Sweep, strict / flexible",
        "Plain `lm_eval`",
        "Same prompts",
        "Same text",
    ]
    return table(columns, rows)


def verdict(title: str, report: dict[str, Any]) -> str:
    checks = [[c["name"].partition(": ")[2], c["status"], c["summary"]] for c in report["checks"]]
    codes = ", ".join(f"`{finding['code']}`" for finding in report["findings"]) or "none"
    lead = f"**{report['verdict'].upper()}.** {report['summary']} Findings: {codes}."
    return f"### {title}\n\n{lead}\n\n{table(['Part', 'Status', 'Evidence'], checks)}"


def time_to_verdict(sweeps: dict[str, Any], planted: dict[str, Any]) -> str:
    verify, found = planted["verify"]["seconds"], planted["verify"]["report"]
    row, healthy = (sweeps[name]["evidence"]["rows"][0] for name in ("planted", "healthy"))
    accuracy, seconds = row["accuracy"], row["seconds"] - planted["launch_seconds"]
    times = table(
        ["Check", "Verdict", "Requests", "Seconds"],
        [
            [
                "`verify_transfer` with `until_fail`",
                f"{found['verdict']}: `{found['findings'][0]['code']}`",
                str(found["evidence"]["requests"]),
                f"{verify:.2f}",
            ],
            [
                "Accuracy alone",
                f"{accuracy['status']}: p = {accuracy['p_value']:.2g}",
                str(accuracy["questions"]),
                f"{seconds:.0f}",
            ],
        ],
    )
    if (accuracy["status"], found["verdict"]) != ("fail", "fail"):
        return times
    usual = (healthy["seconds"] - planted["launch_seconds"]) / verify
    return (
        f"{times}\n\n`verify_transfer` is **{seconds / verify:.0f} times sooner**. The two ran on "
        "two launches of the same planted pair. Accuracy's time is the sweep's row, with its "
        "baseline cached, less the time of a launch. This fault makes answers long: at the healthy "
        f"row's pace it would be {usual:.0f} times."
    )


@keep_imports()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--limit", type=int, default=200)
    parser.add_argument(
        "--recheck-planted",
        type=int,
        default=200,
        help="how many of the planted pair's answers plain lm_eval repeats; they are slow",
    )
    parser.add_argument("--work", type=Path, default=Path("reports/runs/sweep-pretrained"))
    parser.add_argument("--out", type=Path)
    options = parser.parse_args()
    study = Study(options.work, options.data, options.limit, options.recheck_planted)

    sweeps = {
        "healthy": study.kept("healthy", lambda folder: study.sweep(folder, None)),
        "planted": study.kept("planted", lambda folder: study.sweep(folder, FAULT)),
    }
    configs = {
        "planted": planting(replace(CONFIG, probe=True), FAULT),
        "healthy": CONFIG,
        "baseline": replace(CONFIG, one_engine=True, router=False, prefill_env={}),
    }
    plain = {
        name: study.kept(f"plain-{name}", lambda folder, c=config: study.endpoint(folder, c))
        for name, config in configs.items()
    }
    publish(
        options.out,
        f"{MODEL} on gsm8k",
        f"The first {options.limit} test questions of GSM8K (Cobbe et al., 2021), 5-shot, through "
        "the bundled connector and vllm-router. **The shots are fixed**, the first five of the "
        "training set, so that prefix caching computes them once; that is what makes the run "
        "affordable on a CPU, and it means that the scores are not those of lm-eval's default "
        f"shots. The model has attention alone. The engines' flags are `{FLAGS}`.",
        f"`{FAULT}`: {FAULTS[FAULT].mechanism} It also turns the connector's own checks off.",
        "## Scores",
        scores(study, sweeps, plain),
        "The `lm_eval` command ran against the endpoint of engines launched afresh with the same "
        "settings. On the sweep's own engines, D's prefix cache would have held every prompt.",
        "## The gate",
        verdict("Healthy pair", sweeps["healthy"]),
        verdict(f"`--plant {FAULT} --keep-going`", sweeps["planted"]),
        "## Time to a failing verdict",
        time_to_verdict(sweeps, plain["planted"]),
    )


if __name__ == "__main__":
    main()
