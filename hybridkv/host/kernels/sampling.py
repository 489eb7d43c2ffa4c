"""Sampling and logprobs. The noise is vLLM's, so a seed draws the tokens that its kernel would."""

import torch
from torch import Tensor
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch

from hybridkv.host.kernels.noise import gumbel_noise
from hybridkv.host.kernels.registry import replaces

_SAMPLE = "vllm.v1.worker.gpu.sample"


@replaces(f"{_SAMPLE}.gumbel.apply_temperature")
def apply_temperature(logits: Tensor, expanded_idx_mapping: Tensor, temperature: Tensor) -> None:
    divisors = temperature[expanded_idx_mapping]
    logits /= torch.where(divisors == 0, 1, divisors)[:, None]


@replaces(
    "vllm.v1.sample.ops.topk_topp_triton.apply_top_k_top_p_triton", ignoring="has_topp_only_rows"
)
def apply_top_k_top_p(logits: Tensor, k: Tensor | None, p: Tensor | None) -> Tensor:
    return apply_top_k_top_p_pytorch(logits, k, p)


@replaces(f"{_SAMPLE}.gumbel.gumbel_sample", assuming={"is_drafting": False})
def gumbel_sample(
    logits: Tensor,
    expanded_idx_mapping: Tensor,
    temperature: Tensor,
    seed: Tensor,
    pos: Tensor,
    apply_temperature: bool,
) -> Tensor:
    """The largest logit of each row, after noise unless its temperature is 0."""
    sampled = torch.from_numpy(logits.float().numpy().argmax(-1))
    temperatures = temperature.tolist()
    for row, slot in enumerate(expanded_idx_mapping.tolist()):
        if slot >= 0 and temperatures[slot] != 0:
            scores = logits[row].float() / (temperatures[slot] if apply_temperature else 1)
            noise = gumbel_noise(int(seed[slot]), int(pos[row]), len(scores))
            sampled[row] = (scores + noise).argmax()
    return sampled


@replaces(f"{_SAMPLE}.logit_bias.apply_logit_bias", ignoring="restore_when_all_masked")
def apply_logit_bias(
    logits: Tensor,
    expanded_idx_mapping: Tensor,
    pos: Tensor,
    num_allowed_token_ids: Tensor,
    allowed_token_ids: Tensor,
    num_logit_bias: Tensor,
    logit_bias_token_ids: Tensor,
    logit_bias: Tensor,
    min_lens: Tensor,
    num_stop_token_ids: Tensor,
    stop_token_ids: Tensor,
) -> None:
    """Apply `allowed_token_ids`, then `logit_bias`, then `min_tokens`."""
    for row, slot in enumerate(expanded_idx_mapping.tolist()):
        scores = logits[row]
        if count := int(num_allowed_token_ids[slot]):
            allowed = allowed_token_ids[slot, :count]
            kept = scores[allowed]
            scores.fill_(-torch.inf)
            scores[allowed] = kept
        if count := int(num_logit_bias[slot]):
            scores[logit_bias_token_ids[slot, :count]] += logit_bias[slot, :count]
        if (count := int(num_stop_token_ids[slot])) and pos[row] + 1 < min_lens[slot]:
            scores[stop_token_ids[slot, :count]] = -torch.inf


@replaces(f"{_SAMPLE}.logprob.compute_token_logprobs")
def token_logprobs(logits: Tensor, token_ids: Tensor) -> Tensor:
    return logits.float().log_softmax(-1).gather(1, token_ids.long())


@replaces(f"{_SAMPLE}.logprob._ranks_kernel", ignoring="logits_stride vocab_size BLOCK_SIZE")
def token_ranks(output_ptr: Tensor, logits_ptr: Tensor, token_ids_ptr: Tensor) -> None:
    chosen = logits_ptr.gather(1, token_ids_ptr.long().reshape(-1, 1))
    output_ptr.copy_((logits_ptr >= chosen).sum(-1))


@replaces(f"{_SAMPLE}.prompt_logprob.get_prompt_logprobs_token_ids")
def next_prompt_tokens(
    num_tokens: int,
    query_start_loc: Tensor,
    idx_mapping: Tensor,
    num_computed_tokens: Tensor,
    all_token_ids: Tensor,
) -> Tensor:
    """For each token of the batch, the one after it. The last of a full row has none."""
    token_ids, starts = torch.zeros(num_tokens, dtype=torch.int64), query_start_loc.tolist()
    for row, slot in enumerate(idx_mapping.tolist()):
        first = int(num_computed_tokens[slot]) + 1
        following = all_token_ids[slot, first : first + starts[row + 1] - starts[row]]
        token_ids[starts[row] : starts[row] + len(following)] = following
    return token_ids
