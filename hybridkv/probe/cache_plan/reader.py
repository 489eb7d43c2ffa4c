"""From vLLM's `KVCacheConfig` to a `CachePlan`, in a live engine or in a weightless plan."""

import copy
from collections.abc import Sequence
from typing import Any

import msgspec
import vllm
from vllm.distributed import get_pp_group
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.platforms import current_platform
from vllm.v1.core.single_type_kv_cache_manager import (
    ChunkedLocalAttentionManager,
    FullAttentionManager,
    MambaManager,
    SlidingWindowManager,
)
from vllm.v1.kv_cache_interface import KVCacheConfig

from hybridkv.compat.differences import cache_dtype_flag, layers_by_stage
from hybridkv.connector_table import CONNECTORS, EXTRA, carrier, kind_of, offloader_ahead
from hybridkv.errors import UsageError
from hybridkv.probe.cache_plan.pages import describe_page
from hybridkv.probe.cache_plan.records import CachePlan, ConnectorInfo, Group, Kind, Page, Stage

_KINDS: dict[type, Kind] = {
    FullAttentionManager: "full-attention",
    SlidingWindowManager: "sliding-window",
    ChunkedLocalAttentionManager: "chunked-attention",
    MambaManager: "recurrent",
}
# With any of these settings above 1, no one rank's cache stands for its stage's.
_SPLITS_TOKENS = ("decode_context_parallel_size", "prefill_context_parallel_size")


def check_whole_on_each_rank(config: Any) -> None:
    for setting in _SPLITS_TOKENS:
        if getattr(config.parallel_config, setting) > 1:
            raise NotImplementedError(f"layout does not support --{setting.replace('_', '-')}")


def describe_running(runner: Any) -> CachePlan:
    check_whole_on_each_rank(runner.vllm_config)
    return describe_cache(runner.vllm_config, runner.kv_cache_config, runner.kernel_block_sizes)


def describe_cache(
    config: Any, cache: KVCacheConfig, kernel_block_sizes: Sequence[int]
) -> CachePlan:
    model = config.model_config
    layers = config.compilation_config.static_forward_context
    borrowed = {
        name: target
        for name, layer in layers.items()
        if (target := getattr(layer, "kv_sharing_target_layer_name", None))
    }
    cached = [name for group in cache.kv_cache_groups for name in group.layer_names]
    capability = current_platform.get_device_capability()
    return CachePlan(
        model=model.model,
        architecture=model.architecture,
        vllm=vllm.__version__,
        platform=current_platform.device_type,
        compute_capability=capability and capability.as_version_str(),
        tp=config.parallel_config.tensor_parallel_size,
        max_model_len=model.max_model_len,
        prefix_caching=bool(config.cache_config.enable_prefix_caching),
        recomputed_tokens=max(1, config.num_reprefillable_tokens),
        memory_order=cache.kv_cache_layout,
        conv_order="DS" if is_conv_state_dim_first() else "SD",
        kv_heads=model.get_total_num_kv_heads(),
        num_blocks=cache.num_blocks,
        block_bytes=max(stage.bytes_per_block for stage in cache.pipeline_stages),
        groups=tuple(
            _group(config, cache, group, size, borrowed)
            for group, size in zip(cache.kv_cache_groups, kernel_block_sizes, strict=True)
        ),
        overlays=_overlays(cache),
        borrowed=borrowed,
        connector=_connector(config, cache),
        draft_tokens=config.num_speculative_tokens,
        draft_layers=tuple(n for n in cached if getattr(layers.get(n), "is_draft_layer", False)),
        pp=config.parallel_config.pipeline_parallel_size,
        stages=_own_stage(cache, [name for name in cached if name not in borrowed]),
    )


def _own_stage(cache: KVCacheConfig, layers: Sequence[str]) -> tuple[Stage, ...]:
    if len(cache.pipeline_stages) < 2:
        return ()
    own = cache.pipeline_stages[get_pp_group().rank_in_group]
    return (
        Stage(layers=tuple(sorted(layers, key=_in_model_order)), block_bytes=own.bytes_per_block),
    )


def _in_model_order(layer: str) -> list[str]:
    return [word.zfill(8) if word.isdecimal() else word for word in layer.split(".")]


def _group(
    config: Any, cache: KVCacheConfig, group: Any, kernel_block_size: int, borrowed: dict[str, str]
) -> Group:
    names = tuple(name for name in group.layer_names if name not in borrowed)
    alike: dict[Page, list[str]] = {}
    for name in names:
        page = describe_page(config, cache, name, group.kv_cache_specs[name], kernel_block_size)
        alike.setdefault(page, []).append(name)
    pages = tuple(msgspec.structs.replace(page, layers=tuple(alike[page])) for page in alike)
    # A stage of a pipeline may have no layer of the group.
    largest = max(pages, key=lambda page: page.page_bytes, default=None)
    params = group.manager_config.params
    return Group(
        kind=_KINDS.get(group.manager_cls, "other"),
        manager=group.manager_cls.__name__,
        layers=names,
        block_size=group.block_size,
        kernel_block_size=largest.kernel_block_size if largest else kernel_block_size,
        page_bytes=largest.page_bytes if largest else 0,
        padding_bytes=largest.padding_bytes if largest else 0,
        window=getattr(params, "sliding_window", getattr(params, "attention_chunk_size", None)),
        transferred=group.enable_kv_transfer,
        pages=pages,
        scratch_blocks=getattr(params, "num_speculative_blocks", 0),
    )


