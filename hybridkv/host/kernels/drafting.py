"""The inputs of a draft model that follows the target's hidden states, as MTP and EAGLE do.

DFlash's come last.
"""

from typing import Any

import numpy as np
from torch import Tensor

from hybridkv.host.kernels.batch import spans
from hybridkv.host.kernels.registry import replaces

_MODULE = "vllm.v1.worker.gpu.spec_decode.target_dependent_ar.speculator"
_DFLASH = "vllm.v1.worker.gpu.spec_decode.dflash.speculator"
_COMPILED = "vllm._custom_ops"
_NO_SLOT = -1


@replaces(f"{_MODULE}._prepare_prefill_inputs_kernel", ignoring="BLOCK_SIZE")
def prepare_first_draft(
    grid: tuple[int],
    last_token_indices_ptr: Tensor,
    draft_current_step_ptr: Tensor,
    draft_input_ids_ptr: Tensor,
    draft_positions_ptr: Tensor,
    draft_query_start_loc_ptr: Tensor,
    draft_seq_lens_ptr: Tensor,
    target_input_ids_ptr: Tensor,
    target_positions_ptr: Tensor,
    idx_mapping_ptr: Tensor,
    last_sampled_ptr: Tensor,
    next_prefill_tokens_ptr: Tensor,
    num_sampled_ptr: Tensor,
    num_rejected_ptr: Tensor,
    query_start_loc_ptr: Tensor,
    seq_lens_ptr: Tensor,
    max_num_reqs: int,
) -> None:
    """The draft reads the target's accepted tokens, each at the position of the one before it."""
    (rows,) = grid
    inputs, last_tokens = draft_input_ids_ptr.numpy(), last_token_indices_ptr.numpy()
    sampled, rejected = num_sampled_ptr.tolist(), num_rejected_ptr.tolist()
    for row, (slot, start, stop) in enumerate(spans(idx_mapping_ptr[:rows], query_start_loc_ptr)):
        stop -= rejected[row]
        following = last_sampled_ptr if sampled[row] > 0 else next_prefill_tokens_ptr
        inputs[start : stop - 1] = target_input_ids_ptr.numpy()[start + 1 : stop]
        inputs[stop - 1] = following.numpy().flat[slot]
        draft_positions_ptr.numpy()[start:stop] = target_positions_ptr.numpy()[start:stop]
        last_tokens[row] = stop - 1
    last_tokens[rows:max_num_reqs] = 0
    draft_current_step_ptr.zero_()
    starts, lengths = draft_query_start_loc_ptr.numpy(), draft_seq_lens_ptr.numpy()
    starts[: rows + 1] = query_start_loc_ptr.numpy()[: rows + 1]
    starts[rows : max_num_reqs + 1] = starts[rows]
    lengths[:rows] = seq_lens_ptr.numpy()[:rows]
    lengths[rows:max_num_reqs] = 0


@replaces(
    f"{_MODULE}._prepare_decode_inputs_kernel",
    ignoring="draft_tokens_stride BLOCK_SIZE",
    assuming={"ADVANCE_DRAFT_POSITIONS": True},
)
def prepare_second_draft(
    draft_tokens_ptr: Tensor,
    target_seq_lens_ptr: Tensor,
    num_rejected_ptr: Tensor,
    input_ids_ptr: Tensor,
    positions_ptr: Tensor,
    sample_src_positions_ptr: Tensor,
    query_start_loc_ptr: Tensor,
    seq_lens_ptr: Tensor,
    max_model_len: int,
    max_num_reqs: int,
) -> None:
    """From here on each row has one token: its last draft."""
    rows = len(draft_tokens_ptr)
    query_start_loc_ptr.numpy()[: max_num_reqs + 1] = np.arange(max_num_reqs + 1).clip(max=rows)
    seq_lens_ptr[:rows] = target_seq_lens_ptr[:rows] - num_rejected_ptr[:rows]
    seq_lens_ptr[rows:max_num_reqs] = 0
    input_ids_ptr[:rows] = draft_tokens_ptr
    _advance(rows, positions_ptr, sample_src_positions_ptr, seq_lens_ptr, max_model_len)


@replaces(
    f"{_MODULE}._update_draft_inputs_kernel",
    ignoring="""output_draft_tokens_stride next_input_hidden_states_stride hidden_states_stride
        hidden_size BLOCK_SIZE""",
    assuming={"ADVANCE_DRAFT_POSITIONS": True},
)
def prepare_next_draft(
    grid: tuple[int],
    output_draft_tokens_ptr: Tensor,
    next_input_hidden_states_ptr: Tensor,
    input_ids_ptr: Tensor,
    positions_ptr: Tensor,
    sample_src_positions_ptr: Tensor,
    seq_lens_ptr: Tensor,
    draft_tokens_ptr: Tensor,
    current_draft_step_ptr: Tensor,
    hidden_states_ptr: Tensor,
    max_model_len_ptr: Tensor,
    num_speculative_steps: int,
) -> None:
    """Record this step's drafts and, unless they are the last, feed them back."""
    (rows,), step = grid, int(current_draft_step_ptr)
    output_draft_tokens_ptr[:rows, step] = draft_tokens_ptr[:rows]
    if step < num_speculative_steps - 1:
        input_ids_ptr[:rows] = draft_tokens_ptr[:rows]
        next_input_hidden_states_ptr[:rows] = hidden_states_ptr[:rows]
        limit = int(max_model_len_ptr)
        _advance(rows, positions_ptr, sample_src_positions_ptr, seq_lens_ptr, limit)


