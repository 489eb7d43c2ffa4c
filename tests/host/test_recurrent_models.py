"""Whole models with the recurrent layers that no toy has, in a real engine."""

import importlib
import tempfile

import pytest

from tests.host import recurrent_models
from tests.host.forking import on_host, opt_in, use_torch_kernels
from tests.host.test_models import FLOAT32_ERROR


def start(name, folder):
    from tests.host import engines

    if name.startswith("kimi"):
        # A model's own kernels are replaced only once it has been imported.
        importlib.import_module("vllm.models.kimi_k3")
    use_torch_kernels()
    return engines.start(recurrent_models.build(name, folder), *recurrent_models.FLAGS)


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
        resumed = engines.generate(engine, [prompts[-1], prompts[-1] + engines.prompt_of(70)])
        assert all(output.num_cached_tokens >= 256 for output in resumed)
        if name == "kimi-k3":
            recurrent_models.build("kimi-linear", folder)
        reference = engines.reference_model(folder)
        assert engines.largest_logprob_error(outputs + resumed, reference) < FLOAT32_ERROR


@on_host
def test_linear_attention_decodes_what_it_would_prefill():
    from tests.host import engines

    with tempfile.TemporaryDirectory() as folder:
        engine = start("bailing-linear", folder)
    (decoded,) = engines.generate(engine, [engines.prompt_of(250)], max_tokens=12)
    *earlier, last = decoded.outputs[0].token_ids
    prompt = [*decoded.prompt_token_ids, *earlier]
    (prefilled,) = engines.generate(engine, [prompt], salt="afresh", max_tokens=1)
    expected, actual = (one.outputs[0].logprobs[-1][last].logprob for one in (decoded, prefilled))
    assert abs(actual - expected) < FLOAT32_ERROR
