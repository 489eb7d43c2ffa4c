"""Paged attention and its cache write. Caches are `[blocks, tokens, heads, size]`, any strides."""

from itertools import pairwise

import torch
from torch import Tensor

from hybridkv.host.kernels.decode_batch import STORED_TYPES, attend_batch
from hybridkv.host.kernels.linear import FEWEST_MULTIPLICATIONS, product
from hybridkv.host.kernels.memory import slots_of
from hybridkv.host.kernels.quantized import MODES, to_float8
from hybridkv.host.kernels.registry import replaces

_OPS = "vllm.v1.attention.ops"
ATTENTION = f"{_OPS}.triton_unified_attention.unified_attention"
ATTENTION_OF_TWO_SIZES = f"{_OPS}.triton_unified_attention_diffkv.unified_attention_diffkv"
# The two scales apply only to a quantized cache.
_TUNING = """max_seqlen_q max_seqlen_k k_descale v_descale seq_threshold_3D use_td
    num_par_softmax_segments softmax_segm_output softmax_segm_max softmax_segm_expsum
    mm_prefix_clamp_sliding_window"""
# Bounds the score matrix of a long prefill.
_QUERIES_PER_TILE = 256
# Decoding in a batch takes seconds to compile, which only a real model's load repays.
_BATCH_ROWS, _BATCH_WIDTH = 4, 128


@replaces(
    f"{_OPS}.triton_reshape_and_cache_flash.triton_reshape_and_cache_flash",
    ignoring="kv_cache_dtype",
)
def write_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    k_scale: Tensor,
    v_scale: Tensor,
) -> None:
    tokens, where = slots_of(slot_mapping, key_cache.shape[1])
    for new, cache, scale in ((key, key_cache, k_scale), (value, value_cache, v_scale)):
        rows = new[tokens]
        if cache.element_size() == 1 and rows.element_size() > 1:
            rows = to_float8(rows.float() / scale, cache.dtype)
        cache[where] = rows.to(cache.dtype)


@replaces(
    f"{_OPS}.triton_reshape_and_cache_flash.triton_reshape_and_cache_flash_diffkv",
    ignoring="kv_cache_dtype",
)
def write_cache_of_two_sizes(
    key: Tensor,
    value: Tensor,
    kv_cache: Tensor,
    slot_mapping: Tensor,
    k_scale: Tensor,
    v_scale: Tensor,
) -> None:
    if kv_cache.dtype == torch.uint8:
        kv_cache = kv_cache.view(torch.float8_e4m3fn)
    key_cache, value_cache = kv_cache.split([key.shape[2], value.shape[2]], -1)
    write_cache(key, value, key_cache, value_cache, slot_mapping, k_scale, v_scale)


