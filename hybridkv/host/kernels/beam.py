"""Beam's norms. The interpreter would take minutes for each prompt, a row at a time."""

import torch
from torch import Tensor

from hybridkv.host.kernels.registry import replaces

_PACKAGE = "vllm.models.beam.nvidia"


@replaces(f"{_PACKAGE}.layernorm.beam_rms_norm")
def norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return torch.rms_norm(x.float(), x.shape[-1:], weight.float(), eps).to(x.dtype)


@replaces(f"{_PACKAGE}.layernorm.beam_norm_residual_norm", ignoring="launch_pdl")
def between_branches(
    x: Tensor,
    residual: Tensor,
    post_weight: Tensor,
    post_eps: float,
    next_weight: Tensor | None,
    next_eps: float | None,
    scales: tuple[float, float],
) -> tuple[Tensor, Tensor | None]:
    hidden = norm(x, post_weight, post_eps) * scales[0] + residual.to(x.dtype) * scales[1]
    return hidden, None if next_weight is None else norm(hidden, next_weight, next_eps or 0)


@replaces(f"{_PACKAGE}.attention_ops.beam_output_gate", ignoring="num_heads")
def gated(attn_output: Tensor, gate: Tensor, gate_bias: Tensor, head_dim: int) -> Tensor:
    shifted = (gate.float() + gate_bias.float().repeat_interleave(head_dim)).to(gate.dtype)
    return attn_output * shifted.sigmoid()


@replaces(f"{_PACKAGE}.attention_ops.beam_qk_norm_rope", assuming={"is_neox_style": True})
def queries_and_keys(
    q: Tensor,
    k: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    eps: float,
    positions: Tensor,
    cos_sin_cache: Tensor | None,
    head_dim: int,
    rotary_dim: int,
    ssmax: bool,
    value: Tensor | None,
    kv_cache: Tensor | None,
    slot_mapping: Tensor | None,
) -> tuple[Tensor, Tensor]:
    queries, keys = (
        norm(x.unflatten(1, (-1, head_dim)), weight, eps).float()
        for x, weight in ((q, q_weight), (k, k_weight))
    )
    if rotary_dim and cos_sin_cache is not None:
        cos, sin = cos_sin_cache[positions, None].float().chunk(2, dim=2)
        for heads in (queries, keys):
            low, high = heads[..., :rotary_dim].chunk(2, dim=2)
            heads[..., :rotary_dim] = torch.cat([low * cos - high * sin, high * cos + low * sin], 2)
    elif ssmax:
        # Without rotation, attention is sharpened as the context grows.
        queries *= (1 + (positions[:, None, None] + 1) / 2048) ** 0.1
    if kv_cache is not None and value is not None and slot_mapping is not None:
        rows = (slot_mapping[: len(k)] >= 0).nonzero()[:, 0]
        slots, page = slot_mapping[rows], kv_cache.shape[2]
        entries = torch.cat([keys.to(k.dtype), value.unflatten(1, (-1, head_dim))], dim=2)
        kv_cache[slots // page, :, slots % page] = entries[rows]
    return queries.flatten(1).to(q.dtype), keys.flatten(1).to(k.dtype)


@replaces(f"{_PACKAGE}.activation.beam_silu_mul")
def activated(x: Tensor) -> Tensor:
    gate, up = x.float().chunk(2, dim=-1)
    return (torch.nn.functional.silu(gate) * up).to(x.dtype)
