"""An engine with Nemotron-3-Nano's cache and no computation, for connector_transfer.py.

vLLM plans and allocates the cache, and each contender gets a real scheduler and a real worker-side
connector over that one cache. Only the forward pass is left out: the cache holds random bytes.
"""

import copy
import itertools
import json
import os
import socket
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch

from hybridkv.toys import get_toy

# The model's cached layers, in order. Its 23 MoE layers hold no state.
LAYERS = "MMM*MMM*MMM*MMM*MMM*MMMM*MMMM"
WIDTHS = {
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "mamba_num_heads": 64,
    "mamba_head_dim": 64,
    "ssm_state_size": 128,
    "n_groups": 8,
    "conv_kernel": 4,
}
MAX_TOKENS = 33_000
POLL_SECONDS = 0.00005
_BUNDLED = {"kv_connector": "HybridKVConnector", "kv_connector_module_path": "hybridkv.connector"}
CONTENDERS: dict[str, dict[str, Any]] = {
    "nixl": {"kv_connector": "NixlConnector"},
    "nixl-inline": {
        "kv_connector": "NixlConnector",
        "kv_connector_extra_config": {"num_threads": 0},
    },
    "plain": _BUNDLED | {"kv_connector_extra_config": {"digest": False}},
    "digest": _BUNDLED,
}


def live_bytes(prompt_tokens: int) -> int:
    """From the model's widths alone. D computes the last token itself."""
    state = 2 * ((64 * 64 + 2 * 8 * 128) * 3 + 64 * 64 * 128)
    return LAYERS.count("M") * state + LAYERS.count("*") * (prompt_tokens - 1) * 2 * 2 * 128 * 2


def write_model(folder: Path) -> None:
    config = get_toy("nemotron-h").config | WIDTHS
    config |= {
        "hybrid_override_pattern": LAYERS,
        "num_hidden_layers": len(LAYERS),
        "max_position_embeddings": MAX_TOKENS,
    }
    (folder / "config.json").write_text(json.dumps(config))


class Contender:
    """One connector, stepped as vLLM's engine core and model runner step it."""

    def __init__(self, core: Any, transfer: dict[str, Any]) -> None:
        from vllm.config import KVTransferConfig, set_current_vllm_config
        from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
        from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
        from vllm.v1.core.sched.scheduler import Scheduler

        with socket.create_server(("127.0.0.1", 0)) as free:
            os.environ["VLLM_NIXL_SIDE_CHANNEL_PORT"] = str(free.getsockname()[1])
        config = copy.copy(core.vllm_config)
        config.kv_transfer_config = KVTransferConfig(kv_buffer_device="cpu", **transfer)
        runner = core.model_executor.driver_worker.model_runner
        like = core.scheduler
        with set_current_vllm_config(config):
            self.worker = KVConnectorFactory.create_connector(
                config, KVConnectorRole.WORKER, runner.kv_cache_config
            )
            self.worker.register_kv_caches(runner.kv_caches_by_layer)
            self.scheduler = Scheduler(
                config,
                like.kv_cache_config,
                core.structured_output_manager,
                like.block_size,
                like.hash_block_size,
            )
        handshake = {(0, 0): self.worker.get_handshake_metadata()}
        self.scheduler.connector.set_xfer_handshake_metadata_pp_aware(handshake)
        self._ids = itertools.count()
        self._loaded_once = False

    def _add(self, tokens: int, params: dict[str, Any]) -> Any:
        from vllm import SamplingParams
        from vllm.v1.request import Request

        sampling = SamplingParams(max_tokens=1, extra_args={"kv_transfer_params": params})
        request = Request(f"r{next(self._ids)}", np.full(tokens, 9, np.int32), sampling, None)
        self.added = time.perf_counter()
        self.scheduler.add_request(request)
        return request

    def _step(self, request: Any = None) -> list[Any]:
        from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
        from vllm.v1.request import RequestStatus

        scheduled, worker = self.scheduler.schedule(), self.worker
        loading = request is not None and request.status == RequestStatus.WAITING_FOR_REMOTE_KVS
        started = time.perf_counter()
        worker.bind_connector_metadata(scheduled.kv_connector_metadata)
        worker.start_load_kv(None)
        worker.wait_for_save()
        results = worker.get_transfer_results(scheduled.finished_req_ids)
        # NixlConnector's first load, which is not timed, needs another step after its handshake.
        while loading and self._loaded_once and not results.finished_recving:
            time.sleep(POLL_SECONDS)
            results = worker.get_transfer_results(set())
        if loading := bool(results.finished_recving):
            self._loaded_once = True
            now = time.perf_counter()
            self.timing = {"seconds": now - started, "since_arrival": now - self.added}
        if results.failed_recving:
            raise RuntimeError("a load failed")
        news = worker.build_connector_worker_meta()
        if loading and news is not None:
            self.timing |= {
                "bytes": news.reports[0].num_bytes,
                "descriptors": news.reports[0].num_descriptors,
            }
        elif loading:
            stats = worker.get_kv_connector_stats().data
            self.timing |= {
                "bytes": sum(stats["bytes_transferred"]),
                "descriptors": sum(stats["num_descriptors"]),
            }
        worker.clear_connector_metadata()
        ids = list(scheduled.num_scheduled_tokens)
        output = ModelRunnerOutput(
            ids,
            [[] if self.scheduler.requests[name].is_prefill_chunk else [9] for name in ids],
            kv_connector_output=KVConnectorOutput(
                results.finished_sending, results.finished_recving, kv_connector_worker_meta=news
            ),
        )
        replies = self.scheduler.update_from_output(scheduled, output)
        if not ids:
            time.sleep(POLL_SECONDS)
        return [item for reply in replies.values() for item in reply.outputs]

    def prefill(self, tokens: int) -> dict[str, Any]:
        self._add(tokens, {"do_remote_decode": True})
        while not (outputs := self._step()):
            pass
        self._step()
        return outputs[0].kv_transfer_params

    def decode(self, tokens: int, params: dict[str, Any]) -> dict[str, float]:
        self.timing = {}
        request = self._add(tokens, params)
        while not self._step(request):
            pass
        return self.timing

    def drain(self) -> None:
        while self.scheduler.has_requests():
            self._step()


