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
    """A batch is copied as late as a GPU may copy it: when something first asks for it, or waits.

    So a block that is reused with no fence before its store is read too late here as well.
    """

    def __init__(self) -> None:
        self._copies: tuple[np.ndarray, ...] = ()
        self._previous: CopyStream | None = None

    def submit(self, batch: CopyBatch, num_ops: int) -> None:
        arrays = batch.src_ptrs, batch.dst_ptrs, batch.sizes
        self._copies = tuple(array[:num_ops].copy() for array in arrays)

    def wait_for(self, previous: CopyStream) -> None:
        self._previous = previous

    def synchronize(self) -> None:
        previous, copies, self._previous, self._copies = self._previous, self._copies, None, ()
        if previous:
            previous.synchronize()
        if copies:
            move(*copies)

    def done(self) -> bool:
        self.synchronize()
        return True

    def make_compute_wait(self) -> None:
        self.synchronize()

    def elapsed_seconds(self) -> float:
        return 0.0

    def wait_for_compute(self) -> None: ...

    def abort(self) -> None: ...
