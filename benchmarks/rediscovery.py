"""Times how soon a hunt finds bugs that are known to be there, and prints a table of the times.

python benchmarks/rediscovery.py OUT [--cases FOLDER] [--only RUN...] [--seeds N...] [--blind]

Each run has --no-known-bugs, and ends when it has seen the last of its bugs. Each result is kept in
OUT, so a run that was stopped goes on from there, and runs in several environments add up. FOLDER
has the faults that are loaded into the engines. Mooncake needs a network namespace.
"""

import argparse
import json
import os
import random
import shutil
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

from hybridkv.compat.known_bugs import KNOWN_BUGS
from hybridkv.compat.releases import installed_vllm
from hybridkv.launch import keep_imports
from hybridkv_checks import Finding
from hybridkv_checks.hunt import search
from hybridkv_checks.hunt.drawing import Drawer
from hybridkv_checks.hunt.journal import Terms
from hybridkv_checks.hunt.script import Piece, Script, Turn, Wave
from hybridkv_checks.hunt.setups import Setup, Space

SEEDS = range(5)


@dataclass(frozen=True)
class Run:
    """It looks for known `bugs`, or for a planted fault that shows under one of `codes`."""

    model: str
    connector: str
    bugs: tuple[str, ...] = ()
    codes: tuple[str, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict)


def undone(model: str, connector: str, patches: str, *codes: str) -> Run:
    return Run(model, connector, codes=codes, env={"UNDO": patches})


RUNS = {
    "gemma3": Run("toy:gemma3", "nixl", ("nixl-window-edge",)),
    "granite": Run("toy:granite", "nixl", ("nixl-state-type", "nixl-edited-history")),
    "qwen3.5": Run("toy:qwen3.5", "none", ("padded-one-token-prompt",)),
    "bailing": Run(
        "twin:examples/configs/bailing-linear", "none", ("linear-attention-stale-start",)
    ),
    "zaya": Run("twin:examples/configs/zaya", "none", ("zaya-stale-start",)),
    "mooncake-gemma3": Run("toy:gemma3", "mooncake", ("mooncake-window-edge",)),
    "mooncake-granite": Run(
        "toy:granite", "mooncake", ("mooncake-unequal-tp", "mooncake-state-type")
    ),
    "falcon-h1": Run("toy:falcon-h1", "nixl", ("nixl-copied-groups",)),
    "nemotron4": Run("twin:examples/configs/nemotron4", "nixl", ("nixl-delta-product",)),
    "unequal-drafts": Run("toy:qwen3.5", "nixl", ("nixl-draft-taps-shifted",)),
    "Redelivered": Run("toy:nemotron-h", "damage:Redelivered", codes=("state-changed",)),
    "LongOnly": Run("toy:nemotron-h", "damage:LongOnly", codes=("transfer-mismatch",)),
    "OneHead": Run("toy:nemotron-h", "damage:OneHead", codes=("transfer-mismatch",)),
    "drifted_weights": undone("toy:nemotron-h", "nixl", "drifted_weights", "engines-disagree"),
    "wrong_end": undone("toy:granite", "nixl", "wrong_end", "transfer-mismatch"),
    "step_without_drafts": undone(
        "toy:qwen3.5", "none", "sparse_drafts,step_without_drafts", "state-changed"
    ),
    "offload_boundary": undone("toy:granite", "offload", "offload_boundary", "restored-mismatch"),
    "offload_never_serves": undone(
        "toy:qwen3.5", "offload", "offload_never_serves", "stored-never-served"
    ),
}


class BlindDrawer(Drawer):
    """It has the same kinds of request, but knows no edge and keeps nothing."""

    def _draw(self) -> Script:
        rng = self.rng

        def turn() -> Turn:
            stem = Piece(seed=rng.randrange(4), length=rng.randint(1, 400))
            evicts = self.caches and rng.random() < 0.2
            return Turn(
                prompt=(stem, self._new(rng.randint(1, 40)))[: rng.randint(1, 2)],
                new_tokens=rng.randint(1, 24),
                follows=(follows := rng.random() < 0.1),
                dropped=rng.randint(0, 8) * follows,
                preempt_at=rng.randint(1, 8) * (rng.random() < 0.1),
                keep_cached=rng.randint(0, 200) if evicts else None,
            )

        turns = tuple(turn() for _ in range(8))
        if rng.random() < 0.5:
            return Script(rounds=(Wave(conversations=(turns,)),))
        arrivals = tuple(rng.randint(0, 8) for _ in turns)
        return Script(rounds=(Wave(conversations=tuple(zip(turns)), arrivals=arrivals),))


