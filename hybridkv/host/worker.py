"""vLLM's GPU worker and GPU model runner, on a CPU."""

# ruff: noqa: E402

from hybridkv.host import patches

# The modules below bind torch's streams and events as they are imported.
patches.patch_worker()

import gc
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import psutil
import torch
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.worker import gpu_worker
from vllm.v1.worker.worker_base import CompilationTimes

from hybridkv.host.connectors import patch_connectors
from hybridkv.host.environment import selected_threads
from hybridkv.host.kernels.linear import pack_linear_layers
from hybridkv.host.limits import refuse_layers_without_kernels

_SMALLEST_POOL_BYTES = 64 << 20


class HostWorker(gpu_worker.Worker):
    def init_device(self) -> None:
        self.device = torch.device("cpu")
        patch_connectors(self.vllm_config.kv_transfer_config)
        with patches.starting_polite_threads():
            gpu_worker.init_worker_distributed_environment(
                self.vllm_config, self.rank, self.distributed_init_method, self.local_rank, "gloo"
            )
        set_random_seed(self.model_config.seed)
        # Freeze as the GPU worker does, since loading the model collects garbage several times.
        gc.freeze()
        self._init_workspace_and_model_runner()

    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        from vllm.model_executor.model_loader import get_model_architecture

        # Some layers keep a reference to their kernel as they are built. A drafter comes later.
        get_model_architecture(self.model_config)
        patches.install_kernels()
        super().load_model(load_dummy_weights=load_dummy_weights)
        patches.install_kernels()
        refuse_layers_without_kernels(self.get_model().modules())
        pack_linear_layers(self.get_model())

    def reload_weights(self, *args: Any, **kwargs: Any) -> None:
        super().reload_weights(*args, **kwargs)
        pack_linear_layers(self.get_model())

    def determine_available_memory(self) -> int:
        """The pool's size. vLLM applies --num-gpu-blocks-override over this."""
        if self.cache_config.kv_cache_memory_bytes:
            return self.cache_config.kv_cache_memory_bytes
        layers = self.get_kv_cache_layer_configs().values()
        longest_request = sum(layer.max_memory_usage_bytes(self.vllm_config) for layer in layers)
        # P and D share this machine's memory with two copies of the weights.
        ceiling = psutil.virtual_memory().total // (4 * self.parallel_config.world_size)
        return min(max(2 * longest_request, _SMALLEST_POOL_BYTES), ceiling)

    def compile_or_warm_up_model(self) -> CompilationTimes:
        """Nothing is compiled or captured here."""
        # Threads start only now, after the last fork, since a thread pool would break one.
        torch.set_num_threads(selected_threads())
        return CompilationTimes(language_model=0.0, encoder=0.0)

    def _maybe_get_memory_pool_context(self, tag: str) -> AbstractContextManager[None]:
        return nullcontext()
