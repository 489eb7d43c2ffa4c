"""A real pair, and the few things that the engine tests ask of it."""

import contextlib
import json
import os
import random
import re
import secrets
import socket
from collections import Counter
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import pytest

from hybridkv.launch import PairConfig, launch_pair, plan_pair
from tests.connector.waiting import until

ROOT = Path(__file__).parents[2]
# Healthy float32 toys agree within 1e-5 across TP and chunkings.
TOLERANCE = 2e-4
_prompts_made = Counter()


def transfer_flag(policy="fail", **options):
    config = {"kv_load_failure_policy": policy, "kv_connector_extra_config": options}
    return ("--kv-transfer-config", json.dumps(config))


def prompt(length, seed=None):
    """With no seed, one that no engine has seen, and the same one in every run of the test."""
    if seed is None:
        test = os.environ.get("PYTEST_CURRENT_TEST", "")
        _prompts_made[test] += 1
        seed = f"{test} {_prompts_made[test]}"
    tokens = random.Random(seed)
    return [tokens.randrange(8, 200) for _ in range(length)]


def client():
    """It drops an idle connection well before vLLM does, at 5 s, so the two never race."""
    return httpx.Client(trust_env=False, timeout=60, limits=httpx.Limits(keepalive_expiry=2))


@contextlib.contextmanager
def running(directory, *, env=None, prefill_env=None, decode_env=None, **config):
    config.setdefault("connector", "tests.connector.faulty:FaultyConnector")
    shared = {"HYBRIDKV_TEST_GATES": str(directory), **(env or {})}
    config = PairConfig(
        device="cpu",
        prefill_env=shared | (prefill_env or {}),
        decode_env=shared | (decode_env or {}),
        **config,
    )
    with (
        launch_pair(plan_pair(config), directory) as pair,
        client() as http,
    ):
        yield Engines(pair, http, directory)


class Engines:
    def __init__(self, pair, http, directory):
        self.pair, self.http, self.directory = pair, http, directory
        self.p, self.d = pair.prefill_url, pair.decode_url
        # Tags whose requests all have one id, as a router gives it to two legs.
        self.request_ids = {}

    def _id(self, tag):
        return self.request_ids.get(tag) or f"{tag}-{secrets.token_hex(4)}"

    def _body(self, tokens, **body):
        return {"prompt": tokens, "max_tokens": 3, "temperature": 0, "logprobs": 1, **body}

    def post(self, url, tokens, tag="", **body):
        headers = {"X-Request-Id": self._id(tag)}
        body = self._body(tokens, ignore_eos=True, **body)
        return self.http.post(f"{url}/v1/completions", json=body, headers=headers)

    @contextlib.contextmanager
    def abandoned(self, url, tokens, tag="", **body):
        """A request whose client hangs up when the block ends."""
        content = json.dumps(self._body(tokens, ignore_eos=True, **body))
        where = urlsplit(url)
        with socket.create_connection((where.hostname, where.port)) as connection:
            connection.sendall(
                f"POST /v1/completions HTTP/1.1\r\nHost: {where.netloc}\r\n"
                f"X-Request-Id: {self._id(tag)}\r\n"
                f"Content-Type: application/json\r\nContent-Length: {len(content)}\r\n\r\n"
                f"{content}".encode()
            )
            yield

    def prefill(self, tokens, **body):
        params = {"do_remote_decode": True}
        response = self.post(self.p, tokens, max_tokens=1, kv_transfer_params=params, **body)
        return response.raise_for_status().json()["kv_transfer_params"]

    def decode(self, tokens, params, tag="", **body):
        return self.post(self.d, tokens, tag, kv_transfer_params=params, **body)

    def assert_right(self, response, *prompts):
        """Each choice is what D says when it computes that prompt by itself."""
        assert response.status_code == 200, response.text
        for choice, tokens in zip(response.json()["choices"], prompts, strict=True):
            alone = self.post(self.d, tokens, cache_salt=secrets.token_hex(8)).json()["choices"][0]
            found, expected = (it["logprobs"]["token_logprobs"] for it in (choice, alone))
            assert found == pytest.approx(expected, abs=TOLERANCE), (found, expected)

    def assert_transfers(self, tokens):
        with self.counting("hybridkv_load_seconds_count", 1):
            response = self.decode(tokens, self.prefill(tokens))
            assert response.status_code == 200, self.refusals()[-1:]
        self.assert_right(response, tokens)

    def refusals(self):
        return re.findall("refused the state.*", self.pair.logs["decode"].read_text())

    def metric(self, url, name, label=""):
        text = self.http.get(f"{url}/metrics").text
        samples = re.findall(rf"^vllm:{name}\{{(.*)\}} (\S+)$", text, re.MULTILINE)
        assert samples, f"no metric {name}"
        return sum(float(value) for labels, value in samples if label in labels)

    def wait_for(self, url, name, value, label=""):
        until(lambda: self.metric(url, name, label) == value, pause=0.03)

    @contextlib.contextmanager
    def counting(self, name, more, label="", url=None):
        before = self.metric(url or self.d, name, label)
        yield
        self.wait_for(url or self.d, name, before + more, label)

    def failing(self, cause):
        return self.counting("hybridkv_failures_total", 1, f'cause="{cause}"')

    @contextlib.contextmanager
    def released(self):
        """P's blocks come back inside this block, and not by running out of time."""
        with self.counting("hybridkv_leases_expired_total", 0, url=self.p):
            yield
            self.assert_free()

    def assert_free(self):
        self.wait_for(self.p, "hybridkv_leases_held", 0)
        for url in (self.p, self.d):
            self.wait_for(url, "kv_cache_usage_perc", 0)

    @contextlib.contextmanager
    def gate(self):
        """Loads tagged "gated" stop before their read until the block ends. Yields a function
        that waits for every rank to get there."""
        for path in (*self.directory.glob("waiting-*"), self.directory / "open"):
            path.unlink(missing_ok=True)
        ranks = self.pair.plan.config.decode_tp
        try:
            yield lambda: until(lambda: len(list(self.directory.glob("waiting-*"))) == ranks)
        finally:
            (self.directory / "open").touch()
