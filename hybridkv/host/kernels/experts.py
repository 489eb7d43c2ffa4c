"""Unquantised experts. On a GPU these are partly C++, which cannot run here."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)

_PLAIN: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "relu2": lambda x: x.relu().square(),
}
# vLLM's kernel for gpt-oss has these built in, whatever the layer says.
_OAI_LIMIT, _OAI_SLOPE = 7.0, 1.702
_STEP_LIMIT = 7.0


def activation_of(layer: Any) -> Callable[[Tensor], Tensor]:
    """What lies between an expert's two projections."""
    name, limit, config = layer.activation.value, layer.swiglu_limit, layer.moe_config
    if name.endswith("_no_mul") and (ungated := _PLAIN.get(name.removesuffix("_no_mul"))):
        return ungated
    if name == "swigluoai":
        return lambda x: _clamped(x[:, ::2], x[:, 1::2], _OAI_LIMIT, _OAI_SLOPE, 1.0)
    if name == "swigluoai_uninterleave":
        slope = 1.0 if layer.swiglu_alpha is None else layer.swiglu_alpha
        return _by_halves(_clamped, limit, slope, layer.swiglu_beta or 0.0)
    if name == "silu" and limit is not None:
        return _by_halves(_clamped, limit, 1.0, 0.0)
    if name == "swiglustep":
        return _by_halves(_clamped_after, _STEP_LIMIT if limit is None else limit)
    if name == "situ":
        up_limit = config.activation_situ_linear_beta or 0.0
        return _by_halves(_softly_clamped, config.activation_situ_beta, up_limit)
    if name in _PLAIN:
        return _by_halves(lambda gate, up: _PLAIN[name](gate) * up)
    raise ValueError(f"The host platform has no kernel for the activation {name} in experts.")


def _by_halves(gated: Callable[..., Tensor], *settings: float) -> Callable[[Tensor], Tensor]:
    return lambda x: gated(*x.chunk(2, -1), *settings)


def _clamped(gate: Tensor, up: Tensor, limit: float, slope: float, shift: float) -> Tensor:
    gate = gate.clamp_max(limit)
    return (up.clamp(-limit, limit) + shift) * gate * (gate * slope).sigmoid()


def _clamped_after(gate: Tensor, up: Tensor, limit: float) -> Tensor:
    return functional.silu(gate).clamp_max(limit) * up.clamp(-limit, limit)


def _softly_clamped(gate: Tensor, up: Tensor, gate_limit: float, up_limit: float) -> Tensor:
    def soften(x: Tensor, limit: float) -> Tensor:
        return (x / limit).tanh() * limit if limit > 0 else x

    return gate.sigmoid() * soften(gate, gate_limit) * soften(up, up_limit)


@UnquantizedFusedMoEMethod.register_oot
class HostExperts(UnquantizedFusedMoEMethod):
    @property
    def is_monolithic(self) -> bool:
        return False

    def process_weights_after_loading(self, layer: Any) -> None:
        """The weights stay as they were loaded. An unknown activation is refused here."""
        activation_of(layer)

    def apply(
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **shared: Any
    ) -> Tensor:
        """This rank's share of the routed output. vLLM has run the shared experts already."""
        activate = activation_of(layer)
        if layer.expert_map is not None:
            topk_ids = torch.where(topk_ids < 0, -1, layer.expert_map[topk_ids])
        out = torch.zeros(x.shape, dtype=torch.float32)
        for expert in topk_ids[topk_ids >= 0].unique().tolist():
            tokens, choices = (topk_ids == expert).nonzero().unbind(1)
            hidden, weights = x[tokens], topk_weights[tokens, choices, None]
            first, second = None, None
            if self.moe.has_bias:
                first, second = layer.w13_bias[expert], layer.w2_bias[expert]
            if layer.apply_router_weight_on_input:
                hidden, weights = hidden * weights.to(x.dtype), torch.ones(())
            hidden = activate(functional.linear(hidden, layer.w13_weight[expert], first))
            hidden = functional.linear(hidden, layer.w2_weight[expert], second)
            out.index_add_(0, tokens, hidden.float() * weights)
        return out.to(x.dtype)
