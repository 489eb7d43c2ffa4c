"""Splits one layer's page into named parts, or says why it cannot."""

from math import prod
from typing import Any

import msgspec
import torch
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.model_executor.models.utils import extract_layer_index
from vllm.platforms import current_platform
from vllm.v1.kv_cache_interface import (
    AttentionSpec,
    KVCacheConfig,
    KVQuantMode,
    MambaSpec,
    MLAAttentionSpec,
    compute_layout_strides,
)
from vllm.v1.kv_cache_layout import KVCacheLayout
from vllm.v1.worker.utils import select_common_block_size

from hybridkv.compat.differences import state_offsets
from hybridkv.probe.cache_plan.records import Page, PagePart
from hybridkv.state.families import family_of

# These backends keep K and then V in the last axis. Others pack the same shape differently.
_K_THEN_V = (
    *("FLASH_ATTN", "FLASHINFER", "TRITON_ATTN"),
    *("FLASH_ATTN_DIFFKV", "TRITON_ATTN_DIFFKV", "MINIMAX_M3_SPARSE"),
)
_INDEXER = "DEEPSEEK_V32_INDEXER"
_PLAIN = (
    *(KVQuantMode.NONE, KVQuantMode.FP8_PER_TENSOR),
    *(KVQuantMode.INT8_PER_TOKEN_HEAD, KVQuantMode.FP8_PER_TOKEN_HEAD),
)

_Field = tuple[str, int, str, int]
"""A stretch of what one head keeps for a token: its name, lanes, dtype and bytes for a lane."""
_Segment = tuple[str, int, int | None, int | None]
"""A stretch of conv channels: its name, its channels and heads on a rank, and the model's heads."""


class _Opaque(Exception):
    """Its message says why the state has no named parts."""


def describe_page(
    config: Any, cache: KVCacheConfig, name: str, spec: Any, kernel_block_size: int
) -> Page:
    """The page of the layer `name`, with `layers` left empty."""
    layer = config.compilation_config.static_forward_context.get(name)
    backend = layer.get_attn_backend() if spec.has_layer_views else None
    backend_name = backend.get_name() if backend else "none"
    opaque = None
    if isinstance(spec, MambaSpec):
        known = family_of(layer)
        family = known.NAME if known else type(layer).__name__
        parts = _state_tensors(spec)
        try:
            parts = _named_state(config, layer, family, spec, parts)
        except _Opaque as reason:
            opaque = str(reason)
    elif isinstance(spec, AttentionSpec):
        family = "MLA" if isinstance(spec, MLAAttentionSpec) else "attention"
        family = "index" if backend_name.endswith("_INDEXER") else family
        parts = [_cells(cache, spec, kernel_block_size)]
        try:
            parts = _token_parts(config, layer, spec, parts[0], backend_name)
        except _Opaque as reason:
            opaque = str(reason)
        # Where a block holds several layers, the backend splits it later, and by itself.
        kernel_block_size = select_common_block_size(kernel_block_size, [backend], [spec], [[name]])
    else:
        family, opaque = type(spec).__name__, "its owner lays the page out by itself"
        parts = [_part("bytes", torch.uint8, {"byte": (spec.page_size_bytes, 1)})]
    return Page(
        layers=(),
        family=family,
        backend=backend_name,
        kernel_block_size=kernel_block_size,
        page_bytes=spec.page_size_bytes,
        padding_bytes=spec.page_size_bytes - sum(part.bytes for part in parts),
        parts=tuple(parts),
        opaque=opaque,
    )


def _part(
    name: str, dtype: torch.dtype, axes: dict[str, tuple[int, int]], offset: int = 0
) -> PagePart:
    """`axes` gives each axis its size and its stride in bytes."""
    shape, strides = zip(*axes.values(), strict=True)
    size = prod(shape) * dtype.itemsize
    return PagePart(
        name=name,
        dtype=str(dtype).removeprefix("torch."),
        item_bytes=dtype.itemsize,
        axes=tuple(axes),
        shape=shape,
        offset=offset,
        strides=strides,
        bytes=size,
        live_bytes=size,
    )


def _resized(part: PagePart, axis: int, size: int, **changes: Any) -> PagePart:
    shape = list(part.shape)
    shape[axis] = size
    total = prod(shape) * part.item_bytes
    changes = {"shape": tuple(shape), "bytes": total, "live_bytes": total} | changes
    return msgspec.structs.replace(part, **changes)


