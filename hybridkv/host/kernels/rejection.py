"""The verification of drafts. Each request has a row of logits per draft, and one more."""

import numpy as np
import torch
from torch import Tensor

from hybridkv.host.kernels.batch import spans
from hybridkv.host.kernels.noise import gumbel_noise, uniform_noise
from hybridkv.host.kernels.registry import replaces

_GPU = "vllm.v1.worker.gpu"


@replaces(f"{_GPU}.input_batch.expand_idx_mapping", ignoring="total_num_logits max_expand_len")
def expand_idx_mapping(idx_mapping: Tensor, cu_num_logits: Tensor) -> tuple[Tensor, Tensor]:
    """For each row of logits, its request's slot and its place among that request's rows."""
    starts = cu_num_logits.numpy()[: len(idx_mapping) + 1]
    counts = np.diff(starts)
    places = np.arange(starts[-1]) - starts[:-1].repeat(counts)
    return torch.from_numpy(idx_mapping.numpy().repeat(counts)), torch.from_numpy(places).int()


@replaces(f"{_GPU}.spec_decode.rejection_sampler.gather_draft_sampled")
def gather_drafts(
    input_ids: Tensor,
    positions: Tensor,
    logits_indices: Tensor,
    expanded_idx_mapping: Tensor,
    expanded_local_pos: Tensor,
    prefill_len: Tensor,
) -> tuple[Tensor, Tensor]:
    """Each row's token and position. A step that starts in the prompt has placeholders, -1."""
    at = positions[logits_indices]
    in_prompt = at - expanded_local_pos < prefill_len[expanded_idx_mapping]
    return input_ids[logits_indices].masked_fill((expanded_local_pos > 0) & in_prompt, -1), at


@replaces(
    f"{_GPU}.spec_decode.rejection_sampler_utils.rejection_sample",
    # The entropy options apply only under a fly_window_size, and draft_temperature only to a
    # drafter's own logits. Neither of those is covered.
    ignoring="""expanded_idx_mapping expanded_local_pos skip_masked_vocab_blocks
        fly_entropy_threshold fly_entropy_top_k draft_temperature""",
)
def verify_drafts(
    target_logits: Tensor,
    draft_sampled: Tensor,
    cu_num_logits: Tensor,
    pos: Tensor,
    idx_mapping: Tensor,
    temperature: Tensor,
    seed: Tensor,
    num_speculative_steps: int,
) -> tuple[Tensor, Tensor]:
    """Each request's accepted drafts and one token of the target's own, and how many that is."""
    drafts, best = draft_sampled.tolist(), target_logits.argmax(-1).tolist()
    sampled = np.zeros((len(idx_mapping), num_speculative_steps + 1), dtype=np.int64)
    counts = np.zeros(len(idx_mapping), dtype=np.int32)
    temperatures = temperature.tolist()
    for request, (slot, start, stop) in enumerate(spans(idx_mapping, cu_num_logits)):
        for row in range(start, stop):
            draft = drafts[row + 1] if row + 1 < stop else -1
            token = best[row]
            if temperatures[slot] != 0:
                token = _draw(target_logits[row].float(), draft, int(seed[slot]), int(pos[row]))
            sampled[request, row - start] = token
            counts[request] += 1
            if token != draft:
                break
    return torch.from_numpy(sampled), torch.from_numpy(counts)


def _draw(logits: Tensor, draft: int, seed: int, position: int) -> int:
    """The draft, with the probability that the target gives it; otherwise any other token."""
    if draft >= 0 and logits.softmax(-1)[draft] > uniform_noise(seed, position):
        return draft
    scores = logits + gumbel_noise(seed, position, len(logits))
    if draft >= 0:
        scores[draft] = -torch.inf
    return int(scores.argmax())


@replaces(
    f"{_GPU}.spec_decode.rejection_sampler._flatten_sampled_kernel",
    ignoring="sampled_stride num_warps",
)
def flatten_sampled(
    flat_sampled_ptr: Tensor,
    sampled_ptr: Tensor,
    num_sampled_ptr: Tensor,
    cu_num_logits_ptr: Tensor,
) -> None:
    runs = zip(cu_num_logits_ptr.tolist(), num_sampled_ptr.tolist(), strict=False)
    for request, (start, count) in enumerate(runs):
        flat_sampled_ptr.numpy()[start : start + count] = sampled_ptr.numpy()[request, :count]
