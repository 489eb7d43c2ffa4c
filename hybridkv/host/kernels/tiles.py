"""Two traits of GPU attention kernels that the host lacks, each modelled on request.

vLLM's Triton kernel zeroes V outside the window and takes blocks of any size, so two kinds of
fault cannot hurt it. These models let them do the harm that they do on other backends.
"""

import os
from itertools import pairwise

import torch
from torch import Tensor

from hybridkv.host.kernels.attention import ATTENTION, ATTENTION_OF_TWO_SIZES, attention_weights
from hybridkv.host.kernels.registry import REPLACEMENTS, Replacement
from hybridkv.host.traits import KERNEL_BLOCK_VARIABLE, WHOLE_TILES_VARIABLE

_TILE_KEYS = 128


def tiled_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    cu_seqlens_q: Tensor,
    seqused_k: Tensor,
    softmax_scale: float,
    window_size: tuple[int, int],
    block_table: Tensor,
    softcap: float,
    sinks: Tensor | None,
) -> None:
    """A model of kernels that load whole tiles, and no copy of any one of them.

    It loads from the start of the tile that holds the window's first key, to the end of the last
    page. Scores outside the window are masked, but their weights of 0 still multiply V.
    """
    block_size, kv_heads = k.shape[1:3]
    if sinks is not None:
        sinks = sinks.view(kv_heads, -1, 1, 1)
    sequences = zip(pairwise(cu_seqlens_q.tolist()), seqused_k.tolist(), strict=False)
    for row, ((start, stop), length) in enumerate(sequences):
        if start == stop:
            continue
        queries = torch.arange(length - (stop - start), length)
        reach = window_size[0] if window_size[0] >= 0 else length
        first = max(length - (stop - start) - reach, 0) // _TILE_KEYS * _TILE_KEYS
        blocks = block_table[row, first // block_size : (length - 1) // block_size + 1]
        keys, values = (
            cache.index_select(0, blocks).flatten(0, 1)[first % block_size :].float()
            for cache in (k, v)
        )
        grouped = (q[start:stop].float() * softmax_scale).unflatten(1, (kv_heads, -1))
        scores = grouped.permute(1, 2, 0, 3) @ keys.permute(1, 2, 0)[:, None]
        if softcap > 0:
            scores = softcap * torch.tanh(scores / softcap)
        behind = queries[:, None] - torch.arange(first, first + len(keys))
        scores.masked_fill_((behind < 0) | (behind > reach), -torch.inf)
        weights = attention_weights(scores, sinks)
        out[start:stop] = (weights @ values.transpose(0, 1)[:, None]).flatten(0, 1).transpose(0, 1)


def choose() -> None:
    """Call before the kernels are installed."""
    if os.environ.get(WHOLE_TILES_VARIABLE):
        for target in (ATTENTION, ATTENTION_OF_TWO_SIZES):
            exact = REPLACEMENTS[target]
            REPLACEMENTS[target] = Replacement(tiled_attention, exact.ignoring, {"causal": True})
    if size := int(os.environ.get(KERNEL_BLOCK_VARIABLE) or 0):
        from vllm.v1.attention.backends.triton_attn import TritonAttentionBackend

        # vLLM then splits each larger block into kernel blocks, as it does for FlashInfer.
        sizes = staticmethod(lambda kv_cache_spec=None: [size])
        TritonAttentionBackend.get_supported_kernel_block_sizes = sizes
