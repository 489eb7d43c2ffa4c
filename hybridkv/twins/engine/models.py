"""Has vLLM build a model from a config, with no engine around it."""

import json
import traceback
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import CONFIG_MAPPING
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from vllm.config import set_current_vllm_config
from vllm.model_executor.models import ModelRegistry
from vllm.plugins import load_general_plugins
from vllm.transformers_utils import config as configs
from vllm.utils.torch_utils import resolve_kv_cache_dtype_string

from hybridkv.probe.cache_plan import weightless
from hybridkv.probe.cache_plan.platform import become_rank_zero
from hybridkv.twins import PLAIN_CONFIG_FORMAT
from hybridkv.twins.engine.loading import DRAFT_PREFIX
from hybridkv.twins.engine.weights import draw_weights
from hybridkv.twins.layers import layer_index, layers_of
from hybridkv.twins.records import WEIGHTS_FILE, CannotTwin
from hybridkv.twins.shrinking import Config, depth_of, language_section, without_code
from hybridkv.twins.traits import Survey

_MTP = ("--speculative-config", '{"method": "mtp", "num_speculative_tokens": 1}')


def complete(folder: Path, given: Mapping[str, Any]) -> tuple[Config, tuple[str, ...]]:
    """Returns the config with its class's defaults, and the flags that stand for what it lost."""
    load_general_plugins()
    known = {*CONFIG_MAPPING.keys(), *configs._CONFIG_REGISTRY}
    flags: tuple[str, ...] = ()
    form = "hf"
    if given["model_type"] not in known:
        # Its class is remote code, which a twin never runs.
        form = PLAIN_CONFIG_FORMAT
        flags += ("--config-format", form)
    read = configs.get_config(folder, trust_remote_code=False, config_format=form)
    config = without_code(json.loads(read.to_json_string(use_diff=False)))
    config |= {key: given[key] for key in ("architectures", "model_type")}
    if not depth_of(config):
        raise CannotTwin("its config has no `num_hidden_layers`.")
    quantization = given.get("quantization_config") or language_section(given).get(
        "quantization_config"
    )
    if isinstance(quantization, dict) and (cache := _cache_dtype(quantization)) != "auto":
        flags += ("--kv-cache-dtype", cache)
    for name in config["architectures"]:
        # Each fork would import the model's module again.
        if name in ModelRegistry.models:
            kind = ModelRegistry.models[name].load_model_cls()
            if getattr(kind, "supports_transcription_only", False):
                raise CannotTwin(f"{name} only transcribes, and so completes no prompt.")
    return config, flags


def language_model(config: Mapping[str, Any]) -> Config | None:
    """Returns the config of the language model inside a wrapper, if vLLM can serve that alone."""
    if (text := language_section(config)) is config:
        return None
    by_type = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(str(text.get("model_type")))
    names = [*(text.get("architectures") or ()), by_type]
    if not (name := next((name for name in names if name in ModelRegistry.models), None)):
        return None
    outer = ("dtype", "torch_dtype", "quantization_config")
    inherited = {key: config[key] for key in outer if config.get(key) and not text.get(key)}
    if isinstance(rope := text.get("rope_parameters"), dict):
        # Over text alone, M-RoPE is plain RoPE, and only the wrapper works its positions out.
        inherited["rope_parameters"] = {k: v for k, v in rope.items() if not k.startswith("mrope")}
    return {**text, **inherited, "architectures": [name]}


def _cache_dtype(quantization: Mapping[str, Any]) -> str:
    model = SimpleNamespace(hf_config=SimpleNamespace(quantization_config=quantization))
    named: str = resolve_kv_cache_dtype_string("auto", model)
    return "fp8" if named == "auto" and quantization.get("kv_cache_scheme") else named


def survey(folder: Path, flags: Sequence[str]) -> Survey:
    flags = (*flags, "--skip-tokenizer-init", "--language-model-only")
    config = weightless.configure(str(folder), flags)
    plain_block = config.cache_config.block_size
    plan, model = weightless.plan_configured(config)
    modules: dict[int, set[str]] = {}
    for name, module in model.named_modules():
        if (index := layer_index(name)) is not None:
            modules.setdefault(index, set()).add(type(module).__name__)
    written = json.loads((folder / "config.json").read_bytes())
    paths = {id(module): name for name, module in model.named_modules()}
    caches = config.compilation_config.static_forward_context
    indices = {name: layer_index(paths.get(id(cache), name)) for name, cache in caches.items()}
    text = config.model_config.hf_text_config
    is_chunked = any("Chunked" in group.manager for group in plan.groups)
    parameters = dict(model.named_parameters())
    return Survey(
        plan=plan,
        layers=layers_of(plan, indices, modules, depth_of(written) or 0),
        query_heads=language_section(written).get("num_attention_heads") or 0,
        chunk=text.attention_chunk_size if is_chunked else None,
        plain_block=plain_block,
        experts=max((len(p) for n, p in parameters.items() if n.endswith("w2_weight")), default=0),
        parameters={name: parameter.numel() for name, parameter in parameters.items()},
        is_multimodal=config.model_config.is_multimodal_model,
    )


def draw(folder: Path, flags: Sequence[str]) -> str | None:
    """Writes the weights. Returns why they have none for an MTP drafter, if so."""
    config = weightless.configure(str(folder), flags)
    # In this mode `torch.empty` gives NaN, which tells it from a value that a layer has set.
    torch.use_deterministic_algorithms(True)
    with set_current_vllm_config(config):
        become_rank_zero(config)
        weights, ends = draw_weights(weightless.build_model(config, config.model_config, "cpu"))
    reason = None
    try:
        config = weightless.configure(str(folder), (*flags, *_MTP))
        with set_current_vllm_config(config):
            weightless.build_model(config, config.model_config)
            drafted, _ = draw_weights(weightless.build_drafter(config, "cpu"), ends)
        weights |= {DRAFT_PREFIX + name: weight for name, weight in drafted.items()}
    except Exception as error:
        traceback.print_exc()
        reason = " ".join(str(error).split())[:200] or type(error).__name__
    save_file(weights, folder / WEIGHTS_FILE, metadata={"format": "pt"})
    return reason
