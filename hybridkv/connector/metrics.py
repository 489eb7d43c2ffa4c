"""A `Tally`, as vLLM's log line and as Prometheus metrics."""

from dataclasses import dataclass
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)

from hybridkv.connector.failures import Cause

_COUNTERS = {
    "bytes": "Bytes taken from prefill engines by loads that succeeded.",
    "descriptors": "NIXL descriptors posted by loads that succeeded.",
    "leases_expired": "Leases that ended because no reader released them.",
}
_HISTOGRAMS = {
    "load_seconds": "Time to receive and check one request's state, on its slowest rank.",
    "digest_seconds": "The part of a load spent on the digest.",
}
_BUCKETS = [0.0005 * 2**power for power in range(17)]


@dataclass
class Stats(KVConnectorStats):
    def reset(self) -> None:
        self.data: dict[str, list[Any]] = {}

    def is_empty(self) -> bool:
        return not self.data

    def aggregate(self, other: KVConnectorStats) -> "Stats":
        # Make new lists, since the logger and Prometheus are handed the same ones.
        names = self.data.keys() | other.data.keys()
        self.data = {name: self.data.get(name, []) + other.data.get(name, []) for name in names}
        return self

    def reduce(self) -> dict[str, int | float]:
        summary: dict[str, int | float] = {}
        if seconds := self.data.get("load_seconds"):
            summary["loads"] = len(seconds)
            summary["MiB"] = round(sum(self.data["bytes"]) / 2**20, 2)
            summary["mean ms"] = round(1000 * sum(seconds) / len(seconds), 2)
        for name in ("failures", "leases_expired"):
            if name in self.data:
                summary[name.replace("_", " ")] = len(self.data[name])
        if "leases_held" in self.data:
            summary["leases held"] = self.data["leases_held"][-1]
        return summary


class PromMetrics(KVConnectorPromMetrics):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._counters = {
            name: self._per_engine(self._counter_cls, name, text)
            for name, text in _COUNTERS.items()
        }
        self._histograms = {
            name: self._per_engine(self._histogram_cls, name, text, buckets=_BUCKETS)
            for name, text in _HISTOGRAMS.items()
        }
        self._leases_held = self._per_engine(
            self._gauge_cls,
            "leases_held",
            "Finished prefills whose blocks wait for a reader.",
            multiprocess_mode="mostrecent",
        )
        failures = self._counter_cls(
            name="vllm:hybridkv_failures",
            documentation="Requests that did not get the prefill engine's state, by cause.",
            labelnames=[*self._labelnames, "cause"],
        )
        self._failures = {
            (engine, cause.value): failures.labels(*labels, cause.value)
            for engine, labels in self.per_engine_labelvalues.items()
            for cause in Cause
        }

    def _per_engine(self, kind: Any, name: str, text: str, **options: Any) -> dict[int, Any]:
        metric = kind(
            name=f"vllm:hybridkv_{name}", documentation=text, labelnames=self._labelnames, **options
        )
        return {engine: metric.labels(*of) for engine, of in self.per_engine_labelvalues.items()}

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        for name, values in transfer_stats_data.items():
            for value in values:
                if name in self._counters:
                    self._counters[name][engine_idx].inc(value)
                elif name in self._histograms:
                    self._histograms[name][engine_idx].observe(value)
                elif name == "failures":
                    self._failures[engine_idx, value].inc()
                elif name == "leases_held":
                    self._leases_held[engine_idx].set(value)
