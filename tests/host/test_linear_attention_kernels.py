"""Bailing's linear attention and its norms, against vLLM's Triton kernels."""

from tests.host.forking import on_host
from tests.host.test_mamba_kernels import paged

BAILING = "model_executor.layers.mamba.linear.bailing_linear_attn"
HEADS, LANES = 2, 64
STATE = (HEADS, LANES, LANES)


def slopes():
    import torch

    return torch.tensor([0.3, 0.01]).view(HEADS, 1, 1)


@on_host
def test_prefill():
    import torch

    from tests.host.twins import assert_twins, vllm

    def case(tokens):
        pool, state = paged(STATE, torch.float32, [3])
        vectors = torch.randn(3, HEADS, tokens, LANES)
        out = vllm(f"{BAILING}.jit_linear_forward_prefix")(*vectors, state[3], slopes(), 256)
        return {"out": out, "pool": pool}

    assert_twins(case, tokens=[2, 70])


@on_host
def test_decode_with_and_without_drafts():
    import torch

    from tests.host.twins import assert_twins, ints, starts_of, vllm

    def case(dtype):
        pool, state = paged(STATE, dtype, [3, 7])
        step = vllm(f"{BAILING}.linear_attention_decode")
        out = step(*torch.randn(3, 3, HEADS, LANES), state, slopes(), ints(7, -1, 3))

        draft_pool, state = paged(STATE, dtype, [2, 9])
        drafted = vllm(f"{BAILING}.bailing_linear_attention_decode_spec")(
            *(*torch.randn(3, 8, HEADS, LANES), state, slopes()),
            *(ints([5, 6, 2], [9, 1, 4], [-1, -1, -1]), starts_of(3, 2, 1), ints(3, 1, 1)),
            q_start=0,
            q_end=6,
            slot_start=0,
            slot_end=3,
            block_size=32,
        )
        assert state[[5, 6, 2, 9, 1]].isfinite().all()
        # vLLM leaves the output of a padding row uninitialised.
        return {"out": out[::2], "pool": pool, "drafted": drafted, "draft pool": draft_pool}

    assert_twins(case, dtype=[torch.float32, torch.bfloat16])


@on_host
def test_norm():
    import torch

    from tests.host.twins import assert_twins, vllm

    def case(activation, gate_last, group):
        x, z = torch.randn(2, 3, 32)
        out = vllm("third_party.flash_linear_attention.ops.layernorm_guard.rmsnorm_fn")(
            *(x, torch.randn(32), None, z if activation else None, 1e-5, group, gate_last),
            activation=activation or "swish",
        )
        return {"out": out}

    activations = [None, "swish", "sigmoid"]
    assert_twins(case, activation=activations, gate_last=[True, False], group=[None, 16])
