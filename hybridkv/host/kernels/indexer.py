"""The indexer of sparse attention, which scores every earlier token and chooses the best few.

A page of its cache holds all its tokens' fp8 keys, and then all their float32 scales. On a GPU most
of these kernels are C++ or DeepGEMM's, which cannot run here.
"""

from itertools import pairwise

import torch
from torch import Tensor

from hybridkv.host.kernels.linear import product
from hybridkv.host.kernels.memory import slots_of
from hybridkv.host.kernels.quantized import to_float8
from hybridkv.host.kernels.registry import replaces

_OPS, _DEEP_GEMM = "vllm._custom_ops", "vllm.utils.deep_gemm"
_INDEXER = "vllm.v1.attention.backends.mla.indexer"
_FP8 = torch.float8_e4m3fn
_SCALE_BYTES = 4
_SMALLEST_KEY = 1e-4
_SCORES_AT_ONCE = 1 << 22


@replaces(
    "vllm.model_executor.layers.quantization.utils.fp8_utils.per_token_group_quant_fp8",
    assuming={"use_ue8m0": True},
    # The interpreter takes a program for each head of each token, and rounds to fp8 wrongly.
    always=True,
)
def quantize(x: Tensor, group_size: int, eps: float) -> tuple[Tensor, Tensor]:
    """Each group's scale is the least power of two under which its values fit."""
    groups = x.float().unflatten(-1, (-1, group_size))
    scales = (groups.abs().amax(-1).clamp(min=eps) / torch.finfo(_FP8).max).log2().ceil().exp2()
    return to_float8(groups / scales[..., None], _FP8).flatten(-2), scales


@replaces(
    f"{_OPS}.indexer_k_quant_and_cache",
    only={"kv_cache_dtype": ("ue8m0",), "quant_block_size": (128,)},
    always=True,
)
def write_keys(k: Tensor, kv_cache: Tensor, slot_mapping: Tensor) -> None:
    keys, scales = _planes(kv_cache)
    tokens, where = slots_of(slot_mapping, kv_cache.shape[1])
    keys[where], scales[where] = quantize(k[tokens], k.shape[1], _SMALLEST_KEY)


@replaces(f"{_OPS}.cp_gather_indexer_k_quant_cache", always=True)
def gather_keys(
    kv_cache: Tensor, dst_k: Tensor, dst_scale: Tensor, block_table: Tensor, cu_seq_lens: Tensor
) -> None:
    for blocks, (start, stop) in zip(block_table, pairwise(cu_seq_lens.tolist()), strict=False):
        keys, scales = _read(kv_cache, blocks, stop - start)
        dst_k[start:stop], dst_scale[start:stop] = keys, scales.view(dst_scale.dtype)


@replaces(f"{_DEEP_GEMM}.fp8_fp4_mqa_logits", always=True)
def score_gathered_keys(
    q: tuple[Tensor, None],
    kv: tuple[Tensor, Tensor],
    weights: Tensor,
    cu_seqlen_ks: Tensor,
    cu_seqlen_ke: Tensor,
    max_seqlen_k: int,
    logits_dtype: torch.dtype,
) -> Tensor:
    """Each row starts at its own request's first key."""
    logits = torch.zeros(len(weights), max_seqlen_k, dtype=logits_dtype)
    for start in cu_seqlen_ks.unique().tolist():
        rows = (cu_seqlen_ks == start).nonzero()[:, 0]
        stop = int(cu_seqlen_ke[rows].max())
        keys, scales = (values[start:stop] for values in kv)
        scores = _scores(q[0][rows], weights[rows], keys, scales)
        logits[rows, : stop - start] = scores.to(logits_dtype)
    return logits


@replaces(f"{_DEEP_GEMM}.fp8_fp4_paged_mqa_logits", ignoring="schedule_metadata", always=True)
def score_paged_keys(
    q: tuple[Tensor, None],
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_tables: Tensor,
    max_model_len: int,
    logits_dtype: torch.dtype,
) -> Tensor:
    by_request = q[0].shape[:2]
    logits = torch.zeros(*by_request, max_model_len, dtype=logits_dtype)
    weights = weights.unflatten(0, by_request)
    for row, length in enumerate(context_lens.view(len(logits), -1).amax(1).tolist()):
        keys, scales = _read(kv_cache[:, :, 0], block_tables[row], length)
        logits[row, :, :length] = _scores(q[0][row], weights[row], keys, scales[:, 0])
    return logits.flatten(0, 1)


@replaces(f"{_OPS}.top_k_per_row_prefill", ignoring="num_rows stride0 stride1", always=True)
def choose_tokens(
    logits: Tensor,
    cu_seqlen_ks: Tensor,
    cu_seqlen_ke: Tensor,
    raw_topk_indices: Tensor,
    topk_tokens: int,
) -> None:
    """Ties go to the earlier token, and the chosen come in order, so that a sum over them repeats.

    A row with too few tokens ends in -1.
    """
    lengths = (cu_seqlen_ke - cu_seqlen_ks)[:, None]
    tokens = torch.arange(int(lengths.max()))
    scores = logits.gather(1, (cu_seqlen_ks[:, None] + tokens).clamp(max=logits.shape[1] - 1))
    scores.masked_fill_(tokens >= lengths, -torch.inf)
    chosen = scores.argsort(dim=1, descending=True, stable=True)[:, :topk_tokens].sort().values
    raw_topk_indices.fill_(-1)[:, : chosen.shape[1]] = chosen.masked_fill(chosen >= lengths, -1)


