"""Attention over earlier layers' residuals, as Kimi K3 and AliceAI have it."""

import torch
from torch import Tensor

from hybridkv.host.kernels.registry import replaces


@replaces("vllm.models.kimi_k3.nvidia.ops.attn_res.attn_res")
def attend(
    prefix: Tensor,
    delta: Tensor | None,
    blocks: Tensor,
    norm_weight: Tensor,
    qk_weight: Tensor,
    output_norm_weight: Tensor | None,
    num_blocks: int,
    block_write_idx: int,
    eps: float,
    output_norm_eps: float,
) -> Tensor:
    if delta is not None:
        prefix += delta
    if block_write_idx >= 0:
        blocks[:, block_write_idx] = prefix
    width = prefix.shape[-1:]
    sources = torch.cat([blocks[:, :num_blocks], prefix[:, None]], dim=1).float()
    scores = torch.rms_norm(sources, width, norm_weight.float(), eps) @ qk_weight.float()
    mixed = (scores.softmax(1)[:, :, None] * sources).sum(1)
    if output_norm_weight is not None:
        mixed = torch.rms_norm(mixed, width, output_norm_weight.float(), output_norm_eps)
    return mixed.to(prefix.dtype)
