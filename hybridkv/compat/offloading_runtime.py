"""The host platform as a device runtime of vLLM's CPU offloader, from vLLM 0.36 on."""

from typing import Any

import numpy as np
from vllm.v1.kv_offload.cpu.engines.base import CopyBatch, CopyEngine, CopyStream
from vllm.v1.kv_offload.cpu.platforms.base import DeviceRuntime, RuntimeCapabilities

from hybridkv.compat.offloading import move


class HostRuntime(DeviceRuntime):
    capabilities = RuntimeCapabilities(cpu_offload=True)

    def create_copy_engine(self, *, device_to_cpu: bool, **_: Any) -> CopyEngine:
        return _HostCopyEngine(device_to_cpu)


class _HostCopyEngine(CopyEngine):
    def __init__(self, device_to_cpu: bool) -> None:
        self.device_to_cpu = device_to_cpu

    def new_stream(self) -> CopyStream:
        return _HostCopyStream()

    def new_batch(self, num_ops: int) -> CopyBatch:
        sources, targets = np.empty((2, num_ops), np.uint64)
        return CopyBatch(src_ptrs=sources, dst_ptrs=targets, sizes=np.empty(num_ops, np.int64))


class _HostCopyStream(CopyStream):
    """A batch is copied as it is submitted, so there is never anything to wait for."""

    def submit(self, batch: CopyBatch, num_ops: int) -> None:
        move(batch.src_ptrs[:num_ops], batch.dst_ptrs[:num_ops], batch.sizes[:num_ops])

    def done(self) -> bool:
        return True

    def elapsed_seconds(self) -> float:
        return 0.0

    def wait_for_compute(self) -> None: ...

    def make_compute_wait(self) -> None: ...

    def wait_for(self, previous: CopyStream) -> None: ...

    def abort(self) -> None: ...

    def synchronize(self) -> None: ...
