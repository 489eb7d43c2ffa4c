"""Faulty mechanisms in the scheduler's process."""

import itertools
import operator
from typing import Any

from hybridkv.faults.firings import fired
from hybridkv.faults.plugin import breaks_vllm, is_planted

# Three leaked blocks are enough to be found, and too few to stall a small pool.
_MOST_LEAKED = 3
_ALLOCATIONS_PER_MISTAKE = 16

_leaked: list[Any] = []
# By request, the fault that lost its completion.
_unreported: dict[str, str] = {}
_allocations = itertools.count(1)
_latest: list[Any] = []


@breaks_vllm("SlidingWindowManager.remove_skipped_blocks", "window-early-free", "decode")
def _free_a_block_early(original: Any, self: Any, request: str, done: int, prompt: int) -> None:
    original(self, request, done, prompt)
    if done > prompt:
        held = list(self.req_to_blocks[request])
        original(self, request, done + self.block_size, prompt)
        if any(map(operator.is_not, held, self.req_to_blocks[request])):
            fired()


@breaks_vllm("BlockPool.get_new_blocks", "double-allocation")
def _hand_out_a_held_block(original: Any, self: Any, count: int) -> Any:
    if count == 1 and next(_allocations) % _ALLOCATIONS_PER_MISTAKE == 0:
        for block in _latest:
            if self.is_block_writable(block):
                fired()
                block.ref_cnt += 1
                return [block]
    blocks = original(self, count)
    _latest[:] = blocks[-1:] or _latest
    return blocks


@breaks_vllm("BlockPool.cache_full_blocks", "double-allocation")
def _cache_for_the_last_owner(original: Any, self: Any, **given: Any) -> None:
    """vLLM would assert on a block that both owners fill, and end the engine."""
    for block in given["blocks"][given["num_cached_blocks"] : given["num_full_blocks"]]:
        self._maybe_evict_cached_block(block)
    original(self, **given)


@breaks_vllm("Scheduler._free_request_blocks", "block-leak")
def _keep_a_reference(original: Any, self: Any, request: Any) -> None:
    if request.status.name == "FINISHED_ABORTED" and len(_leaked) < _MOST_LEAKED:
        last = self.kv_cache_manager.get_blocks(request.request_id).blocks[0][-1:]
        self.kv_cache_manager.block_pool.touch(last)
        _leaked.extend(last)
        if last:
            fired()
    original(self, request)


@breaks_vllm("Scheduler._update_from_kv_xfer_finished", "lease-leak", "prefill")
def _lose_a_completion(original: Any, self: Any, news: Any) -> None:
    if news.finished_sending and not _unreported:
        fired()
        _unreported[min(news.finished_sending)] = "lease-leak"
        news.finished_sending = news.finished_sending - set(_unreported)
    original(self, news)


@breaks_vllm("Scheduler._update_from_kv_xfer_finished", "aborted-load-leak", "decode")
def _forget_an_aborted_load(original: Any, self: Any, news: Any) -> None:
    aborted = [name for name in news.finished_recving or () if self.requests[name].is_finished()]
    if aborted and not _unreported:
        fired()
        _unreported[aborted[0]] = "aborted-load-leak"
        news.finished_recving = news.finished_recving - set(_unreported)
    original(self, news)


@breaks_vllm("Scheduler.schedule", "block-leak", always=True)
def _release_leaked_blocks_once_unplanted(original: Any, self: Any, *args: Any, **kw: Any) -> Any:
    if _leaked and not is_planted("block-leak"):
        self.kv_cache_manager.block_pool.free_blocks(_leaked)
        _leaked.clear()
    return original(self, *args, **kw)


@breaks_vllm("Scheduler.schedule", "lease-leak", always=True)
@breaks_vllm("Scheduler.schedule", "aborted-load-leak", always=True)
def _report_completions_once_unplanted(original: Any, self: Any, *args: Any, **kw: Any) -> Any:
    if _unreported and not any(map(is_planted, _unreported.values())):
        from vllm.v1.outputs import KVConnectorOutput

        request, fault = _unreported.popitem()
        kind = "finished_sending" if fault == "lease-leak" else "finished_recving"
        self._update_from_kv_xfer_finished(KVConnectorOutput(**{kind: {request}}))
    return original(self, *args, **kw)


@breaks_vllm("KVCacheManager.allocate_slots", "no-lookahead", "decode")
def _allocate_nothing_ahead(
    original: Any, self: Any, request: Any, new_tokens: int, **kw: Any
) -> Any:
    hit = kw.get("num_new_computed_tokens", 0) + kw.get("num_external_computed_tokens", 0)
    last = request.num_computed_tokens + hit + new_tokens - 1
    sizes = (group.block_size for group in self.kv_cache_config.kv_cache_groups)
    if any((last + kw.get("num_lookahead_tokens", 0)) // size > last // size for size in sizes):
        fired()
    return original(self, request, new_tokens, **kw | {"num_lookahead_tokens": 0})


@breaks_vllm("Scheduler._mamba_block_aligned_split", "state-wrong-position")
def _end_chunks_anywhere(
    original: Any, self: Any, request: Any, num_new_tokens: int, *args: Any, **kw: Any
) -> int:
    if original(self, request, num_new_tokens, *args, **kw) != num_new_tokens:
        fired()
    return num_new_tokens


@breaks_vllm("MambaManager", "state-wrong-position")
def _take_every_state_for_a_boundary(*_: Any, **__: Any) -> None:
    """With no mid-block state recorded, nothing keeps one out of the prefix cache."""
