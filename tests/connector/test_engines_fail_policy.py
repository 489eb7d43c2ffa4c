"""What goes wrong between real engines ends in a right answer or a clean error, and leaks nothing.

Falcon-H1 has one B/C group, which TP 2 replicates. The link is TCP, where a frozen P stalls a read.
"""

import contextlib
import os
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from tests.connector.engines import prompt, running, transfer_flag
from tests.connector.waiting import until

pytestmark = pytest.mark.slow
LEASE_SECONDS = 3


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    limits = {"lease_seconds": LEASE_SECONDS, "read_timeout_seconds": 2, "peer_timeout_seconds": 3}
    with running(
        tmp_path_factory.mktemp("pair"),
        model="toy:falcon-h1",
        decode_tp=2,
        router=False,
        env={"UCX_TLS": "self,tcp"},
        vllm_args=transfer_flag("fail", **limits),
        decode_args=("--max-num-seqs", "4", "--prefix-match-unit", "16"),
    ) as engines:
        engines.post(engines.d, prompt(5))
        yield engines


@pytest.fixture
def engines(pair):
    yield pair
    pair.assert_free()


@pytest.fixture
def background():
    with ThreadPoolExecutor(16) as executor:
        yield executor.submit


def assert_clean_error(response):
    assert response.status_code == 500
    assert "error" in response.json()


def prefill_processes(engines):
    server = psutil.Process(engines.pair.pids["prefill"])
    return [server, *server.children(recursive=True)]


def has_stopped(process):
    try:
        threads = [psutil.Process(thread.id).status() for thread in process.threads()]
    except psutil.NoSuchProcess:
        return False
    return set(threads) == {psutil.STATUS_STOPPED}


@contextlib.contextmanager
def frozen(processes):
    try:
        for process in processes:
            process.suspend()
        # The signal only asks: until a thread has stopped, it may still serve a read.
        until(lambda: all(has_stopped(process) for process in processes))
        yield
    finally:
        for process in processes:
            process.resume()


@pytest.mark.parametrize("length", [2, 64, 65, 66, 300])
def test_answers_are_right_with_a_replicated_group(engines, length):
    with engines.released():
        engines.assert_transfers(prompt(length))


def test_concurrent_requests(engines, background):
    prompts = [prompt(20 + 23 * index) for index in range(10)]
    with engines.counting("hybridkv_load_seconds_count", len(prompts)):
        futures = [background(lambda t=t: engines.decode(t, engines.prefill(t))) for t in prompts]
        responses = [future.result() for future in futures]
    for response, tokens in zip(responses, prompts, strict=True):
        engines.assert_right(response, tokens)


def test_a_prefix_that_d_holds_is_not_moved(engines):
    tokens = prompt(300)
    moved = []
    for _ in range(2):
        before = engines.metric(engines.d, "hybridkv_bytes_total")
        engines.assert_transfers(tokens)
        moved.append(engines.metric(engines.d, "hybridkv_bytes_total") - before)
    assert moved[1] < moved[0]


@pytest.mark.parametrize("length", [129, 289])
def test_a_hit_on_all_of_the_attention_still_loads_the_recurrent_state(engines, length):
    """The hit ends on a block, or within one."""
    tokens = prompt(300)
    engines.assert_transfers(tokens)
    engines.assert_transfers(tokens[:length])


def test_with_nothing_to_load_p_is_still_released(engines):
    whole_blocks = prompt(129)
    engines.assert_transfers(whole_blocks)
    for tokens, body in [(prompt(1), {}), (whole_blocks, {}), (prompt(9), {"prompt_logprobs": 1})]:
        with engines.released(), engines.counting("hybridkv_load_seconds_count", 0):
            response = engines.decode(tokens, engines.prefill(tokens, **body), **body)
            engines.assert_right(response, tokens)


@pytest.mark.parametrize("part", ["kv", "conv.B", "ssm"])
def test_one_corrupted_bit_on_one_rank(engines, part):
    tokens = prompt(100)
    with engines.released(), engines.failing("digest"):
        assert_clean_error(engines.decode(tokens, engines.prefill(tokens), f"flip-{part}"))
    assert f" {part}, head or group" in engines.pair.logs["decode"].read_text()
    # Had the bad blocks reached the prefix cache, this would use them.
    engines.assert_transfers(tokens)


