"""Nemotron 4's experts, which have a method of their own and so bypass `experts.py`."""

import torch
from torch import Tensor

from hybridkv.host.kernels.registry import declines, replaces

_MOE = "vllm.models.nemotron_shortcut.nvidia.moe"

# The router then takes its top k in torch.
declines(f"{_MOE}.fused_topk.fused_topk_supported", False)


@replaces(f"{_MOE}.kernels.routed_experts", always=True)
def clamped_experts(
    x: Tensor,
    up: Tensor,
    down: Tensor,
    ids: Tensor,
    weights: Tensor,
    begin: int,
    clamp: float | None,
) -> Tensor:
    """The float32 sum over this rank's experts, of which the first is number `begin`."""
    out = torch.zeros(x.shape, dtype=torch.float32)
    for expert, (first, second) in enumerate(zip(up, down, strict=True), begin):
        tokens, choices = (ids == expert).nonzero().unbind(1)
        hidden = x[tokens].float() @ first.float().T
        if clamp is not None:
            hidden = (hidden / clamp).tanh() * clamp
        hidden = hidden.relu().square() * weights[tokens, choices, None]
        out.index_add_(0, tokens, hidden @ second.float().T)
    return out
