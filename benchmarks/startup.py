"""Time and memory until a pair is ready, beside two plain `vllm serve` commands.

    python benchmarks/startup.py [--model MODEL] [--rounds N]

Every arm runs the same two engine commands side by side on the host platform, without the router,
and is ready when both answer /health. Memory is the proportional set size of all its processes at
that moment, so that shared pages count once. Run it on an idle machine.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from functools import partial
from pathlib import Path

import httpx
import psutil

from hybridkv.launch import DEFAULT_MODEL, PairConfig, PairPlan, launch_pair, plan_pair
from hybridkv.launch.process.processes import ProcessTree

Arm = Callable[[PairPlan, Path], AbstractContextManager[object]]

PLAIN = "two plain vllm serve"
TARGET = 0.35


@contextmanager
def plain_commands(plan: PairPlan, folder: Path, start_method: str) -> Iterator[None]:
    with closing(ProcessTree(folder / "launcher.log")) as tree:
        for command in plan.commands:
            env = {**command.env, "VLLM_WORKER_MULTIPROC_METHOD": start_method}
            tree.start(command.role, command.argv, env, folder / f"{command.role}.log")
        with httpx.Client(trust_env=False) as client:
            for command in plan.commands:
                port = command.argv[command.argv.index("--port") + 1]
                while not is_healthy(client, f"http://127.0.0.1:{port}"):
                    for role in tree.exits():
                        raise SystemExit((folder / f"{role}.log").read_text())
                    time.sleep(0.1)
        yield


def is_healthy(client: httpx.Client, url: str) -> bool:
    try:
        return client.get(f"{url}/health").is_success
    except httpx.TransportError:
        return False


def measure(arm: Arm, config: PairConfig) -> tuple[float, float]:
    """Seconds and GiB."""
    with tempfile.TemporaryDirectory() as folder:
        start = time.monotonic()
        with arm(plan_pair(config), Path(folder)):
            seconds = time.monotonic() - start
            processes = psutil.Process().children(recursive=True)
            return seconds, sum(process.memory_full_info().pss for process in processes) / 2**30


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    config = PairConfig(model=arguments.model, device="cpu", router=False)
    arms: dict[str, Arm] = {
        # spawn is what `vllm serve` picks when left alone.
        PLAIN: partial(plain_commands, start_method="spawn"),
        "the same, with engine cores forked": partial(plain_commands, start_method="fork"),
        "hybridkv": launch_pair,
    }

    # Unmeasured: it builds the toy and fills the caches that every arm reads.
    measure(launch_pair, config)
    samples: dict[str, list[tuple[float, float]]] = {name: [] for name in arms}
    for _ in range(arguments.rounds):
        for name, arm in arms.items():
            samples[name].append(measure(arm, config))

    medians = {name: [*map(statistics.median, zip(*samples[name], strict=True))] for name in arms}
    plain_seconds, plain_memory = medians[PLAIN]
    print(f"{config.model}, {psutil.cpu_count()} cores, medians of {arguments.rounds} rounds")
    for name, (seconds, memory) in medians.items():
        times = [sample[0] for sample in samples[name]]
        print(
            f"{name:36} {seconds:5.1f} s ({min(times):.1f} to {max(times):.1f}) "
            f"{seconds / plain_seconds:5.2f}x   {memory:4.2f} GiB {memory / plain_memory:5.2f}x"
        )
    print(f"target: at most {TARGET}x the time")


if __name__ == "__main__":
    main()
