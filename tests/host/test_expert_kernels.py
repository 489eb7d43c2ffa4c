"""Experts' activations and routing, against the torch that vLLM has for other uses."""

from types import SimpleNamespace as Bag

import pytest

from tests.host.forking import on_host


def experts(activation, limit=None, alpha=None, beta=None, situ=(None, None)):
    config = Bag(activation_situ_beta=situ[0], activation_situ_linear_beta=situ[1])
    settings = {"swiglu_limit": limit, "swiglu_alpha": alpha, "swiglu_beta": beta}
    return Bag(activation=Bag(value=activation), moe_config=config, **settings)


@on_host
def test_activations_agree_with_those_of_dense_layers():
    import torch
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.model_executor.layers import activation as dense
    from vllm.model_executor.layers.fused_moe.activation import MoEActivation

    from hybridkv.host.kernels.experts import activation_of

    with set_current_vllm_config(VllmConfig()):
        pairs = [
            (experts("silu"), dense.SiluAndMul()),
            (experts("silu", 3.0), dense.SiluAndMulWithClamp(3.0)),
            (experts("gelu"), dense.GeluAndMul()),
            (experts("gelu_tanh"), dense.GeluAndMul("tanh")),
            (experts("relu2_no_mul"), dense.ReLUSquaredActivation()),
            (experts("swigluoai"), dense.SwigluOAIAndMul()),
            (experts("swigluoai_uninterleave", 4, 1.5, 1), dense.SiluAndMulWithClamp(4, 1.5, 1)),
            (experts("swiglustep"), dense.SwigluStepAndMul()),
            (experts("swiglustep", 2.0), dense.SwigluStepAndMul(2.0)),
            (experts("situ", situ=(4.0, None)), dense.SituAndMul(4.0)),
            (experts("situ", situ=(4.0, 2.0)), dense.SituAndMul(4.0, 2.0)),
        ]
    x = 6 * torch.randn(9, 32, generator=torch.Generator().manual_seed(0))
    for layer, expected in pairs:
        torch.testing.assert_close(activation_of(layer)(x), expected.forward_native(x))
    for known in MoEActivation:
        activation_of(experts(known.value))
    with pytest.raises(ValueError, match="no kernel for the activation new"):
        activation_of(experts("new"))


@on_host
def test_routing_agrees_with_vllms_grouped_choice_in_one_group():
    import itertools

    import torch

    from tests.host.twins import vllm

    routers = "model_executor.layers.fused_moe.router"
    choose = vllm(f"{routers}.fused_topk_bias_router.fused_topk_bias")
    grouped = vllm(f"{routers}.grouped_topk_router.grouped_topk")
    torch.manual_seed(0)
    logits, bias = torch.randn(7, 16), torch.randn(16)

    def by_expert(weights, ids):
        return torch.zeros(7, 16).scatter(1, ids.long(), weights)

    cases = itertools.product(("softmax", "sigmoid"), (None, bias), (False, True))
    for scoring, shift, renormalize in cases:
        actual = choose(logits, logits, scoring, shift, 3, renormalize, routed_scaling_factor=2.5)
        expected = grouped(logits, logits, 3, renormalize, 1, 1, scoring, 2.5, shift)
        torch.testing.assert_close(by_expert(*actual), by_expert(*expected))

    scores, tokens = logits.exp().log1p().sqrt(), torch.arange(7).flip(0)
    table = torch.rand(7, 16).topk(3).indices.int()
    for hashes, ids in ((None, (scores + bias).topk(3).indices), (table, table[tokens].long())):
        actual = choose(logits, logits, "sqrtsoftplus", bias, 3, False, None, tokens, hashes)
        torch.testing.assert_close(by_expert(*actual), by_expert(scores.gather(1, ids), ids))
