"""What an engine says of itself to a check. Imports nothing heavy."""

import os
from typing import Any

import msgspec

from hybridkv.compat.differences import cache_dtype_flag
from hybridkv.host.environment import platform_plugin, selected_kernels
from hybridkv.probe.images import ImageSupport, image_support

_TRANSFER_SETTINGS = (
    "kv_connector",
    "kv_connector_module_path",
    "kv_connector_extra_config",
    "kv_role",
    "kv_load_failure_policy",
    "engine_id",
)


class DescribeEngine(msgspec.Struct, tag=True):
    """Answered with `EngineFacts`. It installs no hooks."""


class EngineFacts(msgspec.Struct, kw_only=True):
    model: str
    served_model_names: list[str]
    vllm: str
    device: str
    kernels: str
    tp: int
    flags: list[str]
    """The settings that shape the cache and its steps, as vLLM resolved them."""
    transfer: dict[str, Any]
    draft_model: str | None = None
    """The draft model's name, if it has a checkpoint of its own."""
    drafts_from_hidden_states: bool = False
    dtype: str
    max_model_len: int
    max_batched_tokens: int
    vocab_size: int
    prefix_caching: bool
    async_scheduling: bool
    draft_tokens: int
    has_experts: bool
    is_quantized: bool
    """Whether its weights are."""
    images: ImageSupport | None = None


def _name(model: str) -> str:
    """Puts ./ before a relative folder, so that it is never taken for a Hugging Face model id."""
    return os.path.join(".", model) if os.path.exists(model) else model


def describe_engine(config: Any) -> EngineFacts:
    import vllm
    import vllm.envs
    from vllm.platforms import current_platform

    model, cache, scheduler = config.model_config, config.cache_config, config.scheduler_config
    dtype = str(model.dtype).removeprefix("torch.")
    settings = {
        "--dtype": dtype,
        "--quantization": model.quantization,
        "--max-model-len": model.max_model_len,
        "--block-size": cache.block_size,
        "--kv-cache-dtype": cache_dtype_flag(cache),
        "--mamba-ssm-cache-dtype": cache.mamba_ssm_cache_dtype,
        "--max-num-batched-tokens": scheduler.max_num_batched_tokens,
    }
    if (stages := config.parallel_config.pipeline_parallel_size) > 1:
        settings["--pipeline-parallel-size"] = stages
    flags = [str(word) for flag in settings.items() if flag[1] is not None for word in flag]
    flags.append(f"--{'' if cache.enable_prefix_caching else 'no-'}enable-prefix-caching")
    flags.append(f"--{'' if scheduler.async_scheduling else 'no-'}async-scheduling")
    draft_model = model.model
    if drafts := config.speculative_config:
        draft_model = getattr(drafts.draft_model_config, "model", draft_model)
        draft = {"method": drafts.method, "num_speculative_tokens": drafts.num_speculative_tokens}
        flags += ["--speculative-config", msgspec.json.encode(draft).decode()]
    transfer = {name: getattr(config.kv_transfer_config, name, None) for name in _TRANSFER_SETTINGS}
    if "MooncakeConnector" in str(transfer):
        transfer["bootstrap_port"] = vllm.envs.VLLM_MOONCAKE_BOOTSTRAP_PORT
    return EngineFacts(
        model=_name(model.model),
        served_model_names=[model.served_model_name],
        vllm=vllm.__version__,
        device=current_platform.device_type,
        kernels=selected_kernels() if platform_plugin() else "vllm",
        tp=config.parallel_config.tensor_parallel_size,
        flags=flags,
        transfer={name: value for name, value in transfer.items() if value},
        draft_model=None if draft_model == model.model else _name(draft_model),
        drafts_from_hidden_states=bool(drafts and drafts.uses_target_hidden_states),
        dtype=dtype,
        max_model_len=model.max_model_len,
        max_batched_tokens=scheduler.max_num_batched_tokens,
        vocab_size=model.get_vocab_size(),
        prefix_caching=cache.enable_prefix_caching,
        async_scheduling=bool(scheduler.async_scheduling),
        draft_tokens=config.num_speculative_tokens,
        # A config may give a number of experts though no layer has any.
        has_experts=bool(config.compilation_config.static_all_moe_layers),
        is_quantized=bool(model.quantization),
        images=image_support(config),
    )
