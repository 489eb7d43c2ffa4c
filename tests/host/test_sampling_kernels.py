"""Sampling and logprobs, against vLLM's Triton kernels."""

from tests.host.forking import on_host, use_torch_kernels

SAMPLE = "v1.worker.gpu.sample"
TOP_K_TOP_P = "v1.sample.ops.topk_topp_sampler.apply_top_k_top_p"
VOCAB = 1300


@on_host
def test_a_seed_draws_the_same_tokens():
    import torch

    from tests.host.twins import assert_twins, ints, vllm

    def case(dtype, divide):
        logits = torch.randn(12, VOCAB).to(dtype)
        slots, temperatures = ints(0, 1, 2, 3, -1, 1, 2, 3, 1, 2, 3, 3), [0, 1, 0.3, 2]
        seeds = ints(1, -5, 2**40 + 3, -(2**62), dtype=torch.int64)
        sampled = vllm(f"{SAMPLE}.gumbel.gumbel_sample")(
            logits, slots, torch.tensor(temperatures), seeds, torch.arange(12) * 7, divide, False
        )
        assert (sampled != logits.argmax(-1)).sum() >= 5
        return {"sampled": sampled}

    assert_twins(case, dtype=[torch.float32, torch.bfloat16], divide=[False, True])


@on_host
def test_temperature_bias_and_allowed_tokens():
    import torch

    from tests.host.twins import assert_twins, ints, vllm

    def case():
        logits, slots = torch.randn(5, VOCAB), ints(3, 0, 1, 2, 2)
        tokens = torch.randperm(VOCAB)[:16].view(4, 4).int()
        vllm(f"{SAMPLE}.logit_bias.apply_logit_bias")(
            *(logits, slots, torch.tensor([5, 5, 5, 5, 6])),
            *(ints(3, 0, 0, 0), tokens),
            *(ints(2, 4, 0, 0), tokens, torch.randn(4, 4)),
            *(ints(0, 0, 7, 0), ints(0, 1, 2, 0), ints(0, 0, 0, 0), tokens),
        )
        temperatures = torch.tensor([0.5, 0, 1, 1.7])
        vllm(f"{SAMPLE}.gumbel.apply_temperature")(logits, slots, temperatures)
        assert logits.isinf().sum(-1).tolist() == [0, VOCAB - 3, 0, 2, 0]
        return {"logits": logits}

    assert_twins(case)


@on_host
def test_top_k():
    import torch

    from tests.host.twins import assert_twins, ints, vllm

    def case(p):
        logits = vllm(TOP_K_TOP_P)(3 * torch.randn(3, VOCAB), ints(1, 20, 300), p)
        assert logits.isinf().any(-1).all()
        return {"logits": logits}

    assert_twins(case, ["logits"], p=[None, torch.tensor([1.0, 0.8, 0.5])])


@on_host
def test_top_p_keeps_the_smallest_nucleus():
    import torch

    from tests.host.twins import vllm

    torch.manual_seed(1)
    logits, p = 3 * torch.randn(6, VOCAB), torch.tensor([0.95, 0.8, 0.5] * 2)
    theirs = vllm(TOP_K_TOP_P)(logits.clone(), None, p).isfinite()
    use_torch_kernels()
    ours = vllm(TOP_K_TOP_P)(logits.clone(), None, p).isfinite()

    chances = logits.double().softmax(-1)
    likelier = (chances[:, None, :] * (chances[:, None, :] > chances[:, :, None])).sum(-1)
    assert torch.equal(ours, likelier < p[:, None])
    # vLLM's kernel bisects for a threshold at most 18 times, so it can miss on either side.
    assert (theirs != ours).sum(-1).max() <= 1


@on_host
def test_logprobs_and_ranks():
    import torch

    from tests.host.twins import assert_twins, vllm

    def case(dtype):
        logits = (3 * torch.randn(3, VOCAB)).to(dtype)
        logits[1, 100:] = -torch.inf
        scores = vllm(f"{SAMPLE}.logprob.compute_topk_scores")(
            logits, 4, torch.tensor([9, 0, 1299])
        )
        return {"logprobs": scores.logprobs, "ranks": scores.selected_token_ranks}

    assert_twins(case, dtype=[torch.float32, torch.bfloat16])


@on_host
def test_the_tokens_whose_prompt_logprobs_are_taken():
    import torch

    from tests.host.twins import assert_twins, ints, starts_of, vllm

    def case():
        rows = torch.randint(VOCAB, (3, 20), dtype=torch.int32)
        following = vllm(f"{SAMPLE}.prompt_logprob.get_prompt_logprobs_token_ids")
        return {"tokens": following(8, starts_of(1, 7), ints(2, 0), ints(4, 0, 9), rows)}

    assert_twins(case)
