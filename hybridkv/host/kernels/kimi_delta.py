"""Kimi's delta attention: the rule of `delta_net`, with a decay for each lane of the key.

vLLM has three copies of these kernels, for Kimi, GLM and Bailing. Each takes its gates its own way.
"""

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import softplus

from hybridkv.host.kernels.delta_net import run_steps, unit
from hybridkv.host.kernels.registry import replaces

_KIMI = "vllm.models.kimi_k3.nvidia.ops.third_party.kda"
_GLM = "vllm.models.glm5next.nvidia.ops.third_party.kda.kernels"
_BAILING = "vllm.third_party.flash_linear_attention.ops.kda"
_UNIT_KEYS = {"use_qk_l2norm_in_kernel": True}
_PREFILL = {**_UNIT_KEYS, "output_final_state": True}
# A chunk's decays take its length squared, for each lane.
_CHUNK = 16


@replaces(f"{_BAILING}.fused_kda_gate")
def log_decay(
    g: Tensor, A: Tensor, head_k_dim: int, g_bias: Tensor | None, lower_bound: float | None
) -> Tensor:
    """From `[..., heads * lanes]` to `[..., heads, lanes]`."""
    raw = g.float() if g_bias is None else g.float() + g_bias.flatten()
    raw, rates = raw.unflatten(-1, (-1, head_k_dim)), A.float().exp().view(-1, 1)
    return -rates * softplus(raw) if lower_bound is None else lower_bound * (rates * raw).sigmoid()


def _gate(raw: Tensor, A_log: Tensor, bias: Tensor | None, lower_bound: float | None) -> Tensor:
    return log_decay(raw.flatten(-2), A_log, raw.shape[-1], bias, lower_bound)


