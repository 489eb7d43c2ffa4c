"""MiniMax M3, against `transformers` and against vLLM's own Triton source."""

import tempfile

import pytest

from hybridkv.toys.recipe import COMMON_SERVE_ARGS
from tests.host.forking import on_host, use_torch_kernels

pytestmark = pytest.mark.matrix

OPS = "models.minimax_m3.common.ops"


@on_host
def test_it_agrees_with_transformers():
    import vllm.models.minimax_m3  # noqa: F401

    from tests.host import engines, sparse

    use_torch_kernels()
    with tempfile.TemporaryDirectory() as folder:
        ours, theirs = sparse.build_block_sparse(folder)
        prompts = [engines.prompt_of(length) for length in (1, 128, 253, 400, 520)]
        outputs = engines.generate(engines.start(ours, *COMMON_SERVE_ARGS), prompts, max_tokens=8)
        reference = sparse.round_the_index(engines.reference_model(theirs))
        assert engines.largest_logprob_error(outputs, reference) < 1e-3


@on_host
def test_choosing_pages_and_attending_to_them():
    import torch

    from tests.host.twins import assert_twins, ints, starts_of, vllm

    def case():
        index, cache = torch.randn(9, 128, 128), torch.randn(9, 2, 128, 256)
        tables = (torch.randperm(8) + 1).view(2, 4).int()
        index_q, q, out = torch.randn(4, 2, 128), torch.randn(4, 4, 128), torch.zeros(2, 4, 4, 128)
        starts, lengths, chosen = starts_of(2, 2), ints(385, 70), torch.zeros(2, 2, 4, 2).int()
        rows = tables, starts, lengths, lengths - 2, 2
        score = vllm(f"{OPS}.index_topk.minimax_m3_index_score")(index_q, index, *rows, 385, 2)
        choose = vllm(f"{OPS}.index_topk.minimax_m3_index_topk")
        choose(score, starts, lengths - 2, 2, 2, 0, 1, out=chosen[0])
        choose = vllm(f"{OPS}.index_topk.minimax_m3_index_decode")
        choose(index_q, index, tables, lengths, 385, 2, 0, 1, 2, 2, 2, out=chosen[1])
        attend = vllm(f"{OPS}.sparse_attn.minimax_m3_sparse_attn")
        attend(q, cache, chosen[0], *rows, 2, 0.1, out[0])
        attend = vllm(f"{OPS}.sparse_attn.minimax_m3_sparse_attn_decode")
        attend(q, cache, chosen[1], tables, lengths, 2, 0.1, out[1], 2)
        return {"chosen": chosen.sort().values, "out": out}

    assert_twins(case)
