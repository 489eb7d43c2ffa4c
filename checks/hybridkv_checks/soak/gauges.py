"""What is read off an engine: its Prometheus metrics, and what its processes hold."""

import re
from contextlib import closing, suppress
from pathlib import Path

import psutil
from prometheus_client.parser import text_string_to_metric_families

from hybridkv.client.engine import EngineClient
from hybridkv.launch.across import PairAcross
from hybridkv_checks.soak.records import IdleSnapshot

_BY_SOURCE = "vllm:prompt_tokens_by_source_total"
_COUNTERS = {
    "preemptions": ("vllm:num_preemptions_total", {}),
    "tokens_hit": (_BY_SOURCE, {"source": "local_cache_hit"}),
    "tokens_loaded": (_BY_SOURCE, {"source": "external_kv_transfer"}),
    "finished": ("vllm:request_success_total", {"finished_reason": "length"}),
}
_USAGE, _POOL = "vllm:kv_cache_usage_perc", "vllm:cache_config_info"
_WANTED = (_USAGE, _POOL, *(name for name, _ in _COUNTERS.values()))


class Metrics:
    """Summed over data-parallel ranks."""

    def __init__(self, text: str) -> None:
        wanted = "\n".join(line for line in text.splitlines() if line.startswith(_WANTED))
        self._samples = [s for f in text_string_to_metric_families(wanted) for s in f.samples]

    @classmethod
    def of(cls, pair: PairAcross, role: str, timeout: float) -> "Metrics":
        with closing(EngineClient(pair, role, timeout)) as engine:
            return cls(engine.get("/metrics").decode())

    @property
    def counters(self) -> dict[str, int]:
        return {key: round(sum(self._values(*metric))) for key, metric in _COUNTERS.items()}

    @property
    def blocks_held(self) -> int | None:
        """Below 0 if a block was freed twice."""
        pools = [s.labels.get("num_gpu_blocks", "") for s in self._samples if s.name == _POOL]
        shares = self._values(_USAGE, {})
        if not shares or not pools or not pools[0].isdecimal():
            return None
        # The shares leave out the null block, and the pool's size is that of all ranks together.
        held = [round(share * (int(pools[0]) / len(shares) - 1)) for share in shares]
        return min(held) if min(held) < 0 else sum(held)

    def _values(self, name: str, labels: dict[str, str]) -> list[float]:
        return [
            sample.value
            for sample in self._samples
            if sample.name == name and labels.items() <= sample.labels.items()
        ]


def _own_memory(pid: int) -> int:
    """Without the pages of files: the kernel drops those at will, which would hide a leak."""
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
