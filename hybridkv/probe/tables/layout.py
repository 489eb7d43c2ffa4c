"""Finds the tables of a running model, and names what the probe cannot read of them."""

from typing import Any

import torch
from msgspec.structs import replace
from vllm.distributed import get_pp_group
from vllm.model_executor.layers.attention.attention import Attention
from vllm.model_executor.layers.attention.chunked_local_attention import ChunkedLocalAttention
from vllm.model_executor.layers.attention.mla_attention import MLAAttention
from vllm.platforms import current_platform
from vllm.v1.core.single_type_kv_cache_manager import (
    ChunkedLocalAttentionManager,
    FullAttentionManager,
    MambaManager,
    SlidingWindowManager,
)
from vllm.v1.kv_cache_interface import KVQuantMode
from vllm.v1.worker.gpu.spec_decode.target_dependent_ar.speculator import (
    TargetDependentARSpeculator,
)

from hybridkv.probe.tables.pages import Pages
from hybridkv.probe.tables.records import Aspect, Kind, Layout, Table
from hybridkv.state.values import NOT_FINITE_BITS

# Managers match by exact class: ring buffers and subclasses have other rules.
_KINDS: dict[type, Kind] = {
    FullAttentionManager: "full",
    # Its kernels are given whole chunks, so they have no entry below a window.
    ChunkedLocalAttentionManager: "full",
    SlidingWindowManager: "window",
    MambaManager: "state",
}
_INDEXER = "DEEPSEEK_V32_INDEXER"
_BLOCK_SPARSE = ("MINIMAX_M3_SPARSE", "MINIMAX_M3_SPARSE_INDEXER")
# These backends' metadata has the kernel's table as `block_table`. FlashInfer's has page lists.
_TABLE_BACKENDS = (
    *("FLASH_ATTN", "TRITON_ATTN", "FLASH_ATTN_DIFFKV", "TRITON_ATTN_DIFFKV"),
    *("TRITON_MLA", "FLASH_ATTN_MLA", "FLASHMLA", "FLASHINFER_MLA", "CUTLASS_MLA"),
    *("HOST_MLA_SPARSE", "FLASH_ATTN_MLA_SPARSE", "FLASHINFER_MLA_SPARSE", "FLASHMLA_SPARSE"),
    *(_INDEXER, *_BLOCK_SPARSE),
)
_STATE_BACKENDS = (
    "MAMBA2_ATTN",
    "SHORT_CONV_ATTN",
    "GDN_ATTN",
    "KIMI_K3_KDA",
    "BAILING_LINEAR_ATTN",
)
_PAGE_BACKENDS = (*_TABLE_BACKENDS, "FLASHINFER")
_SCALE_BYTES = 4


def find_tables(runner: Any) -> tuple[Layout, list[Pages | None]]:
    """This stage's layout, and for each of its tables the pages whose values can be read."""
    found = [
        _describe(runner, index, group, attention)
        for index, group in enumerate(runner.kv_cache_config.kv_cache_groups)
        if group.layer_names
        for attention in runner.attn_groups[index] or [None]
    ]
    pipeline = get_pp_group()
    layout = Layout(
        tables=[replace(table, stage=pipeline.rank_in_group) for table, _ in found],
        stages=pipeline.world_size,
        num_blocks=runner.kv_cache_config.num_blocks,
        ranks=runner.parallel_config.world_size,
        max_model_len=runner.max_model_len,
        prefix_caching=bool(runner.cache_config.enable_prefix_caching),
        draft_tokens=runner.vllm_config.num_speculative_tokens,
    )
    return layout, [pages for _, pages in found]


def kernel_table(metadata: Any) -> torch.Tensor:
    """The table in a step's metadata. MLA has one for its decode rows and one for the rest."""
    if hasattr(metadata, "block_table"):
        table: torch.Tensor = metadata.block_table
        return table
    halves = (metadata.decode, metadata.prefill)
    first, *rest = (half.block_table for half in halves if half is not None)
    step = first.stride(0) * first.element_size()
    if any(other.data_ptr() != first.data_ptr() + len(first) * step for other in rest):
        return torch.cat([first, *rest])
    # Return a view, so that replacing an out-of-range id also replaces it for the kernel.
    table = first.as_strided((len(first) + sum(map(len, rest)), first.shape[1]), first.stride())
    return table