def test_a_lease_that_expired_before_d_saw_it_is_recomputed(engines):
    """As the first of a long list of prompts finds it."""
    tokens = prompt(100)
    with engines.counting("hybridkv_leases_expired_total", 1, url=engines.p):
        params = engines.prefill(tokens)
        engines.wait_for(engines.p, "hybridkv_leases_held", 1)
    with engines.failing("lease-expired"):
        engines.assert_right(engines.decode(tokens, params), tokens)


def test_a_lease_that_expires_under_a_read(engines, background):
    tokens = prompt(100)
    decode_server = psutil.Process(engines.pair.pids["decode"])
    with engines.failing("lease-expired"):
        with engines.gate() as arrival:
            answer = background(engines.decode, tokens, engines.prefill(tokens), "gated")
            arrival()
            with frozen(decode_server.children(recursive=True)):
                engines.wait_for(engines.p, "hybridkv_leases_held", 0)
                engines.post(engines.p, prompt(300))
        assert_clean_error(answer.result())


@pytest.mark.parametrize("group", [0, 1])
def test_a_valid_block_id_of_another_request(engines, group):
    ours, theirs = prompt(100), prompt(100)
    with engines.released():
        params, other = engines.prefill(ours), engines.prefill(theirs)
        params["remote_block_ids"][group][-1] = other["remote_block_ids"][group][-1]
        with engines.failing("not-leased"):
            assert_clean_error(engines.decode(ours, params))
        response = engines.decode(theirs, other)
    engines.assert_right(response, theirs)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"remote_block_ids": "all"}, "bad-params"),
        ({"remote_port": None}, "bad-params"),
        ({"hybridkv_protocol": None}, "bad-params"),
        ({"remote_num_tokens": 10**6}, "incompatible"),
        ({"remote_num_tokens": 50}, "not-leased"),
        ({"remote_num_tokens": 0}, "not-leased"),
        ({"remote_block_ids": [[10**8]]}, "not-leased"),
        ({"remote_lease": "invented"}, "not-leased"),
        ({"remote_engine_id": "another"}, "peer-restarted"),
    ],
)
def test_malformed_params_fail_that_request_only(engines, change, cause):
    tokens = prompt(100)
    params = engines.prefill(tokens)
    with engines.failing(cause):
        assert_clean_error(engines.decode(tokens, params | change))
    engines.assert_right(engines.decode(tokens, params), tokens)


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"hybridkv_protocol": 1}, "incompatible"), ({"remote_weights": ""}, "other-weights")],
)
def test_state_from_before_an_update_is_recomputed(engines, change, cause):
    tokens = prompt(100)
    with engines.failing(cause):
        response = engines.decode(tokens, engines.prefill(tokens) | change)
    engines.assert_right(response, tokens)


def test_params_that_are_no_mapping(engines):
    for url in (engines.p, engines.d):
        for junk in ("text", 0, [1]):
            engines.post(url, prompt(5), vllm_xargs={"kv_transfer_params": junk})
    engines.assert_transfers(prompt(20))


def test_siblings_get_right_answers(engines):
    tokens, other = prompt(100), prompt(100)
    with engines.released():
        # More than D runs at once.
        response = engines.decode(tokens, engines.prefill(tokens), n=6, temperature=1, top_k=1)
    engines.assert_right(response, *[tokens] * 6)
    tokens = prompt(100)
    with engines.released(), engines.failing("other-prompt"):
        response = engines.decode([tokens, other], engines.prefill(tokens))
    engines.assert_right(response, tokens, other)


def test_a_spent_lease_and_another_salt_recompute(engines):
    tokens = prompt(40)
    with engines.released():
        params = engines.prefill(tokens)
        engines.decode(tokens, params)
    for cause, body in [("lease-spent", {}), ("other-prompt", {"cache_salt": "other"})]:
        with engines.failing(cause):
            engines.assert_right(engines.decode(tokens, params, **body), tokens)


@contextlib.contextmanager
def decoder_full(engines):
    with engines.abandoned(engines.d, [prompt(4) for _ in range(4)], max_tokens=1000):
        engines.wait_for(engines.d, "num_requests_running", 4)
        yield


