"""The Mamba2 recurrence, in float32. A state is `[heads, head size, state size]`.

state = exp(dt * A) * state + dt * outer(x, B)
out   = state @ C + D * x
"""

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import softplus

from hybridkv.host.kernels.registry import replaces

_OPS = "vllm.model_executor.layers.mamba.ops"


@replaces(
    f"{_OPS}.ssd_combined.mamba_chunk_scan_combined_varlen",
    # The chunk bounds and each sequence's last chunk make these arguments redundant.
    ignoring="chunk_size cu_seqlens seq_idx",
)
def ssm_scan(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    cu_chunk_seqlens: Tensor,
    last_chunk_indices: Tensor,
    out: Tensor,
    D: Tensor | None,
    dt_bias: Tensor | None,
    initial_states: Tensor | None,
    dt_softplus: bool,
    dt_limit: tuple[float, float],
    return_intermediate_states: bool,
    state_dtype: torch.dtype | None,
    final_states_out: Tensor | None,
    final_state_indices: Tensor | None,
) -> Tensor | None:
    """Prefill, in the chunks that vLLM chose.

    Returns the state after every chunk, or after every sequence, unless `final_states_out` is
    given to receive the latter.
    """
    heads, head_size = x.shape[1:]
    bounds = cu_chunk_seqlens.tolist()
    states = torch.empty(len(bounds) - 1, heads, head_size, B.shape[-1])
    skip = 0 if D is None else D.float().view(heads, -1)
    for sequence, (before, last) in enumerate(pairwise([-1, *last_chunk_indices.tolist()])):
        state = torch.zeros(states.shape[1:])
        if initial_states is not None:
            state = initial_states[sequence].float()
        for chunk in range(before + 1, last + 1):
            span = slice(bounds[chunk], bounds[chunk + 1])
            steps = _step_sizes(dt[span], dt_bias, dt_softplus).clamp(*dt_limit)
            inputs = x[span].float()
            mixed, state = _scan_chunk(state, inputs, steps, A.float(), B[span], C[span])
            out[span] = mixed + skip * inputs
            states[chunk] = state
    if final_states_out is not None:
        finals = states[last_chunk_indices]
        final_states_out[final_state_indices] = finals.to(final_states_out.dtype)
        return None
    states = states.to(state_dtype or C.dtype)
    return states if return_intermediate_states else states[last_chunk_indices]


def _scan_chunk(
    state: Tensor, x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor
) -> tuple[Tensor, Tensor]:
    """The recurrence unrolled into matrix products. Returns the outputs and the last state."""
    B, C = (per_head(groups, len(A)).transpose(0, 1) for groups in (B, C))
    scaled = (x * dt[..., None]).transpose(0, 1)
    log_decay = (dt * A).T.cumsum(1)
    # decay[head, i, j] is how much of token j's input is left at token i.
    decay = (log_decay[:, :, None] - log_decay[:, None, :]).clamp(max=0).exp()
    from_start = log_decay.exp()[..., None]
    out = (C @ B.mT * decay).tril() @ scaled + from_start * (C @ state.mT)
    state = from_start[:, -1:] * state + (scaled * decay[:, -1, :, None]).mT @ B
    return out.transpose(0, 1), state


@replaces(f"{_OPS}.mamba_ssm.selective_state_update", ignoring="is_blackwell cache_philox_rounds")
def ssm_step(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor,
    dt_bias: Tensor,
    dt_softplus: bool,
    state_batch_indices: Tensor,
    dst_state_batch_indices: Tensor | None,
    null_block_id: int,
    out: Tensor,
    num_accepted_tokens: Tensor | None,
    cu_seqlens: Tensor | None,
) -> None:
    """Decode. A sequence whose source is the null block starts from zeros and stores nothing.

    Under speculation the source is column `accepted - 1`, and token t's state goes to column t.
    """
    bounds = torch.arange(len(x) + 1) if cu_seqlens is None else cu_seqlens
    starts, lengths = bounds[:-1], bounds.diff()
    if dst_state_batch_indices is None:
        dst_state_batch_indices = state_batch_indices
    sources, targets = (
        table.reshape(len(table), -1)[: len(starts)]
        for table in (state_batch_indices, dst_state_batch_indices)
    )
    if num_accepted_tokens is not None:
        sources = sources.gather(1, (num_accepted_tokens.long() - 1).clamp(min=0)[:, None])
    live = sources[:, 0] != null_block_id
    running = state[sources[:, 0]].float()
    running[~live] = 0
    if A.stride()[1:] == (0, 0):
        # Each head has one broadcast rate, so one exponential per head is enough.
        A = A[:, :1, :1]

    for step in range(int(lengths.max())):
        rows = (lengths > step).nonzero()[:, 0]
        tokens = starts[rows] + step
        inputs = x[tokens].float()
        sizes = _step_sizes(dt[tokens], dt_bias, dt_softplus)[..., None]
        b, c = (per_head(groups[tokens], len(A))[:, :, None] for groups in (B, C))
        stepped = running[rows] * (sizes * A).exp() + sizes * inputs[..., None] * b
        running[rows] = stepped
        out[tokens] = ((stepped * c).sum(-1) + D * inputs).to(out.dtype)
        if num_accepted_tokens is not None:
            rows = rows[live[rows] & (targets[rows, step] != null_block_id)]
            state[targets[rows, step]] = running[rows].to(state.dtype)
    if num_accepted_tokens is None:
        rows = (live & (lengths > 0)).nonzero()[:, 0]
        state[targets[rows, 0]] = running[rows].to(state.dtype)


def _step_sizes(dt: Tensor, bias: Tensor | None, use_softplus: bool) -> Tensor:
    dt = dt.float() if bias is None else dt.float() + bias
    return softplus(dt) if use_softplus else dt


def per_head(groups: Tensor, heads: int) -> Tensor:
    """`[tokens, groups, size]` to `[tokens, heads, size]`."""
    return groups.float().repeat_interleave(heads // groups.shape[1], dim=1)
