"""vLLM's connector interface. vLLM makes one instance in the scheduler and one in each worker.

This is the scheduler's half. `worker.py` has the other.
"""

from contextlib import suppress
from typing import Any

import msgspec
from vllm.config import VllmConfig
from vllm.config.kv_transfer import KVCacheAccess
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorRole,
    SupportsHMA,
)
from vllm.v1.core.kv_cache_manager import KVCacheBlocks, KVCacheManager
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request, RequestStatus

from hybridkv.compat.differences import checks_sums
from hybridkv.connector.checksums import VllmChecksums
from hybridkv.connector.control import wire
from hybridkv.connector.control.executor import logger
from hybridkv.connector.control.lease_client import LeaseClient
from hybridkv.connector.control.lease_server import LeaseServer
from hybridkv.connector.control.media import numbers_media
from hybridkv.connector.control.prompts import (
    asks_for,
    cut_prompt,
    identity_of,
    ignore_position_delta,
    outside_media,
    sample_the_next_token,
)
from hybridkv.connector.layout import geometry
from hybridkv.connector.metrics import PromMetrics, Stats
from hybridkv.connector.pull.decode import DecodeSide
from hybridkv.connector.pull.prefill import PrefillSide
from hybridkv.connector.push.decode import Joins, PushDecodeSide
from hybridkv.connector.push.prefill import PushPrefillSide
from hybridkv.connector.push.server import PushServer
from hybridkv.connector.tally import Tally
from hybridkv.connector.weights.labeller import Labeller, follow_calls
from hybridkv.connector.worker import Handshake, StepMetadata, WorkerHalf, WorkerMetadata

_COMPLETED = (RequestStatus.FINISHED_STOPPED, RequestStatus.FINISHED_LENGTH_CAPPED)


class HybridKVConnector(WorkerHalf, SupportsHMA):
    """D pulls a request's live state over NIXL, or P pushes it. D checks it before using it."""

    _cache_hit_source = CacheHitSource.P2P
    # By this the plugin knows a subclass too.
    watches_weights = True

    def __init__(
        self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig
    ) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        # D computes the last token, whose logits it needs. P must not, or recurrent state would
        # absorb it twice and the window would have moved on. Some drafters need a few more.
        self._decode_tokens = max(1, vllm_config.num_reprefillable_tokens)

        self._checksums = VllmChecksums(
            self._groups,
            geometry.windows(kv_cache_config),
            is_on=checks_sums(self._kv_transfer_config),
            has_drafts=bool(vllm_config.num_speculative_tokens),
            has_digest=self._settings.digest,
        )
        self._tally = Tally()
        self._prefill: PrefillSide | None = None
        self._decode: DecodeSide | None = None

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

    def set_xfer_handshake_metadata_pp_aware(
        self, metadata: dict[tuple[int, int], Handshake]
    ) -> None:
        """A stage is only some ranks that hold some layers, so ranks are numbered through all."""
        self.set_xfer_handshake_metadata(dict(enumerate(metadata[it] for it in sorted(metadata))))

    def set_xfer_handshake_metadata(self, metadata: dict[int, Handshake]) -> None:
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
            length = outside_media(request, request.num_prompt_tokens - self._decode_tokens)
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
        if self._decode is None:
            return 0, False
        count = self._decode.tokens_to_load(request, num_computed_tokens)
        decode = self._decode.waiting.get(request.request_id)
        if count and decode and decode.hold and decode.failure is None:
            if self._checksums.sum_sizes and not decode.is_granted:
                # vLLM would fail a load that began early and is taken back, since its sums differ.
                return None, False
            sizes = decode.hold.ticket.remote_sum_sizes
            decode.failure = self._checksums.expect(
                request.request_id, sizes, num_computed_tokens, decode.end
            )
            if decode.failure:
                count = self._decode.tokens_to_load(request, num_computed_tokens)
        return count, bool(count)

    def get_external_cache_hit_sources(
        self, request: Request, num_external_tokens: int
    ) -> dict[CacheHitSource, int]:
        """vLLM sums a load that has a peer as its source before the allocation.

        It asks again after the allocation, for its metrics.
        """
        request_id = request.request_id
        if self.may_load_async(request) and self._checksums.has_nothing_to_compare(request_id):
            return {}
        return super().get_external_cache_hit_sources(request, num_external_tokens)

    def get_loaded_kv_cache_group_ids(self, request: Request) -> tuple[int, ...]:
        """vLLM does not zero these groups' new blocks, so the loader does."""
        return self._kv_cache_config.transfer_group_ids

    def update_state_after_alloc(
        self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int
    ) -> None:
        if self._decode:
            self._decode.allocated(request, blocks, num_external_tokens)

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> StepMetadata:
        orders = StepMetadata(asks_for_weights=self._labeller.is_in_doubt)
        orders.runs_no_request = not scheduler_output.num_scheduled_tokens
        length_of = self._prefill.length_of if self._prefill else lambda _: None
        sums = self._checksums.step(scheduler_output, length_of)
        if self._prefill:
            self._prefill.lease_server.sum_sizes = self._checksums.sum_sizes
            self._prefill.publish_sums(sums)
            table_of = self._kv_cache_manager.get_block_ids
            self._prefill.step(scheduler_output.num_scheduled_tokens, table_of, orders)
        if self._decode:
            self._decode.step(orders)
        return orders

    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        news = connector_output.kv_connector_worker_meta or WorkerMetadata([], [])
        if news.weights:
            self._labeller.learn(news.weights)
        if self._decode:
            finished = connector_output.finished_recving or ()
            failed = [it for it in finished if it in connector_output.failed_recving]
            refusals = self._checksums.refusals(filter(self._decode.is_loading, failed))
            self._decode.update(news.reports + refusals, news.settled, finished)

    def has_pending_push_work(self) -> bool:
        """Keeps an idle engine stepping until it hears that quarantined blocks are safe."""
        return bool(self._decode and self._decode.quarantined)

    def request_finished_all_groups(
        self, request: Request, block_ids: tuple[list[int], ...]
    ) -> tuple[bool, dict[str, Any] | None]:
        if self._decode:
            self._decode.finish(request.request_id)
            self._checksums.forget(request.request_id)
        if self._prefill and asks_for(request, "do_remote_decode"):
            return self._prefill.finish(request, block_ids, request.status in _COMPLETED)
        return False, None

    def get_kv_connector_stats(self) -> Stats | None:
        data = self._tally.take()
        return Stats(data) if data else None

    def shutdown(self) -> None:
        if self._prefill:
            self._prefill.lease_server.close()
        if self._decode:
            self._decode.lease_client.close()
        super().shutdown()
