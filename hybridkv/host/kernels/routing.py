"""The choice of experts, where vLLM makes it in C++. Its grouped choice is torch already.

Rows of padding are routed like any other, since their output is never read.
"""

import torch
from torch import Tensor
from torch.nn import functional

from hybridkv.host.kernels.registry import replaces

_OPS = "vllm._custom_ops"
_UNUSED = "token_expert_indices is_padding"


@replaces(f"{_OPS}.topk_softmax", ignoring=_UNUSED, always=True)
def choose_by_softmax(
    topk_weights: Tensor,
    topk_ids: Tensor,
    gating_output: Tensor,
    renormalize: bool,
    e_score_correction_bias: Tensor | None,
) -> None:
    scores = gating_output.float().softmax(-1)
    _choose(topk_ids, scores, e_score_correction_bias)
    _weigh(topk_weights, topk_ids, scores, renormalize, 1.0)


@replaces(f"{_OPS}.topk_sigmoid", ignoring=_UNUSED, always=True)
def choose_by_sigmoid(
    topk_weights: Tensor,
    topk_ids: Tensor,
    gating_output: Tensor,
    renormalize: bool,
    e_score_correction_bias: Tensor | None,
    routed_scaling_factor: float,
) -> None:
    scores = gating_output.float().sigmoid()
    _choose(topk_ids, scores, e_score_correction_bias)
    _weigh(topk_weights, topk_ids, scores, renormalize, routed_scaling_factor)


@replaces(f"{_OPS}.topk_hash_softplus_sqrt", ignoring=_UNUSED, always=True)
def choose_by_softplus_or_token(
    topk_weights: Tensor,
    topk_indices: Tensor,
    gating_output: Tensor,
    renormalize: bool,
    routed_scaling_factor: float,
    e_score_correction_bias: Tensor | None,
    input_tokens: Tensor,
    hash_indices_table: Tensor | None,
) -> None:
    scores = functional.softplus(gating_output.float()).sqrt()
    if hash_indices_table is None:
        _choose(topk_indices, scores, e_score_correction_bias)
    else:
        topk_indices.copy_(hash_indices_table[input_tokens])
    _weigh(topk_weights, topk_indices, scores, renormalize, routed_scaling_factor)


def _choose(experts: Tensor, scores: Tensor, bias: Tensor | None) -> None:
    """The bias moves the choice, and never the weights."""
    experts.copy_(torch.topk(scores if bias is None else scores + bias, experts.shape[1]).indices)


def _weigh(out: Tensor, experts: Tensor, scores: Tensor, renormalize: bool, scale: float) -> None:
    weights = scores.gather(1, experts.long())
    if renormalize:
        weights /= weights.sum(-1, keepdim=True)
    out.copy_(weights * scale)
