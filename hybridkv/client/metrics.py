"""An engine's Prometheus metrics."""

from prometheus_client.parser import text_string_to_metric_families

from hybridkv.client.engine import EngineClient

PROMPT_TOKENS = "vllm:prompt_tokens_by_source_total"
CACHE_CONFIG = "vllm:cache_config_info"
_USAGE = "vllm:kv_cache_usage_perc"
_COUNTERS = {
    "preemptions": ("vllm:num_preemptions_total", {}),
    "tokens_hit": (PROMPT_TOKENS, {"source": "local_cache_hit"}),
    "tokens_loaded": (PROMPT_TOKENS, {"source": "external_kv_transfer"}),
    "finished": ("vllm:request_success_total", {"finished_reason": "length"}),
}
# Parsing all of vLLM's histograms would take longer than a request to a toy does.
_WANTED = (_USAGE, CACHE_CONFIG, *(name for name, _ in _COUNTERS.values()))


class Metrics:
    """Counters are summed over data-parallel ranks. Malformed text raises `ValueError`."""

    def __init__(self, text: str) -> None:
        wanted = "\n".join(line for line in text.splitlines() if line.startswith(_WANTED))
        self._samples = [s for f in text_string_to_metric_families(wanted) for s in f.samples]

    @classmethod
    def of(cls, engine: EngineClient) -> "Metrics":
        return cls(engine.get("/metrics").decode())

    @property
    def counters(self) -> dict[str, int]:
        return {
            key: round(sum(self.values(name, **labels)))
            for key, (name, labels) in _COUNTERS.items()
        }

    @property
    def blocks_held(self) -> int | None:
        """The number of blocks in use. It is below 0 if a block was freed twice."""
        pools, shares = self.cache_setting("num_gpu_blocks"), self.values(_USAGE)
        if not shares or not pools:
            return None
        # The shares leave out the null block, and the pool's size is that of all ranks together.
        held = [round(share * (pools[0] / len(shares) - 1)) for share in shares]
        return min(held) if min(held) < 0 else sum(held)

    @property
    def prefix_caching(self) -> bool | None:
        labels = (s.labels for s in self._samples if s.name == CACHE_CONFIG)
        return {"True": True, "False": False}.get(next(labels, {}).get("enable_prefix_caching", ""))

    def cache_setting(self, name: str) -> list[int]:
        """The integer setting `name` of vLLM's cache config, from each rank that reports it."""
        texts = (s.labels.get(name, "") for s in self._samples if s.name == CACHE_CONFIG)
        return [int(text) for text in texts if text.isdecimal()]

    def values(self, name: str, **labels: str) -> list[float]:
        return [
            sample.value
            for sample in self._samples
            if sample.name == name and labels.items() <= sample.labels.items()
        ]
