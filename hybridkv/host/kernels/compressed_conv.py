"""Zaya's compressed convolutional attention, up to its q, k and v, and Zaya's norm.

A state is two rings, `[blocks, rows, channels]`, in which position p has row `p % rows`. One holds
the raw q and k of the last two tokens, and the other the half of v that the next token takes.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from hybridkv.host.kernels.registry import replaces

_PACKAGE = "vllm.models.zaya.nvidia"


@replaces(
    f"{_PACKAGE}.cca_ops.cca_qkv", ignoring="num_tokens num_accepted_tokens decode_rows commit"
)
def mix(
    proj: Tensor,
    out: Tensor,
    positions: Tensor,
    cos_sin_cache: Tensor,
    depthwise_weight: Tensor,
    depthwise_bias: Tensor,
    grouped_weight: Tensor,
    grouped_bias: Tensor,
    k_temperature: Tensor,
    delayed_init: Tensor,
    num_q_heads: int,
    num_kv_heads: int,
    head_dim: int,
    rotary_dim: int,
    conv_state: Tensor | None,
    delayed_state: Tensor | None,
    num_decodes: int,
    num_decode_tokens: int | None,
    state_indices_d: Tensor | None,
    query_start_loc_d: Tensor | None,
    state_indices_p: Tensor | None,
    has_initial_state_p: Tensor | None,
    query_start_loc_p: Tensor | None,
) -> bool:
    """Returns False, which leaves it to `store` to advance every state."""
    heads = num_q_heads + num_kv_heads
    width, half = heads * head_dim, num_kv_heads * head_dim // 2
    sequences, resumes = [(0, 0, len(proj))], [False]
    if conv_state is not None:
        decodes = num_decodes, num_decode_tokens, state_indices_d, query_start_loc_d
        sequences = list(_sequences(*decodes, state_indices_p, query_start_loc_p))
        resumes = [True] * num_decodes
        resumes += [] if has_initial_state_p is None else has_initial_state_p.tolist()
    for (block, start, stop), has_history in zip(sequences, resumes, strict=False):
        raw, current, delayed = proj[start:stop].float().split([width, half, half], dim=1)
        history, earlier = torch.zeros(2, width), delayed_init.to(proj.dtype)[None]
        if has_history and conv_state is not None and delayed_state is not None and start < stop:
            before = positions[start] + torch.arange(-2, 0)
            history = conv_state[block, before % conv_state.shape[1]]
            earlier = delayed_state[block, before[1:] % delayed_state.shape[1]]
        inputs = torch.cat([history.float(), raw])
        taps = inputs[:-1] * depthwise_weight[:, 0] + inputs[1:] * depthwise_weight[:, 1]
        taps = (taps + depthwise_bias).to(proj.dtype).float().view(-1, heads, head_dim)
        pairs = torch.stack([taps[:-1], taps[1:]], dim=2)
        mixed = torch.einsum("thpi,hpio->tho", pairs, grouped_weight.float())
        mixed += grouped_bias.view(heads, head_dim) + _residual(raw, num_kv_heads, head_dim)
        mixed = normalize(mixed, dim=2) * head_dim**0.5
        mixed[:, num_q_heads:] *= k_temperature.view(-1, 1)
        cos, sin = cos_sin_cache[positions[start:stop], None, :rotary_dim].float().chunk(2, dim=2)
        low, high = mixed[..., :rotary_dim].chunk(2, dim=2)
        mixed[..., :rotary_dim] = torch.cat([low * cos - high * sin, high * cos + low * sin], dim=2)
        shifted = torch.cat([earlier.float(), delayed])[:-1]
        out[start:stop] = torch.cat([mixed.flatten(1), current, shifted], dim=1)
    return False


def _residual(raw: Tensor, kv_heads: int, lanes: int) -> Tensor:
    """A query is averaged with its key, and a key with the mean of its queries."""
    heads = raw.unflatten(1, (-1, lanes))
    q, k = heads[:, :-kv_heads].unflatten(1, (kv_heads, -1)), heads[:, -kv_heads:]
    return torch.cat([(q + k[:, :, None]).flatten(1, 2), q.mean(2) + k], dim=1) / 2


@replaces(f"{_PACKAGE}.cca_ops.cca_update_state", ignoring="has_initial_state_p")
def store(
    proj: Tensor,
    positions: Tensor,
    conv_state: Tensor,
    delayed_state: Tensor,
    num_qk_channels: int,
    delayed_offset: int,
    decodes_committed: bool,
    num_decodes: int,
    num_decode_tokens: int,
    state_indices_d: Tensor | None,
    query_start_loc_d: Tensor | None,
    state_indices_p: Tensor | None,
    query_start_loc_p: Tensor | None,
    checkpoint: Any,
) -> None:
    """Any draft may be the last one accepted, so a decode row keeps all of its tokens."""

    def keep(block: int, start: int, first: int, stop: int) -> None:
        for token in range(max(min(first, stop - 2), start), stop):
            position = int(positions[token])
            conv_state[block, position % conv_state.shape[1]] = proj[token, :num_qk_channels]
            if token >= first:
                row = position % delayed_state.shape[1]
                delayed_state[block, row] = proj[token, delayed_offset:]

    decodes = num_decodes, num_decode_tokens, state_indices_d, query_start_loc_d
    sequences = list(_sequences(*decodes, state_indices_p, query_start_loc_p))
    for block, start, stop in [] if decodes_committed else sequences[:num_decodes]:
        keep(block, start, start, stop)
    for row, (block, start, stop) in enumerate(sequences[num_decodes:]):
        keep(block, start, stop - 1, stop)
        if checkpoint is not None and (offset := int(checkpoint.checkpoint_offsets[row])):
            keep(int(checkpoint.state_indices[row]), start, start + offset - 1, start + offset)


def _sequences(
    decodes: int,
    decode_tokens: int | None,
    decode_blocks: Tensor | None,
    decode_bounds: Tensor | None,
    prefill_blocks: Tensor | None,
    prefill_bounds: Tensor | None,
) -> Iterator[tuple[int, int, int]]:
    """Each sequence's block, first token and end. Padding goes to the null block."""
    if decode_blocks is not None:
        bounds = range(decodes + 1) if decode_bounds is None else decode_bounds.tolist()
        for block, span in zip(decode_blocks[:decodes].tolist(), pairwise(bounds), strict=False):
            yield max(block, 0), *span
    if prefill_blocks is not None and prefill_bounds is not None:
        spans = pairwise((prefill_bounds + (decode_tokens or decodes)).tolist())
        for block, span in zip(prefill_blocks.tolist(), spans, strict=False):
            yield max(block, 0), *span


@replaces(f"{_PACKAGE}.norm._scaled_residual_rms_norm")
def add_and_norm(
    hidden_states: Tensor, residual: Tensor, params: list[Tensor], eps: float
) -> tuple[Tensor, Tensor]:
    bias, scale, residual_bias, residual_scale, weight = params
    branch = hidden_states[:, : residual.shape[1]].float()
    total = (branch + bias) * scale + (residual + residual_bias) * residual_scale
    normed = torch.rms_norm(total.to(weight.dtype).float(), weight.shape, eps=eps)
    out = normed.to(weight.dtype).float() * weight
    return out.to(hidden_states.dtype), total.to(residual.dtype)