@replaces(ATTENTION, ignoring=_TUNING, only={"kv_quant_mode": MODES})
@replaces(ATTENTION_OF_TWO_SIZES, ignoring=_TUNING)
def paged_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    cu_seqlens_q: Tensor,
    seqused_k: Tensor,
    softmax_scale: float,
    causal: bool | Tensor,
    window_size: tuple[int, int],
    block_table: Tensor,
    softcap: float,
    sinks: Tensor | None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    k_scale_cache: Tensor | None = None,
    v_scale_cache: Tensor | None = None,
) -> None:
    """For a toy it goes a sequence at a time, so no result depends on its batch.

    Only the tokens that some query sees are read, from whichever block the table names.
    """
    block_size = k.shape[1]

    def attend(row: int, start: int, stop: int, position: int, ahead: int = 0) -> Tensor:
        """Queries [start, stop) of a row, of which the first is at `position`.

        A lone query may also see some tokens `ahead` of it, as far as its window reaches.
        """
        reach = window_size[0] if window_size[0] >= 0 else position + stop - start + ahead
        first, end = max(position - reach, 0), position + stop - start + min(ahead, reach)
        blocks = block_table[row, first // block_size : (end - 1) // block_size + 1]
        seen = slice(first % block_size, first % block_size + end - first)
        keys = _read(k, blocks, seen, k_descale, k_scale_cache)
        values = _read(v, blocks, seen, v_descale, v_scale_cache)
        queries = q[start:stop].float() * softmax_scale
        result = _attend(queries, keys, values, reach, softcap, sinks)
        if stop - start > 1 and result.sum().isnan():
            # A weight of 0 does not hide a NaN value from the queries that cannot see it.
            rows = [attend(row, at, at + 1, position + at - start) for at in range(start, stop)]
            return torch.cat(rows)
        return result

    sequences = dict(
        enumerate(zip(pairwise(cu_seqlens_q.tolist()), seqused_k.tolist(), strict=False))
    )
    plain = window_size[0] < 0 and not softcap and sinks is None
    plain = plain and k.dtype in STORED_TYPES and k.shape == v.shape
    if plain and k.shape[2] * k.shape[3] >= _BATCH_WIDTH and k.stride(3) == v.stride(3) == 1:
        rows = [row for row, ((start, stop), n) in sequences.items() if stop - start == 1 <= n]
        if len(rows) >= _BATCH_ROWS:
            tokens = [sequences.pop(row)[0][0] for row in rows]
            where = block_table.numpy()[rows], seqused_k.numpy()[rows]
            out[tokens] = attend_batch(q[tokens].float() * softmax_scale, k, v, *where).to(q.dtype)
    for row, ((start, stop), length) in sequences.items():
        if not (causal[row] if isinstance(causal, Tensor) else causal):
            for at in range(start, stop):
                out[at] = attend(row, at, at + 1, length - (stop - at), stop - at - 1)
            continue
        for tile in range(start, stop, _QUERIES_PER_TILE):
            tile_stop = min(tile + _QUERIES_PER_TILE, stop)
            out[tile:tile_stop] = attend(row, tile, tile_stop, length - (stop - tile))


def _read(
    cache: Tensor, blocks: Tensor, seen: slice, layer_scale: Tensor | None, scales: Tensor | None
) -> Tensor:
    """Reads the `seen` tokens as float32. With `scales`, each head ends in its 4-byte scale."""
    rows = cache.index_select(0, blocks).flatten(0, 1)[seen].float()
    if scales is not None:
        return rows[..., :-4] * scales.index_select(0, blocks).flatten(0, 1)[seen, :, None]
    if layer_scale is not None and cache.element_size() == 1:
        return rows * layer_scale.flatten()[0]
    return rows


def attention_weights(scores: Tensor, sinks: Tensor | None) -> Tensor:
    """A sink is one more score in each row, which takes its share and has no value."""
    if sinks is None:
        return scores.softmax(-1)
    return torch.cat([scores, sinks.float().expand(*scores.shape[:-1], 1)], -1).softmax(-1)[
        ..., :-1
    ]


def _attend(
    queries: Tensor, keys: Tensor, values: Tensor, reach: int, softcap: float, sinks: Tensor | None
) -> Tensor:
    """Tensors are `[tokens, heads, size]`. The queries belong to the last of the keys' tokens."""
    count, heads, size = queries.shape
    length, kv_heads, _ = keys.shape
    grouped = queries.transpose(0, 1).reshape(kv_heads, -1, size)
    # Only the last keys can be ahead of a query.
    first = 0 if length - 1 > reach else length - count
    if count > 1:
        behind = torch.arange(length - count, length)[:, None] - torch.arange(first, length)
        hidden = (behind < 0) | (behind > reach)

    if sinks is not None:
        sinks = sinks.repeat_interleave(count).view(kv_heads, -1, 1)

    def weigh(scores: Tensor, head: int | slice = slice(None)) -> Tensor:
        if softcap > 0:
            scores = softcap * torch.tanh(scores / softcap)
        if count > 1:
            scores.view(-1, count, length)[..., first:].masked_fill_(hidden, -torch.inf)
        return attention_weights(scores, None if sinks is None else sinks[head])

    if grouped[0].numel() * length < FEWEST_MULTIPLICATIONS:
        mixed = torch.bmm(weigh(torch.bmm(grouped, keys.permute(1, 2, 0))), values.transpose(0, 1))
    else:
        by_head = enumerate(zip(grouped, keys.unbind(1), values.unbind(1), strict=True))
        mixed = torch.stack([product(weigh(product(q, k), at), v.T) for at, (q, k, v) in by_head])
    return mixed.view(heads, count, -1).transpose(0, 1)
