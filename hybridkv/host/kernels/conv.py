"""Causal convolution. A state is `[blocks, channels, taps]` with any strides, oldest tap first."""

from collections import defaultdict
from itertools import pairwise

import torch
from torch import Tensor

from hybridkv.host.kernels.registry import replaces

_MODULE = "vllm.model_executor.layers.mamba.ops.causal_conv1d"


@replaces(f"{_MODULE}.causal_conv1d_fn", ignoring="metadata pad_slot_id validate_data")
def conv_prefill(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    conv_states: Tensor,
    query_start_loc: Tensor,
    cache_indices: Tensor,
    has_initial_state: Tensor,
    activation: str | bool | None,
    null_block_id: int | None,
) -> Tensor:
    """Convolve `x`, `[channels, tokens]`, and leave each sequence's last inputs in its block."""
    taps = weight.shape[1] - 1
    inputs = x.T.to(conv_states.dtype)
    out = torch.zeros(inputs.shape, dtype=inputs.dtype)
    spans = pairwise(query_start_loc.tolist())
    sequences = zip(spans, cache_indices.tolist(), has_initial_state.tolist(), strict=False)
    for (start, stop), block, resumes in sequences:
        if block == null_block_id or start == stop:
            continue
        state = conv_states[block, :, :taps].T
        history = torch.cat([state if resumes else torch.zeros_like(state), inputs[start:stop]])
        out[start:stop] = _convolve(history, weight, bias, activation)
        state.copy_(history[-taps:])
    return out.T.to(x.dtype)


@replaces(f"{_MODULE}.causal_conv1d_update", ignoring="validate_data")
def conv_step(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | bool | None,
    conv_state_indices: Tensor,
    num_accepted_tokens: Tensor | None,
    query_start_loc: Tensor | None,
    max_query_len: int,
    null_block_id: int | None,
    out: Tensor | None,
) -> Tensor:
    """Advance each sequence by its tokens, overwriting `out` or else `x`, as vLLM does.

    `x` is `[tokens, channels]`, or `[sequences, channels, tokens]`. Under speculation the history
    starts at tap `accepted - 1`, and every draft's input is kept, as any may be the last accepted.
    """
    taps = weight.shape[1] - 1
    stored = x.to(conv_state.dtype, copy=out is not None)
    flat = stored.transpose(1, 2).flatten(0, 1) if x.dim() == 3 else stored
    if query_start_loc is None:
        max_query_len = x.shape[2] if x.dim() == 3 else 1
        bounds = list(range(0, len(flat) + 1, max_query_len))
    else:
        bounds = query_start_loc.tolist()
    blocks = conv_state_indices.reshape(len(conv_state_indices), -1)[:, 0].tolist()
    accepted = [1] * len(blocks) if num_accepted_tokens is None else num_accepted_tokens.tolist()

    alike = defaultdict(list)
    for (start, stop), block, count in zip(pairwise(bounds), blocks, accepted, strict=False):
        if block != null_block_id and start < stop:
            alike[stop - start, count - 1].append((block, start))
    for (length, offset), members in alike.items():
        rows, starts = torch.tensor(members).unbind(1)
        tokens = starts[:, None] + torch.arange(length)
        history = torch.cat([conv_state[rows, :, offset : offset + taps].mT, flat[tokens]], dim=1)
        flat[tokens] = _convolve(history, weight, bias, activation).to(flat.dtype)
        kept = history[:, -taps:] if num_accepted_tokens is None else history[:, 1:]
        conv_state[rows, :, : kept.shape[1]] = kept.mT
    if x.dim() == 3:
        stored.copy_(flat.unflatten(0, (len(x), -1)).mT)
    return stored.to(x.dtype) if out is None else out.copy_(stored)


def _convolve(
    history: Tensor, weight: Tensor, bias: Tensor | None, activation: str | bool | None
) -> Tensor:
    """`history` is `[..., taps + tokens, channels]`; the result is float32, a row per token."""
    tokens = history.shape[-2] - weight.shape[1] + 1
    history = history.float()
    total = torch.zeros(()) if bias is None else bias.float()
    for tap, factor in enumerate(weight.T.float().contiguous()):
        total = total + history[..., tap : tap + tokens, :] * factor
    return torch.nn.functional.silu(total) if activation in (True, "silu", "swish") else total
