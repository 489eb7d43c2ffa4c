"""Lists the blocks of a prompt that each cache holds, so that a missed hit can name its group."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any


def cached_blocks(pool: Any, request: Any, groups: int) -> Iterator[tuple[int, int, Any]]:
    """Yields a cache group, the token at which a key ends, and the block under that key."""
    for count, key in enumerate(request.block_hashes, 1):
        for group in range(groups):
            if found := pool.get_cached_block(key, [group]):
                yield group, count * pool.hash_block_size, found[0]


def held_in_pool(pool: Any, request: Any, groups: int) -> list[list[int]]:
    held: list[list[int]] = [[] for _ in range(groups)]
    for group, end, _ in cached_blocks(pool, request, groups):
        held[group].append(end)
    return held


def held_by_offloader(connector: Any, request: Any, groups: int) -> list[list[int]] | None:
    """Returns None for any but vLLM's own two offloaders, and where their internals have moved."""
    for member in getattr(connector, "sub_connectors", [connector]):
        with suppress(AttributeError):
            return held_in_pool(member.scheduler_manager.cpu_block_pool, request, groups)
        with suppress(AttributeError, LookupError, TypeError):
            return _held_by_manager(member.connector_scheduler, request, groups)
    return None


def _held_by_manager(scheduler: Any, request: Any, groups: int) -> list[list[int]]:
    status = scheduler._req_status[request.request_id]
    held: list[list[int]] = [[] for _ in range(groups)]
    for config, state in zip(scheduler.config.kv_group_configs, status.group_states, strict=True):
        held[config.group_idx] = [
            count * config.tokens_per_chunk
            for count, key in enumerate(state.offload_keys, 1)
            if scheduler.manager.lookup(key, status.make_req_context()).name != "MISS"
        ]
    return held
