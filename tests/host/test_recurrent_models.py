"""Whole models with the recurrent layers that no toy has, in a real engine."""

import importlib
import tempfile

import pytest

from tests.host import recurrent_models
from tests.host.forking import on_host, opt_in, use_torch_kernels
from tests.host.test_models import FLOAT32_ERROR


def start(name, folder, *flags):
    from tests.host import engines

    if name.startswith("kimi"):
        # A model's own kernels are replaced only once it has been imported.
        importlib.import_module("vllm.models.kimi_k3")
    use_torch_kernels()
    model = recurrent_models.build(name, folder)
    return engines.start(model, *recurrent_models.flags(name), *flags)


@pytest.mark.parametrize(
    "name", ["kimi-linear", *map(opt_in, ("kimi-k3", "bailing-v3", "olmo-hybrid", "lfm3"))]
)
@on_host
def test_a_model_agrees_with_transformers(name):
    from tests.host import engines

    with tempfile.TemporaryDirectory() as folder:
        engine = start(name, folder)
        prompts = [engines.prompt_of(length) for length in (1, 2, 47, 64, 65, 300)]
        outputs = engines.generate(engine, prompts, max_tokens=8)
        # A prefill with no cached tokens shares its step with those that have some.
        later = [engines.prompt_of(20), prompts[-1], prompts[-1] + engines.prompt_of(70)]
        resumed = engines.generate(engine, later)
        assert all(output.num_cached_tokens >= 256 for output in resumed[1:])
        if name == "kimi-k3":
            recurrent_models.build("kimi-linear", folder)
        reference = engines.reference_model(folder)
        assert engines.largest_logprob_error(outputs + resumed, reference) < FLOAT32_ERROR


@pytest.mark.matrix
@on_host
def test_kimis_fp8_cache_is_refused_before_any_request():
    refused = pytest.raises(NotImplementedError, match="Kimi's MLA layer with an fp8 cache")
    with tempfile.TemporaryDirectory() as folder, refused:
        start("kimi-linear", folder, "--kv-cache-dtype", "fp8")


@pytest.mark.parametrize("name", ["bailing-linear", "nemotron4"])
@on_host
def test_a_model_that_transformers_lacks_decodes_what_it_would_prefill(name):
    from tests.host import engines

    with tempfile.TemporaryDirectory() as folder:
        engine = start(name, folder)
    (decoded,) = engines.generate(engine, [engines.prompt_of(250)], max_tokens=12)
    *earlier, last = decoded.outputs[0].token_ids
    prompt = [*decoded.prompt_token_ids, *earlier]
    (prefilled,) = engines.generate(engine, [prompt], salt="afresh", max_tokens=1)
    expected, actual = (one.outputs[0].logprobs[-1][last].logprob for one in (decoded, prefilled))
    assert abs(actual - expected) < FLOAT32_ERROR


@pytest.mark.matrix
@on_host
def test_the_delta_product_takes_back_drafts_and_resumes_from_checkpoints():
    from hybridkv.host import kernels
    from tests.host import engines

    # This drafter is interpreted, so the interpreter stays allowed.
    kernels.install()
    drafter = '{"method": "ngram_gpu", "num_speculative_tokens": 2, "prompt_lookup_min": 1}'
    with tempfile.TemporaryDirectory() as folder:
        model = recurrent_models.build("nemotron4", folder)
        flags = (*recurrent_models.flags("nemotron4"), "--speculative-config", drafter)
        engine = engines.start(model, *flags)
    prompts = [[300, 301] * 21, [301, 300, 300] * 30, [300, 300, 301, 301] * 50]
    for _ in ("afresh", "resumed"):
        decoded = engines.generate(engine, prompts, max_tokens=10, allowed_token_ids=[300, 301])
        for output in decoded:
            *earlier, last = output.outputs[0].token_ids
            prompt = [*output.prompt_token_ids, *earlier]
            sampling = {"max_tokens": 1, "allowed_token_ids": [last]}
            (prefilled,) = engines.generate(engine, [prompt], salt=output.request_id, **sampling)
            expected, actual = (one.outputs[0].logprobs[-1][last] for one in (prefilled, output))
            assert abs(actual.logprob - expected.logprob) < FLOAT32_ERROR
    assert decoded[-1].num_cached_tokens
    counts = {metric.name: getattr(metric, "value", 0) for metric in engine.get_metrics()}
    accepted = counts["vllm:spec_decode_num_accepted_tokens"]
    assert 0 < accepted < counts["vllm:spec_decode_num_draft_tokens"]
