"""What following a request's whole life costs: beside another hybridkv, and as requests grow.

    python benchmarks/whole_life.py OTHER_PYTHON [--rounds N] [--out FILE.md]

OTHER_PYTHON has the hybridkv to compare with, on the same vLLM.
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from connector_report import publish, table

from hybridkv.client.engine import EngineClient
from hybridkv.launch import Pair, PairConfig, keep_imports, launch_pair, plan_pair
from hybridkv_checks.compare.audit import TransferAudit
from hybridkv_checks.scenario.records import Request, Round, random_tokens
from hybridkv_checks.scenario.runner import Way
from hybridkv_checks.verify.witness import Witness

# The tokens of a prompt and of its answer. The first answer is the default scenario's longest.
LENGTHS = ((600, 72), (6000, 720))


def default_run(python: str) -> tuple[float, int]:
    with tempfile.TemporaryDirectory() as folder:
        command = [python, "-m", "hybridkv_cli", "verify-transfer", "--json"]
        started = time.monotonic()
        done = subprocess.run(command, cwd=folder, capture_output=True, check=True)
        return time.monotonic() - started, json.loads(done.stdout)["evidence"]["requests"]


def beside(other: str, rounds: int) -> str:
    runs = [(default_run(other), default_run(sys.executable)) for _ in range(rounds)]
    ratio = statistics.median(ours[0] / theirs[0] for theirs, ours in runs)
    rows = [
        [name, str(side[0][1]), " and ".join(f"{seconds:.1f}" for seconds, _ in side)]
        for name, side in zip(("The other", "This one"), zip(*runs, strict=True), strict=True)
    ]
    columns = ["hybridkv", "Requests", "Default `verify-transfer`, with its launch, s"]
    return f"{table(columns, rows)}\n\nThe median ratio is {ratio:.2f}."


def kept(pair: Pair, prompt: int, answer: int) -> tuple[int, float]:
    """Returns the bytes that were reread, and the request's seconds."""
    with (
        closing(TransferAudit(pair, 1 << 30)) as audit,
        closing(EngineClient(pair, "prefill")) as prefill,
        closing(EngineClient(pair, "decode")) as decode,
    ):
        tokens = random_tokens(random.Random(prompt), prompt, audit.edges.vocab_size)
        round_ = Round([[Request("long", tokens, answer)]], salt=str(time.time()))
        witness, started = Witness(audit, is_routed=False, needs_values=False), time.monotonic()
        with witness.watching(round_, way_of=lambda _: Way(prefill, decode)) as (seen,):
            seconds = time.monotonic() - started
            return witness.evidence(seen, 1).kept.bytes_compared, seconds


def growth() -> str:
    config = PairConfig(probe=True, router=False, vllm_args=("--max-model-len", "8192"))
    with tempfile.TemporaryDirectory() as logs, launch_pair(plan_pair(config), logs) as pair:
        kept(pair, 8, 4)
        short, long = results = [kept(pair, *lengths) for lengths in LENGTHS]
    rows = [
        [f"{prompt:,}", f"{answer:,}", f"{reread:,}", f"{seconds:.1f}"]
        for (prompt, answer), (reread, seconds) in zip(LENGTHS, results, strict=True)
    ]
    return (
        f"{table(['Prompt', 'Answer', 'Bytes reread for kept', 'Seconds'], rows)}\n\n"
        f"Ten times the length rereads {long[0] / short[0]:.1f} times the bytes, where rereading "
        "all at every step would make that about 100. The seconds include the model's own."
    )


@keep_imports()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other_python")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--out", type=Path)
    options = parser.parse_args()
    sections = growth(), beside(options.other_python, options.rounds)
    publish(options.out, "The cost of following a request's whole life", *sections)


if __name__ == "__main__":
    main()
