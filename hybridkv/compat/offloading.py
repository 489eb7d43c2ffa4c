"""Lets vLLM's OffloadingConnector copy on the host platform.

Only the copy itself is ours: what to copy, when and to where stays vLLM's choice.
"""

import ctypes
import importlib.util
from typing import Any

import torch
from vllm.platforms import current_platform


def copy_on_the_host() -> None:
    """Call in a worker before its connector is made."""
    if importlib.util.find_spec("vllm.v1.kv_offload.cpu.platforms") is None:
        _patch_the_cuda_worker()
        return
    from vllm.v1.kv_offload.cpu.platforms.factory import DeviceRuntimeFactory

    runtime = "hybridkv.compat.offloading_runtime", "HostRuntime"
    DeviceRuntimeFactory.register(current_platform._enum, *runtime)


def move(sources: Any, targets: Any, sizes: Any) -> None:
    """Takes three arrays or tensors, with two addresses and a size for each copy."""
    for copy in zip(targets.tolist(), sources.tolist(), sizes.tolist(), strict=True):
        ctypes.memmove(*copy)


def _patch_the_cuda_worker() -> None:
    """vLLM 0.35 has no extension point for another platform's copies."""
    from vllm.v1.kv_offload.cpu import gpu_worker, spec

    def copy(sources: torch.Tensor, targets: torch.Tensor, sizes: torch.Tensor, **_: Any) -> None:
        move(sources, targets, sizes)

    def get_worker_on_any_platform(self: Any, kv_caches: Any) -> Any:
        self._worker = self._worker or self.create_worker(kv_caches)
        return self._worker

    gpu_worker._select_swap_blocks_fn = lambda *_: copy
    spec.CPUOffloadingSpec.get_worker = get_worker_on_any_platform
    torch.Event = FinishedEvent  # type: ignore[misc, assignment]
    current_platform.Stream, current_platform.stream = torch.cuda.Stream, torch.cuda.stream
    current_platform.current_stream = torch.cuda.current_stream


class FinishedEvent:
    """Copies are done by the time that anything asks."""

    def __init__(self, *args: Any, **kwargs: Any) -> None: ...

    def record(self, stream: Any = None) -> None: ...

    def wait(self, stream: Any = None) -> None: ...

    def synchronize(self) -> None: ...

    def query(self) -> bool:
        return True

    def elapsed_time(self, end: Any) -> float:
        return 0.0
