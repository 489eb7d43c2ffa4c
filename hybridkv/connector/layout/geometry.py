"""From vLLM's configuration to an address map, refusing whatever the map cannot express."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec
import torch
from vllm.config import VllmConfig
from vllm.v1.core.single_type_kv_cache_manager import (
    ChunkedLocalAttentionManager,
    FullAttentionManager,
    MambaManager,
    SlidingWindowManager,
)
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, MambaSpec, MLAAttentionSpec

from hybridkv.compat.differences import layers_by_stage
from hybridkv.connector.failures import Unsupported
from hybridkv.connector.layout import recurrent
from hybridkv.connector.layout.addresses import Group, Layer, Page, RankMap
from hybridkv.connector.layout.attention import AttentionLayer
from hybridkv.connector.layout.digest import RUN_TOKENS
from hybridkv.connector.layout.memory import Memory
from hybridkv.connector.settings import Settings

_MANAGERS = (FullAttentionManager, SlidingWindowManager, ChunkedLocalAttentionManager, MambaManager)


def check_engine(config: VllmConfig) -> None:
    parallel = config.parallel_config
    has_stages = parallel.pipeline_parallel_size > 1
    for feature, used in {
        "pipeline parallelism with speculative decoding": has_stages and config.speculative_config,
        "decode context parallelism": parallel.decode_context_parallel_size > 1,
        "prefill context parallelism": parallel.prefill_context_parallel_size > 1,
        "--use-replayssm": config.cache_config.use_replayssm
        or config.cache_config.use_kda_recoverssm,
        "sleep mode": config.model_config.enable_sleep_mode,
        "pooling models": config.model_config.runner_type == "pooling",
    }.items():
        if used:
            raise Unsupported(feature)


def model_facts(config: VllmConfig, settings: Settings) -> dict[str, str]:
    """What decides the state's values without showing in its shape."""
    model = config.model_config
    rope = getattr(model.hf_text_config, "rope_parameters", None)
    facts = {
        "model_id": settings.model_id,
        "dtype": model.dtype,
        "quantization": model.quantization,
        "rope_parameters": json.dumps(rope, sort_keys=True, default=str),
    }
    return {field: str(value).removeprefix("torch.") for field, value in facts.items()}


def cache_groups(cache: KVCacheConfig, settings: Settings) -> tuple[Group, ...]:
    groups = []
    for group in cache.kv_cache_groups:
        for name, spec in group.kv_cache_specs.items():
            _check_spec(name, spec)
        manager, size = group.manager_cls, group.block_size
        if manager not in _MANAGERS:
            raise Unsupported(f"caches kept by {manager.__name__}")
        if group.host_resident or not group.enable_kv_transfer or group.prefix_replay_tokens:
            raise Unsupported(f"offloaded or replayed caches ({group.layer_names[0]})")
        if settings.digest and manager is not MambaManager and size % RUN_TOKENS:
            raise Unsupported(f"block size {size}: the digest needs a multiple of {RUN_TOKENS}")
        reach = group.sliding_window_reach if manager is SlidingWindowManager else None
        is_chunked = manager is ChunkedLocalAttentionManager
        chunk = group.manager_config.params.attention_chunk_size if is_chunked else None
        groups.append(Group(size, recurrent=manager is MambaManager, reach=reach, chunk=chunk))
    return tuple(groups)


def windows(cache: KVCacheConfig) -> list[int | None]:
    """Each cache group's sliding window, in tokens."""
    return [
        getattr(it.manager_config.params, "sliding_window", None) for it in cache.kv_cache_groups
    ]


def _check_spec(name: str, spec: Any) -> None:
    if type(spec) not in (MambaSpec, AttentionSpec, MLAAttentionSpec):
        raise Unsupported(f"{type(spec).__name__} ({name})")
    if isinstance(spec, AttentionSpec) and spec.tokens_per_state != 1:
        raise Unsupported(f"compressed or pooled attention caches ({name})")


def _cached_layers(cache: KVCacheConfig) -> Iterator[tuple[str, int, Any, Any]]:
    """Yields each layer's name, group, spec and placement, but skips those that borrow a cache."""
    owners = {
        name: (index, spec)
        for index, group in enumerate(cache.kv_cache_groups)
        for name, spec in group.kv_cache_specs.items()
    }
    for placement in cache.kv_cache_tensors:
        for name in placement.layers:
            yield name, *owners[name], placement


