"""Speculative decoding with toy:qwen3.5's MTP layer."""

import json

import pytest

from hybridkv.toys import get_toy
from hybridkv.toys.drafters import get_drafter
from tests.host.forking import on_host, opt_in, use_torch_kernels
from tests.host.test_models import FLOAT32_ERROR


def start(drafts, *flags):
    from tests.host import engines

    use_torch_kernels()
    config = json.dumps({"method": "mtp", "num_speculative_tokens": drafts})
    return engines.start_toy("qwen3.5", "--speculative-config", config, *flags)


def first_drafts(engine):
    """How many first drafts have been accepted, and how many made."""
    metrics = {metric.name: metric for metric in engine.get_metrics()}
    accepted = metrics["vllm:spec_decode_num_accepted_tokens_per_pos"].values[0]
    return accepted, metrics["vllm:spec_decode_num_drafts"].value


@pytest.mark.parametrize(("drafts", "tp"), [pytest.param(1, 2, marks=pytest.mark.matrix), (3, 1)])
@on_host
def test_drafts_leave_the_answer_unchanged(drafts, tp):
    from tests.host import engines

    engine = start(drafts, "--tensor-parallel-size", str(tp))
    block = engine.vllm_config.cache_config.block_size
    prompts = [engines.prompt_of(length) for length in (1, drafts + 1, block - 5, block, 300)]
    outputs = engines.generate(engine, prompts, max_tokens=24)
    accepted, made = first_drafts(engine)
    outputs += engines.generate(engine, prompts[-2:], max_tokens=8, temperature=0.8, seed=3)

    print(f"block {block}; {accepted} of {made} first drafts accepted")
    assert 0.25 < accepted / made < 0.75
    reference = engines.reference_model(get_toy("qwen3.5").path)
    assert engines.largest_logprob_error(outputs, reference) < FLOAT32_ERROR


@on_host
def test_acceptance_depends_on_the_draft_layers_cache():
    from tests.host import engines

    engine = start(1, "--no-async-scheduling", "--max-num-batched-tokens", "1024")
    caches = engines.runner_of(engine).kv_caches_by_layer
    (draft_layer,) = (name for name in caches if "mtp" in name)
    prompts = [engines.prompt_of(120, seed) for seed in range(8)]

    def run(lose_cache):
        before = first_drafts(engine)
        requests = [engines.submit(engine, p, str(lose_cache), max_tokens=24) for p in prompts]
        while len(engine.step()) < len(prompts):
            pass
        if lose_cache:
            caches[draft_layer][engines.blocks_of(engine, draft_layer)] = 0
        answers = [output.outputs[0].token_ids for output in engines.finish(engine, requests)]
        accepted, made = (
            now - then for now, then in zip(first_drafts(engine), before, strict=True)
        )
        return answers, accepted / made

    (answers, healthy), (same_answers, lost) = run(False), run(True)
    print(f"acceptance {healthy:.2f}, and {lost:.2f} without the draft layer's K/V")
    assert answers == same_answers
    assert 0.3 < healthy < 0.7
    assert lost < healthy / 2


@pytest.mark.parametrize(
    ("name", "method"),
    [
        ("nemotron-h", "eagle3"),
        ("qwen3.5", "dflash"),
        opt_in("qwen3", "eagle3"),
        opt_in("nemotron-h", "dflash"),
    ],
)
@on_host
def test_some_of_a_toy_drafters_drafts_are_accepted(name, method):
    from tests.host import engines

    use_torch_kernels()
    target = get_toy(name).config
    drafter = get_drafter(method, target.get("text_config", target)).build()
    config = json.dumps({"method": method, "model": str(drafter), "num_speculative_tokens": 2})
    engine = engines.start_toy(name, "--speculative-config", config)
    prompts = [engines.prompt_of(length) for length in (*range(2, 14), 60, 64, 150)]
    outputs = engines.generate(engine, prompts, max_tokens=30)
    accepted, made = first_drafts(engine)

    print(f"{accepted} of {made} first drafts accepted")
    # A guess at random would be right once in 350 times.
    assert accepted / made > 0.015
    reference = engines.reference_model(get_toy(name).path)
    assert engines.largest_logprob_error(outputs, reference) < FLOAT32_ERROR
