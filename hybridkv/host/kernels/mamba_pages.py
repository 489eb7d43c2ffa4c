"""How recurrent state moves between blocks under prefix caching.

After n tokens the running state lives in column `(n - 1) // block size` of the request's table.
"""

import ctypes
from dataclasses import dataclass

from torch import Tensor

from hybridkv.host.kernels.batch import spans
from hybridkv.host.kernels.memory import int32_at, rows_at
from hybridkv.host.kernels.registry import replaces

_MODULE = "vllm.v1.worker.mamba_utils"
_TILING = "COPY_BLOCK_SIZE TEMPORAL_TILES"


@dataclass(frozen=True)
class _States:
    """vLLM's description of every conv and SSM tensor: one entry of each column per tensor."""

    tables: Tensor
    table_width: int
    addresses: Tensor
    block_strides: Tensor
    item_sizes: Tensor
    inner_sizes: Tensor
    conv_widths: Tensor
    groups: Tensor
    channel_counts: Tensor
    channel_strides: Tensor
    channels_first: bool

    def copy(self, slot: int, source: int, target: int, drafts: int) -> None:
        """Copy a request's state between two columns, as it was after `drafts` accepted drafts."""
        tables = self.tables.tolist()
        for state, address in enumerate(self.addresses.tolist()):
            width, stride = self.table_width, int(self.block_strides[state])
            blocks = int32_at(tables[int(self.groups[state])], slot * width, width).tolist()
            taps, item = int(self.conv_widths[state]), int(self.item_sizes[state])
            inner = int(self.inner_sizes[state]) * item
            to = address + blocks[target] * stride
            if taps <= 0:
                # Below 0, one block holds an entry for every draft, as Zaya's ring does.
                column = source if taps else source + drafts
                ctypes.memmove(to, address + blocks[column] * stride, inner)
                continue
            origin = address + blocks[source] * stride
            if self.channels_first:
                shape = int(self.channel_counts[state]), int(self.channel_strides[state])
                kept = rows_at(origin, *shape)[:, drafts * item : taps * item]
                rows_at(to, *shape)[:, : kept.shape[1]] = kept.copy()
            else:
                ctypes.memmove(to, origin + drafts * inner, (taps - drafts) * inner)


@replaces(
    f"{_MODULE}.get_aligned_state_indices_multi_group_kernel",
    ignoring="""seq_lens_stride state_indices_stride_0 state_indices_stride_1 state_indices_stride_2
        NUM_STATE_SLOTS BLOCK_GROUPS BLOCK_STATE_SLOTS BLOCK_ROWS num_warps""",
)
def find_running_blocks(
    block_table_ptrs_ptr: Tensor,
    seq_lens_ptr: Tensor,
    state_indices_ptr: Tensor,
    block_table_stride_req: int,
    num_requests: int,
    CACHE_BLOCK_SIZE: int,
    NUM_GROUPS: int,
) -> None:
    """For each group and request, the block of the running state and then those for drafts."""
    found = state_indices_ptr.numpy()
    for row, length in enumerate(seq_lens_ptr.tolist()[:num_requests]):
        first = row * block_table_stride_req + max(length - 1, 0) // CACHE_BLOCK_SIZE
        for group, table in enumerate(block_table_ptrs_ptr.tolist()[:NUM_GROUPS]):
            found[group, row] = int32_at(table, first, found.shape[2])


@replaces(f"{_MODULE}.preprocess_mamba_align_fused_kernel", ignoring="BLOCK_SIZE")
def advance_columns(
    idx_mapping_ptr: Tensor,
    state_idx_ptr: Tensor,
    num_computed_tokens_ptr: Tensor,
    query_start_loc_ptr: Tensor,
    num_accepted_tokens_ptr: Tensor,
    src_col_ptr: Tensor,
    src_off_ptr: Tensor,
    num_reqs: int,
    MAMBA_BLOCK_SIZE: int,
) -> None:
    """Note where each state is, and choose the column that this step will leave it in."""
    columns, accepted = state_idx_ptr.numpy(), num_accepted_tokens_ptr.numpy()
    computed = num_computed_tokens_ptr.numpy()
    for slot, start, stop in spans(idx_mapping_ptr[:num_reqs], query_start_loc_ptr):
        if slot < 0:
            continue
        source = src_col_ptr.numpy()[slot] = columns[slot]
        src_off_ptr.numpy()[slot] = max(accepted[slot] - 1, 0)
        columns[slot] = (computed[slot] + stop - start - 1) // MAMBA_BLOCK_SIZE
        if source >= 0 and source != columns[slot]:
            accepted[slot] = 1


