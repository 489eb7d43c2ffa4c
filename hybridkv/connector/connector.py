"""vLLM's connector interface. vLLM makes one instance in the scheduler and one in each worker."""

from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import msgspec
import torch
from vllm.config import VllmConfig
from vllm.config.kv_transfer import KVCacheAccess
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorRole,
    KVConnectorTransferResults,
    KVConnectorWorkerMetadata,
    SupportsHMA,
)
from vllm.distributed.parallel_state import get_tensor_model_parallel_rank
from vllm.v1.core.kv_cache_manager import KVCacheBlocks, KVCacheManager
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request, RequestStatus

from hybridkv.connector.control import wire
from hybridkv.connector.control.executor import logger
from hybridkv.connector.control.lease_client import LeaseClient
from hybridkv.connector.control.lease_server import LeaseServer
from hybridkv.connector.control.media import numbers_media
from hybridkv.connector.control.metadata import LoadReport, SchedulerMetadata
from hybridkv.connector.control.prompts import (
    asks_for,
    cut_prompt,
    identity_of,
    ignore_position_delta,
    sample_the_next_token,
)
from hybridkv.connector.layout import digest, geometry
from hybridkv.connector.metrics import PromMetrics, Stats
from hybridkv.connector.pull.decode import DecodeSide
from hybridkv.connector.pull.loader import Loader
from hybridkv.connector.pull.peers import Local
from hybridkv.connector.pull.prefill import PrefillSide
from hybridkv.connector.pull.publisher import StatePublisher
from hybridkv.connector.push.decode import Joins, PushDecodeSide
from hybridkv.connector.push.loader import PushLoader
from hybridkv.connector.push.prefill import PushPrefillSide
from hybridkv.connector.push.receive_agent import this_process
from hybridkv.connector.push.server import PushServer
from hybridkv.connector.push.writer import Writer
from hybridkv.connector.settings import read_settings
from hybridkv.connector.tally import Tally
from hybridkv.connector.transport import Transport
from hybridkv.connector.weights.labeller import Labeller, follow_calls
from hybridkv.connector.weights.labels import RankWeights
from hybridkv.connector.weights.watcher import current_watcher, first_report, watch_late

T = TypeVar("T")
_COMPLETED = (RequestStatus.FINISHED_STOPPED, RequestStatus.FINISHED_LENGTH_CAPPED)


@dataclass
class _Handshake(KVConnectorHandshakeMetadata):
    worker: wire.Worker
    # The facts come from a worker, as D's own do, since building a model can edit its config.
    facts: dict[str, str]
    weights: RankWeights


@dataclass
class _SchedulerMetadata(SchedulerMetadata, KVConnectorMetadata):
    pass


@dataclass
class _WorkerMetadata(KVConnectorWorkerMetadata):
    reports: list[LoadReport]
    settled: list[str]
    weights: list[RankWeights] = field(default_factory=list)

    def aggregate(self, other: "_WorkerMetadata") -> "_WorkerMetadata":
        return _WorkerMetadata(
            self.reports + other.reports, self.settled + other.settled, self.weights + other.weights
        )


def _drain(queue: deque[T]) -> list[T]:
    return [queue.popleft() for _ in range(len(queue))]


