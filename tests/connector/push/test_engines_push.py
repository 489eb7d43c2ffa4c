"""Push between real engines, behind vllm-router: a right answer or a clean error, and no leak."""

import contextlib
import secrets
import select
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.connector import endpoints
from tests.connector.engines import prompt, running, transfer_flag
from tests.connector.waiting import until

pytestmark = pytest.mark.slow
CHUNK = 16
LOADS = "hybridkv_load_seconds_count"


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    with running(
        tmp_path_factory.mktemp("push"),
        vllm_args=(*transfer_flag("fail", transfer_mode="push", lease_seconds=8), endpoints.FLAG),
        prefill_args=("--max-num-batched-tokens", str(CHUNK), "--max-num-seqs", "4"),
    ) as engines:
        # The router learns from its first reply that P pushes.
        tokens = prompt(40)
        engines.assert_right(engines.post(engines.pair.router_url, tokens), tokens)
        engines.wait_for(engines.d, LOADS, 1)
        yield engines


@pytest.fixture
def engines(pair):
    yield pair
    pair.assert_free()


def legs(engines):
    """The tag and parameters of a request's two legs, as the router would send them."""
    tag, tokens = secrets.token_hex(8), prompt(2)
    engines.request_ids[tag] = tag
    reply = engines.prefill(tokens)
    engines.decode(tokens, reply).raise_for_status()
    return tag, {"do_remote_decode": True}, reply | {"remote_request_id": tag}


@contextlib.contextmanager
def crawling(engines):
    """P's prefills last for many seconds, or until the block ends."""
    (engines.directory / "crawl").touch()
    try:
        yield
    finally:
        (engines.directory / "crawl").unlink()


def until_streaming(engines):
    until(lambda: engines.metric(engines.d, "kv_cache_usage_perc") > 0, pause=0.01)


def test_the_router_sends_both_legs_at_once_and_each_byte_moves_once(engines):
    def moved(send):
        tokens, before = prompt(400), engines.metric(engines.d, "hybridkv_bytes_total")
        with engines.released(), engines.counting(LOADS, 1):
            reply = send(tokens)
        engines.assert_right(reply, tokens)
        return engines.metric(engines.d, "hybridkv_bytes_total") - before

    def through_the_router(tokens):
        with ThreadPoolExecutor(1) as pool:
            with crawling(engines):
                reply = pool.submit(engines.post, engines.pair.router_url, tokens)
                until_streaming(engines)
                assert engines.metric(engines.p, "hybridkv_leases_held") == 0
            return reply.result()

    in_one_piece = moved(lambda tokens: engines.decode(tokens, engines.prefill(tokens)))
    assert moved(through_the_router) == in_one_piece > 0


def test_siblings_and_prompts_that_load_nothing(engines):
    router, first, second = engines.pair.router_url, prompt(50), prompt(33)
    with engines.released(), engines.counting(LOADS, 2):
        reply = engines.post(router, [first, second, [9]])
    engines.assert_right(reply, first, second, [9])
    with engines.released():
        engines.post(router, prompt(20), n=3, temperature=1).raise_for_status()
        engines.post(router, prompt(20), prompt_logprobs=1).raise_for_status()


@pytest.mark.parametrize("path", endpoints.BODIES)
def test_every_endpoint_loads_its_state(engines, path):
    endpoints.assert_works(engines, path, loads=2 if path == endpoints.BATCH else 1)


def test_equal_responses_at_once_load_a_state_each(engines):
    body = endpoints.BODIES["/v1/responses"](endpoints.text())
    with engines.released(), ThreadPoolExecutor(3) as pool:
        url = engines.pair.router_url
        list(pool.map(lambda _: endpoints.answer(engines, url, "/v1/responses", body), range(3)))


def test_d_refuses_a_p_that_was_not_launched_with_it(engines):
    with socket.create_server(("127.0.0.1", 0)) as stranger, engines.failing("bad-params"):
        params = legs(engines)[2] | {"remote_port": stranger.getsockname()[1]}
        assert engines.decode(prompt(30), params).status_code == 500
        assert not select.select([stranger], [], [], 0)[0]


@pytest.mark.parametrize("side", ["prefill", "decode"])
def test_an_abort_on_either_side_frees_both(engines, side):
    tag, for_p, for_d = legs(engines)
    tokens = prompt(600)
    sends = {"prefill": (engines.p, for_p), "decode": (engines.d, for_d)}
    url, params = sends.pop(side)
    ((other_url, other_params),) = sends.values()
    with engines.released(), ThreadPoolExecutor(1) as pool:
        with crawling(engines), engines.failing("aborted"):
            other = pool.submit(
                engines.post, other_url, tokens, tag, kv_transfer_params=other_params
            )
            with engines.abandoned(url, tokens, tag, kv_transfer_params=params):
                until_streaming(engines)
        assert other.result().status_code == (500 if side == "prefill" else 200)


def test_a_request_that_d_rejects_releases_p(engines):
    tokens = prompt(30)
    with engines.released():
        reply = engines.prefill(tokens)
        assert engines.decode(tokens, reply, max_tokens=10**6).status_code == 400


@pytest.mark.matrix
def test_a_leg_whose_partner_never_comes_times_out(engines):
    tag, for_p, for_d = legs(engines)
    with (
        engines.failing("not-leased"),
        engines.counting("hybridkv_leases_expired_total", 1, url=engines.p),
    ):
        engines.post(engines.p, prompt(30), "alone", kv_transfer_params=for_p).raise_for_status()
        assert engines.decode(prompt(30), for_d, tag).status_code == 500


def test_legs_whose_tokens_differ_are_recomputed_and_release_p(engines):
    (tag, for_p, for_d), tokens = legs(engines), prompt(30)
    with engines.released(), engines.failing("other-prompt"):
        engines.post(engines.p, prompt(34), tag, kv_transfer_params=for_p).raise_for_status()
        response = engines.decode(tokens, for_d, tag)
    engines.assert_right(response, tokens)
