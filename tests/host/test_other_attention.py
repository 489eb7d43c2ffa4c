"""Sinks, chunks, K and V of two sizes, and the experts that come with them, in a real engine."""

import tempfile

import pytest

from tests.host import shrunk
from tests.host.forking import on_host, opt_in, use_torch_kernels

MODELS = ("gpt_oss", "llama4_text", "mimo_v2_flash")


@pytest.mark.parametrize(
    ("model_type", "tp"), [(name, 1) for name in MODELS] + [opt_in(name, 2) for name in MODELS]
)
@on_host
def test_it_agrees_with_transformers(model_type, tp):
    from tests.host import engines

    use_torch_kernels()
    with tempfile.TemporaryDirectory() as folder:
        path = shrunk.build(model_type, folder)
        engine = engines.start(path, *shrunk.flags(model_type), "--tensor-parallel-size", str(tp))
        prompts = [engines.prompt_of(length) for length in (1, 60, 64, 65, 200)]
        outputs = engines.generate(engine, prompts, max_tokens=8)
        outputs += engines.generate(engine, [prompts[-1] + engines.prompt_of(70)])

        error = engines.largest_logprob_error(outputs, engines.reference_model(path))
    hit = outputs[-1].num_cached_tokens
    print(f"largest logprob error: {error:.2g}, after a hit of {hit}")
    assert error < 1e-4 and hit >= 128
