"""MiniMax M3, whose indexer chooses whole pages of K/V for each KV head of each query.

vLLM has kernels for prefills and for decodes. Both know a query by its request and its position.
"""

import torch
from torch import Tensor

from hybridkv.host.kernels.memory import slots_of
from hybridkv.host.kernels.registry import replaces

_MODEL = "vllm.models.minimax_m3"
_INDEX, _ATTENTION = f"{_MODEL}.common.ops.index_topk", f"{_MODEL}.common.ops.sparse_attn"
_PAGE = 128

Queries = tuple[Tensor, Tensor]


@replaces(f"{_MODEL}.nvidia.ops.norm_mxfp8.gemma_rmsnorm_mxfp8", assuming={"mxfp8": False})
def add_and_normalize(
    x: Tensor, weight: Tensor, eps: float, residual: Tensor | None
) -> tuple[Tensor, None]:
    total = x.float()
    if residual is not None:
        residual.copy_(total := total + residual)
    return _normalized(total, weight, eps).to(x.dtype), None


@replaces(
    "vllm._custom_ops.fused_minimax_m3_qknorm_rope_kv_insert",
    ignoring="block_size q_fp8_scale",
    only={"kv_cache_dtype": ("auto", "float16", "bfloat16")},
    always=True,
)
def normalize_rotate_and_write(
    qkv: Tensor,
    q_norm_weight: Tensor,
    k_norm_weight: Tensor,
    cos_sin_cache: Tensor,
    positions: Tensor,
    num_heads: int,
    num_kv_heads: int,
    rotary_dim: int,
    eps: float,
    index_q_norm_weight: Tensor,
    index_k_norm_weight: Tensor,
    num_index_heads: int,
    slot_mapping: Tensor,
    index_slot_mapping: Tensor,
    kv_cache: Tensor,
    index_cache: Tensor,
    q_out: Tensor,
    index_q_out: Tensor,
) -> None:
    """A layer with no indexer passes only `qkv` and its norms, and writes its cache later."""
    cos, sin = cos_sin_cache[positions, None].float().chunk(2, -1)

    def prepare(vectors: Tensor, weight: Tensor) -> None:
        normalized = _normalized(vectors.float(), weight, eps)
        low, high = normalized[..., :rotary_dim].chunk(2, -1)
        rotated = low * cos - high * sin, high * cos + low * sin
        vectors.copy_(torch.cat([*rotated, normalized[..., rotary_dim:]], dim=-1))

    counts = [num_heads, num_kv_heads, num_kv_heads, num_index_heads, min(num_index_heads, 1)]
    q, k, v, index_q, index_k = qkv.unflatten(1, (sum(counts), -1)).split(counts, dim=1)
    prepare(q, q_norm_weight)
    prepare(k, k_norm_weight)
    if not num_index_heads:
        return
    prepare(index_q, index_q_norm_weight)
    prepare(index_k, index_k_norm_weight)
    q_out.copy_(q.flatten(1))
    index_q_out.copy_(index_q.flatten(1))
    tokens, (blocks, rows) = slots_of(slot_mapping, kv_cache.shape[2])
    kv_cache[blocks, :, rows] = torch.cat([k[tokens], v[tokens]], dim=2).to(kv_cache.dtype)
    tokens, where = slots_of(index_slot_mapping, index_cache.shape[1])
    index_cache[where] = index_k[tokens, 0].to(index_cache.dtype)


@replaces(
    f"{_INDEX}.minimax_m3_index_score", ignoring="seq_lens max_query_len max_seq_len num_kv_heads"
)
def score_for_prefills(
    idx_q: Tensor,
    index_kv_cache: Tensor,
    block_table: Tensor,
    cu_seqlens_q: Tensor,
    prefix_lens: Tensor,
) -> Tensor:
    return _score(idx_q, index_kv_cache, block_table, _prefills(cu_seqlens_q, prefix_lens))


@replaces(f"{_INDEX}.minimax_m3_index_topk", ignoring="max_query_len", assuming={"init_blocks": 0})
def choose_for_prefills(
    score: Tensor,
    cu_seqlens_q: Tensor,
    prefix_lens: Tensor,
    topk: int,
    local_blocks: int,
    out: Tensor,
) -> Tensor:
    return _choose(score, _prefills(cu_seqlens_q, prefix_lens)[1], topk, local_blocks, out)


