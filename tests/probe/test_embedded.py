"""An engine inside another program, as under Dynamo: no API server, and only vLLM's packages."""

import asyncio
import os
import sys
import threading
from contextlib import ExitStack

import pytest

from hybridkv.launch.planning.ports import Port, claim_ports
from hybridkv.probe.settings import PORT_VARIABLE, TOKEN_VARIABLE, probe_flags
from hybridkv.toys import get_toy
from tests.host.forking import on_host, opt_in, use_torch_kernels
from tests.probe.vendor import absent_modules

TOKEN = "token-of-the-embedded-engine"
_CLAIMS = ExitStack()


def free_ports(count):
    """They stay claimed for as long as this process lives."""
    first = claim_ports({"probe": Port(count=count)}, _CLAIMS)["probe"].number
    return range(first, first + count)


@pytest.mark.parametrize(
    ("name", "replicas"), [("nemotron-h", 1), opt_in("nemotron-h", 2), opt_in("nemotron-moe", 2)]
)
@on_host
def test_each_replica_answers_on_its_own_port(name, replicas):
    from vllm import AsyncEngineArgs, SamplingParams
    from vllm.v1.engine.async_llm import AsyncLLM

    from hybridkv.client.engine import EngineClient
    from hybridkv.client.probe import ProbeClient
    from hybridkv.client.table_probe import TableProbe
    from hybridkv.errors import EngineError, UsageError
    from hybridkv.launch import attach
    from hybridkv.probe.capture.watch import Watch
    from hybridkv.state.diff import Differ
    from tests.host import engines

    toy, ports = get_toy(name), free_ports(replicas)
    flags = [*toy.serve_args, *probe_flags()[:4], "--data-parallel-size", str(replicas)]
    arguments = AsyncEngineArgs.from_cli_args(engines.parse(toy.build(), *flags))
    use_torch_kernels()
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "1"
    os.environ.update({PORT_VARIABLE: str(ports[0]), TOKEN_VARIABLE: TOKEN})
    # The engine's processes are forks of this one, so they cannot import these either.
    sys.modules.update(dict.fromkeys(absent_modules() - sys.modules.keys() | {"xxhash", "nixl"}))

    loop = asyncio.new_event_loop()

    async def start():
        return AsyncLLM.from_engine_args(arguments)

    engine = loop.run_until_complete(start())
    threading.Thread(target=loop.run_forever, daemon=True).start()

    def capture(probe, replica, tag, seed):
        watch = Watch(tag=tag, stages=("prefilled",), memory_budget=1 << 24)
        sampling = SamplingParams(max_tokens=1, extra_args=probe.arguments(watch)["vllm_xargs"])
        prompt = {"prompt_token_ids": engines.prompt_of(20, seed), "cache_salt": tag}

        async def generate():
            async for _ in engine.generate(prompt, sampling, tag, data_parallel_rank=replica):
                pass

        asyncio.run_coroutine_threadsafe(generate(), loop).result()
        return probe.trace(tag).snapshots["prefilled"]

    for replica, port in enumerate(ports):
        url = f"http://127.0.0.1:{port}"
        with pytest.raises(UsageError, match="refused the probe's token"):
            attach([], url, probe_token="wrong")
        deployment = attach([], url)
        assert deployment.behind_front_end == ["decode"]
        client = EngineClient(deployment, "decode")
        probe = ProbeClient(client, TOKEN)
        assert probe.replicas == [replica]
        first = capture(probe, replica, f"first-{replica}", 0)
        assert Differ(first, capture(probe, replica, f"again-{replica}", 0)).identical
        assert Differ(first, capture(probe, replica, f"other-{replica}", 1)).diff().differences
        tables = TableProbe(client, TOKEN)
        assert len(tables.layouts) == 1
        if name == "nemotron-moe":
            with pytest.raises(EngineError, match="all replicas at once"):
                tables.read(idle_batch=True)