def choose_blindly(space: Space, rng: random.Random, _: object) -> Setup:
    return space._draw(rng)


class AllSeen(Exception):
    pass


def name_of(finding: Finding, run_name: str) -> str | None:
    """The table only labels what the hunt has found."""
    if bugs := finding.where.get("known_bugs"):
        return bugs[0]
    return run_name if finding.code in RUNS[run_name].codes else None


def measure(name: str, seed: int, folder: Path, budget: float) -> dict[str, float | None]:
    run = RUNS[name]
    seconds: dict[str, float | None] = dict.fromkeys(run.bugs or [name])
    terms = Terms(
        models=(run.model,),
        connectors=(run.connector,),
        seed=seed,
        known_bugs=False,
        device="cpu",
        vllm=installed_vllm(),
    )

    def note(line: str) -> None:
        print(f"{time.monotonic() - began:5.0f} s  {line}"[:240], file=log, flush=True)
        for found in hunt.journal.found:
            if (bug := name_of(found.finding, name)) in seconds and not seconds[bug]:
                seconds[bug] = found.seconds
        if all(seconds.values()):
            raise AllSeen

    # A run that was stopped would resume, and its times would not be from a start.
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    with (folder / "progress.log").open("w") as log, suppress(AllSeen):
        began = time.monotonic()
        hunt = search.Hunt(terms, 1, folder, note)
        with mock.patch.dict(os.environ, run.env):
            hunt.run(budget, began)
    return seconds


def print_table(out: Path) -> None:
    print("| Bug | vLLM | Given | " + " | ".join(f"Seed {seed}" for seed in SEEDS) + " | Blind |")
    print("|---" * (len(SEEDS) + 4) + "|")
    for name, run in RUNS.items():
        files = [out / name / str(column) / "result.json" for column in (*SEEDS, "blind-0")]
        results = [json.loads(file.read_text()) if file.exists() else None for file in files]
        vllm = next((result["vllm"] for result in results if result), "")
        for bug in run.bugs or [name]:
            cells = " | ".join(cell(result, bug) for result in results)
            print(f"| `{bug}` | {vllm} | `{run.model}`, `{run.connector}` | {cells} |")


def cell(result: dict | None, bug: str) -> str:
    if result is None:
        return "not run"
    return f"{seconds:.0f}" if (seconds := result[bug]) else f"**none in {result['budget']:.0f}**"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--cases", type=Path, metavar="FOLDER")
    parser.add_argument("--only", nargs="*", choices=RUNS, default=list(RUNS), metavar="RUN")
    parser.add_argument("--seeds", nargs="*", type=int, default=SEEDS)
    parser.add_argument("--budget", type=float, default=600, metavar="SECONDS")
    parser.add_argument("--blind", action="store_true")
    options = parser.parse_args()
    if options.cases:
        paths = [str(options.cases.absolute()), os.environ.get("PYTHONPATH", "")]
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    with keep_imports(), ExitStack() as stack:
        if options.blind:
            stack.enter_context(mock.patch.object(search, "Drawer", BlindDrawer))
            stack.enter_context(mock.patch.object(Space, "choose", choose_blindly))
        for name in options.only:
            run = RUNS[name]
            has_bugs = all(KNOWN_BUGS[bug].may_be_in(installed_vllm()) for bug in run.bugs)
            for seed in options.seeds if has_bugs and (run.bugs or options.cases) else ():
                folder = options.out / name / f"{'blind-' * options.blind}{seed}"
                if not (file := folder / "result.json").exists():
                    result = measure(name, seed, folder, options.budget)
                    known = {"vllm": installed_vllm(), "budget": options.budget}
                    file.write_text(json.dumps(result | known))
    print_table(options.out)


if __name__ == "__main__":
    main()
