"""Each of vLLM's three copies of Kimi's delta attention, against its Triton kernels."""

import pytest

from tests.host.forking import on_host, opt_in
from tests.host.test_mamba_kernels import paged

KIMI = "models.kimi_k3.nvidia.ops.third_party.kda"
GLM = "models.glm5next.nvidia.ops.third_party.kda"
BAILING = "third_party.flash_linear_attention.ops.kda"
HEADS, LANES = 2, 16
STATE = (HEADS, LANES, LANES)
UNIT_KEYS = {"use_qk_l2norm_in_kernel": True}


def inputs(tokens, dtype):
    """q, k and v; the raw gate and beta; A_log and dt_bias."""
    import torch

    q, k, v, gate = torch.randn(4, 1, tokens, HEADS, LANES).to(dtype)
    beta = torch.randn(1, tokens, HEADS).to(dtype)
    return (q, k, v), gate, beta, torch.randn(HEADS) / 2, torch.randn(HEADS * LANES) - 3


def bailing_gates(gate, beta, rates, bias, bound):
    from tests.host.twins import vllm

    decay = vllm(f"{BAILING}.fused_kda_gate")(
        gate.flatten(2), rates, LANES, bias, lower_bound=bound
    )
    return decay, beta.float().sigmoid()


@pytest.mark.parametrize("bound", [None, opt_in(-2.0)])
@pytest.mark.parametrize("copy", [KIMI, opt_in(GLM), opt_in(BAILING)])
@on_host
def test_prefill(copy, bound):
    import torch

    from tests.host.twins import assert_twins, ints, starts_of, vllm

    def case(dtype):
        lengths = (2, 70)
        vectors, gate, beta, rates, bias = inputs(sum(lengths), dtype)
        kept = torch.zeros(len(lengths), *STATE)
        options = UNIT_KEYS | {
            "initial_state": torch.randn(len(lengths), *STATE),
            "output_final_state": True,
            "cu_seqlens": starts_of(*lengths),
            "checkpoint_state": kept,
            "checkpoint_offsets": ints(0, 64),
            "lower_bound": bound,
        }
        if copy == BAILING:
            gates = bailing_gates(gate, beta, rates, bias, bound)
            out, states = vllm(f"{copy}.chunk_kda")(*vectors, *gates, **options)
        else:
            if copy == GLM:
                beta = beta.float().sigmoid()
                options |= {"safe_gate": bool(bound), "lower_bound": bound or -5.0}
            scan = vllm(f"{copy}.chunk_kda_with_fused_gate")
            out, states = scan(*vectors, gate, beta, rates, bias, **options)
        assert kept[1].all()
        return {"out": out, "states": states, "checkpoint": kept}

    assert_twins(case, dtype=[torch.float16])


@pytest.mark.parametrize("copy", [KIMI, opt_in(GLM), BAILING])
@on_host
def test_decode_with_drafts(copy):
    import torch

    from tests.host.twins import assert_twins, ints, starts_of, vllm

    def case(dtype, bound):
        pool, state = paged(STATE, torch.float32, [2, 9])
        vectors, gate, beta, rates, bias = inputs(6, dtype)
        where = {
            "initial_state": state,
            "cu_seqlens": starts_of(3, 2, 1),
            "ssm_state_indices": ints([5, 6, 2], [9, 1, 4], [0, 0, 0]),
            "num_accepted_tokens": ints(3, 1, 1),
        }
        if copy == BAILING:
            gates = bailing_gates(gate, beta, rates, bias, bound)
            step = vllm(f"{copy}.fused_recurrent_kda_fwd")
            out, _ = step(*vectors, *gates, LANES**-0.5, **where, **UNIT_KEYS)
        elif copy == GLM:
            gates = {"a_log": rates, "g_bias": bias, "lower_bound": bound}
            raw = {"sigmoid_beta": True, "compute_gate": True}
            step = vllm(f"{copy}.fused_recurrent_kda")
            out, _ = step(*vectors, gate, beta, **where, **gates, **raw)
        else:
            step, out = vllm(f"{copy}.fused_recurrent_kda"), torch.zeros_like(gate)
            step(*vectors, gate, beta, rates, bias, bound, **where, out=out)
        assert state[[5, 6, 2, 9, 1]].isfinite().all()
        # vLLM may leave the output of the null block's sequence uninitialised.
        return {"out": out[:, :5], "pool": pool}

    bounds = [-2.0] if copy == GLM else [None, -2.0]
    assert_twins(case, dtype=[torch.float32, torch.bfloat16], bound=bounds)


@on_host
def test_decode_from_the_packed_output_of_conv():
    import torch

    from tests.host.test_mamba_kernels import OPS
    from tests.host.twins import assert_twins, ints, vllm

    def case(dtype, bound):
        vectors, *gates = inputs(3, dtype)
        x, blocks = torch.cat(vectors, dim=2)[0].flatten(1), ints(7, 0, 3)
        conv_pool, conv = paged((x.shape[1], 3), dtype, [3, 7])
        packed = torch.zeros_like(x)
        vllm(f"{OPS}.causal_conv1d.causal_conv1d_update")(
            x, conv, torch.randn(x.shape[1], 4), None, "silu", blocks, out=packed
        )
        pool, state = paged(STATE, torch.float32, [3, 7])
        step = vllm(f"{KIMI}.fused_recurrent_kda_packed_decode")
        out, _ = step(x, *gates, bound, state, blocks)
        return {"x": x, "conv": conv_pool, "packed": packed[::2], "out": out, "pool": pool}

    assert_twins(case, ["x", "conv"], dtype=[torch.float32, torch.bfloat16], bound=[None, -2.0])


@on_host
def test_the_blocks_of_the_running_state():
    import torch

    from tests.host.twins import assert_twins, ints, vllm

    def case():
        tables = torch.randint(1, 99, (2, 4, 6), dtype=torch.int32)
        addresses = ints(*(table.data_ptr() for table in tables), dtype=torch.int64)
        found = torch.zeros(2, 4, 3, dtype=torch.int32)
        vllm("v1.worker.mamba_utils.get_aligned_state_indices_multi_group_kernel")[(1,)](
            *(addresses, ints(0, 16, 33, 5), found, 6, 1, *found.stride(), 3),
            CACHE_BLOCK_SIZE=16,
            NUM_GROUPS=2,
            BLOCK_GROUPS=2,
            NUM_STATE_SLOTS=3,
            BLOCK_STATE_SLOTS=4,
            BLOCK_ROWS=32,
        )
        return {"found": found}

    assert_twins(case)


@on_host
def test_attention_over_residuals():
    import torch

    from tests.host.twins import assert_twins, vllm

    def case(dtype, earlier):
        prefix, delta = torch.randn(2, 3, LANES).to(dtype)
        blocks, weights = torch.randn(3, 4, LANES).to(dtype), torch.randn(3, LANES).to(dtype)
        attend = vllm("models.kimi_k3.nvidia.ops.attn_res.attn_res")
        out = attend(prefix, delta, blocks, *weights, earlier, earlier, 1e-6, 1e-5)
        return {"out": out, "prefix": prefix, "blocks": blocks}

    assert_twins(case, dtype=[torch.float32, torch.bfloat16], earlier=[0, 2])
