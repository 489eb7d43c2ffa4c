"""Sparse MLA and its indexer, against `transformers` and against vLLM's own Triton source."""

import statistics
import tempfile

import pytest

from hybridkv.toys.recipe import COMMON_SERVE_ARGS
from tests.host import shrunk
from tests.host.forking import on_host, opt_in, use_torch_kernels

INDEXER = "v1.attention.backends.mla.indexer"


@pytest.mark.parametrize(
    ("model_type", "flags"),
    [
        ("deepseek_v32", "--block-size 128"),
        opt_in("deepseek_v32", "--tensor-parallel-size 2"),
        opt_in("glm_moe_dsa", ""),
        opt_in("hy_v4", ""),
    ],
)
@on_host
def test_it_agrees_with_transformers(model_type, flags):
    from tests.host import engines, sparse

    use_torch_kernels()
    with tempfile.TemporaryDirectory() as folder:
        path = sparse.build(model_type, folder)
        engine = engines.start(path, *COMMON_SERVE_ARGS, *flags.split())
        prompts = [engines.prompt_of(length) for length in (1, 50, 64, 65, 80, 100, 129, 150, 260)]
        outputs = engines.generate(engine, prompts, max_tokens=8)
        outputs += engines.generate(engine, [prompts[-2] + engines.prompt_of(20)])
        reference = sparse.round_the_index(engines.reference_model(path))
        errors = [engines.largest_logprob_error([output], reference) for output in outputs]

    print(errors)
    assert outputs[-1].num_cached_tokens == 128
    assert max(errors[:2]) < 1e-4
    # Beyond the top-k, a value that rounds to fp8 the other way changes a choice now and then.
    assert statistics.median_high(errors[2:]) < 1e-4


@on_host
@pytest.mark.matrix
def test_plain_mla_runs_at_a_width_that_no_gpu_kernel_has():
    from tests.host import engines, sparse

    use_torch_kernels()
    with tempfile.TemporaryDirectory() as folder:
        path = shrunk.build("deepseek_v3", folder, **sparse.DENSE_MLA)
        outputs = engines.generate(
            engines.start(path, *COMMON_SERVE_ARGS), [engines.prompt_of(200)]
        )
        assert engines.largest_logprob_error(outputs, engines.reference_model(path)) < 1e-4


@on_host
def test_keys_and_scales_lie_where_vllms_kernel_for_gpus_puts_them():
    import torch

    from hybridkv.host.kernels.indexer import write_keys
    from tests.host.twins import vllm

    torch.manual_seed(0)
    slots, ones = torch.tensor([130, -1, 64, 255]), torch.ones(128)
    keys = torch.randn(4, 128) * (spread := torch.rand(128) * 3)
    theirs, ours = torch.zeros(2, 4, 64, 132, dtype=torch.uint8)
    # The kernel also normalizes and rotates, here by no angle.
    unrotated = torch.cat([ones[:32], 0 * ones[:32]])[None]
    vllm("models.deepseek_v32.common.kernels.fused_norm_rope")(
        *(torch.zeros(4, dtype=torch.long), keys, ones, 1e-6, keys, ones, 1e-6),
        *(keys[:, :64], unrotated, keys, spread, 0 * ones, 1e-6, unrotated),
        torch.zeros(4, 64, dtype=torch.int32),
        slot_mapping=slots,
        indexer_slot_mapping=slots,
        indexer_k_cache=theirs,
        mla_kv_cache=torch.zeros(4, 64, 192),
    )
    write_keys(torch.layer_norm(keys, (128,), spread, eps=1e-6), ours, slots)

    theirs, ours = theirs.flatten(1), ours.flatten(1)
    assert torch.equal(theirs[:, 64 * 128 :], ours[:, 64 * 128 :]) and ours[:, 64 * 128 :].any()
    # Triton's interpreter does not round to the nearest fp8.
    theirs, ours = (
        page[:, : 64 * 128].view(torch.float8_e4m3fn).float() for page in (theirs, ours)
    )
    assert torch.equal(theirs.view(-1, 128).any(1), ours.view(-1, 128).any(1))
    assert (theirs == ours)[ours != 0].float().mean() > 0.9


@on_host
def test_the_indexers_bookkeeping():
    import torch

    from tests.host.twins import assert_twins, ints, starts_of, vllm

    def case(first):
        queries, lengths = starts_of(3, 1, 5), ints(70, 9, 5)
        table = torch.randint(1, 99, (3, 4), dtype=torch.int32)
        chunk = vllm(f"{INDEXER}.build_prefill_chunk_metadata")(
            0, 3, queries, queries, lengths, lengths, lengths, table, 1, slice(first, 8)
        )
        rows, tables, counts = ints(*[-1] * 9), torch.full((9, 4), -1).int(), ints(*[-1] * 9)
        expand = vllm(f"{INDEXER}._PREPARE_UNIFORM_DECODE_KERNEL")
        expand(ints(70, first, 5), rows, table, tables, counts, 6, 3)
        find = vllm("v1.attention.ops.metadata.compute_token_to_req_indices")
        return {
            "starts": chunk.cu_seqlen_ks,
            "stops": chunk.cu_seqlen_ke,
            "owners": chunk.token_to_seq,
            "rows": torch.stack([rows, counts]),
            "tables": tables,
            "requests": find(queries, ints(*[-1] * 12), 9, 11),
        }

    assert_twins(case, first=[0, 2])