@replaces(f"{_MODULE}.precopy_mamba_align_fused_kernel", ignoring=_TILING)
def copy_before_step(
    mamba_state_idx_ptr: Tensor,
    src_col_ptr: Tensor,
    token_bias_ptr: Tensor,
    block_table_ptrs_ptr: Tensor,
    block_table_stride_req: int,
    state_base_addrs_ptr: Tensor,
    state_block_strides_ptr: Tensor,
    state_elem_sizes_ptr: Tensor,
    state_inner_sizes_ptr: Tensor,
    state_conv_widths_ptr: Tensor,
    state_group_indices_ptr: Tensor,
    state_dim_row_count_ptr: Tensor,
    state_dim_row_stride_ptr: Tensor,
    idx_mapping_ptr: Tensor,
    num_reqs: int,
    CONV_STATE_DIM_FIRST: bool,
) -> None:
    """Carry each state into the column that `advance_columns` chose."""
    states = _States(
        block_table_ptrs_ptr,
        block_table_stride_req,
        state_base_addrs_ptr,
        state_block_strides_ptr,
        state_elem_sizes_ptr,
        state_inner_sizes_ptr,
        state_conv_widths_ptr,
        state_group_indices_ptr,
        state_dim_row_count_ptr,
        state_dim_row_stride_ptr,
        CONV_STATE_DIM_FIRST,
    )
    sources, targets = src_col_ptr.tolist(), mamba_state_idx_ptr.tolist()
    for slot in idx_mapping_ptr.tolist()[:num_reqs]:
        if slot >= 0 and sources[slot] >= 0 and sources[slot] != targets[slot]:
            states.copy(slot, sources[slot], targets[slot], int(token_bias_ptr[slot]))


@replaces(
    f"{_MODULE}.postprocess_mamba_fused_kernel",
    ignoring=_TILING,
    assuming={"HAS_IDX_MAPPING": True, "PRECOMPUTED_NEW_COMPUTED": True},
)
def copy_after_step(
    num_accepted_tokens_ptr: Tensor,
    mamba_state_idx_ptr: Tensor,
    num_computed_tokens_ptr: Tensor,
    block_table_ptrs_ptr: Tensor,
    block_table_stride_req: int,
    state_base_addrs_ptr: Tensor,
    state_block_strides_ptr: Tensor,
    state_elem_sizes_ptr: Tensor,
    state_inner_sizes_ptr: Tensor,
    state_conv_widths_ptr: Tensor,
    state_group_indices_ptr: Tensor,
    state_dim_row_count_ptr: Tensor,
    state_dim_row_stride_ptr: Tensor,
    num_accepted_tokens_out_ptr: Tensor,
    idx_mapping_ptr: Tensor,
    num_reqs: int,
    block_size: int,
    CONV_STATE_DIM_FIRST: bool,
) -> None:
    """Where accepted drafts reached the end of a block, keep the state at that end in it."""
    states = _States(
        block_table_ptrs_ptr,
        block_table_stride_req,
        state_base_addrs_ptr,
        state_block_strides_ptr,
        state_elem_sizes_ptr,
        state_inner_sizes_ptr,
        state_conv_widths_ptr,
        state_group_indices_ptr,
        state_dim_row_count_ptr,
        state_dim_row_stride_ptr,
        CONV_STATE_DIM_FIRST,
    )
    computed, accepted = num_computed_tokens_ptr.tolist(), num_accepted_tokens_ptr.tolist()
    sources = mamba_state_idx_ptr.tolist()
    for slot in idx_mapping_ptr.tolist()[:num_reqs]:
        if slot < 0:
            continue
        full_blocks, beyond = divmod(computed[slot], block_size)
        drafts, target = accepted[slot] - 1 - beyond, full_blocks - 1
        if drafts < 0:
            continue
        if sources[slot] == target:
            num_accepted_tokens_out_ptr[slot] = 1
        if sources[slot] != target or drafts > 0:
            states.copy(slot, sources[slot], target, drafts)