@replaces(
    f"{_INDEX}.minimax_m3_index_decode",
    ignoring="max_seq_len num_kv_heads max_decode_query_len",
    assuming={"init_blocks": 0},
)
def choose_for_decodes(
    idx_q: Tensor,
    index_kv_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    topk: int,
    local_blocks: int,
    decode_query_len: int,
    out: Tensor,
) -> Tensor:
    queries = _decodes(seq_lens, decode_query_len)
    score = _score(idx_q, index_kv_cache, block_table, queries)
    return _choose(score, queries[1], topk, local_blocks, out)


@replaces(f"{_ATTENTION}.minimax_m3_sparse_attn", ignoring="seq_lens max_query_len num_kv_heads")
def attend_for_prefills(
    q: Tensor,
    kv_cache: Tensor,
    topk_idx: Tensor,
    block_table: Tensor,
    cu_seqlens_q: Tensor,
    prefix_lens: Tensor,
    sm_scale: float,
    output: Tensor,
) -> None:
    queries = _prefills(cu_seqlens_q, prefix_lens)
    _attend(q.float() * sm_scale, kv_cache, topk_idx, block_table, queries, output)


@replaces(f"{_ATTENTION}.minimax_m3_sparse_attn_decode", ignoring="num_kv_heads")
def attend_for_decodes(
    q: Tensor,
    kv_cache: Tensor,
    topk_idx: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    sm_scale: float,
    output: Tensor,
    decode_query_len: int,
) -> None:
    queries = _decodes(seq_lens, decode_query_len)
    _attend(q.float() * sm_scale, kv_cache, topk_idx, block_table, queries, output)


def _normalized(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return torch.rms_norm(x, weight.shape, 1 + weight.float(), eps)


def _prefills(starts: Tensor, computed: Tensor) -> Queries:
    requests = torch.repeat_interleave(starts.diff())
    return requests, torch.arange(len(requests)) + (computed - starts[:-1])[requests]


def _decodes(lengths: Tensor, count: int) -> Queries:
    return _prefills(torch.arange(len(lengths) + 1) * count, lengths - count)


def _by_request(queries: Queries) -> list[tuple[int, Tensor, Tensor, Tensor]]:
    """Each request with its rows, its tokens, and by row which of those are yet to come."""
    requests, positions = queries
    found = []
    for request in requests[positions >= 0].unique().tolist():
        rows = (requests == request).nonzero()[:, 0]
        tokens = torch.arange(int(positions[rows].max()) + 1)
        found.append((request, rows, tokens, tokens > positions[rows, None]))
    return found


def _score(q: Tensor, cache: Tensor, tables: Tensor, queries: Queries) -> Tensor:
    """By head, query and page, the largest product with a key that the query sees."""
    best = torch.full((q.shape[1], len(q), tables.shape[1]), -torch.inf)
    for request, rows, tokens, is_later in _by_request(queries):
        keys = cache[tables[request, tokens // _PAGE], tokens % _PAGE].float()
        products = (q[rows].float().transpose(0, 1) @ keys.T).masked_fill_(is_later, -torch.inf)
        pages = (tokens // _PAGE).expand_as(products)
        best[:, rows] = best[:, rows].scatter_reduce(2, pages, products, "amax")
    return best


def _choose(score: Tensor, positions: Tensor, count: int, local: int, out: Tensor) -> Tensor:
    """A query's last `local` pages always win, and a row with too few pages ends in -1."""
    pages, last = torch.arange(score.shape[2]), positions[:, None] // _PAGE
    score = score.masked_fill(pages > last - local, torch.inf).masked_fill(pages > last, -torch.inf)
    chosen = score.argsort(dim=2, descending=True, stable=True)[..., :count]
    out = out[:, : len(positions)].fill_(-1)
    out[..., : chosen.shape[2]] = chosen.masked_fill(chosen > last, -1)
    return out


def _attend(
    q: Tensor, cache: Tensor, chosen: Tensor, tables: Tensor, queries: Queries, out: Tensor
) -> None:
    for request, rows, tokens, is_later in _by_request(queries):
        cells = cache[tables[request, tokens // _PAGE], :, tokens % _PAGE].float()
        k, v = cells.transpose(0, 1)[:, None].chunk(2, -1)
        by_page = (chosen[:, rows, :, None] == torch.arange(tables.shape[1])).any(2)
        is_hidden = ~by_page[..., tokens // _PAGE] | is_later
        scores = q[rows].transpose(0, 1).unflatten(0, (len(k), -1)) @ k.mT
        weights = scores.masked_fill_(is_hidden[:, None], -torch.inf).softmax(-1)
        out[rows] = (weights @ v).flatten(0, 1).transpose(0, 1).to(out.dtype)