def test_a_lease_is_renewed_while_d_queues(engines, background):
    tokens = prompt(100)
    with engines.released(), engines.counting("hybridkv_load_seconds_count", 1):
        with decoder_full(engines):
            answer = background(engines.decode, tokens, engines.prefill(tokens))
            time.sleep(1.5 * LEASE_SECONDS)
            assert not answer.done()
        engines.assert_right(answer.result(), tokens)


def test_abort_during_prefill(engines):
    params = {"do_remote_decode": True}
    prompts = [prompt(1000) for _ in range(6)]
    with engines.abandoned(engines.p, prompts, kv_transfer_params=params):
        until(lambda: engines.metric(engines.p, "num_requests_running"))


def test_abort_while_d_queues(engines):
    tokens = prompt(100)
    with engines.released(), decoder_full(engines):
        with engines.abandoned(engines.d, tokens, kv_transfer_params=engines.prefill(tokens)):
            engines.wait_for(engines.d, "num_requests_waiting", 1)
        engines.wait_for(engines.p, "hybridkv_leases_held", 0)


def test_abort_during_the_load(engines):
    tokens = prompt(100)
    with engines.released(), engines.gate() as arrival:
        params = engines.prefill(tokens)
        with engines.abandoned(engines.d, tokens, "gated", kv_transfer_params=params):
            arrival()
            engines.wait_for(engines.d, "num_requests_waiting", 1)
        engines.wait_for(engines.d, "num_requests_waiting", 0)
        # The read is still to come, so both sides keep their blocks.
        assert engines.metric(engines.d, "kv_cache_usage_perc") > 0
        assert engines.metric(engines.p, "hybridkv_leases_held") == 1


def test_a_request_that_d_rejects_releases_p(engines):
    tokens = prompt(100)
    with engines.released():
        response = engines.decode(tokens, engines.prefill(tokens), max_tokens=10**6)
        assert response.status_code == 400


def test_a_frozen_p_fails_the_request_but_its_blocks_wait_for_the_read(engines, background):
    tokens = prompt(100)
    with contextlib.ExitStack() as thaw:
        with engines.failing("timeout"):
            with engines.gate() as arrival:
                answer = background(engines.decode, tokens, engines.prefill(tokens), "gated")
                arrival()
                thaw.enter_context(frozen(prefill_processes(engines)))
            assert engines.post(engines.d, prompt(20)).status_code == 200
            assert_clean_error(answer.result())
        assert engines.metric(engines.d, "kv_cache_usage_perc") > 0
    engines.assert_free()
    engines.assert_transfers(tokens)


def test_a_killed_and_a_restarted_p(pair, background):
    """Last, as the pair does not survive it."""
    engines, tokens, stale = pair, prompt(100), prompt(100)
    engines.assert_transfers(prompt(20))
    with engines.failing("transport"):
        with engines.gate() as arrival:
            stale_params = engines.prefill(stale)
            answer = background(engines.decode, tokens, engines.prefill(tokens), "gated")
            arrival()
            for process in prefill_processes(engines):
                process.kill()
        assert_clean_error(answer.result())
    with engines.failing("unreachable"):
        assert_clean_error(engines.decode(stale, stale_params))
    engines.wait_for(engines.d, "kv_cache_usage_perc", 0)

    with restarted_prefill(engines):
        with engines.failing("peer-restarted"):
            assert_clean_error(engines.decode(stale, stale_params))
        with engines.released():
            engines.assert_transfers(tokens)


@contextlib.contextmanager
def restarted_prefill(engines):
    """A plain `vllm serve`, on the ports of the one that died."""
    command = next(c for c in engines.pair.plan.commands if c.role == "prefill")
    with (engines.directory / "restarted.log").open("w") as log:
        server = subprocess.Popen(
            command.argv, env=os.environ | command.env, stdout=log, stderr=subprocess.STDOUT
        )

    def ready():
        assert server.poll() is None, (engines.directory / "restarted.log").read_text()
        with contextlib.suppress(httpx.TransportError):
            return engines.http.get(f"{engines.p}/health").is_success

    try:
        until(ready, seconds=240, pause=0.2)
        yield
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            for child in psutil.Process(server.pid).children(recursive=True):
                child.kill()
        server.kill()
        server.wait()
