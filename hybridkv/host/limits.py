"""What the host platform cannot run, with the cause. Imports nothing heavy."""

from collections.abc import Iterable, Mapping
from typing import Any

from hybridkv.errors import UsageError

CANNOT_RUN = "The host platform cannot run"
"""An engine's error begins so where the host lacks a kernel, which is no fault of vLLM's."""
_POOLED = "its indexer pools several tokens into one key, and keeps the newest in a ring"
# By the start of an architecture's name: the config's field that brings the cause, and the cause.
_CAUSES = {
    "DeepseekV4": (None, "its attention reads compressed tokens, with FlashMLA or FlashInfer"),
    "Dots3Note": (None, "its attention imports FlashAttention's extension for CUDA"),
    "Flint": (None, "its attention calls FlashInfer directly"),
    "Glm5Next": ("index_topk", _POOLED),
    "HYV4Flash": (None, _POOLED),
    "Inkling": (None, "its attention adds a relative bias, in a kernel of FlashAttention 4"),
    "MistralLarge4": (None, "vLLM imports it only on CUDA and ROCm"),
    "Nemotron4": ("index_topk", "its sparse attention (`index_topk`) calls FlashInfer directly"),
    "Qwen4": ("indexer_budget", _POOLED),
    "Step5": ("sparse_config", _POOLED),
}


def why_it_needs_a_gpu(architecture: str, text_config: Mapping[str, Any]) -> str | None:
    for start, (field, cause) in _CAUSES.items():
        if architecture.startswith(start) and (field is None or text_config.get(field)):
            return cause
    return None


def refuse_what_needs_a_gpu(architectures: Iterable[str], text_config: Mapping[str, Any]) -> None:
    for architecture in architectures:
        if cause := why_it_needs_a_gpu(architecture, text_config):
            raise UsageError(
                f"{architecture} needs a GPU: {cause}. The host has no kernels for that."
            )


def refuse_layers_without_kernels(layers: Iterable[Any]) -> None:
    """The host warms nothing up, so such a layer would otherwise end the first request."""
    for layer in layers:
        is_kimis = type(layer).__module__.startswith("vllm.models.kimi_k3.")
        if is_kimis and getattr(layer, "kv_cache_dtype", "").startswith("fp8"):
            raise NotImplementedError(f"{CANNOT_RUN} Kimi's MLA layer with an fp8 cache.")
