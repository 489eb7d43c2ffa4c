"""Zaya's compressed convolutional attention and its norm, against vLLM's Triton kernels."""

from types import SimpleNamespace

import pytest

from tests.host.forking import on_host
from tests.host.test_mamba_kernels import paged

ZAYA = "models.zaya.nvidia"
QUERY_HEADS, KV_HEADS, LANES, ROTATED = 2, 1, 16, 8
HEADS, HALF = QUERY_HEADS + KV_HEADS, KV_HEADS * LANES // 2
WIDTH = HEADS * LANES


def find(name):
    from tests.host.twins import vllm

    try:
        return vllm(f"{ZAYA}.{name}")
    except (ImportError, AttributeError):
        pytest.skip("Zaya has these kernels from vLLM 0.36 on")


@on_host
def test_decode_beside_prefill():
    import torch

    from tests.host.twins import assert_twins, ints, starts_of

    def case(dtype, drafts):
        ring_pool, ring = paged((2 + drafts, WIDTH), dtype, [2, 9, 4])
        delayed_pool, delayed = paged((1 + drafts, HALF), dtype, [2, 9, 4])
        decoded = [*range(7, 8 + drafts), 4]
        positions = torch.tensor([*decoded, *range(3, 8), 0])
        proj = torch.randn(len(positions), WIDTH + 2 * HALF).to(dtype)
        shapes = [(16, ROTATED), (WIDTH, 2), WIDTH, (HEADS, 2, LANES, LANES), WIDTH, KV_HEADS, HALF]
        weights = [(torch.randn(shape) / 2).to(dtype) for shape in shapes]
        batch = {
            "num_decodes": 2,
            "num_decode_tokens": len(decoded),
            "state_indices_d": ints(9, 2),
            "query_start_loc_d": starts_of(1 + drafts, 1) if drafts else None,
            "state_indices_p": ints(4, 6),
            "has_initial_state_p": torch.tensor([True, False]),
            "query_start_loc_p": starts_of(5, 1),
        }
        out, sizes = torch.zeros_like(proj), (QUERY_HEADS, KV_HEADS, LANES, ROTATED, len(proj))
        committed = find("cca_ops.cca_qkv")(
            *(proj, out, positions, *weights, *sizes, ring, delayed),
            num_accepted_tokens=ints(1, 1) if drafts else None,
            **batch,
        )
        kept = SimpleNamespace(checkpoint_offsets=ints(3, 0), state_indices=ints(11, 0))
        find("cca_ops.cca_update_state")(
            proj, positions, ring, delayed, WIDTH, WIDTH + HALF, committed, **batch, checkpoint=kept
        )
        assert out.isfinite().all()
        return {"out": out, "ring": ring_pool, "delayed": delayed_pool}

    assert_twins(case, ["ring", "delayed"], dtype=[torch.float32, torch.bfloat16], drafts=[0, 2])


@on_host
def test_norm():
    import torch

    from tests.host.twins import assert_twins

    def case(dtype):
        hidden, residual = torch.randn(3, 24).to(dtype), torch.randn(3, 24)
        parameters = [*torch.randn(5, 24).to(dtype)]
        out, total = find("norm._scaled_residual_rms_norm")(hidden, residual, parameters, 1e-5)
        return {"out": out, "total": total}

    assert_twins(case, dtype=[torch.float32, torch.bfloat16])