def check_stage(config: VllmConfig, cache: KVCacheConfig) -> None:
    """Checks the layers that this rank holds. Needs no weights."""
    layers = list(_cached_layers(cache))
    if not layers:
        raise Unsupported("a model or pipeline stage none of whose layers keeps state")
    for name, _, spec, _ in layers if config.parallel_config.pipeline_parallel_size > 1 else ():
        if isinstance(spec, AttentionSpec) and AttentionLayer(config, cache, name, spec).opaque:
            # Stages would disagree on whether the group moves in whole blocks.
            raise Unsupported(f"pipeline parallelism with opaque attention ({name})")


def opaque_facts(config: VllmConfig, cache: KVCacheConfig) -> dict[str, str]:
    """For each layer whose state cannot be split, what a peer must match. Needs no weights."""
    modules = config.compilation_config.static_forward_context
    tp = config.parallel_config.tensor_parallel_size
    facts = {}
    for name, _, spec, _ in _cached_layers(cache):
        if isinstance(spec, MambaSpec):
            terms = recurrent.opaque_terms(modules[name], spec, tp)
        else:
            terms = AttentionLayer(config, cache, name, spec).opaque_terms()
        if terms:
            facts[f"{name}, which moves as opaque bytes,"] = terms
    return facts


def weight_facts(config: VllmConfig, cache: KVCacheConfig, rank: int) -> dict[str, str]:
    """What decides the state's values and shows only in the loaded model."""
    modules = config.compilation_config.static_forward_context
    facts = {"drafter with a cache": "none"}
    for name, _, spec, _ in _cached_layers(cache):
        if isinstance(spec, AttentionSpec):
            facts |= AttentionLayer(config, cache, name, spec).scales(rank)
        if modules[name].is_draft_layer:
            facts["drafter with a cache"] = config.speculative_config.method
    return facts


def layers_elsewhere(cache: KVCacheConfig, rank_map: RankMap) -> int:
    """How many cached layers the other stages of a pipeline hold."""
    own = {layer.name for layer in rank_map.layers}
    return sum(len(layers) for layers in layers_by_stage(cache) if own.isdisjoint(layers))


def final_at_their_hook(config: VllmConfig, rank_map: RankMap) -> dict[str, int]:
    """The layers, with their indices, whose state for a step is final when vLLM calls their hook.

    A drafter's layers call it for each draft, and all layers for each micro-batch.
    """
    if config.parallel_config.use_ubatching:
        return {}
    modules = config.compilation_config.static_forward_context
    return {
        layer.name: index
        for index, layer in enumerate(rank_map.layers)
        if not rank_map.groups[layer.page.group].recurrent
        and not modules[layer.name].is_draft_layer
    }


def map_memory(
    config: VllmConfig,
    cache: KVCacheConfig,
    groups: tuple[Group, ...],
    tensors: Mapping[str, torch.Tensor],
    rank: int,
) -> Memory:
    """Sizes and strides come from `cache`, and the runner's tensors are checked against them.

    The tensors give only what the config lacks: the kernel block size, and each layer's address,
    since the extensible cache is several allocations.
    """
    check_stage(config, cache)
    modules = config.compilation_config.static_forward_context
    tp = config.parallel_config.tensor_parallel_size
    layers, segments, refined = [], {}, list(groups)
    for name, group, spec, placement in _cached_layers(cache):
        tensor = tensors[name]
        if isinstance(spec, MambaSpec):
            if modules[name].is_draft_layer:
                # On P it would have absorbed the sampled token, or drafts.
                raise Unsupported(f"a drafter with recurrent state ({name})")
            parts = recurrent.parts(modules[name], spec, rank, tp)
            page = Page(group, placement.block_stride, parts)
        else:
            attention = AttentionLayer(config, cache, name, spec)
            page = attention.page(group, placement, tensor, rank)
            if attention.opaque:
                refined[group] = msgspec.structs.replace(groups[group], whole_blocks=True)
        if tensor.stride(0) * tensor.element_size() != page.kernel_stride:
            raise Unsupported(f"a block stride that KVCacheConfig does not give ({name})")
        layers.append(Layer(name, tensor.data_ptr(), page))
        storage = tensor.untyped_storage()
        raw = torch.empty(0, dtype=torch.uint8, device=tensor.device)
        segments[storage.data_ptr()] = raw.set_(storage)
    device = next(iter(segments.values())).device.type
    if device not in ("cpu", "cuda"):
        raise Unsupported(f"caches in {device} memory")
    if device == "cuda" and config.kv_transfer_config.kv_buffer_device == "cpu":
        raise Unsupported("kv_buffer_device=cpu for a cache on a GPU: it reads the cache in place")
    layers.sort(key=lambda layer: layer.name)
    return Memory(RankMap(tuple(refined), cache.num_blocks, tuple(layers)), list(segments.values()))
