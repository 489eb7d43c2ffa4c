"""Large matrix products through oneDNN, with each linear layer's weight laid out for it once.

torch's own calls repack a bfloat16 weight every time, emulate bfloat16 on a CPU without it, and
give float32 to MKL, which is several times slower on AMD's CPUs.
"""

import functools
from typing import Any

import torch
from torch import Tensor

# Below these sizes, the call to oneDNN costs more than the product.
_FEWEST_WEIGHTS = 1 << 16
_FEWEST_EMULATED_WEIGHTS = 1 << 15
FEWEST_MULTIPLICATIONS = 1 << 22
_TYPICAL_ROWS = 64


def product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right.T`, for matrices."""
    if (
        len(left) * right.numel() < FEWEST_MULTIPLICATIONS
        or not torch.backends.mkldnn.is_available()
    ):
        return left @ right.T
    # If `right` has gaps, oneDNN falls back to code a thousand times slower.
    right = right.T.contiguous().T if right.stride(0) == 1 else right.contiguous()
    return torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], "")


def pack_linear_layers(model: torch.nn.Module) -> None:
    """Each layer keeps its weight as well, since vLLM's models read weights directly."""
    if not torch.backends.mkldnn.is_available():
        return
    from vllm.model_executor.layers.linear import UnquantizedLinearMethod
    from vllm.model_executor.layers.vocab_parallel_embedding import (
        ParallelLMHead,
        UnquantizedEmbeddingMethod,
    )

    for layer in model.modules():
        method: Any = getattr(layer, "quant_method", None)
        is_head = isinstance(layer, ParallelLMHead) and type(method) is UnquantizedEmbeddingMethod
        if is_head or type(method) is UnquantizedLinearMethod:
            weight: Any = layer.weight
            is_emulated = weight.dtype == torch.bfloat16 and not _has_bfloat16()
            fewest = _FEWEST_EMULATED_WEIGHTS if is_emulated else _FEWEST_WEIGHTS
            if weight.dim() == 2 and weight.numel() >= fewest:
                method.apply = functools.partial(_multiply, _pack(weight.data))


def _pack(weight: Tensor) -> Tensor:
    native = weight.dtype == torch.bfloat16 and _has_bfloat16()
    return torch.ops.mkldnn._reorder_linear_weight(
        weight if native else weight.float(), _TYPICAL_ROWS
    )


def _multiply(packed: Tensor, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
    if packed.dtype != x.dtype and x.numel() == x.shape[-1]:
        # One row is bound by memory, and the stored weight is half the size of the widened one.
        return torch.nn.functional.linear(x, layer.weight, bias)
    bias = None if bias is None else bias.to(packed.dtype)
    out = torch.ops.mkldnn._linear_pointwise(x.to(packed.dtype), packed, bias, "none", [], "")
    return out.to(x.dtype)


def _has_bfloat16() -> bool:
    """oneDNN alone would also say yes to plain AVX-512, where it emulates bfloat16."""
    return torch.ops.mkldnn._is_mkldnn_bf16_supported() and torch.cpu._is_avx512_bf16_supported()
