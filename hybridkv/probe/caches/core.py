"""Answers `PrepareCaches`, and carries out the cache orders of watched requests."""

from typing import Any

from hybridkv.compat.differences import hash_lookahead
from hybridkv.compat.holdings import cached_blocks, held_by_offloader, held_in_pool
from hybridkv.probe.caches.calls import CacheOrders, CacheRules, PrepareCaches
from hybridkv.probe.capture.scheduler_hooks import admission_of
from hybridkv.probe.capture.watch import watch_of
from hybridkv.probe.guard import guard
from hybridkv.probe.pressure import abort, withhold


class CacheSession:
    def __init__(self, core: Any) -> None:
        self._core, self._scheduler = core, core.scheduler
        self._manager = core.scheduler.kv_cache_manager
        self._pool = self._manager.block_pool
        self._withheld: list[Any] = []
        self._to_abort: dict[str, Any] = {}
        self._freed: dict[str, list[Any]] = {}
        guard.run("its start of cache orders", self._install_hooks)

    def answer(self, call: PrepareCaches) -> CacheRules:
        self._pool.free_blocks(self._withheld)
        self._withheld = []
        guard.refuse_if_off()
        if call.pool_blocks:
            self._withheld = withhold(self._pool, call.pool_blocks)
        config, block = self._scheduler.vllm_config, self._scheduler.block_size
        return CacheRules(
            block=block,
            match_unit=config.cache_config.prefix_match_unit or block,
            lookahead=hash_lookahead(config),
            retention_interval=config.cache_config.prefix_cache_retention_interval,
            free_blocks=self._pool.get_num_free_blocks(),
        )

    def _install_hooks(self) -> None:
        for lookup in ("get_computed_blocks", "get_computed_blocks_for_connector"):
            guard.wrap(self._manager, lookup, before=self._before_lookup)
        guard.wrap(self._scheduler, "schedule", after=self._abort_what_is_due)
        guard.wrap(self._manager, "free", before=self._note_freed)
        guard.wrap(self._scheduler, "schedule", after=self._reuse_what_was_freed)
        if (connector := self._scheduler.connector) is not None:
            guard.wrap(connector, "get_num_new_matched_tokens", after=self._list_offloaded)

    def _before_lookup(self, request: Any, *_: Any, **__: Any) -> None:
        if (orders := _orders_of(request)) is None:
            return
        groups = len(self._manager.kv_cache_config.kv_cache_groups)
        if orders.keep is not None:
            # A block that is in use is one that no eviction could take either.
            while idle := {
                block.block_id
                for _, end, block in cached_blocks(self._pool, request, groups)
                if end > orders.keep and not block.ref_cnt
            }:
                self._pool.evict_blocks(idle)
        if orders.lists_blocks:
            admission_of(request).in_prefix_cache = held_in_pool(self._pool, request, groups)
        if orders.abort and not request.num_preemptions:
            self._to_abort[request.request_id] = request

    def _list_offloaded(self, _result: Any, request: Any, *_: Any, **__: Any) -> None:
        if (orders := _orders_of(request)) and orders.lists_blocks:
            groups = len(self._manager.kv_cache_config.kv_cache_groups)
            held = held_by_offloader(self._scheduler.connector, request, groups)
            admission_of(request).in_offloader = held

    def _note_freed(self, request: Any, *_: Any, **__: Any) -> None:
        if (orders := _orders_of(request)) and orders.keep == 0 and not request.is_finished():
            groups = self._manager.get_blocks(request.request_id).blocks
            self._freed[request.request_id] = [block for group in groups for block in group]

    def _reuse_what_was_freed(self, output: Any, *_: Any, **__: Any) -> None:
        """A preemption's blocks may go to another request in the same step, and be zeroed for it.

        An offloader has to end their stores before that.
        """
        freed, self._freed = self._freed, {}
        idle = {
            block.block_id
            for request in freed.keys() & (output.preempted_req_ids or ())
            for block in freed[request]
            if not block.ref_cnt and not block.is_null
        }
        if idle and self._scheduler.needs_kv_cache_zeroing:
            self._pool.evict_blocks(idle)
            output.new_block_ids_to_zero = [*(output.new_block_ids_to_zero or ()), *idle]

    def _abort_what_is_due(self, *_: Any, **__: Any) -> None:
        for request in list(self._to_abort.values()):
            if request.is_finished() or _is_due_for_abort(request):
                del self._to_abort[request.request_id]
                if not request.is_finished():
                    abort(self._core, request)


def _orders_of(request: Any) -> CacheOrders | None:
    watch = watch_of(request.sampling_params)
    return watch.cache if watch else None


def _is_due_for_abort(request: Any) -> bool:
    orders, is_loading = _orders_of(request), request.status.name == "WAITING_FOR_REMOTE_KVS"
    if orders and orders.abort == "load":
        return bool(is_loading)
    return not is_loading and bool(request.num_computed_tokens >= request.num_prompt_tokens)