def _cells(cache: KVCacheConfig, spec: AttentionSpec, kernel_block_size: int) -> PagePart:
    """The page as vLLM views it for any backend."""
    layout = KVCacheLayout[cache.kv_cache_layout]
    kernel_blocks = spec.block_size // kernel_block_size
    *_, head_stride, token_stride, _ = compute_layout_strides(spec, 1, 1, layout, kernel_block_size)
    item = spec.dtype.itemsize
    axes = {
        "kernel block": (kernel_blocks, spec.page_size_bytes // kernel_blocks),
        "head": (spec.num_heads, head_stride),
        "token": (spec.get_num_kernel_states(kernel_block_size), token_stride),
        "lane": (spec.state_content_size_bytes // item, item),
    }
    if kernel_blocks == 1:
        del axes["kernel block"]
    return _part("kv", spec.dtype, axes)


def _token_parts(
    config: Any, layer: Any, spec: AttentionSpec, cells: PagePart, backend: str
) -> list[PagePart]:
    if not KVCacheLayout[config.cache_config.kv_cache_layout].is_block_compact:
        raise _Opaque("this memory order spreads a page's heads over the pool")
    dtype = layer.kv_cache_dtype if spec.kv_quant_mode else cells.dtype
    dtype = dtype.removesuffix("_per_token_head")
    fields = _fields(layer, spec, backend, dtype, cells.item_bytes)
    packed = spec.num_head_slots is not None or spec.tokens_per_state != 1
    filled = sum(lanes * item_bytes for _, lanes, _, item_bytes in fields)
    if packed or spec.kv_quant_mode not in _PLAIN or filled != spec.state_content_size_bytes:
        raise _Opaque(f"{backend} packs it in its own way")
    heads = {"heads": spec.num_kv_heads, "total_heads": _total_heads(config, layer, spec)}
    parts, offset = [], 0
    for name, lanes, dtype, item_bytes in fields:
        strides, size = (*cells.strides[:-1], item_bytes), lanes * item_bytes
        if backend == _INDEXER:
            # All the scales of a kernel block follow all its keys.
            strides, size = (*cells.strides[:-2], size, item_bytes), size * cells.shape[-2]
        typed = msgspec.structs.replace(cells, dtype=dtype, item_bytes=item_bytes, strides=strides)
        parts.append(_resized(typed, -1, lanes, name=name, offset=offset, **heads))
        offset += size
    return parts


def _fields(layer: Any, spec: AttentionSpec, backend: str, dtype: str, item: int) -> list[_Field]:
    if backend == _INDEXER and not current_platform.is_rocm():
        scale = "ue8m0x4" if current_platform.is_device_capability_family(100) else "float32"
        return [("index", 128, "fp8", 1), ("index.scale", 1, scale, 4)]
    if backend == "MINIMAX_M3_SPARSE_INDEXER":
        return [("index", layer.head_dim, dtype, item)]
    if isinstance(spec, MLAAttentionSpec):
        if not hasattr(layer, "kv_lora_rank"):
            raise _Opaque(f"the latent of a {type(layer).__name__} is not known")
        widths = {"latent": layer.kv_lora_rank, "rope": layer.qk_rope_head_dim}
        return [(name, lanes, dtype, item) for name, lanes in widths.items()]
    if backend not in _K_THEN_V:
        raise _Opaque(f"the order in which {backend} stores K and V is not known")
    fields: list[_Field] = []
    for name, lanes in (("k", spec.head_size), ("v", spec.head_size_v)):
        fields.append((name, lanes, dtype, item))
        if spec.kv_quant_mode.is_per_token_head:
            fields.append((f"{name}.scale", 1, "float32", 4))
    return fields


def _total_heads(config: Any, layer: Any, spec: AttentionSpec) -> int:
    if isinstance(spec, MLAAttentionSpec):
        return 1
    if config.model_config.hf_text_config.model_type == "zaya":
        # vLLM does not shard its attention.
        return int(spec.num_kv_heads)
    total: int = spec.num_kv_heads * config.parallel_config.tensor_parallel_size
    if spec.num_kv_heads > 1:
        return total
    # Where ranks outnumber heads, neighbours hold copies.
    speculation = config.speculative_config
    model = speculation.draft_model_config if layer.is_draft_layer else config.model_config
    of_windows = getattr(model.hf_text_config, "swa_num_key_value_heads", None)
    if of_windows and getattr(layer, "sliding_window", None):
        return min(total, int(of_windows))
    sizes = model.model_arch_config
    if sizes.per_layer_overrides and not layer.is_draft_layer:
        sizes = sizes[extract_layer_index(layer.layer_name)]
    return min(total, int(sizes.total_num_kv_heads))


def _state_tensors(spec: MambaSpec) -> list[PagePart]:
    parts = []
    tensors = zip(state_offsets(spec), spec.shapes, spec.dtypes, strict=True)
    for index, (offset, shape, dtype) in enumerate(tensors):
        axes = {
            f"axis {axis}": (size, prod(shape[axis + 1 :]) * dtype.itemsize)
            for axis, size in enumerate(shape)
        }
        parts.append(_part(f"state{index}", dtype, axes, offset))
    return parts


def _named_state(
    config: Any, layer: Any, family: str, spec: MambaSpec, tensors: list[PagePart]
) -> list[PagePart]:
    tp = config.parallel_config.tensor_parallel_size
    if family == "compressed conv":
        return _ring_parts(tensors)
    if not family_of(layer) or spec.tp_replicated != (family == "dilated conv"):
        raise _Opaque(f"the state of a {type(layer).__name__} is not known")
    has_conv, has_ssm = family != "linear attention", not family.endswith(" conv")
    if [len(tensor.shape) for tensor in tensors] != [2] * has_conv + [3] * has_ssm:
        raise _Opaque(f"this {type(layer).__name__} keeps other state than its family does")
    parts = _conv_parts(layer, family, tensors, tp) if has_conv else []
    if has_ssm:
        ssm, heads = tensors[-1], tensors[-1].shape[0]
        named = {"name": "ssm", "axes": ("head", "row", "lane")}
        parts.append(msgspec.structs.replace(ssm, heads=heads, total_heads=heads * tp, **named))
    return parts


def _ring_parts(tensors: list[PagePart]) -> list[PagePart]:
    if [tensor.shape[:-1] for tensor in tensors] != [(2,), (1,)]:
        raise _Opaque("its state is not a ring of two tokens")
    return [
        msgspec.structs.replace(tensor, name=name, axes=("row", "lane"), heads=1, total_heads=1)
        for name, tensor in zip(("ring", "delayed"), tensors, strict=True)
    ]


def _conv_parts(layer: Any, family: str, tensors: list[PagePart], tp: int) -> list[PagePart]:
    conv, *rest = tensors
    channel_axis = 0 if is_conv_state_dim_first() else 1
    channels, taps = conv.shape[channel_axis], conv.shape[1 - channel_axis]
    copies = 1 if family == "dilated conv" else None
    segments: list[_Segment] = [("conv", channels, copies, copies)]
    if rest:
        segments = _segments(family, layer, rest[0], tp)
    if sum(segment[1] for segment in segments) != channels:
        raise _Opaque(f"the conv channels of a {type(layer).__name__} are not its family's")

    widths = (getattr(layer, name, 0) for name in ("conv_kernel_size", "conv_size", "L_cache"))
    live_taps = getattr(layer, "conv_state_len", next(filter(None, widths), taps + 1) - 1)
    parts, first_channel = [], 0
    for name, width, heads, total_heads in segments:
        parts.append(
            _resized(
                conv,
                channel_axis,
                width,
                name=name,
                axes=("tap", "channel") if channel_axis else ("channel", "tap"),
                offset=first_channel * conv.strides[channel_axis],
                live_bytes=width * live_taps * conv.item_bytes,
                heads=heads,
                total_heads=total_heads,
            )
        )
        first_channel += width
    return parts


def _segments(family: str, layer: Any, ssm: PagePart, tp: int) -> list[_Segment]:
    # A Mamba2 mixer's own n_groups counts each replica of a lone group. Its norm has the model's.
    total = {
        "Mamba2": getattr(getattr(layer, "norm", None), "n_groups", None),
        "Gated DeltaNet": getattr(layer, "num_k_heads", None),
        "Gated DeltaProduct": getattr(getattr(layer, "config", None), "gdp_num_groups", None),
        "Kimi delta attention": getattr(layer, "num_heads", None),
    }.get(family)
    if total is None:
        raise _Opaque(f"the conv channels of a {type(layer).__name__} are not known")
    heads, rows, lanes = ssm.shape
    own = max(total // tp, 1)
    by_head, by_group = (heads * rows, heads, heads * tp), (own * lanes, own, total)
    if family == "Mamba2":
        return [("conv.x", *by_head), ("conv.B", *by_group), ("conv.C", *by_group)]
    if family == "Gated DeltaProduct":
        steps = range(layer.num_householder)
        values = [(f"conv.v{step}", *by_head) for step in steps]
        return [*values, *((f"conv.k{step}", *by_group) for step in steps), ("conv.q", *by_group)]
    return [("conv.q", *by_group), ("conv.k", *by_group), ("conv.v", *by_head)]
