"""The runner's per-request bookkeeping before and after a step.

A row is a request's place in this batch, and a slot its place in the runner's lasting state.
These touch a few integers each, for which numpy views cost a tenth of what torch does.
"""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from hybridkv.host.kernels.registry import replaces

_MODULE = "vllm.v1.worker.gpu.input_batch"


def spans(idx_mapping: Tensor, starts: Tensor) -> Iterator[tuple[int, int, int]]:
    """Each row's slot, and the half-open range that `starts` gives it."""
    for slot, (start, stop) in zip(idx_mapping.tolist(), pairwise(starts.tolist()), strict=False):
        yield slot, start, stop


@replaces(f"{_MODULE}.prepare_prefill_inputs")
def prepare_prefill_inputs(
    input_ids: Tensor,
    next_prefill_tokens: Tensor,
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    all_token_ids: Tensor,
    prefill_len: Tensor,
    num_computed_tokens: Tensor,
) -> None:
    computed, prompt_lengths = num_computed_tokens.numpy(), prefill_len.numpy()
    for slot, start, stop in spans(idx_mapping, query_start_loc):
        if computed[slot] >= prompt_lengths[slot]:
            continue
        tokens = all_token_ids.numpy()[slot]
        end = computed[slot] + stop - start
        input_ids.numpy()[start:stop] = tokens[computed[slot] : end]
        lookahead = next_prefill_tokens.numpy()[:, slot]
        following = tokens[end : prompt_lengths[slot]][: len(lookahead)]
        lookahead[:] = 0
        lookahead[: len(following)] = following


@replaces(f"{_MODULE}.prepare_pos_seq_lens")
def prepare_pos_seq_lens(
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    num_computed_tokens: Tensor,
    pos: Tensor,
    seq_lens: Tensor,
) -> None:
    computed, positions, lengths = num_computed_tokens.numpy(), pos.numpy(), seq_lens.numpy()
    lengths[len(idx_mapping) :] = 0
    for row, (slot, start, stop) in enumerate(spans(idx_mapping, query_start_loc)):
        lengths[row] = computed[slot] + stop - start
        positions[start:stop] = np.arange(computed[slot], lengths[row])


@replaces(f"{_MODULE}.combine_sampled_and_draft_tokens")
def combine_sampled_and_draft_tokens(
    input_ids: Tensor,
    idx_mapping: Tensor,
    last_sampled_tokens: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    prefill_len: Tensor,
    draft_tokens: Tensor,
    cu_num_logits: Tensor,
    num_logits: int,
    num_new_sampled_tokens: int,
) -> Tensor:
    """Fill in the decoding rows' inputs. Returns the tokens whose logits are wanted."""
    inputs, lengths, prompt_lengths = input_ids.numpy(), seq_lens.numpy(), prefill_len.numpy()
    query_stops = query_start_loc.numpy()[1:]
    logit_tokens = np.empty(num_logits, dtype=np.int64)
    for row, (slot, first, last) in enumerate(spans(idx_mapping, cu_num_logits)):
        count, stop = last - first, query_stops[row]
        logit_tokens[first:last] = np.arange(stop - count, stop)
        if lengths[row] <= prompt_lengths[slot]:
            continue
        if num_new_sampled_tokens and lengths[row] - count >= prompt_lengths[slot]:
            inputs[stop - count] = last_sampled_tokens.numpy().flat[slot]
        if (drafts := count - num_new_sampled_tokens) > 0:
            inputs[stop - drafts : stop] = draft_tokens.numpy()[slot, :drafts]
    return torch.from_numpy(logit_tokens)


@replaces(f"{_MODULE}.get_num_sampled_and_rejected")
def get_num_sampled_and_rejected(
    num_sampled: Tensor,
    seq_lens: Tensor,
    cu_num_logits: Tensor,
    idx_mapping: Tensor,
    prefill_len: Tensor,
    single_token: bool = False,
) -> tuple[Tensor, Tensor]:
    """A row that is still in its prompt samples nothing and rejects nothing."""
    rows = len(idx_mapping)
    prefilling = seq_lens.numpy()[:rows] < prefill_len.numpy()[idx_mapping.numpy()]
    sampled = num_sampled.numpy()[:rows]
    if single_token:
        sampled[:] = 1
    sampled[prefilling] = 0
    num_rejected = torch.empty_like(num_sampled)
    logits = np.diff(cu_num_logits.numpy()[: rows + 1])
    num_rejected.numpy()[:rows] = np.where(prefilling, 0, logits - sampled)
    return num_sampled, num_rejected


