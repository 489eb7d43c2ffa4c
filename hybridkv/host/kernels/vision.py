"""Qwen's vision tower. The interpreter would take seconds for each image."""

import sys

import torch
from torch import Tensor

from hybridkv.host.kernels.registry import replaces

_MODEL = "vllm.model_executor.models.qwen3_vl"


@replaces(f"{_MODEL}.triton_pos_embed_interpolate")
def patch_positions(
    embed_weight: Tensor,
    t: int,
    h: int,
    w: int,
    num_grid_per_side: int,
    m_size: int,
    dtype: torch.dtype,
) -> Tensor:
    """vLLM has a version in torch, which it takes only where Triton is absent."""
    interpolate = sys.modules[_MODEL].pos_embed_interpolate_native
    embeddings: Tensor = interpolate(embed_weight, t, h, w, num_grid_per_side, m_size, dtype)
    return embeddings
