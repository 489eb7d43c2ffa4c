"""What is read off an engine: its Prometheus metrics, and what its processes hold."""

import re
from contextlib import closing, suppress
from pathlib import Path

import psutil

from hybridkv.client.engine import EngineClient
from hybridkv.client.metrics import Metrics
from hybridkv.launch.across import PairAcross
from hybridkv_checks.soak.records import IdleSnapshot


def read_metrics(pair: PairAcross, role: str, timeout: float) -> Metrics:
    with closing(EngineClient(pair, role, timeout)) as engine:
        return Metrics.of(engine)


def _own_memory(pid: int) -> int:
    """It leaves out the pages of files, which the kernel drops at will. That would hide a leak."""
    status = Path(f"/proc/{pid}/status").read_text()
    return 1024 * sum(map(int, re.findall(r"^(?:RssAnon|RssShmem|VmSwap):\s*(\d+)", status, re.M)))


def at_rest(pair: PairAcross, role: str, blocks_held: int | None) -> IdleSnapshot:
    rest = IdleSnapshot(
        start=pair.starts[role], blocks_held=blocks_held, memory=0, threads=0, descriptors=0
    )
    with suppress(psutil.NoSuchProcess):
        for process in pair.processes(role):
            with suppress(psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError):
                rest.memory += _own_memory(process.pid)
                rest.threads += process.num_threads()
                rest.descriptors += process.num_fds()
    pair.raise_if_dead()
    return rest
