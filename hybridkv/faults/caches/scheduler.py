"""Faulty mechanisms in the scheduler's process."""

from typing import Any

from hybridkv.faults.firings import fired
from hybridkv.faults.plugin import Mechanism, breaks_vllm


@breaks_vllm("SimpleCPUOffloadScheduler.get_num_new_matched_tokens", "offloader-serves-nothing")
def _find_nothing(look_up: Mechanism, offloader: Any, request: Any, computed: int) -> Any:
    if look_up(offloader, request, computed)[0]:
        fired()
    return 0, False


@breaks_vllm("SimpleCPUOffloadScheduler.get_num_new_matched_tokens", "offloaded-blocks-swapped")
def _swap_two_blocks(look_up: Mechanism, offloader: Any, request: Any, computed: int) -> Any:
    result = look_up(offloader, request, computed)
    for blocks in offloader._pending_cpu_hits[request.request_id][0] if result[0] else ():
        if len(blocks) > 1 and not blocks[0].is_null:
            fired()
            blocks[0], blocks[1] = blocks[1], blocks[0]
    return result


@breaks_vllm("generate_block_hash_extra_keys", "salt-ignored")
def _leave_out_the_salt(extra_keys: Mechanism, request: Any, *args: Any, **kwargs: Any) -> Any:
    salt, request.cache_salt = request.cache_salt, None
    try:
        return extra_keys(request, *args, **kwargs)
    finally:
        request.cache_salt = salt
        if salt:
            fired()


@breaks_vllm("MambaManager.cache_blocks", "checkpoint-not-cached")
def _keep_no_state(
    cache_blocks: Mechanism, manager: Any, request: Any, *args: Any, **kw: Any
) -> Any:
    result = cache_blocks(manager, request, *args, **kw)
    blocks = manager.req_to_blocks[request.request_id]
    if cached := {block.block_id for block in blocks if block.block_hash}:
        fired()
        manager.block_pool.evict_blocks(cached)
    return result
