"""The gated delta rule, in float32. A state is `[value heads, value size, key size]`.

state = exp(g) * state
state = state + outer(beta * (v - state @ k), k)
out   = state @ q
"""

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import softplus

from hybridkv.host.kernels.registry import replaces
from hybridkv.host.kernels.ssm import per_head

_OPS = "vllm.third_party.flash_linear_attention.ops"
_CHUNK = 64


@replaces(f"{_OPS}.fused_gdn_prefill_post_conv.fused_post_conv_prep")
def split_and_gate(
    conv_output: Tensor,
    a: Tensor,
    b: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    num_k_heads: int,
    head_k_dim: int,
    head_v_dim: int,
    beta_scale: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """q and k of unit length, v, g and beta, from the conv's output and the gates' inputs."""
    q, k, v = _split(conv_output, num_k_heads, head_k_dim, head_v_dim)
    g, beta = gates(a, b, A_log, dt_bias)
    return unit(q).to(v.dtype), unit(k).to(v.dtype), v.contiguous(), g, beta * beta_scale


@replaces(f"{_OPS}.chunk.chunk_gated_delta_rule", ignoring="chunk_indices chunk_offsets")
def delta_scan(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None,
    output_final_state: bool,
    cu_seqlens: Tensor,
) -> tuple[Tensor, Tensor | None]:
    """Prefill. The inputs are `[1, tokens, heads, ...]`. Unlike vLLM's, it takes float32 too."""
    heads, key_size = v.shape[2], k.shape[3]
    out = torch.empty_like(v)
    states = torch.zeros(len(cu_seqlens) - 1, *v.shape[2:], key_size)
    if initial_state is not None:
        states.copy_(initial_state)
    inputs = [per_head(q[0], heads) * key_size**-0.5, per_head(k[0], heads), v[0], g[0], beta[0]]
    for state, (start, stop) in zip(states, pairwise(cu_seqlens.tolist()), strict=True):
        for first in range(start, stop, _CHUNK):
            span = slice(first, min(first + _CHUNK, stop))
            chunk = (tensor[span].transpose(0, 1).float().contiguous() for tensor in inputs)
            out[0, span] = _scan_chunk(state, *chunk).transpose(0, 1)
    return out, states if output_final_state else None


def _scan_chunk(state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
    """Advance `state` in place over `[heads, tokens, ...]` inputs, and return the outputs."""
    log_decay, beta = g.cumsum(1), beta[..., None]
    # decay[head, i, j] is how much of token j's write is left at token i.
    decay = (log_decay[:, :, None] - log_decay[:, None, :]).clamp(max=0).exp()
    from_start = log_decay.exp()[..., None]
    # Each write corrects for the writes before it, which is a triangular system.
    writes = torch.linalg.solve_triangular(
        beta * decay * (k @ k.mT),
        beta * (v - from_start * (k @ state.mT)),
        upper=False,
        unitriangular=True,
    )
    out = (q @ k.mT * decay).tril() @ writes + from_start * (q @ state.mT)
    state.mul_(from_start[:, -1:]).add_((writes * decay[:, -1, :, None]).mT @ k)
    return out


@replaces(
    f"{_OPS}.fused_recurrent.fused_recurrent_gated_delta_rule_packed_decode",
    assuming={"use_qk_l2norm_in_kernel": True},
)
def delta_step(
    mixed_qkv: Tensor,
    a: Tensor,
    b: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    scale: float,
    initial_state: Tensor,
    out: Tensor,
    ssm_state_indices: Tensor,
) -> tuple[Tensor, Tensor]:
    """Decode one token each. A sequence in the null block gives zeros and stores nothing."""
    heads, value_size, key_size = initial_state.shape[1:]
    key_heads = (mixed_qkv.shape[1] - heads * value_size) // (2 * key_size)
    rows = (ssm_state_indices > 0).nonzero()[:, 0]
    blocks = ssm_state_indices[rows]
    q, k, v = _split(mixed_qkv[rows], key_heads, key_size, value_size)
    states = initial_state[blocks].float()
    mixed = advance(states, unit(q) * scale, unit(k), v, *gates(a[rows], b[rows], A_log, dt_bias))
    out.zero_()[rows, 0] = mixed.to(out.dtype)
    initial_state[blocks] = states.to(initial_state.dtype)
    return out, initial_state


@replaces(
    f"{_OPS}.fused_sigmoid_gating.fused_sigmoid_gating_delta_rule_update",
    assuming={"use_qk_l2norm_in_kernel": True},
)
def delta_steps(
    A_log: Tensor,
    a: Tensor,
    b: Tensor,
    dt_bias: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    initial_state: Tensor,
    cu_seqlens: Tensor,
    ssm_state_indices: Tensor,
    num_accepted_tokens: Tensor | None,
    beta_scale: float,
) -> tuple[Tensor, Tensor]:
    g, beta = gates(a, b, A_log, dt_bias)
    inputs = [unit(q[0]) * k.shape[-1] ** -0.5, unit(k[0]), v[0], g, beta * beta_scale]
    out = run_steps(initial_state, inputs, cu_seqlens, ssm_state_indices, num_accepted_tokens)
    return out[None], initial_state


def run_steps(
    cache: Tensor, inputs: list[Tensor], bounds: Tensor, blocks: Tensor, accepted: Tensor | None
) -> Tensor:
    """Decode with drafts: start from column `accepted - 1`, and leave token t's state in column t.

    `inputs` are q, k, v, g and beta, by token. A sequence that starts from the null block is
    skipped.
    """
    starts, lengths = bounds[:-1], bounds.diff()
    table = blocks.reshape(len(blocks), -1)[: len(starts)]
    sources = table[:, 0]
    if accepted is not None:
        columns = (accepted[: len(starts)].long() - 1).clamp(min=0)
        sources = table.gather(1, columns[:, None])[:, 0]
    lengths = lengths * (sources > 0)
    out = torch.zeros_like(inputs[2])
    rows, states = torch.arange(len(starts)), cache[sources].float()
    for step in range(int(lengths.max())):
        going = lengths[rows] > step
        rows, states = rows[going], states[going]
        tokens = starts[rows] + step
        out[tokens] = advance(states, *(tensor[tokens] for tensor in inputs)).to(out.dtype)
        targets = table[rows, step]
        cache[targets[targets > 0]] = states[targets > 0].to(cache.dtype)
    return out


def advance(states: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
    """Advance `states` in place by one token each, and return the outputs."""
    q, k = (per_head(vectors, states.shape[1])[:, :, None] for vectors in (q, k))
    # A head has one decay, or one for each lane of its key.
    states *= torch.atleast_3d(g).exp()[:, :, None]
    states += ((v - (states * k).sum(-1)) * beta[..., None])[..., None] * k
    return (states * q).sum(-1)


def _split(
    packed: Tensor, key_heads: int, key_size: int, value_size: int
) -> tuple[Tensor, Tensor, Tensor]:
    keys = key_heads * key_size
    q, k = packed[:, : 2 * keys].unflatten(1, (2, key_heads, key_size)).unbind(1)
    return q, k, packed[:, 2 * keys :].unflatten(1, (-1, value_size))


def gates(a: Tensor, b: Tensor, A_log: Tensor, dt_bias: Tensor) -> tuple[Tensor, Tensor]:
    return -A_log.float().exp() * softplus(a.float() + dt_bias.float()), b.float().sigmoid()


def unit(vectors: Tensor) -> Tensor:
    vectors = vectors.float()
    return vectors * (vectors.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