class HybridKVConnector(KVConnectorBase_V1, SupportsHMA):
    """D pulls a request's live state over NIXL, or P pushes it. D checks it before using it."""

    _cache_hit_source = CacheHitSource.P2P
    # By this the plugin knows a subclass too.
    watches_weights = True

    def __init__(
        self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig
    ) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        transfer = self._kv_transfer_config
        self._settings = read_settings(transfer.kv_connector_extra_config)
        geometry.check_engine(vllm_config)
        self._groups = geometry.cache_groups(kv_cache_config, self._settings)
        self._facts = geometry.model_facts(vllm_config, self._settings)
        # D computes the last token, whose logits it needs. P must not, or recurrent state would
        # absorb it twice and the window would have moved on. Some drafters need a few more.
        self._decode_tokens = max(1, vllm_config.num_reprefillable_tokens)

        self._pushes = self._settings.transfer_mode == "push"

        self._tally = Tally()
        self._prefill: PrefillSide | None = None
        self._decode: DecodeSide | None = None

        self._transport: Transport | None = None
        self._publisher: StatePublisher | None = None
        self._writer: Writer | None = None
        self._hooked_layers: dict[str, int] = {}
        self._loader: Loader | None = None
        self._orders = SchedulerMetadata()
        self._step_start: Any = None
        self._results = KVConnectorTransferResults()
        self._news = _WorkerMetadata([], [])

    # What vLLM asks of the class.

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config: VllmConfig) -> str | None:
        """A preference only: head-major pages split across TP in long runs."""
        return "LBHNC"

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: Any) -> KVCacheAccess:
        if kv_transfer_config.kv_buffer_device == "cpu":
            return KVCacheAccess.IN_PROCESS
        return KVCacheAccess.REGISTERS | KVCacheAccess.EXPORTS_FABRIC

    @classmethod
    def supports_sleep_mode(cls, kv_transfer_config: Any) -> bool:
        return False

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Stats:
        return Stats(data or {})

    @classmethod
    def build_prom_metrics(
        cls, vllm_config: Any, metric_types: Any, labelnames: Any, per_engine_labelvalues: Any
    ) -> PromMetrics:
        # Inside a MultiConnector, vLLM finds the class of each member's stats by name alone.
        with suppress(ValueError):  # The class is already registered.
            KVConnectorFactory.register_connector(cls.__name__, cls.__module__, cls.__name__)
        return PromMetrics(vllm_config, metric_types, labelnames, per_engine_labelvalues)

    @property
    def supports_transfer_polling(self) -> bool:
        return True

    @property
    def supports_divergent_local_hybrid_hits(self) -> bool:
        return self._decode is not None and self._decode.accepts_attention_hits

    # In the scheduler.

    def bind_kv_cache_manager(self, kv_cache_manager: KVCacheManager) -> None:
        super().bind_kv_cache_manager(kv_cache_manager)
        self._labeller = Labeller(kv_cache_manager)
        if self._kv_transfer_config.is_kv_consumer:
            policy = self._vllm_config.kv_transfer_config.kv_load_failure_policy
            settings = self._settings
            self._decode = (PushDecodeSide if self._pushes else DecodeSide)(
                Joins(settings)
                if self._pushes
                else LeaseClient(settings.peer_timeout_seconds, settings.prefill_networks),
                self._groups,
                kv_cache_manager,
                self._tally,
                self._labeller.label_of,
                own_tokens=self._decode_tokens,
                hit_unit=self._kv_cache_config.hash_block_size,
                recompute=policy == "recompute",
            )

    def set_xfer_handshake_metadata(self, metadata: dict[int, _Handshake]) -> None:
        self._labeller.learn(it.weights for it in metadata.values())
        follow_calls(self._labeller)
        if not self._kv_transfer_config.is_kv_producer or self._prefill:
            return
        settings = self._settings
        if settings.side_channel_port:
            port = (
                settings.side_channel_port + self._vllm_config.parallel_config.data_parallel_index
            )
            settings = msgspec.structs.replace(settings, side_channel_port=port)
        workers = [metadata[rank].worker for rank in range(len(metadata))]
        facts = {name: value for it in metadata.values() for name, value in it.facts.items()}
        shared = self._groups, self._tally, self._labeller.label_of
        engine = wire.Engine(facts, settings.digest, workers)
        if self._pushes:
            lag = self._vllm_config.num_reprefillable_tokens
            self._prefill = PushPrefillSide(PushServer(settings, engine), *shared, lag)
        else:
            self._prefill = PrefillSide(LeaseServer(settings, engine), *shared)
        address = self._prefill.lease_server.address
        logger.info("HybridKVConnector's side channel is at %s port %d", *address)

    def on_new_request(self, request: Request) -> None:
        self._labeller.add(request)
        if not isinstance(request.kv_transfer_params, dict):
            # vllm_xargs can put anything here, and the scheduler is about to call .get on it.
            request.kv_transfer_params = None
            return
        ignore_position_delta(request)
        if self._decode and asks_for(request, "do_remote_prefill"):
            self._decode.add(request, self._identity_of(request))
        elif self._prefill and asks_for(request, "do_remote_decode"):
            identity = self._identity_of(request)
            length = request.num_prompt_tokens - self._decode_tokens
            # For prompt logprobs D must compute the prompt, so there is nothing to hand over.
            if length > 0 and not request.skip_reading_external_kv and not request.resumable:
                lookahead = self._vllm_config.num_hash_lookahead_tokens
                if lookahead:
                    vocab_size = self._vllm_config.model_config.get_vocab_size()
                    sample_the_next_token(request, length, vocab_size)
                cut_prompt(request, length, self._kv_cache_config.hash_block_size, lookahead)
                self._prefill.add(request, identity)
            else:
                self._prefill.decline(request, identity)

    def _identity_of(self, request: Request) -> str:
        return identity_of(request, numbers_media=numbers_media(self._vllm_config))

    def may_load_async(self, request: Request) -> bool:
        return self._decode is not None and request.request_id in self._decode.waiting

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        count = self._decode.tokens_to_load(request, num_computed_tokens) if self._decode else 0
        return count, bool(count)

    def get_loaded_kv_cache_group_ids(self, request: Request) -> tuple[int, ...]:
        """vLLM does not zero these groups' new blocks, so the loader does."""
        return self._kv_cache_config.transfer_group_ids

    def update_state_after_alloc(
        self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int
    ) -> None:
        if self._decode:
            self._decode.allocated(request, blocks, num_external_tokens)

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> _SchedulerMetadata:
        orders = _SchedulerMetadata(asks_for_weights=self._labeller.is_in_doubt)
        orders.runs_no_request = not scheduler_output.num_scheduled_tokens
        if self._prefill:
            table_of = self._kv_cache_manager.get_block_ids
            self._prefill.step(scheduler_output.num_scheduled_tokens, table_of, orders)
        if self._decode:
            self._decode.step(orders)
        return orders

    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        news = connector_output.kv_connector_worker_meta or _WorkerMetadata([], [])
        if news.weights:
            self._labeller.learn(news.weights)
        if self._decode:
            self._decode.update(news.reports, news.settled, connector_output.finished_recving or ())

    def has_pending_push_work(self) -> bool:
        """Keeps an idle engine stepping until it hears that quarantined blocks are safe."""
        return bool(self._decode and self._decode.quarantined)

    def request_finished_all_groups(
        self, request: Request, block_ids: tuple[list[int], ...]
    ) -> tuple[bool, dict[str, Any] | None]:
        if self._decode:
            self._decode.finish(request.request_id)
        if self._prefill and asks_for(request, "do_remote_decode"):
            return self._prefill.finish(request, block_ids, request.status in _COMPLETED)
        return False, None

    def get_kv_connector_stats(self) -> Stats | None:
        data = self._tally.take()
        return Stats(data) if data else None

    # In a worker.

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        config, settings = self._vllm_config, self._settings
        rank = get_tensor_model_parallel_rank()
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
        if self._kv_transfer_config.is_kv_producer:
            self._publisher = StatePublisher(settings, memory, rank)
            if self._pushes:
                self._writer = Writer(settings, memory, self._transport, rank)
                self._hooked_layers = geometry.final_at_their_hook(config, memory.map)
        if self._kv_transfer_config.is_kv_consumer:
            tp = config.parallel_config.tensor_parallel_size
            local = Local(memory.map, rank, tp, self._facts, settings.digest)
            kind = PushLoader if self._pushes else Loader
            self._loader = kind(settings, local, memory, self._transport)

    def get_handshake_metadata(self) -> _Handshake | None:
        if (nixl := self._transport) is None:
            return None
        worker = nixl.describe(self._memory.map, this_process() if self._pushes else "")
        return _Handshake(worker, self._facts, first_report(self._settings.weights_id))

    def bind_connector_metadata(self, connector_metadata: _SchedulerMetadata) -> None:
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
                if report.failure and not report.is_taken_back:
                    results.failed_recving.add(report.request_id)
        return results

    def build_connector_worker_meta(self) -> _WorkerMetadata | None:
        news, self._news = self._news, _WorkerMetadata([], [])
        return news if news.reports or news.settled or news.weights else None

    def shutdown(self) -> None:
        if self._prefill:
            self._prefill.lease_server.close()
        if self._decode:
            self._decode.lease_client.close()
        if self._publisher:
            self._publisher.close()
        idle = [half.close() for half in (self._writer, self._loader) if half]
        if all(idle) and self._transport:
            self._transport.close()
