"""Whole models in a real engine on the host platform."""

import os

import pytest

from hybridkv.toys import TOY_NAMES, get_toy
from tests.host.forking import on_host, opt_in, use_torch_kernels

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
FLOAT32_ERROR = 1e-4
# bfloat16 keeps 8 bits. A toy that has lost one layer's state is off by more than this.
BFLOAT16_ERROR = 0.25
# fp8 keeps 4 bits.
FLOAT8_ERROR = 0.75
BFLOAT16_WITH_SSM = ("--dtype", "bfloat16", "--mamba-ssm-cache-dtype")
NIXL_LAYOUTS = {"VLLM_SSM_CONV_STATE_LAYOUT": "DS", "VLLM_KV_CACHE_LAYOUT": "LBHNC"}


# What is sharded or replicated in a way of its own. MTP's tests run toy:qwen3.5 at TP 2.
# Other tests here hold the same kernels to transformers at TP 1.
ALWAYS_AT_TP_2 = ("granite", "falcon-h1")


@pytest.mark.parametrize(
    ("name", "tp"),
    [opt_in(name, 1) if name in ALWAYS_AT_TP_2 else (name, 1) for name in TOY_NAMES]
    + [(name, 2) if name in ALWAYS_AT_TP_2 else opt_in(name, 2) for name in TOY_NAMES],
)
@on_host
def test_toy_agrees_with_transformers(name, tp):
    from tests.host import engines

    use_torch_kernels()
    engine = engines.start_toy(name, "--tensor-parallel-size", str(tp))
    prompts = [engines.prompt_of(length) for length in (1, 2, 47, 64, 65, 300)]
    outputs = engines.generate(engine, prompts, max_tokens=20)
    resumed = engines.generate(engine, [prompts[-1], prompts[-1] + engines.prompt_of(70)])

    assert all(output.num_cached_tokens >= 256 for output in resumed)
    reference = engines.reference_model(get_toy(name).path)
    error = engines.largest_logprob_error(outputs + resumed, reference)
    print(f"largest logprob error: {error:.2g}")
    assert error < FLOAT32_ERROR


