"""Faulty mechanisms in a worker."""

import copy
from collections.abc import Iterator
from typing import Any

import torch

from hybridkv.faults.firings import fired
from hybridkv.faults.plugin import breaks_vllm, is_planted

_ATTENTION_BLOCK_SIZE = 16

_is_null_block_written = False


def _attention_groups(runner: Any) -> Iterator[Any]:
    from vllm.v1.kv_cache_interface import AttentionSpec

    for groups in runner.attn_groups:
        yield from (group for group in groups if isinstance(group.kv_cache_spec, AttentionSpec))


def _overwrite(target: torch.Tensor, values: torch.Tensor) -> None:
    if not torch.equal(target, values):
        fired()
        target.copy_(values)


def _gather_as_after(tokens: Any, original: Any, *args: Any, **kwargs: Any) -> Any:
    """Gathers the tables as if each request had computed `tokens`."""
    right = [table.clone() for table in original(*args, **kwargs)]
    tables = original(*args, **kwargs | {"num_computed_tokens": tokens})
    if not all(map(torch.equal, tables, right)):
        fired()
    return tables


@breaks_vllm("BlockTables.gather_block_tables", "stale-window")
def _gather_unmasked(original: Any, *args: Any, **kwargs: Any) -> Any:
    return _gather_as_after(None, original, *args, **kwargs)


@breaks_vllm("BlockTables.gather_block_tables", "window-cutoff")
def _mask_a_token_late(original: Any, *args: Any, **kwargs: Any) -> Any:
    if (tokens := kwargs.get("num_computed_tokens")) is None:
        return original(*args, **kwargs)
    return _gather_as_after(tokens + 1, original, *args, **kwargs)


@breaks_vllm("GPUModelRunner.prepare_attn", "rows-out-of-order", "decode")
def _gather_by_request_slot(original: Any, self: Any, batch: Any) -> Any:
    tables, slots = original(self, batch)
    table = tables[next(_attention_groups(self)).kv_cache_group_id]
    _overwrite(table[: batch.num_reqs], table[batch.idx_mapping.argsort()])
    return tables, slots


@breaks_vllm("GPUModelRunner.prepare_attn", "foreign-pool-ids")
def _use_ids_of_a_larger_pool(original: Any, self: Any, batch: Any) -> Any:
    tables, slots = original(self, batch)
    table = tables[next(_attention_groups(self)).kv_cache_group_id]
    for row, request in enumerate(batch.req_ids):
        # Warm-up's requests begin with an underscore.
        if not batch.num_computed_tokens_np[row] and not request.startswith("_"):
            fired()
            table[row, 0] += self.kv_cache_config.num_blocks
    return tables, slots


@breaks_vllm("AttentionGroup.map_to_kernel_block_table", "kernel-block-size")
def _pass_the_logical_table(original: Any, self: Any, table: Any, *args: Any, **kw: Any) -> Any:
    """Reuses the kernel table's buffer, so the kernel reads wrong blocks but stays in bounds."""
    mapped = original(self, table, *args, **kw)
    if mapped is not table:
        fired()
        mapped.zero_()[:, : table.shape[1]] = table
    return mapped


@breaks_vllm("GPUModelRunner.prepare_attn", "slot-block-size")
def _count_slots_in_kernel_blocks(original: Any, self: Any, batch: Any) -> Any:
    tables, slots = original(self, batch)
    for group in _attention_groups(self):
        if small := group.kernel_block_size:
            mapping = slots[group.kv_cache_group_id, : batch.num_tokens]
            _overwrite(mapping, mapping // group.kv_cache_spec.block_size * small + mapping % small)
    return tables, slots


@breaks_vllm("MambaHybridModelState.add_request", "resume-column")
def _seed_by_attention_blocks(original: Any, self: Any, slot: int, request: Any) -> None:
    original(self, slot, request)
    if self.prefix_caching:
        column = (request.num_computed_tokens - 1) // _ATTENTION_BLOCK_SIZE
        # Past the row's end it would be an illegal memory access, and the end of the engine.
        last = (self.max_model_len - 1) // self.cache_config.mamba_block_size
        index = self._mamba_state_idx_gpu[slot]
        _overwrite(index, torch.full_like(index, min(column, last)))


@breaks_vllm("MambaHybridModelState.prepare_attn", "placeholder-in-state")
def _run_padded_tails_as_prefills(
    original: Any, self: Any, batch: Any, *args: Any, **kw: Any
) -> Any:
    tails = batch.prefill_runs_as_decode_np
    if tails is not None and (batch.num_scheduled_tokens[tails] > 1).any():
        fired()
    batch = copy.copy(batch)
    batch.prefill_runs_as_decode_np = None
    return original(self, batch, *args, **kw)


@breaks_vllm("MambaHybridModelState.postprocess_state", "accepted-count-lost")
def _keep_the_neutral_count(original: Any, self: Any, *args: Any, **kw: Any) -> None:
    original(self, *args, **kw)
    _overwrite(self.num_accepted_tokens_gpu, torch.ones_like(self.num_accepted_tokens_gpu))


@breaks_vllm("GPUModelRunner.update_requests", "hit-block-zeroed")
def _take_a_hit_for_a_new_block(original: Any, self: Any, scheduler_output: Any) -> None:
    original(self, scheduler_output)
    size = self.kv_cache_config.kv_cache_groups[0].block_size
    for request in scheduler_output.scheduled_new_reqs:
        if request.num_computed_tokens and self.kv_block_zeroer is not None:
            column = (request.num_computed_tokens - 1) // size
            fired()
            self.kv_block_zeroer.zero_block_ids([request.block_ids[0][column]])


@breaks_vllm("BlockTables.get_dummy_block_tables", "stale-table-row")
def _leave_rows_as_they_are(original: Any, self: Any, rows: int) -> Any:
    tables = tuple(table[:rows] for table in self.input_block_tables)
    if any(table.any() for table in tables):
        fired()
    return tables


@breaks_vllm("KVBlockZeroer.zero_block_ids", "leftover-nan")
def _zero_nothing(original: Any, self: Any, blocks: list[int]) -> None:
    """The blocks keep what their last owner left."""
    if blocks:
        fired()


@breaks_vllm("GPUModelRunner.update_requests", "null-block-nan", always=True)
def _write_to_the_null_block(original: Any, self: Any, scheduler_output: Any) -> None:
    """Nothing in vLLM ever clears the null block, so unplanting has to."""
    global _is_null_block_written
    if _is_null_block_written != is_planted("null-block-nan"):
        _is_null_block_written = not _is_null_block_written
        for group in _attention_groups(self):
            for name in group.layer_names:
                token = self.kv_caches_by_layer[name][0, :, 0]
                token.view(torch.uint8).fill_(0xFF if _is_null_block_written else 0)
    if _is_null_block_written and any(_attention_groups(self)):
        fired()
    original(self, scheduler_output)