def _advance(rows: int, positions: Tensor, noise_keys: Tensor, lengths: Tensor, limit: int) -> None:
    noise_keys[:rows].add_(1)
    positions[:rows].add_(1).clamp_(max=limit - 1)
    lengths[:rows].add_(1).clamp_(max=limit)


@replaces(
    f"{_DFLASH}.prepare_dflash_inputs",
    ignoring="cp_interleave",
    assuming={"cp_rank": 0, "cp_size": 1},
)
def prepare_masked_drafts(
    input_buffers: Any,
    query_slot_mapping: Tensor,
    context_positions: Tensor,
    context_slot_mapping: Tensor,
    sample_indices: Tensor,
    sample_pos: Tensor,
    sample_idx_mapping: Tensor,
    temperature: Tensor,
    seeds: Tensor,
    input_batch: Any,
    num_sampled: Tensor,
    num_rejected: Tensor,
    last_sampled: Tensor,
    next_prefill_tokens: Tensor,
    input_temperature: Tensor,
    input_seeds: Tensor,
    block_table: Tensor,
    block_size: int,
    block_stride: int,
    parallel_drafting_token_id: int,
    num_query_per_req: int,
    num_speculative_steps: int,
    max_num_reqs: int,
    max_num_tokens: int,
    max_model_len: int,
    sample_from_anchor: bool,
    num_reqs_override: int | None,
) -> None:
    """DFlash stores the accepted tokens as context, and asks with the next token and masks."""
    rows, width, drafts = (
        num_reqs_override or input_batch.num_reqs,
        num_query_per_req,
        num_speculative_steps,
    )

    def slots_at(row: int, positions: np.ndarray) -> np.ndarray:
        columns = (positions // block_size).clip(max=block_table.stride(0) - 1)
        blocks = block_table.numpy()[row, columns].astype(np.int64)
        return np.where(blocks == 0, _NO_SLOT, blocks * block_stride + positions % block_size)

    padding, unused = (
        slice(rows * width, max_num_tokens),
        slice(rows * drafts, max_num_reqs * drafts),
    )
    input_buffers.input_ids[padding] = input_buffers.positions[padding] = 0
    input_buffers.is_padding[: padding.start], input_buffers.is_padding[padding] = False, True
    query_slot_mapping[padding] = _NO_SLOT
    sample_indices[unused], sample_pos[unused], sample_idx_mapping[unused] = 0, 0, -1
    starts = np.arange(max_num_reqs + 1).clip(max=rows) * width
    input_buffers.query_start_loc.numpy()[: max_num_reqs + 1] = starts
    input_buffers.seq_lens[rows:max_num_reqs] = 0
    sampled, rejected = num_sampled.tolist(), num_rejected.tolist()
    batch = spans(input_batch.idx_mapping[:rows], input_batch.query_start_loc)
    for row, (slot, start, stop) in enumerate(batch):
        kept = stop - rejected[row]
        context = input_batch.positions.numpy()[start:kept]
        context_positions.numpy()[start:kept], context_positions[kept:stop] = context, 0
        context_slot_mapping.numpy()[start:kept] = slots_at(row, context)
        context_slot_mapping[kept:stop] = _NO_SLOT

        asked, own = context[-1] + 1 + np.arange(width), slice(starts[row], starts[row + 1])
        following = last_sampled if sampled[row] > 0 else next_prefill_tokens
        input_buffers.input_ids[own] = parallel_drafting_token_id
        input_buffers.input_ids[own.start] = int(following.numpy().flat[slot])
        input_buffers.positions.numpy()[own] = asked.clip(max=max_model_len - 1)
        input_buffers.seq_lens[row] = min(int(asked[-1]) + 1, max_model_len)
        slots = np.where(asked < max_model_len, slots_at(row, asked), _NO_SLOT)
        query_slot_mapping.numpy()[own] = slots

        # A mask stands for the token at its own position, unless the anchor predicts too.
        drafted = slice(row * drafts, (row + 1) * drafts)
        sample_indices.numpy()[drafted] = np.arange(own.stop - drafts, own.stop)
        sample_pos.numpy()[drafted] = asked[-drafts:] + sample_from_anchor
        sample_idx_mapping[drafted] = slot
        temperature[slot], seeds[slot] = input_temperature[slot], input_seeds[slot]


@replaces(f"{_COMPILED}.rms_norm", always=True)
def norm_context(out: Tensor, input: Tensor, weight: Tensor | None, epsilon: float) -> None:
    """DFlash calls the compiled operation itself. A weight may have a row for each layer."""
    values = input.float()
    normed = (values * (values.square().mean(-1, keepdim=True) + epsilon).rsqrt()).to(out.dtype)
    if weight is not None and weight.ndim == 2:
        weight = weight.view(len(weight), *[1] * (input.ndim - 2), -1)
    out.copy_(normed if weight is None else normed * weight)


@replaces(f"{_COMPILED}.rotary_embedding", always=True)
def rotate_context(
    positions: Tensor, query: Tensor, head_size: int, cos_sin_cache: Tensor, is_neox: bool
) -> None:
    """Turns each pair of lanes in place. DFlash gives its keys as the query."""
    cos, sin = cos_sin_cache[positions, None].float().chunk(2, -1)
    turned = query.view(len(positions), -1, head_size)[..., : cos_sin_cache.shape[-1]]
    first, second = turned.chunk(2, -1) if is_neox else (turned[..., ::2], turned[..., 1::2])
    first[:], second[:] = first * cos - second * sin, second * cos + first * sin
