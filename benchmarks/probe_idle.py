"""What an installed probe adds to a decode step while it watches nothing.

    python benchmarks/probe_idle.py [--steps 1000]

One engine runs in this process on the host platform, and the probe's hooks and scheduler are
switched on and off from step to step. A toy's steps are short, so its share is the worst case. A
control, in which neither arm has the probe, shows the noise.
"""

import argparse
import os
import random
import statistics
import time
from typing import Any

from hybridkv.compat.differences import chunk_limiter
from hybridkv.host import host_environment
from hybridkv.probe.settings import SCHEDULER_CLASS, probe_environment
from hybridkv.toys import get_toy

LOOPBACK = {"VLLM_HOST_IP": "127.0.0.1", "UCX_NET_DEVICES": "lo", "UCX_TLS": "self,sm,tcp"}
NEW_TOKENS = 200


def start() -> Any:
    os.environ.update(host_environment() | probe_environment("benchmark") | LOOPBACK)
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_LOGGING_LEVEL="ERROR")
    from vllm import EngineArgs, LLMEngine
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    toy = get_toy("nemotron-h")
    flags = ["--model", str(toy.build()), *toy.serve_args, "--scheduler-cls", SCHEDULER_CLASS]
    flags += ["--worker-extension-cls", "hybridkv.probe.worker.ProbeExtension"]
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    return LLMEngine.from_engine_args(EngineArgs.from_cli_args(parser.parse_args(flags)))


class Switch:
    def __init__(self, engine: Any) -> None:
        core = engine.engine_core.engine_core
        runner = core.model_executor.driver_worker.model_runner
        self._places = [
            (runner, "execute_model"),
            (runner, "sample_tokens"),
            (runner.kv_connector, "pre_forward"),
            (core.scheduler, "schedule"),
            (core.scheduler, chunk_limiter(core.scheduler)),
        ]
        plain = [getattr(*place).__wrapped__ for place in self._places[-2:]]
        plain[:0] = [getattr(*place) for place in self._places[:-2]]
        engine.collective_rpc("hybridkv_probe", args=('{"type": "Describe"}',))
        probed = [getattr(*place) for place in self._places]
        assert all(a != b for a, b in zip(plain, probed, strict=True)), "the probe is not installed"
        self._values = {False: plain, True: probed}

    def set(self, on: bool) -> None:
        for place, value in zip(self._places, self._values[on], strict=True):
            setattr(*place, value)


def medians(engine: Any, switch: Switch, requests: int, steps: int) -> dict[str, float]:
    from vllm import SamplingParams

    times: dict[str, list[float]] = {"plain": [], "probe": [], "control": []}
    rng = random.Random(0)
    sampling = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True)
    while len(times["probe"]) < steps:
        for _ in range(requests):
            prompt = {"prompt_token_ids": rng.choices(range(20, 200), k=4)}
            engine.add_request(str(rng.random()), prompt, sampling)
        while engine.has_unfinished_requests():
            # Steps slow down as the context grows, so each turn has all three arms.
            for arm in rng.sample(list(times), len(times)):
                switch.set(arm == "probe")
                began = time.thread_time()
                engine.step()
                times[arm].append(time.thread_time() - began)
    return {
        arm: statistics.median(a / b for a, b in zip(taken, times["plain"], strict=True))
        for arm, taken in times.items()
    } | {"seconds": statistics.median(times["plain"])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000, help="for each arm")
    steps = parser.parse_args().steps
    engine = start()
    switch = Switch(engine)
    print("| Requests | Plain step, ms | With the probe | Control |\n|---|---|---|---|")
    for requests in (1, 16):
        found = medians(engine, switch, requests, steps)
        probe, control = (f"{found[arm] - 1:+.2%}" for arm in ("probe", "control"))
        print(f"| {requests} | {found['seconds'] * 1e3:.2f} | {probe} | {control} |")


if __name__ == "__main__":
    main()