def _describe(runner: Any, index: int, group: Any, attention: Any) -> tuple[Table, Pages | None]:
    names = list((attention or group).layer_names)
    size = group.block_size
    common: dict[str, Any] = {"group": index, "layers": names, "block_size": size}
    if reason := _other_rules(runner, group, attention):
        other = Table(**common, kind="other", kernel_block_size=size, unchecked={"entries": reason})
        return other, None

    kind, backend = _KINDS[group.manager_cls], attention.backend.get_name()
    unchecked: dict[Aspect, str] = {}
    if kind == "state":
        drafts = runner.vllm_config.num_speculative_tokens
        if group.manager_config.params.num_speculative_blocks != drafts:
            unchecked["state"] = "it keeps the state after draft tokens in its own way"
        elif drafts and runner.speculator is None:
            unchecked["state"] = "its draft tokens come from no speculator"
        return Table(**common, kind=kind, kernel_block_size=size, unchecked=unchecked), None

    layers = [runner.compilation_config.static_forward_context[name] for name in names]
    # The size is read from the tensor that the kernel indexes, not from the builder under test.
    kernel_size = layers[0].kv_cache.shape[-2]
    split = size // kernel_size
    stride = attention.kernel_block_stride or split
    if backend not in _TABLE_BACKENDS:
        unchecked["kernel"] = f"the {backend} backend keeps its own form of the table"
    if backend == _INDEXER and attention.get_metadata_builder().use_flattening:
        unchecked["kernel"] = "the indexer copies the table for each draft token"
    has_drafts = any(layer.is_draft_layer for layer in layers)
    if has_drafts and split > 1 and runner.vllm_config.num_speculative_tokens > 1:
        unchecked["kernel"] = "later draft passes make their own table of kernel blocks"
    floats = [_floats(layer, attention.kv_cache_spec) for layer in layers]
    is_readable = backend in _PAGE_BACKENDS and stride == split and all(floats)
    is_readable = is_readable and len(set(map(len, floats))) == 1
    if not is_readable:
        unchecked["values"] = f"its pages are packed or quantized, for the {backend} backend"
    params = group.manager_config.params
    table = Table(
        **common,
        kind=kind,
        kernel_block_size=kernel_size,
        kernel_stride=stride,
        window=params.sliding_window if kind == "window" else 0,
        extra_retained=params.extra_retained_tokens if kind == "window" else 0,
        drafts=has_drafts,
        unchecked=unchecked,
        # The layer says so even without the hybrid cache manager, where all blocks are kept.
        chunk=layers[0].attention_chunk_size if isinstance(layers[0], ChunkedLocalAttention) else 0,
    )
    if not is_readable:
        return table, None
    caches, *more = zip(*floats, strict=True)
    return table, Pages(caches, split, *more)


def _other_rules(runner: Any, group: Any, attention: Any) -> str | None:
    kind = _KINDS.get(group.manager_cls)
    if kind is None:
        return f"its blocks follow the rules of {group.manager_cls.__name__}"
    if attention is None or group.host_resident:
        return "no kernel reads its blocks in place"
    layers = runner.compilation_config.static_forward_context
    if any(layers[name].is_draft_layer for name in attention.layer_names) and (
        kind == "state" or not _drafts_follow_the_target(runner.speculator)
    ):
        return f"the passes of {type(runner.speculator).__name__} are not traced"
    if kind == "state":
        backend = attention.backend.get_name()
        if backend not in _STATE_BACKENDS or runner.cache_config.use_replayssm:
            return f"the probe cannot read the state indices of {backend} in this set-up"
    elif attention.kv_cache_spec.tokens_per_state != 1 or not group.uses_slot_mapping:
        return "it does not keep one slot for each token"
    elif not group.manager_cls.prefix_cacheable(group.manager_config):
        return "its window is replayed"
    return None


def _drafts_follow_the_target(speculator: Any) -> bool:
    """Whether it drafts as MTP and EAGLE do: a pass on the step's metadata, then token by token."""
    return (
        isinstance(speculator, TargetDependentARSpeculator)
        and speculator.can_reuse_target_attn_metadata
        and speculator.advance_draft_positions
        and not speculator.speculative_config.prefill_context_kv_only
    )


def _floats(layer: Any, spec: Any) -> list[torch.Tensor]:
    """Views (kernel block, head, token, lane) of what can be NaN. Empty if that is not known."""
    backend = layer.get_attn_backend().get_name()
    if backend == _INDEXER:
        return _index_floats(layer.kv_cache)
    if backend in _BLOCK_SPARSE and layer.kv_cache.dtype in NOT_FINITE_BITS:
        return [layer.kv_cache if layer.kv_cache.ndim == 4 else layer.kv_cache[:, None]]
    # Kimi has an MLA layer of its own, which only its models import.
    is_latent = (
        isinstance(layer, MLAAttention) or type(layer).__name__ == "MultiHeadLatentAttention"
    )
    if not (is_latent or isinstance(layer, Attention)):
        return []
    cache: torch.Tensor = layer.kv_cache
    if is_latent and cache.ndim == 3:
        cache = cache[:, None]
    if cache.ndim != 4:
        return []
    mode, fp8 = spec.kv_quant_mode, current_platform.fp8_dtype()
    if mode in (KVQuantMode.INT8_PER_TOKEN_HEAD, KVQuantMode.FP8_PER_TOKEN_HEAD):
        lanes = layer.head_size
        if cache.shape[-1] != 2 * (lanes + _SCALE_BYTES) or lanes % _SCALE_BYTES:
            return []
        # A head holds K, its float32 scale, V and its scale. An integer is always finite.
        words = lanes // _SCALE_BYTES
        scales = cache.view(torch.float32)[..., words :: words + 1]
        if mode == KVQuantMode.INT8_PER_TOKEN_HEAD:
            return [scales]
        return [scales, *(half[..., :lanes] for half in cache.view(fp8).chunk(2, -1))]
    if layer.kv_cache_dtype in ("fp8", "fp8_e4m3"):
        cache = cache.view(fp8)
    elif layer.kv_cache_dtype == "fp8_e5m2":
        cache = cache.view(torch.float8_e5m2)
    return [cache] if cache.dtype in NOT_FINITE_BITS else []


def _index_floats(cache: torch.Tensor) -> list[torch.Tensor]:
    """A page has all its fp8 keys and then all its scales. Blackwell's scales are no floats."""
    is_packed = current_platform.is_rocm() or current_platform.is_device_capability_family(100)
    if is_packed or cache.ndim != 3 or cache.dtype != torch.uint8:
        return []
    blocks, tokens, width = cache.shape
    planes = cache.view(blocks, 1, -1).tensor_split([tokens * (width - _SCALE_BYTES)], dim=2)
    return [
        plane.view(dtype).unflatten(2, (tokens, -1))
        for plane, dtype in zip(planes, (torch.float8_e4m3fn, torch.float32), strict=True)
    ]