@replaces(f"{_MODULE}.post_update")
def post_update(
    idx_mapping: Tensor,
    num_computed_tokens: Tensor,
    last_sampled_tokens: Tensor,
    output_bin_counts: Tensor | None,
    sampled_tokens: Tensor,
    num_sampled: Tensor,
    num_rejected: Tensor,
    query_start_loc: Tensor | None,
    all_token_ids: Tensor,
    total_len: Tensor,
    draft_tokens: Tensor | None,
    draft_tokens_out: Tensor | None,
) -> None:
    """Append the sampled tokens, and count the tokens that were computed and not rejected."""
    computed, totals = num_computed_tokens.numpy(), total_len.numpy()
    counts, rejected = num_sampled.tolist(), num_rejected.tolist()
    scheduled = (
        [0] * len(idx_mapping) if query_start_loc is None else np.diff(query_start_loc.numpy())
    )
    for row, slot in enumerate(idx_mapping.tolist()):
        if slot < 0:
            continue
        if draft_tokens is not None and draft_tokens_out is not None:
            draft_tokens_out[slot] = draft_tokens[row]
        for token in sampled_tokens.numpy()[row, : counts[row]].tolist():
            last_sampled_tokens.numpy().flat[slot] = token
            all_token_ids.numpy()[slot, totals[slot]] = token
            totals[slot] += 1
            if output_bin_counts is not None:
                output_bin_counts.numpy()[slot, token] += 1
        computed[slot] += scheduled[row] - rejected[row]


@replaces(f"{_MODULE}.post_update_num_computed_tokens")
def count_computed(
    idx_mapping: Tensor, num_computed_tokens: Tensor, query_start_loc: Tensor
) -> None:
    """For the stages of a pipeline that do not sample."""
    for slot, start, stop in spans(idx_mapping, query_start_loc):
        num_computed_tokens.numpy()[slot] += stop - start


@replaces(
    "vllm.v1.worker.gpu.model_states.mamba_hybrid._scatter_num_accepted_kernel",
)
def scatter_num_accepted(
    grid: tuple[int], idx_mapping_ptr: Tensor, num_sampled_ptr: Tensor, num_accepted_ptr: Tensor
) -> None:
    slots, sampled = idx_mapping_ptr.numpy()[: grid[0]], num_sampled_ptr.numpy()[: grid[0]]
    num_accepted_ptr.numpy()[slots[slots >= 0]] = np.maximum(sampled[slots >= 0], 1)


@replaces(
    "vllm.v1.worker.gpu.mm.rope._prepare_rope_positions_kernel",
    ignoring="positions_stride prefill_positions_stride0 prefill_positions_stride1 BLOCK_SIZE",
)
def prepare_rope_positions(
    positions_ptr: Tensor,
    prefill_positions_ptr: Tensor,
    prefill_delta_ptr: Tensor,
    idx_mapping_ptr: Tensor,
    query_start_loc_ptr: Tensor,
    prefill_lens_ptr: Tensor,
    input_positions_ptr: Tensor,
    NUM_DIMS: int,
) -> None:
    """A multimodal model's positions: listed for the prompt, and at a fixed offset after it."""
    positions, listed = positions_ptr.numpy(), prefill_positions_ptr.numpy()
    for slot, start, stop in spans(idx_mapping_ptr, query_start_loc_ptr):
        tokens = input_positions_ptr.numpy()[start:stop]
        if start < stop and tokens[0] < prefill_lens_ptr.numpy()[slot]:
            # Placeholder drafts may run past the row's end. What they read is never used.
            rows = listed[slot * NUM_DIMS : (slot + 1) * NUM_DIMS]
            positions[:, start:stop] = rows.take(tokens, axis=1, mode="clip")
        else:
            positions[:, start:stop] = tokens + prefill_delta_ptr.numpy()[slot]
