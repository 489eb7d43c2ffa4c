"""Measures the peak memory that `verify-transfer --prompts` takes for a large file.

    python benchmarks/prompts_memory.py [--megabytes N] [--forms text,chat,...]

Each form is measured twice, in a process of its own and with no engine. The dry run reads the file
and checks it against toy:granite. The lap does the same, imports all that a real run does, and then
tokenizes every prompt through a stand-in engine that makes a token of each byte.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

# One emoji makes Python store a whole string at four bytes for each character.
WORDS = "the state of a hybrid model moves from prefill to decode byte for byte 🙂".split()  # noqa: SIM905


def sentence(rng: random.Random) -> str:
    """Sixty words keep a file of 250 MB just under the limit on prompts."""
    return " ".join(rng.choices(WORDS, k=60))


FORMS: dict[str, Callable[[random.Random], object]] = {
    "text": sentence,
    "prompt": lambda rng: {"prompt": sentence(rng)},
    "chat": lambda rng: {"messages": [{"role": "user", "content": sentence(rng)}]},
    "token-ids": lambda rng: {"token_ids": rng.choices(range(257, 300), k=200)},
    "array": lambda rng: {"prompt": sentence(rng)},
    "one-line-array": lambda rng: {"prompt": sentence(rng)},
}
ARRAYS = {"array": ("[", ",\n", "]"), "one-line-array": ("[", ", ", "]")}


def write_prompts(folder: Path, form: str, size: int) -> Path:
    rng = random.Random(0)
    records = [FORMS[form](rng) for _ in range(1000)]
    lines = [r if isinstance(r, str) else json.dumps(r, ensure_ascii=False) for r in records]
    start, separator, end = ARRAYS.get(form, ("", "\n", "\n"))
    block = separator.join(lines)
    path = folder / ("prompts.txt" if form == "text" else "prompts.json")
    with path.open("w", encoding="utf-8") as file:
        file.write(start + block)
        for _ in range(size // len(block.encode()) - 1):
            file.write(separator + block)
        file.write(end)
    return path


class StandInEngine:
    def tokenize(self, prompt: str | list[dict[str, str]]) -> list[int]:
        return list((prompt if isinstance(prompt, str) else prompt[-1]["content"]).encode())


def send_one_lap(path: Path) -> None:
    from hybridkv.launch import PairConfig, plan_pair
    from hybridkv_checks import Workload
    from hybridkv_checks.scenario.prompts import PromptFile
    from hybridkv_checks.verify.driver import TokenizedPrompts

    workload = Workload(prompts=PromptFile(path))
    workload.check_against(plan := plan_pair(PairConfig(model="toy:granite", device="cpu")))
    import hybridkv_checks.verify.run  # noqa: F401

    cases = TokenizedPrompts(workload.prompts, StandInEngine(), plan.max_model_len, None)
    assert sum(1 for _ in cases) == len(workload.prompts)


def measure(*arguments: object) -> str:
    """Runs Python with the arguments, and gives its peak resident memory and its time."""
    started = time.monotonic()
    child = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"{arguments} failed.")
    return f"{usage.ru_maxrss * 1024 / 1e6:,.0f} MB, {time.monotonic() - started:.0f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--megabytes", type=int, default=250)
    parser.add_argument("--forms", default=",".join(FORMS))
    parser.add_argument("--lap", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.lap:
        send_one_lap(options.lap)
        return
    dry_run = ["-m", "hybridkv_cli", "verify-transfer", "toy:granite", "--device=cpu", "--dry-run"]
    print("| Form | File | Dry run | One lap |\n|---|---|---|---|")
    for form in options.forms.split(","):
        with tempfile.TemporaryDirectory() as folder:
            path = write_prompts(Path(folder), form, options.megabytes * 10**6)
            cells = [form, f"{path.stat().st_size / 1e6:.0f} MB"]
            cells += [measure(*dry_run, "--prompts", path), measure(__file__, "--lap", path)]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
