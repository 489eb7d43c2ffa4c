"""Sliding windows between engines that agree on nothing they need not, behind vllm-router."""

import socket

import pytest

from tests.connector import endpoints
from tests.connector.engines import prompt, running, transfer_flag

pytestmark = pytest.mark.slow
WINDOW, BLOCK = 64, 16


def loopback():
    """IPv6 where the machine has it. The other engine tests use IPv4."""
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return "127.0.0.1"
    return "::1"


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    with running(
        tmp_path_factory.mktemp("pair"),
        model="toy:gemma3",
        prefill_tp=2,
        env={"VLLM_KV_CACHE_LAYOUT": "LBNHC"},
        vllm_args=(
            *transfer_flag("recompute", lease_seconds=3, side_channel_host=loopback()),
            endpoints.FLAG,
        ),
        prefill_args=("--block-size", "48"),
        # D otherwise caches only the windows that end where a prompt does.
        decode_args=("--prefix-cache-retention-interval", str(BLOCK)),
    ) as engines:
        yield engines


@pytest.fixture
def engines(pair):
    with pair.released():
        yield pair


# At 79 and 127 the last token's window opens with the last token of a block.
@pytest.mark.parametrize("length", [2, 64, 65, 78, 79, 80, 127, 300])
def test_answers_are_right_at_the_edge_of_the_window(engines, length):
    engines.assert_transfers(prompt(length))


def test_a_later_prefix_hit_never_sees_the_unloaded_head_of_a_window(engines):
    """The load starts at token 28, within the block of tokens 16 to 31. A hit at token 80 would
    attend from token 17."""
    tokens = prompt(92)
    engines.assert_transfers(tokens)
    for later in (tokens[:81], tokens):
        engines.assert_right(engines.post(engines.d, later), later)


def test_an_extended_prompt(engines):
    tokens = prompt(WINDOW + 2 * BLOCK)
    engines.assert_transfers(tokens)
    for more in (5, 200):
        engines.assert_transfers(tokens + prompt(more))


@pytest.mark.parametrize(
    ("tag", "change", "cause"),
    [("flip-kv", {}, "digest"), ("", {"remote_block_ids": [[1]]}, "not-leased")],
)
def test_a_failed_load_is_recomputed(engines, tag, change, cause):
    tokens = prompt(150)
    with engines.failing(cause):
        response = engines.decode(tokens, engines.prefill(tokens) | change, tag)
    engines.assert_right(response, tokens)


def test_behind_the_router(engines):
    tokens, model = prompt(100), engines.pair.plan.served_model_name
    with engines.counting("hybridkv_load_seconds_count", 1):
        response = engines.post(engines.pair.router_url, tokens, model=model)
    engines.assert_right(response, tokens)


@pytest.mark.parametrize("path", endpoints.BODIES)
def test_every_endpoint_works(engines, path):
    """vLLM's reply to a batch has no room for a ticket."""
    endpoints.assert_works(engines, path, loads=0 if path == endpoints.BATCH else 1)


def test_siblings_behind_the_router_leave_no_lease_to_expire(engines):
    one, other, url = prompt(100), prompt(70), engines.pair.router_url
    model = engines.pair.plan.served_model_name
    with engines.counting("hybridkv_failures_total", 0, 'cause="lease-spent"'):
        several = engines.post(url, one, model=model, n=3, temperature=1, top_k=1)
    engines.assert_right(several, one, one, one)
    with engines.counting("hybridkv_load_seconds_count", 1):
        listed = engines.post(url, [other, one], model=model)
    engines.assert_right(listed, other, one)
