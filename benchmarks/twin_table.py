"""Checks a twin of each architecture that has mixed state, and prints a table of the verdicts.

python benchmarks/full_size_configs.py CONFIGS
python benchmarks/twin_table.py CONFIGS OUT [--only ARCHITECTURE...] [--checks NAME...] [--short]

Each result is kept in OUT beside its report and logs, so a run that was stopped goes on from there.
With --short a check sends only a few requests. The table has the default scenario's result where
there is one, and marks the others.
"""

import argparse
import json
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from hybridkv.errors import HybridKVError
from hybridkv.launch import PairConfig, keep_imports, launch_pair, plan_pair
from hybridkv.twins.records import Scale
from hybridkv_checks import Report, Workload, verify_cache, verify_transfer, write_report

CHECKS: dict[str, tuple[Callable[..., Report], dict[str, Any]]] = {
    "bundled": (verify_transfer, {"connector": "bundled"}),
    "nixl": (verify_transfer, {"connector": "nixl"}),
    "cache": (verify_cache, {"one_engine": True}),
}
SHORT_SCENARIOS = ("whole-blocks", "generated-answer")


def build(config: PairConfig) -> dict[str, Any]:
    twin = plan_pair(config).twin
    assert twin
    return {"verdict": "built", "state": twin.traits[0].twin}


def short_workload(name: str, scale: Scale) -> Workload:
    if name == "cache":
        return Workload(scenarios=SHORT_SCENARIOS)
    return Workload(lengths=[scale.block + 1, (scale.window or scale.block) + scale.block - 1])


def check(config: PairConfig, name: str, folder: Path, is_short: bool) -> dict[str, Any]:
    run, settings = CHECKS[name]
    plan = plan_pair(replace(config, **settings))
    assert plan.twin
    with launch_pair(plan, folder) as engines:
        report = run(engines, short_workload(name, plan.twin.scale) if is_short else Workload())
    write_report(report, folder)
    if report.verdict == "pass":
        return {"verdict": "pass"}
    first = report.findings[0]
    return {
        "verdict": report.verdict,
        "cause": ", ".join(first.where.get("known_bugs", ())) or first.code,
    }


def remembered(folder: Path, measure: Callable[..., dict[str, Any]], *args: Any) -> dict[str, Any]:
    if not (file := folder / "result.json").exists():
        folder.mkdir(parents=True, exist_ok=True)
        started = time.monotonic()
        try:
            result = measure(*args)
        except HybridKVError as error:
            cause = error.message.splitlines()[0].partition(": ")[2] or error.message
            result = {"verdict": "refused", "cause": cause}
        file.write_text(json.dumps(result | {"seconds": round(time.monotonic() - started)}))
    return dict(json.loads(file.read_text()))


def measure(source: Path, out: Path, checks: list[str], is_short: bool) -> None:
    config = PairConfig(model=f"twin:{source}", device="cpu", probe=True, router=False)
    if remembered(out / "twin", build, config)["verdict"] == "built":
        for name in checks:
            folder = out / (f"{name}-short" if is_short else name)
            remembered(folder, check, config, name, folder, is_short)


def result_of(out: Path, step: str) -> dict[str, Any] | None:
    for folder, mark in ((step, ""), (f"{step}-short", "*")):
        if (file := out / folder / "result.json").exists():
            return dict(json.loads(file.read_text()), mark=mark)
    return None


def cell(result: dict[str, Any] | None) -> str:
    if result is None:
        return "not run"
    cause = " ".join(result.get("cause", "").replace("|", "/").split())
    return result.get("state") or result["verdict"] + result["mark"] + (
        f": {cause}" if cause else ""
    )


def print_table(names: list[str], out: Path) -> None:
    rows, tally, untried = [], Counter[str](), []
    for name in names:
        twin, *results = (result_of(out / name, step) for step in ("twin", *CHECKS))
        if twin is None:
            untried.append(name)
            continue
        is_built = twin["verdict"] == "built"
        tally["built"] += is_built
        tally["run"] += is_built and all(results)
        tally["judged"] += all(r and r["verdict"] in ("pass", "fail") for r in results)
        cells = [name, cell(twin), *(cell(result) if is_built else "" for result in results)]
        rows.append(f"| {' | '.join(cells)} |")
    print(
        f"vLLM {version('vllm')} has {len(names)} such architectures. Twins of {len(rows)} were "
        f"tried, and {tally['built']} were built. All three checks ran on {tally['run']}, and gave "
        f"a pass or a fail on {tally['judged']}.\n"
    )
    print("| Architecture | Twin | Bundled connector | NixlConnector | `verify-cache` |")
    print("|---|---|---|---|---|", *rows, sep="\n")
    if untried:
        print(f"\nNot tried: {', '.join(untried)}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--only", nargs="*", metavar="ARCHITECTURE")
    parser.add_argument("--checks", nargs="*", choices=CHECKS, default=list(CHECKS))
    parser.add_argument("--short", action="store_true")
    options = parser.parse_args()
    names = sorted(folder.name for folder in options.configs.iterdir())
    with keep_imports():
        for name in names if options.only is None else options.only:
            source = options.configs.absolute() / name
            measure(source, options.out / name, options.checks, options.short)
    print_table(names, options.out)


if __name__ == "__main__":
    main()
