"""Weights change under real engines: no answer is wrong or refused, and state then moves again."""

import secrets
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors.torch import load_file, save_file

from hybridkv.toys import get_toy
from tests.connector.engines import prompt, running, transfer_flag
from tests.connector.waiting import until

pytestmark = pytest.mark.slow
TOY = get_toy("granite")


@pytest.fixture(scope="module", params=["push", pytest.param("pull", marks=pytest.mark.matrix)])
def pair(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("updates")
    with running(
        folder,
        model=str(shutil.copytree(TOY.build(), folder / "model")),
        router=False,
        decode_tp=1 if request.param == "push" else 2,
        env={"VLLM_SERVER_DEV_MODE": "1"},
        vllm_args=(*TOY.serve_args, *transfer_flag("fail", transfer_mode=request.param)),
        prefill_args=("--max-num-batched-tokens", "64", "--max-num-seqs", "4"),
    ) as engines:
        engines.pushes = request.param == "push"
        yield engines


@pytest.fixture
def engines(pair):
    with pair.released():
        yield pair


def fine_tune(engines):
    """Changes one tensor of the checkpoint, at the path that both engines have loaded."""
    path = engines.directory / "model" / "model.safetensors"
    tensors = load_file(path)
    name = min(name for name in tensors if name.endswith("in_proj.weight"))
    tensors[name] = tensors[name].roll(1, dims=1)
    save_file(tensors, path.with_suffix(".new"), metadata={"format": "pt"})
    path.with_suffix(".new").replace(path)


def reload(engines, url, **kwargs):
    body = {"method": "reload_weights", "kwargs": kwargs}
    engines.http.post(f"{url}/collective_rpc", json=body).raise_for_status()


def send(engines, tokens):
    return engines.decode(tokens, engines.prefill(tokens))


@pytest.mark.parametrize("first", ["d", "p"])
def test_a_rolling_reload_gives_right_answers_and_poisons_no_cache(engines, first):
    """Nobody resets a prefix cache, and each prompt is cached on both sides before the update."""
    during, after = prompt(300), prompt(300)
    for tokens in (during, after):
        engines.assert_transfers(tokens)
    fine_tune(engines)
    engines.assert_transfers(prompt(40))

    reload(engines, getattr(engines, first))
    unseen = prompt(300)
    with engines.failing("other-weights"):
        response = send(engines, unseen)
    engines.assert_right(response, unseen)
    assert "the digest of the weights is" in engines.refusals()[-1]
    engines.assert_right(send(engines, during), during)

    reload(engines, engines.p if first == "d" else engines.d)
    engines.assert_transfers(after)
    for tokens in (unseen, during):
        engines.assert_right(send(engines, tokens), tokens)


def test_a_copy_in_other_shards_is_the_same_weights(engines, tmp_path):
    model = engines.directory / "model"
    shutil.copytree(model, tmp_path / "copy", ignore=shutil.ignore_patterns("*.safetensors"))
    tensors = list(load_file(model / "model.safetensors").items())
    for shard in range(2):
        save_file(dict(tensors[shard::2]), tmp_path / "copy" / f"part-{shard}.safetensors")
    reload(engines, engines.p, weights_path=str(tmp_path / "copy"))
    engines.assert_transfers(prompt(40))
    reload(engines, engines.p, weights_path=str(model))


def test_a_reload_in_the_middle_of_a_pushed_prefill(engines):
    if not engines.pushes:
        pytest.skip("only a pushed load begins before the prefill ends")
    tokens, short, tag = prompt(600), prompt(2), secrets.token_hex(8)
    reply = engines.prefill(short)
    engines.decode(short, reply).raise_for_status()
    engines.assert_free()
    engines.request_ids[tag] = tag
    fine_tune(engines)
    crawl = engines.directory / "crawl"
    crawl.touch()
    with engines.failing("other-weights"), ThreadPoolExecutor(2) as legs:
        legs.submit(engines.prefill, tokens, tag=tag)
        answer = legs.submit(engines.decode, tokens, reply | {"remote_request_id": tag}, tag)
        until(lambda: engines.metric(engines.d, "kv_cache_usage_perc") > 0, pause=0.01)
        reload(engines, engines.p)
        crawl.unlink()
        response = answer.result()
    assert "changed during the prefill" in engines.refusals()[-1]
    engines.assert_right(response, tokens)
    # What P cached of that prefill must not pass for the new weights' state.
    reload(engines, engines.d)
    engines.assert_transfers(tokens)


@pytest.mark.matrix
def test_random_weights_are_compared_even_without_the_plugin(tmp_path):
    flags, without = ("--load-format", "dummy"), {"VLLM_PLUGINS": "hybridkv_host"}
    with running(tmp_path, router=False, vllm_args=flags, decode_env=without) as engines:
        engines.assert_transfers(prompt(40))
        assert "did not see the weights load" in engines.pair.logs["decode"].read_text()
