"""The half of vLLM's connector interface that runs in a worker, and what the halves exchange."""

from collections import deque
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorRole,
    KVConnectorTransferResults,
    KVConnectorWorkerMetadata,
)
from vllm.distributed.parallel_state import get_pp_group, get_tensor_model_parallel_rank
from vllm.v1.kv_cache_interface import KVCacheConfig

from hybridkv.connector.control import wire
from hybridkv.connector.control.executor import logger
from hybridkv.connector.control.metadata import LoadReport, SchedulerMetadata
from hybridkv.connector.layout import digest, geometry
from hybridkv.connector.pull.loader import Loader
from hybridkv.connector.pull.peers import Local
from hybridkv.connector.pull.publisher import StatePublisher
from hybridkv.connector.push.loader import PushLoader
from hybridkv.connector.push.receive_agent import this_process
from hybridkv.connector.push.writer import Writer
from hybridkv.connector.settings import read_settings
from hybridkv.connector.transport import Transport
from hybridkv.connector.weights.labels import RankWeights
from hybridkv.connector.weights.watcher import current_watcher, first_report, watch_late

T = TypeVar("T")


@dataclass
class Handshake(KVConnectorHandshakeMetadata):
    worker: wire.Worker
    # The facts come from a worker, as D's own do, since building a model can edit its config.
    facts: dict[str, str]
    weights: RankWeights


@dataclass
class StepMetadata(SchedulerMetadata, KVConnectorMetadata):
    pass


@dataclass
class WorkerMetadata(KVConnectorWorkerMetadata):
    reports: list[LoadReport]
    settled: list[str]
    weights: list[RankWeights] = field(default_factory=list)

    def aggregate(self, other: "WorkerMetadata") -> "WorkerMetadata":
        return WorkerMetadata(
            self.reports + other.reports, self.settled + other.settled, self.weights + other.weights
        )


def _drain(queue: deque[T]) -> list[T]:
    return [queue.popleft() for _ in range(len(queue))]


class WorkerHalf(KVConnectorBase_V1):
    """The base of `HybridKVConnector`, since vLLM takes one class for both roles."""

    def __init__(
        self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig
    ) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        transfer = self._kv_transfer_config
        self._settings = read_settings(transfer.kv_connector_extra_config)
        geometry.check_engine(vllm_config)
        self._groups = geometry.cache_groups(kv_cache_config, self._settings)
        self._facts = geometry.model_facts(vllm_config, self._settings)
        self._pushes = self._settings.transfer_mode == "push"

        self._transport: Transport | None = None
        self._publisher: StatePublisher | None = None
        self._writer: Writer | None = None
        self._hooked_layers: dict[str, int] = {}
        self._loader: Loader | None = None
        self._orders = SchedulerMetadata()
        self._step_start: Any = None
        self._results = KVConnectorTransferResults()
        self._news = WorkerMetadata([], [])

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        config, settings = self._vllm_config, self._settings
        rank, tp = get_tensor_model_parallel_rank(), config.parallel_config.tensor_parallel_size
        cache = self._kv_cache_config
        memory = self._memory = geometry.map_memory(config, cache, self._groups, kv_caches, rank)
        opaque = geometry.opaque_facts(config, cache)
        if opaque and rank == 0:
            layer, terms = next(iter(opaque.items()))
            logger.warning(
                "HybridKVConnector cannot split the state of %d layers, so P and D must store "
                "them alike. The first, %s is %s.",
                *(len(opaque), layer, terms),
            )
        self._facts |= opaque | geometry.weight_facts(config, cache, rank)
        if current_watcher() is None:
            watch_late()
        if settings.digest:
            digest.warm_up(memory)
        self._transport = Transport(memory.device, settings.backend)
        for segment in memory.segments:
            self._transport.register(segment)
        stage = get_pp_group().rank_in_group
        if self._kv_transfer_config.is_kv_producer:
            self._publisher = StatePublisher(settings, memory, stage * tp + rank)
            if self._pushes:
                self._writer = Writer(settings, memory, self._transport, stage * tp + rank)
                self._hooked_layers = geometry.final_at_their_hook(config, memory.map)
        if self._kv_transfer_config.is_kv_consumer:
            elsewhere = geometry.layers_elsewhere(cache, memory.map)
            local = Local(memory.map, rank, tp, self._facts, settings.digest, elsewhere, stage)
            kind = PushLoader if self._pushes else Loader
            self._loader = kind(settings, local, memory, self._transport)

    def get_handshake_metadata(self) -> Handshake | None:
        if (nixl := self._transport) is None:
            return None
        worker = nixl.describe(self._memory.map, this_process() if self._pushes else "")
        return Handshake(worker, self._facts, first_report(self._settings.weights_id))

    def bind_connector_metadata(self, connector_metadata: StepMetadata) -> None:
        super().bind_connector_metadata(connector_metadata)
        self._orders = orders = connector_metadata
        self._results.finished_sending.update(orders.frees)
        self._results.finished_recving.update(orders.refusals)
        self._results.failed_recving.update(orders.refusals)
        if watcher := current_watcher():
            self._news.weights += watcher.news(is_asked=orders.asks_for_weights)
        if orders.loads:
            # Former owners' steps and all zeroing are queued by now. This step's forward, which
            # touches none of the blocks, is not, so the loads need not wait for it.
            self._step_start = self._memory.fence()

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        if self._loader:
            for order in self._orders.loads:
                self._loader.start(order, self._step_start)
            if self._orders.loads and self._orders.runs_no_request and not self._pushes:
                self._loader.wait_briefly()
            self._orders = replace(self._orders, loads=[])

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request runs only once all of its state is here."""

    def save_kv_layer(
        self, layer_name: str, kv_layer: torch.Tensor, attn_metadata: Any, **kwargs: Any
    ) -> None:
        """Full CUDA graphs skip this hook. The layer's state is then pushed at the step's end."""
        if self._writer and self._orders.pushes and layer_name in self._hooked_layers:
            layer = self._hooked_layers[layer_name]
            self._writer.advance(self._orders.pushes, self._memory.fence(), layer)

    def wait_for_save(self) -> None:
        """vLLM calls this after the step's last forward, a drafter's included. It never blocks."""
        orders = self._orders
        if self._publisher and (orders.seals or orders.pushes or orders.ended_streams):
            fence = self._memory.fence()
            if self._writer:
                self._writer.advance(orders.pushes, fence)
                self._writer.forget(orders.ended_streams)
            for order in orders.seals:
                self._publisher.start(order, fence)
            self._orders = SchedulerMetadata(loads=orders.loads)

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        results, self._results = self._results, KVConnectorTransferResults()
        if self._loader:
            # `settled` is drained first, so that no load is said to settle before it is reported.
            self._news.settled += _drain(self._loader.settled)
            for report in _drain(self._loader.reports):
                self._news.reports.append(report)
                results.finished_recving.add(report.request_id)
                # Only a vLLM that has checksums has the field.
                if report.sums and hasattr(results, "kv_checksums"):
                    results.kv_checksums[report.request_id] = report.sums
                if report.failure and not report.is_taken_back:
                    results.failed_recving.add(report.request_id)
        return results

    def build_connector_worker_meta(self) -> WorkerMetadata | None:
        news, self._news = self._news, WorkerMetadata([], [])
        return news if news.reports or news.settled or news.weights else None

    def shutdown(self) -> None:
        if self._publisher:
            self._publisher.close()
        idle = [half.close() for half in (self._writer, self._loader) if half]
        if all(idle) and self._transport:
            self._transport.close()