class Rig:
    """Its public methods take and return JSON, so that another process can call them."""

    def __init__(self, model: Path, role: str) -> None:
        from vllm import envs
        from vllm.engine.arg_utils import EngineArgs
        from vllm.v1.engine.core import EngineCore
        from vllm.v1.executor import Executor

        from hybridkv.connector.weights.watcher import watch

        config = EngineArgs(
            model=str(model),
            load_format="dummy",
            skip_tokenizer_init=True,
            dtype="bfloat16",
            mamba_ssm_cache_dtype="float16",
            block_size=64,
            enable_prefix_caching=False,
            async_scheduling=False,
            max_model_len=MAX_TOKENS,
            max_num_batched_tokens=8192,
            max_num_seqs=4,
            num_gpu_blocks_override=48,
        ).create_engine_config()
        core = EngineCore(config, Executor.get_class(config), False)
        watch(core.model_executor.driver_worker.worker).watch_updates()
        # Each NixlConnector reads its own port from the environment.
        envs.disable_envs_cache()
        self.contenders = {
            name: Contender(core, transfer | {"kv_role": role})
            for name, transfer in CONTENDERS.items()
        }
        self._bundled = self.contenders["plain"].worker
        (self._pool,) = self._bundled._memory.segments
        self._pool.view(torch.int64).random_()

    def geometry(self) -> dict[str, int]:
        rank_map = self._bundled._memory.map
        return {
            "page_bytes": rank_map.layers[0].page.block_stride,
            "attention_block": next(g.block_size for g in rank_map.groups if not g.recurrent),
            "pool_address": self._pool.data_ptr(),
        }

    def prefill(self, name: str, tokens: int) -> dict[str, Any]:
        from hybridkv.connector.control.wire import Confirm

        params = self.contenders[name].prefill(tokens)
        if name == "digest":
            # Only D's side is timed. P's digest would compete with it for this machine's cores.
            lease_server = self.contenders[name].scheduler.connector._prefill.lease_server
            lease_server.answer(Confirm(lease_server.engine_id, params["remote_lease"], [0]))
        return params

    def decode(self, name: str, tokens: int, params: dict[str, Any]) -> dict[str, float]:
        return self.contenders[name].decode(tokens, params)

    def drain(self, name: str) -> None:
        self.contenders[name].drain()

    def _known_peer(self) -> Any:
        (peer,) = self._bundled._loader._peers._listed.values()
        return peer

    def contiguous(self, address: int, size: int) -> dict[str, float]:
        """One NIXL read, polled at the same interval as the connectors."""
        from hybridkv.connector.layout.plan import Runs

        transport, remote = self._bundled._transport, self._known_peer().remotes[0]
        runs = Runs(*(np.array([value]) for value in (address, self._pool.data_ptr(), size)))
        started = time.perf_counter()
        handle = transport.prepare(remote, runs)
        transport.post(handle)
        while transport.running(handle):
            time.sleep(POLL_SECONDS)
        transport.release(handle)
        seconds = time.perf_counter() - started
        return {"seconds": seconds, "since_arrival": seconds, "bytes": size, "descriptors": 1}

    def planning(self, tokens: int) -> float:
        """Seconds from two lists of scattered block ids to descriptors."""
        from hybridkv.connector.layout.addresses import Extent

        route, random = self._known_peer().route, np.random.default_rng(0)
        groups = route.target.groups
        tables = [
            [(1 + random.permutation(-(-tokens // g.block_size))).tolist() for g in groups]
            for _ in range(2)
        ]
        times = []
        for _ in range(50):
            started = time.perf_counter()
            route.plan(*(Extent(groups, table, 0, tokens - 1) for table in tables))
            times.append(time.perf_counter() - started)
        return float(np.median(times))