def _overlays(cache: KVCacheConfig) -> tuple[tuple[str, ...], ...]:
    specs = {n: spec for group in cache.kv_cache_groups for n, spec in group.kv_cache_specs.items()}
    spans = []
    for tensor in cache.kv_cache_tensors:
        for index, name in enumerate(() if tensor.host_resident else tensor.layers):
            start = tensor.offset + index * tensor.layer_stride
            # Either a layer has one stretch for all its blocks, or each block holds all layers.
            by_layer = tensor.layer_stride > tensor.block_stride
            size = tensor.layer_stride if by_layer else specs[name].page_size_bytes
            spans.append((start, start + size, name))
    overlays: list[list[str]] = []
    end = 0
    for start, stop, name in sorted(spans, key=lambda span: span[0]):
        if start >= end:
            overlays.append([])
        overlays[-1].append(name)
        end = max(end, stop)
    return tuple(tuple(names) for names in overlays if len(names) > 1)


def _connector(config: Any, cache: KVCacheConfig) -> ConnectorInfo | None:
    transfer = config.kv_transfer_config
    if transfer is None or transfer.kv_connector is None:
        return None
    settings = {"kv_connector": transfer.kv_connector, EXTRA: transfer.kv_connector_extra_config}
    offloader = offloader_ahead(settings)
    # A MultiConnector is judged by the member that moves state, if that is a known one.
    if (member := carrier(settings)) is not settings and kind_of(member) in CONNECTORS.values():
        config, settings = copy.copy(config), dict(member)
        config.kv_transfer_config = transfer = type(transfer)(**member)
    kind, module = kind_of(settings), transfer.kv_connector_module_path
    if kind.class_name == CONNECTORS["bundled"].class_name:
        bundled = _bundled(config, cache)
        if offloader:
            bundled.options["offloader_ahead"] = offloader
        return bundled
    # One of vLLM's own classes has its known bugs, also where it is named by its module.
    if module and not module.startswith("vllm."):
        return ConnectorInfo(name=kind.class_name, options={"module": module})
    if kind is CONNECTORS["nixl"]:
        return _nixl(config)
    if kind is CONNECTORS["nixl-push"]:
        return _nixl_push(config)
    return ConnectorInfo(name=kind.class_name)


def _bundled(config: Any, cache: KVCacheConfig) -> ConnectorInfo:
    """Describes the bundled connector by running its own start-up checks."""
    from hybridkv.connector.layout import geometry
    from hybridkv.connector.settings import read_settings

    try:
        settings = read_settings(config.kv_transfer_config.kv_connector_extra_config)
        geometry.check_engine(config)
        geometry.cache_groups(cache, settings)
        geometry.check_stage(config, cache)
    except UsageError as refusal:
        return ConnectorInfo(name="bundled", refusal=refusal.message)
    try:
        if config.kv_transfer_config.is_kv_consumer:
            layers_by_stage(cache)
    except ValueError as refusal:
        return ConnectorInfo(name="bundled", refusal=str(refusal))
    facts = geometry.model_facts(config, settings) | geometry.opaque_facts(config, cache)
    options = {"digest": settings.digest, "transfer_mode": settings.transfer_mode}
    return ConnectorInfo(name="bundled", options=options, must_match=facts)


def _nixl(config: Any) -> ConnectorInfo:
    """What `compute_nixl_compatibility_hash` takes in, by name, but for the attention backend."""
    from vllm.distributed.kv_transfer.kv_connector.v1.nixl import metadata

    transfer, model = config.kv_transfer_config, config.model_config
    facts = {
        "model": model.model,
        "dtype": str(model.dtype).removeprefix("torch."),
        "--kv-cache-dtype": cache_dtype_flag(config.cache_config),
        "hybrid cache manager": not config.scheduler_config.disable_hybrid_kv_cache_manager,
        "speculation": metadata._get_speculative_compatibility_factors(config),
    }
    options = {
        "enforce_handshake_compat": transfer.get_from_extra_config(
            "enforce_handshake_compat", True
        ),
        "enable_permute_local_kv": transfer.enable_permute_local_kv,
        "host_buffer": transfer.kv_buffer_device == "cpu" and current_platform.device_type != "cpu",
    }
    if transfer.get_from_extra_config("bidirectional_kv_xfer", False):
        options["bidirectional_kv_xfer"] = True
    if config.parallel_config.pipeline_parallel_size > 1:
        options["kv_role"] = transfer.kv_role
    must_match = {name: str(value) for name, value in facts.items()}
    return ConnectorInfo(name="nixl", options=options, must_match=must_match)


def _nixl_push(config: Any) -> ConnectorInfo:
    pull, option = _nixl(config), "mamba_checkpoint_backoff"
    backs_off = bool(config.kv_transfer_config.get_from_extra_config(option, False))
    must_match = pull.must_match | {option: str(backs_off)}
    return ConnectorInfo(name="NixlPushConnector", options=pull.options, must_match=must_match)