@replaces(f"{_OPS}.top_k_per_row_decode", ignoring="num_rows stride0 stride1", always=True)
def choose_tokens_when_decoding(
    logits: Tensor, next_n: int, seq_lens: Tensor, raw_topk_indices: Tensor, topk_tokens: int
) -> None:
    """`seq_lens` has a length for each row, or for each request that of its last row."""
    if seq_lens.numel() < len(logits):
        seq_lens = (seq_lens.view(-1, 1) + torch.arange(1 - next_n, 1)).clamp(min=0)
    stops = seq_lens.flatten()
    choose_tokens(logits, torch.zeros_like(stops), stops, raw_topk_indices, topk_tokens)


@replaces(
    f"{_INDEXER}.BuildPrefillChunkMetadataKernel.kernel",
    ignoring="BLOCK_SIZE DCP_RANK DCP_INTERLEAVE",
    assuming={"DCP_WORLD": 1},
)
def bound_rows(
    query_start_loc_ptr: Tensor,
    uncompressed_seq_lens_ptr: Tensor,
    cu_compressed_seq_lens_ptr: Tensor,
    row_start_cu_compressed_seq_lens_ptr: Tensor,
    token_to_seq_ptr: Tensor,
    cu_compressed_seq_len_ks_ptr: Tensor,
    cu_compressed_seq_len_ke_ptr: Tensor,
    query_slice_start: int,
    query_slice_stop: int,
    COMPRESS_RATIO: int,
) -> None:
    """Gives each query the range of gathered keys that it sees."""
    queries = torch.arange(query_slice_start, query_slice_stop)
    requests = _owners(query_start_loc_ptr)[queries]
    seen = uncompressed_seq_lens_ptr[requests] - (query_start_loc_ptr[requests + 1] - 1 - queries)
    starts = row_start_cu_compressed_seq_lens_ptr[requests]
    cu_compressed_seq_len_ks_ptr.copy_(starts)
    cu_compressed_seq_len_ke_ptr.copy_(starts + seen // COMPRESS_RATIO)
    owners = _owners(cu_compressed_seq_lens_ptr)
    token_to_seq_ptr[: len(owners)] = owners


@replaces(
    f"{_INDEXER}.PrepareUniformDecodeKernel.kernel",
    ignoring="BLOCK_SIZE block_table_stride expanded_bt_stride",
)
def give_each_draft_a_row(
    grid: tuple[int],
    seq_lens_ptr: Tensor,
    decode_seq_lens_ptr: Tensor,
    block_table_ptr: Tensor,
    expanded_block_table_ptr: Tensor,
    decode_lens_ptr: Tensor,
    max_decode_len: int,
) -> None:
    rows = torch.arange(grid[0])
    requests, later = rows // max_decode_len, max_decode_len - 1 - rows % max_decode_len
    decode_seq_lens_ptr[: len(rows)] = (seq_lens_ptr[requests] - later).clamp(min=0)
    expanded_block_table_ptr[: len(rows)] = block_table_ptr[requests]
    decode_lens_ptr[: len(rows)] = 1


@replaces("vllm.v1.attention.ops.metadata.compute_token_to_req_indices")
def find_requests(
    query_start_loc: Tensor, out: Tensor, num_mapped_tokens: int, num_tokens: int
) -> Tensor:
    out[:num_mapped_tokens], out[num_mapped_tokens:num_tokens] = _owners(query_start_loc), 0
    return out[:num_tokens]


def _owners(starts: Tensor) -> Tensor:
    return torch.repeat_interleave(starts.diff())


def _planes(cache: Tensor) -> tuple[Tensor, Tensor]:
    """Views `[blocks, tokens, lanes + 4]` bytes as keys and scales, each by block and token."""
    _, tokens, width = cache.shape
    keys, scales = cache.flatten(1).tensor_split([tokens * (width - _SCALE_BYTES)], dim=1)
    return keys.view(_FP8).unflatten(1, (tokens, -1)), scales.view(torch.float32)[..., None]


def _read(cache: Tensor, blocks: Tensor, length: int) -> tuple[Tensor, Tensor]:
    tokens = torch.arange(length)
    where = blocks[tokens // cache.shape[1]], tokens % cache.shape[1]
    keys, scales = _planes(cache)
    return keys[where], scales[where]


def _scores(queries: Tensor, weights: Tensor, keys: Tensor, scales: Tensor) -> Tensor:
    """By query and key, the weighted sum of the heads' positive products."""
    step = max(_SCORES_AT_ONCE // max(queries.shape[1] * len(keys), 1), 1)
    keys, pieces = keys.float(), []
    for rows, by_head in zip(queries.split(step), weights.split(step), strict=True):
        products = product(rows.float().flatten(0, 1), keys).unflatten(0, rows.shape[:2])
        pieces.append((products.relu_() * by_head[..., None]).sum(1))
    return torch.cat(pieces) * scales
