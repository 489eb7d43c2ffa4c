"""Bailing's linear attention and its norms. A state is `[heads, key size, value size]`.

state = exp(-slope) * state + outer(k, v)
out   = q @ state
"""

from itertools import pairwise

import torch
from torch import Tensor

from hybridkv.host.kernels.registry import replaces

_LAYERS = "vllm.model_executor.layers"
_BAILING = f"{_LAYERS}.mamba.linear.bailing_linear_attn"
_CHUNK = 64
# Unlike the other recurrent kernels, these take the null block for a block like any other.
_PADDING = -1


@replaces(f"{_BAILING}.jit_linear_forward_prefix", ignoring="block_size layer_idx")
def scan(q: Tensor, k: Tensor, v: Tensor, kv_caches: Tensor, slope_rate: Tensor) -> Tensor:
    """Prefill one sequence, from `[heads, tokens, size]` to `[tokens, heads * size]`."""
    state, slopes, outputs = kv_caches.float(), slope_rate.float().view(-1, 1, 1), []
    for queries, keys, values in zip(*(x.float().split(_CHUNK, 1) for x in (q, k, v)), strict=True):
        ages = torch.arange(queries.shape[1])[:, None]
        # decay[head, i, j] is how much of token j's write is left at token i.
        decay = (-slopes * (ages - ages.T).clamp(min=0)).exp()
        from_start = (-slopes * (ages + 1)).exp()
        outputs.append((queries @ keys.mT * decay).tril() @ values + from_start * (queries @ state))
        state = state * from_start[:, -1:] + (keys * decay[:, -1, :, None]).mT @ values
    kv_caches.copy_(state)
    return torch.cat(outputs, dim=1).transpose(0, 1).flatten(1).to(q.dtype)


@replaces(f"{_LAYERS}.lightning_attn.linear_decode_forward_triton", ignoring="BLOCK_SIZE")
def step(
    q: Tensor, k: Tensor, v: Tensor, kv_caches: Tensor, slope_rate: Tensor, slot_idx: Tensor
) -> Tensor:
    """Decode one token each, from `[sequences, heads, 1, size]`."""
    rows = (slot_idx != _PADDING).nonzero()[:, 0]
    out, blocks = torch.zeros_like(q[:, :, 0]), slot_idx[rows]
    vectors = (tensor[rows, :, 0] for tensor in (q, k, v))
    out[rows] = _advance(kv_caches, blocks, blocks, slope_rate, *vectors)
    return out.flatten(1)


@replaces(
    f"{_BAILING}.bailing_linear_attention_decode_spec",
    ignoring="block_size",
    assuming={"q_start": 0, "slot_start": 0},
)
def steps(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    kv_cache: Tensor,
    slope_rate: Tensor,
    state_indices_tensor: Tensor,
    query_start_loc: Tensor,
    num_accepted_tokens: Tensor,
    q_end: int | None,
    slot_end: int | None,
) -> Tensor:
    """Decode with drafts. The columns of the table are used as in `delta_net.run_steps`."""
    out = torch.zeros_like(q[:q_end])
    tables, spans = state_indices_tensor[:slot_end].tolist(), pairwise(query_start_loc.tolist())
    for blocks, (start, stop), count in zip(
        tables, spans, num_accepted_tokens.tolist(), strict=False
    ):
        sources = [blocks[min(max(count, 1), len(blocks)) - 1], *blocks]
        for token, source, target in zip(range(start, stop), sources, blocks, strict=False):
            if _PADDING not in (source, target):
                vectors = q[token], k[token], v[token]
                out[token] = _advance(kv_cache, source, target, slope_rate, *vectors)
    return out.flatten(1)


def _advance(
    cache: Tensor,
    sources: Tensor | int,
    targets: Tensor | int,
    slopes: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
) -> Tensor:
    states = (-slopes.view(-1, 1, 1)).exp() * cache[sources] + k[..., None] * v[..., None, :]
    cache[targets] = states.to(cache.dtype)
    return (q[..., None] * states).sum(-2).to(q.dtype)


@replaces(
    "vllm.third_party.flash_linear_attention.ops.layernorm_guard._layer_norm_fn_impl",
    assuming={"is_rms_norm": True},
    only={"activation": ("swish", "silu", "sigmoid")},
)
def gated_norm(
    x: Tensor,
    weight: Tensor,
    z: Tensor | None,
    eps: float,
    group_size: int | None,
    norm_before_gate: bool,
    activation: str,
) -> Tensor:
    gate = torch.ones(())
    if z is not None:
        gate = z.float().sigmoid() * (1 if activation == "sigmoid" else z.float())
    groups = (x.float() * (1 if norm_before_gate else gate)).unflatten(
        -1, (-1, group_size or x.shape[-1])
    )
    normed = (groups * (groups.square().mean(-1, keepdim=True) + eps).rsqrt()).flatten(-2)
    return (normed * weight.flatten() * (gate if norm_before_gate else 1)).to(x.dtype)
