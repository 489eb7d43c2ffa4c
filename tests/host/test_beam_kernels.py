"""Beam's norms, against vLLM's Triton kernels."""

import pytest

from tests.host.forking import on_host

TOKENS, HEADS, LANES = 5, 2, 16


def find(name):
    from tests.host.twins import vllm

    try:
        return vllm(f"models.beam.nvidia.{name}")
    except (ImportError, AttributeError):
        pytest.skip("this vLLM has no Beam")


@on_host
def test_norms_and_the_gate():
    import torch

    from tests.host.twins import assert_twins

    def case(dtype):
        x, residual = torch.randn(2, TOKENS, HEADS * LANES).to(dtype)
        first, second = torch.randn(2, HEADS * LANES).to(dtype)
        hidden, normed = find("layernorm.beam_norm_residual_norm")(
            x, residual, first, 1e-6, second, 1e-5, (0.5, 1.5)
        )
        gated = find("attention_ops.beam_output_gate")(
            x, residual, first[:HEADS], num_heads=HEADS, head_dim=LANES
        )
        plain = find("layernorm.beam_rms_norm")(x, first, 1e-6)
        return {"hidden": hidden, "normed": normed, "gated": gated, "plain": plain}

    assert_twins(case, dtype=[torch.float32, torch.bfloat16])


@on_host
def test_keys_are_rotated_and_stored():
    import torch

    from tests.host.twins import assert_twins

    def case(dtype, rotated):
        q, k, v = torch.randn(3, TOKENS, HEADS * LANES).to(dtype)
        cache = torch.zeros(3, HEADS, 4, 2 * LANES, dtype=dtype)
        q, k = find("attention_ops.beam_qk_norm_rope")(
            *(q, k, *torch.randn(2, LANES).to(dtype), 1e-6, torch.arange(TOKENS) * 3),
            *(torch.randn(16, rotated) if rotated else None, LANES, rotated),
            value=v,
            kv_cache=cache,
            slot_mapping=torch.tensor([9, -1, 2, 3, 4]),
        )
        return {"q": q, "k": k, "cache": cache}

    assert_twins(case, dtype=[torch.bfloat16], rotated=[0, 8])
