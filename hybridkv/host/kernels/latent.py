"""MLA's cache, `[blocks, tokens, latent + rope]`. Its prefill attention is vLLM's own, for CPUs."""

from itertools import pairwise

import torch
from torch import Tensor
from vllm.v1.attention.ops.merge_attn_states import _merge_attn_states_torch

from hybridkv.host.kernels.memory import slots_of
from hybridkv.host.kernels.quantized import to_float8
from hybridkv.host.kernels.registry import replaces

_OPS = "vllm.v1.attention.ops"
CACHE_TYPES = ("auto", "float16", "bfloat16", "fp8", "fp8_e4m3")
_TYPES = {"kv_cache_dtype": CACHE_TYPES}
_GATHERED_AT_ONCE = 1 << 22

replaces(f"{_OPS}.triton_merge_attn_states.merge_attn_states")(_merge_attn_states_torch)


@replaces("vllm._custom_ops.concat_and_cache_mla", only=_TYPES, always=True)
def write_latents(
    kv_c: Tensor,
    k_pe: Tensor,
    kv_cache: Tensor,
    slot_mapping: Tensor,
    scale: Tensor,
    skip_scale: bool,
) -> None:
    cache = _typed(kv_cache)
    tokens, where = slots_of(slot_mapping, cache.shape[1])
    rows = torch.cat([kv_c[tokens], k_pe[tokens]], dim=1)
    if cache.element_size() == 1:
        rows = to_float8(rows.float() / (1 if skip_scale else scale), cache.dtype)
    cache[where] = rows.to(cache.dtype)


@replaces(
    "vllm._custom_ops.gather_and_maybe_dequant_cache",
    ignoring="token_to_seq num_tokens",
    only=_TYPES,
    always=True,
)
def gather_latents(
    src_cache: Tensor,
    dst: Tensor,
    block_table: Tensor,
    cu_seq_lens: Tensor,
    scale: Tensor,
    seq_starts: Tensor | None,
) -> None:
    for row, (start, stop) in enumerate(pairwise(cu_seq_lens.tolist())):
        first = 0 if seq_starts is None else int(seq_starts[row])
        dst[start:stop] = _read(src_cache, block_table[row], first, first + stop - start, scale)


@replaces(
    f"{_OPS}.triton_decode_attention.decode_attention_fwd",
    # Under MLA, V is the first channels of K, with K's scale.
    ignoring="v_buffer v_scale attn_logits num_kv_splits page_size",
    assuming={"is_mla": True},
)
def attend_latents(
    q: Tensor,
    k_buffer: Tensor,
    o: Tensor,
    lse: Tensor,
    req_to_token: Tensor,
    b_seq_len: Tensor,
    sm_scale: float,
    k_scale: Tensor,
) -> None:
    for row, length in enumerate(b_seq_len.tolist()):
        latents = _read(k_buffer[:, :, 0], req_to_token[row], 0, length, k_scale)
        scores = q[row].float() @ latents.T * sm_scale
        o[row], lse[row] = scores.softmax(-1) @ latents[:, : o.shape[-1]], scores.logsumexp(-1)


def attend_chosen_latents(
    q: Tensor, cache: Tensor, tables: Tensor, chosen: Tensor, scale: Tensor, sinks: Tensor | None
) -> Tensor:
    """Each query, already scaled, has its own row of `tables`, and of tokens padded with -1."""
    out = torch.empty_like(q)
    step = max(_GATHERED_AT_ONCE // (chosen.shape[1] * cache.shape[2]), 1)
    for start in range(0, len(q), step):
        rows = slice(start, start + step)
        tokens, is_padding = chosen[rows].clamp(min=0).long(), chosen[rows] < 0
        latents = _read_tokens(cache, tables[rows], tokens, scale)
        scores = (q[rows] @ latents.mT).masked_fill_(is_padding[:, None], -torch.inf)
        out[rows] = scores.softmax(-1) @ latents.masked_fill_(is_padding[..., None], 0)
        if sinks is not None:
            out[rows] *= (scores.logsumexp(-1) - sinks).sigmoid()[..., None]
    return out


def _read(cache: Tensor, blocks: Tensor, start: int, stop: int, scale: Tensor) -> Tensor:
    return _read_tokens(cache, blocks, torch.arange(start, stop), scale)


def _read_tokens(cache: Tensor, blocks: Tensor, tokens: Tensor, scale: Tensor) -> Tensor:
    size = cache.shape[1]
    rows = _typed(cache)[blocks.gather(-1, tokens // size), tokens % size].float()
    return rows * scale if cache.element_size() == 1 else rows


def _typed(cache: Tensor) -> Tensor:
    return cache.view(torch.float8_e4m3fn) if cache.dtype == torch.uint8 else cache
