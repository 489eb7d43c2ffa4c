"""Finds the parts of each layer's state in a running model, and names what it cannot read."""

from dataclasses import dataclass, field
from typing import Any

from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.v1.kv_cache_interface import AttentionSpec, MambaSpec

from hybridkv.state import families
from hybridkv.state.layer import Layer
from hybridkv.state.paged import LayerSite, PagedPart

# Ring buffers and the like have other rules for what is live.
_MANAGERS = (
    "FullAttentionManager",
    "SlidingWindowManager",
    "ChunkedLocalAttentionManager",
    "MambaManager",
)


@dataclass
class Survey:
    """Every layer that has a cache is in `kinds`, and in `opaque` or `unchecked` with a reason."""

    parts: list[PagedPart] = field(default_factory=list)
    """In the model's order."""
    kinds: dict[str, str] = field(default_factory=dict)
    opaque: dict[str, str] = field(default_factory=dict)
    unchecked: dict[str, str] = field(default_factory=dict)


def survey(runner: Any, rank: int) -> Survey:
    modules = runner.compilation_config.static_forward_context
    groups = {
        name: (index, group)
        for index, group in enumerate(runner.kv_cache_config.kv_cache_groups)
        for name in group.layer_names
    }
    found, owners = Survey(), _owners(runner)
    for name in [*modules, *sorted(groups.keys() - modules)]:
        module = modules.get(name)
        if target := getattr(module, "kv_sharing_target_layer_name", None):
            found.kinds[name] = f"reads the K/V of {target}"
        elif name in groups:
            try:
                layer = _layer(runner, rank, name, *groups[name], owners.get(id(module)))
                _split(found, layer, groups[name][1].kv_cache_specs[name], runner)
            except ValueError as reason:
                found.kinds[name], found.unchecked[name] = "not checked", str(reason)
    return found


def _layer(runner: Any, rank: int, name: str, index: int, group: Any, owner: Any) -> Layer:
    config = runner.vllm_config
    module = config.compilation_config.static_forward_context.get(name)
    if module is None:
        raise ValueError("it belongs to no layer of the model")
    if group.manager_cls.__name__ not in _MANAGERS:
        raise ValueError(f"its blocks follow the rules of {group.manager_cls.__name__}")
    spec = group.kv_cache_specs[name]
    is_draft = name in getattr(runner.speculator, "draft_attn_layer_names", ())
    kept = getattr(group.manager_config.params, "sliding_window", None)
    chunk = getattr(module, "attention_chunk_size", None)
    site = LayerSite(
        layer=name,
        rank=rank,
        # Each rank computes all of Zaya's heads, though its spec does not say so.
        tp=1
        if type(owner).__name__ == "ZayaAttention"
        else config.parallel_config.tensor_parallel_size,
        group=index,
        block_size=group.block_size,
        window=chunk or getattr(module, "sliding_window", None) or kept,
        is_chunked=bool(chunk),
        lookahead=config.num_prefill_lookahead_tokens if is_draft else 0,
    )
    if isinstance(spec, MambaSpec):
        if is_draft:
            raise ValueError("it is a draft model's recurrent state")
        if config.cache_config.use_replayssm:
            raise ValueError("ReplaySSM keeps part of its state in a ring")
        tensors = tuple(module.kv_cache)
        return Layer(site=site, module=module, tensors=tensors, taps_last=is_conv_state_dim_first())
    if not isinstance(spec, AttentionSpec) or spec.tokens_per_state != 1:
        raise ValueError("it keeps neither one entry for each token nor one state for a request")
    heads = spec.num_kv_heads * site.tp
    if spec.num_kv_heads == 1:
        # Ranks may hold copies. Layers of one model can differ, so the config is the last resort.
        model = config.speculative_config.draft_model_config if is_draft else config.model_config
        total = getattr(owner, "total_num_kv_heads", None) or model.get_total_num_kv_heads()
        heads = min(heads, total)
    cache = runner.kv_caches_by_layer[name]
    return Layer(site=site, module=module, tensors=(cache,), kv_heads=heads)


def _split(found: Survey, layer: Layer, spec: Any, runner: Any) -> None:
    name = layer.site.layer
    try:
        kind, parts = families.split(layer)
    # AttributeError and RuntimeError come from a layer that a later vLLM has rebuilt.
    except (ValueError, AttributeError, RuntimeError) as reason:
        if not isinstance(spec, MambaSpec):
            backend = layer.module.get_attn_backend().get_name()
            packer = f"{backend}, {runner.cache_config.cache_dtype}"
            if layer.tensors[0].element_size() == 1 and hasattr(layer.module, "_k_scale"):
                scales = layer.module._k_scale.tolist(), layer.module._v_scale.tolist()
                packer += f", scales {scales}"
            parts = layer.opaque_blocks(packer)
        elif runner.vllm_config.num_speculative_tokens:
            raise ValueError(f"{reason}, so its scratch for drafts cannot be left out") from None
        else:
            parts = layer.opaque_states()
        kind, found.opaque[name] = "opaque", str(reason)
    found.kinds[name] = kind
    found.parts += parts


def _owners(runner: Any) -> dict[int, Any]:
    """Each module's parent, by the module's `id`."""
    models = filter(None, (runner.get_model(), runner.get_draft_model()))
    return {
        id(child): parent
        for model in models
        for parent in model.modules()
        for child in parent.children()
    }