# The gate has been applied already, and vLLM drops the arguments that describe it.
@replaces(f"{_BAILING}.chunk_kda", ignoring="safe_gate lower_bound", assuming=_PREFILL)
def scan(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor,
    cu_seqlens: Tensor,
    checkpoint_state: Tensor | None,
    checkpoint_offsets: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Prefill. The inputs are `[1, tokens, heads, ...]`."""
    out, states = torch.empty_like(v), initial_state.to(torch.float32, copy=True)
    inputs = [unit(q[0]) * k.shape[-1] ** -0.5, unit(k[0]), v[0], g[0], beta[0]]
    for row, (start, stop) in enumerate(pairwise(cu_seqlens.tolist())):
        kept = start + (0 if checkpoint_offsets is None else int(checkpoint_offsets[row]))
        for first, last in pairwise(sorted({*range(start, stop, _CHUNK), kept, stop})):
            chunk = (tensor[first:last].transpose(0, 1).float() for tensor in inputs)
            out[0, first:last] = _scan_chunk(states[row], *chunk).transpose(0, 1)
            if last == kept and checkpoint_state is not None:
                checkpoint_state[row] = states[row]
    return out, states


def _scan_chunk(state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
    """Advance `state` in place over `[heads, tokens, ...]` inputs, and return the outputs."""
    total, beta = g.cumsum(1), beta[..., None]
    # faded[head, i, j] is what is left of token j's key at token i.
    faded = (total[:, :, None] - total[:, None]).clamp(max=0).exp() * k[:, None]
    by_key, by_query = (faded @ torch.stack([k, q], dim=-1)).unbind(-1)
    from_start = total.exp()
    writes = torch.linalg.solve_triangular(
        beta * by_key, beta * (v - (k * from_start) @ state.mT), upper=False, unitriangular=True
    )
    out = by_query.tril() @ writes + (q * from_start) @ state.mT
    state.mul_(from_start[:, -1:]).add_(writes.mT @ faded[:, -1])
    return out


@replaces(f"{_BAILING}.fused_recurrent_kda_fwd", assuming=_UNIT_KEYS)
def steps(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float,
    initial_state: Tensor,
    cu_seqlens: Tensor,
    ssm_state_indices: Tensor,
    num_accepted_tokens: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Decode, with or without drafts."""
    inputs = [unit(q[0]) * scale, unit(k[0]), v[0], g[0], beta[0]]
    out = run_steps(initial_state, inputs, cu_seqlens, ssm_state_indices, num_accepted_tokens)
    return out[None], initial_state


@replaces(f"{_KIMI}.chunk.chunk_kda_with_fused_gate", assuming=_PREFILL)
def kimi_scan(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    raw_g: Tensor,
    raw_beta: Tensor,
    A_log: Tensor,
    g_bias: Tensor | None,
    lower_bound: float | None,
    initial_state: Tensor,
    cu_seqlens: Tensor,
    out: Tensor | None,
    checkpoint_state: Tensor | None,
    checkpoint_offsets: Tensor | None,
) -> tuple[Tensor, Tensor]:
    gates = _gate(raw_g, A_log, g_bias, lower_bound), raw_beta.float().sigmoid()
    mixed, states = scan(
        q, k, v, *gates, initial_state, cu_seqlens, checkpoint_state, checkpoint_offsets
    )
    return _into(out, mixed), states


@replaces(f"{_KIMI}.fused_recurrent.fused_recurrent_kda", ignoring="fuse_gate")
def kimi_steps(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    raw_g: Tensor,
    raw_beta: Tensor,
    A_log: Tensor,
    dt_bias: Tensor | None,
    lower_bound: float | None,
    initial_state: Tensor,
    cu_seqlens: Tensor,
    ssm_state_indices: Tensor,
    num_accepted_tokens: Tensor | None,
    out: Tensor | None,
) -> tuple[Tensor, Tensor]:
    gate, beta = _gate(raw_g, A_log, dt_bias, lower_bound), raw_beta.float().sigmoid()
    where = initial_state, cu_seqlens, ssm_state_indices, num_accepted_tokens
    mixed, _ = steps(q, k, v, gate, beta, k.shape[-1] ** -0.5, *where)
    return _into(out, mixed), initial_state


@replaces(f"{_KIMI}.fused_recurrent.fused_recurrent_kda_packed_decode")
def kimi_step(
    mixed_qkv: Tensor,
    raw_g: Tensor,
    raw_beta: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    lower_bound: float | None,
    initial_state: Tensor,
    state_indices: Tensor,
    out: Tensor | None,
) -> tuple[Tensor, Tensor]:
    heads, values, keys = initial_state.shape[1:]
    packed = mixed_qkv[None].split([heads * keys, heads * keys, heads * values], dim=2)
    q, k, v = (part.unflatten(2, (heads, -1)) for part in packed)
    where = initial_state, torch.arange(len(mixed_qkv) + 1), state_indices, None
    return kimi_steps(q, k, v, raw_g, raw_beta, A_log, dt_bias, lower_bound, *where, out)


@replaces(f"{_GLM}.chunk_kda_with_fused_gate", assuming=_PREFILL)
def glm_scan(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    raw_g: Tensor,
    beta: Tensor,
    A_log: Tensor,
    g_bias: Tensor | None,
    safe_gate: bool,
    lower_bound: float,
    initial_state: Tensor,
    cu_seqlens: Tensor,
    checkpoint_state: Tensor | None,
    checkpoint_offsets: Tensor | None,
) -> tuple[Tensor, Tensor]:
    g = _gate(raw_g, A_log, g_bias, lower_bound if safe_gate else None)
    return scan(q, k, v, g, beta, initial_state, cu_seqlens, checkpoint_state, checkpoint_offsets)


@replaces(f"{_GLM}.fused_recurrent_kda", assuming={"sigmoid_beta": True, "compute_gate": True})
def glm_steps(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    a_log: Tensor,
    g_bias: Tensor | None,
    lower_bound: float | None,
    initial_state: Tensor,
    cu_seqlens: Tensor,
    ssm_state_indices: Tensor,
    num_accepted_tokens: Tensor | None,
    out: Tensor | None,
) -> tuple[Tensor, Tensor]:
    where = initial_state, cu_seqlens, ssm_state_indices, num_accepted_tokens
    return kimi_steps(q, k, v, g, beta, a_log, g_bias, lower_bound, *where, out)


def _into(out: Tensor | None, values: Tensor) -> Tensor:
    return values if out is None else out.copy_(values)
