"""Faulty mechanisms in the scheduler's process."""

from collections.abc import Sequence
from typing import Any

from hybridkv.faults.firings import fired
from hybridkv.faults.plugin import Mechanism, breaks_vllm

_UNHASHED_TOKENS = 4

# By a block's key, the tokens that it first stood for.
_first_tokens: dict[bytes, list[int]] = {}


@breaks_vllm("hash_block_tokens", "hit-of-other-tokens")
def _hash_too_few_tokens(
    hash_block: Mechanism, function: Any, parent: Any, tokens: Sequence[int], *args: Any
) -> Any:
    key = hash_block(function, parent, tokens[:-_UNHASHED_TOKENS], *args)
    _first_tokens.setdefault(key, list(tokens))
    return key


@breaks_vllm("KVCacheManager.allocate_slots", "hit-of-other-tokens")
def _count_wrong_hits(
    allocate: Mechanism, manager: Any, request: Any, *args: Any, **kw: Any
) -> Any:
    """A short key does no harm until a request is given a block of other tokens."""
    blocks = allocate(manager, request, *args, **kw)
    if blocks is not None and (hit := kw.get("num_new_computed_tokens")):
        served = [token for key in request.block_hashes for token in _first_tokens.get(key, ())]
        if any(a != b for a, b in zip(served[:hit], request.all_token_ids, strict=False)):
            fired()
    return blocks


@breaks_vllm("Scheduler.schedule", "draftless-step", "decode")
def _propose_in_turns(schedule: Mechanism, scheduler: Any, *args: Any, **kwargs: Any) -> Any:
    """This alone is harmless. MTP always fills its slots, so no step would lack drafts."""
    for request in scheduler.running:
        if request.spec_token_ids:
            request.hybridkv_proposals = getattr(request, "hybridkv_proposals", 0) + 1
            if request.hybridkv_proposals % 2 == 0:
                request.spec_token_ids = []
    return schedule(scheduler, *args, **kwargs)