@pytest.mark.parametrize(
    ("name", "environment", "flags", "limit"),
    [
        opt_in("granite", {}, ["--pipeline-parallel-size", "2"], FLOAT32_ERROR),
        ("nemotron-h", NIXL_LAYOUTS, [], FLOAT32_ERROR),
        opt_in(
            "falcon-h1", {}, ["--no-enable-prefix-caching", "--block-size", "16"], FLOAT32_ERROR
        ),
        opt_in("granite", {}, ["--num-gpu-blocks-override", "30"], FLOAT32_ERROR),
        ("nemotron-h", {}, ["--dtype", "bfloat16"], BFLOAT16_ERROR),
        opt_in("gemma3", NIXL_LAYOUTS, ["--dtype", "bfloat16"], BFLOAT16_ERROR),
        ("nemotron-h", NIXL_LAYOUTS, ["--kv-cache-dtype", "int8_per_token_head"], BFLOAT16_ERROR),
        opt_in("granite", {}, ["--kv-cache-dtype", "fp8"], FLOAT8_ERROR),
        opt_in("qwen3", {}, ["--kv-cache-dtype", "fp8_per_token_head"], FLOAT8_ERROR),
        opt_in("deepseek-v3", {}, ["--kv-cache-dtype", "fp8"], FLOAT8_ERROR),
        opt_in("nemotron-h", {}, [*BFLOAT16_WITH_SSM, "float16"], BFLOAT16_ERROR),
        opt_in("qwen3.5", NIXL_LAYOUTS, [*BFLOAT16_WITH_SSM, "float32"], BFLOAT16_ERROR),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else None,
)
@on_host
def test_other_settings_agree_with_transformers(name, environment, flags, limit):
    from tests.host import engines

    os.environ.update(environment)
    use_torch_kernels()
    engine = engines.start_toy(name, *flags)
    prompts = [engines.prompt_of(length) for length in (3, 60, 127, 200, 290, 310, 330)]
    outputs = engines.generate(engine, prompts, max_tokens=12)

    layout = engine.vllm_config.cache_config.kv_cache_layout
    assert layout == environment.get("VLLM_KV_CACHE_LAYOUT", "LBNHC")
    assert engines.is_conv_state_dim_first() == bool(environment)
    error = engines.largest_logprob_error(outputs, engines.reference_model(get_toy(name).path))
    print(f"largest logprob error: {error:.2g}")
    assert error < limit


@pytest.mark.parametrize(
    ("dtype", "limit"), [("float32", FLOAT32_ERROR), opt_in("bfloat16", BFLOAT16_ERROR)]
)
@on_host
def test_vllms_own_kernels_agree_with_transformers(dtype, limit):
    from tests.host import engines

    engine = engines.start_toy("granite", "--dtype", dtype)
    outputs = engines.generate(engine, [engines.prompt_of(48)], max_tokens=2)

    error = engines.largest_logprob_error(outputs, engines.reference_model(get_toy("granite").path))
    print(f"largest logprob error: {error:.2g}")
    assert error < limit


@pytest.mark.parametrize(("dtype", "limit"), [("float32", 2e-4), ("bfloat16", 0.5)])
@on_host
@pytest.mark.matrix
def test_a_pretrained_model_answers(dtype, limit):
    from huggingface_hub import snapshot_download

    from tests.host import engines

    try:
        path = snapshot_download(SMOLLM, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    except OSError as error:
        pytest.skip(f"{SMOLLM} is not in the cache and the hub is out of reach: {type(error)}")
    use_torch_kernels()
    engine = engines.start(path, "--dtype", dtype, "--block-size", "16")
    question = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = engine.tokenizer.apply_chat_template(
        question, add_generation_prompt=True, return_dict=False
    )
    outputs = engines.generate(engine, [prompt], max_tokens=8)
    # Enough rows to decode as a batch, over the blocks that the first has left.
    outputs += engines.generate(engine, [[*prompt, token] for token in range(504, 508)])

    assert "Paris" in outputs[0].outputs[0].text
    error = engines.largest_logprob_error(outputs, engines.reference_model(path))
    print(f"largest logprob error: {error:.2g}")
    assert error < limit


@pytest.mark.parametrize("name", ["nemotron-h", "gemma3"])
@on_host
def test_a_rerun_in_other_blocks_full_of_nan_gives_the_same_bits(name):
    import torch

    from tests.host import engines

    use_torch_kernels()
    engine = engines.start_toy(name, "--no-async-scheduling")

    def run():
        request = engines.prefill(engine, engines.prompt_of(203))
        views, blocks = engines.live_state(engine)
        state = {part: torch.stack(view).view(torch.int32) for part, view in views.items()}
        return state, blocks, engines.finish(engine, [request])[0].outputs[0].logprobs

    state, blocks, logprobs = run()
    for cache in engines.runner_of(engine).kv_caches_by_layer.values():
        cache.untyped_storage().fill_(0xFF)
    state_again, other_blocks, logprobs_again = run()

    assert blocks.isdisjoint(other_blocks)
    torch.testing.assert_close(state_again, state, rtol=0, atol=0)
    assert logprobs_again == logprobs


@on_host
def test_speculation_leaves_the_answer_unchanged():
    from hybridkv.host import kernels
    from tests.host import engines

    # This drafter is interpreted.
    kernels.install()
    config = '{"method": "ngram_gpu", "num_speculative_tokens": 2, "prompt_lookup_min": 1}'
    engine = engines.start_toy("granite", "--speculative-config", config)
    prompts = [[300, 301] * 21, [301, 300, 300] * 15]
    outputs = engines.generate(engine, prompts, max_tokens=12, allowed_token_ids=[300, 301])

    reference = engines.reference_model(get_toy("granite").path)
    assert engines.largest_logprob_error(outputs, reference) < FLOAT32_ERROR
    counts = {metric.name: getattr(metric, "value", 0) for metric in engine.get_metrics()}
    accepted = counts["vllm:spec_decode_num_accepted_tokens"]
    assert 0 < accepted < counts["vllm:spec_decode_num_draft_tokens"]


@on_host
def test_sampling_options_reach_the_tokens():
    from tests.host import engines

    use_torch_kernels()
    engine = engines.start_toy("granite")

    def answer(**sampling):
        return engines.generate(engine, [[300, 301]], max_tokens=16, **sampling)[0].outputs[0]

    def ranks(answer):
        pairs = zip(answer.token_ids, answer.logprobs, strict=True)
        return {logprobs[token].rank for token, logprobs in pairs}

    assert ranks(answer()) == {1}
    assert answer(temperature=0.9, seed=1).token_ids == answer(temperature=0.9, seed=1).token_ids
    assert answer(temperature=0.9, seed=1).token_ids != answer(temperature=0.9, seed=2).token_ids
    assert ranks(answer(temperature=2, seed=1, top_k=2)) == {1, 2}
    assert ranks(answer(temperature=1, seed=1, top_p=0.001)) == {1}
    assert set(answer(temperature=2, seed=1, allowed_token_ids=[7, 9]).token_ids) == {7, 9}


@pytest.mark.parametrize(
    ("flags", "blocks"),
    [(["--kv-cache-memory-bytes", str(100 << 16)], 100), (["--num-gpu-blocks-override", "77"], 77)],
)
@on_host
def test_the_pool_has_the_size_asked_for(flags, blocks):
    from tests.host import engines

    # A block is two layers' pages of 32 KiB.
    engine = engines.start_toy("nemotron-h", "--block-size", "64", *flags)
    assert engine.vllm_config.cache_config.num_gpu_blocks == blocks


@on_host
def test_another_backend_is_refused_at_start():
    from tests.host import engines

    with pytest.raises(ValueError, match="only the TRITON_ATTN backend"):
        engines.start_toy("granite", "--attention-backend", "FLASH_ATTN")
