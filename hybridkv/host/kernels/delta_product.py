"""FlashInfer's gated delta product: a token decays the state once, then takes several delta steps.

Its output is read after the last step. vLLM's mixer still gathers, splits and stores the states.
"""

import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hybridkv.host.kernels.delta_net import advance, delta_scan, gates, unit
from hybridkv.host.kernels.registry import declines, replaces

_MODEL = "vllm.models.nemotron_shortcut.nvidia"

# Each is fused for CUDA, and vLLM has a plain path for the inputs that it declines.
declines(f"{_MODEL}.gdp_front.front", None)
declines(f"{_MODEL}.gdp_series.chains", False)
declines(f"{_MODEL}.gdp_splitgather.gather", None)
declines(f"{_MODEL}.gdp_splitnorm.split_heads_l2norm", None)
declines(f"{_MODEL}.mixed_fast.gdp_gates", None)
declines(f"{_MODEL}.resid_fast.model_supported", "the host has no such kernels")


@replaces("vllm.third_party.flash_linear_attention.ops.l2norm.l2norm_fwd")
def unit_length(x: Tensor) -> Tensor:
    return unit(x).to(x.dtype)


# From 0.36 on, vLLM records FlashInfer's launch on a CUDA stream, and replays it.
@replaces(f"{_MODEL}.gdp_prefill_fast.gdp_prefill", always=True)
@replaces(
    "flashinfer.gdp_prefill.chunk_gated_delta_product",
    only={"output_final_state": (True,), "backend": (None, "auto")},
    always=True,
)
def product_scan(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    num_householder: int,
    initial_state: Tensor,
    cu_seqlens: Tensor,
    output: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    """Prefill. `k`, `v` and `beta` have a row for each step, and `g` is a factor, not its log."""
    steps = num_householder
    log_decay = torch.zeros(beta.shape)
    log_decay[::steps] = g.float().clamp(min=torch.finfo(torch.float32).tiny).log()
    q, k, v, g, beta = (x[None] for x in (q.repeat_interleave(steps, 0), k, v, log_decay, beta))
    out, states = delta_scan(q, k, v, g, beta, initial_state, True, cu_seqlens * steps)
    last = out[0, steps - 1 :: steps]
    return last.contiguous() if output is None else output.copy_(last), states


@replaces(
    "flashinfer.cake_gdp.cake_gated_delta_product_mtp",
    only={"disable_state_update": (None, False)},
    always=True,
)
def product_steps(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    initial_state: Tensor,
    initial_state_indices: Tensor,
    A_log: Tensor,
    a: Tensor,
    dt_bias: Tensor,
    b: Tensor,
    ssm_state_indices: Tensor,
    output: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Decode `[sequences, tokens, ...]`, and leave token t's state in the block of column t.

    Only a negative block is skipped. To FlashInfer, vLLM's null block is like any other.
    """
    if output is None:
        output = torch.zeros_like(v[:, :, 0], memory_format=torch.contiguous_format)
    rows = (initial_state_indices >= 0).nonzero()[:, 0]
    states = initial_state[initial_state_indices[rows]].float()
    q, k, v = unit(q[rows]) * q.shape[-1] ** -0.5, unit(k[rows]), v[rows]
    g, beta = gates(a[rows], b[rows], A_log, dt_bias)
    for token, blocks in enumerate(ssm_state_indices[rows].T):
        decay = g[:, token]
        for key, value, rate in zip(*(x[:, token].unbind(1) for x in (k, v, beta)), strict=True):
            out = advance(states, q[:, token], key, value, decay, rate)
            decay = torch.zeros_like(decay)
        output[rows, token] = out.to(output.dtype)
        initial_state[blocks[blocks >= 0]] = states[blocks >= 0].to(initial_state.dtype)
    return output, initial_state


@replaces(f"{_MODEL}.mixed_fast.CakeMtpLauncher", always=True)
def plain_launcher() -> Any:
    """vLLM's launcher goes round FlashInfer's function, straight to its CUDA module."""
    return importlib.import_module("flashinfer.cake_gdp").cake_gated_delta_product_mtp


@replaces(f"{_MODEL}.mixfork.run_pair", ignoring="device", always=True)
def run_in_turn(decode_fn: Callable[[], Any], prefill_fn: Callable[[], Any]) -> tuple[Any, Any]:
    """vLLM runs the two on separate streams."""
    return decode_fn(), prefill_fn()
