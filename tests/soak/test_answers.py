import json
import math
from contextlib import closing

import httpx
import pytest

from hybridkv.client.completion import Token
from hybridkv.client.deployment import Deployment, Endpoint
from hybridkv.client.engine import EngineClient
from hybridkv_checks.scenario.records import Request
from hybridkv_checks.scenario.runner import Way, send
from hybridkv_checks.soak.endings import reply_to
from hybridkv_checks.soak.references import logprob_error, tolerance_for

REFERENCE = [Token(1, {1: -1.0, 2: -2.0, 3: -3.0}), Token(4, {4: -0.5, 5: -1.5, 6: -2.5})]


def reply(tokens, logprob=-1.0):
    top = [{f"token_id:{token}": logprob} for token in tokens]
    return json.dumps({"choices": [{"token_ids": tokens, "logprobs": {"top_logprobs": top}}]})


def engine_that(respond, name="decode"):
    """Its requests go to `respond`, and to no socket."""
    engine = EngineClient(Deployment({name: Endpoint(name=name, url="")}, "model", "token"), name)
    engine._http = httpx.Client(base_url="http://engine", transport=httpx.MockTransport(respond))
    return engine


def ask(respond, new_tokens):
    """With no `new_tokens`, the client hangs up after a stream's first event."""
    request = Request("fresh", [7, 8], new_tokens or 64, hangs_up=new_tokens is None)
    with closing(engine_that(respond)) as engine:
        return reply_to(lambda: send(Way(None, engine), request, "tag", {}))


def read_reply(status, text, new_tokens):
    return ask(lambda _: httpx.Response(status, text=text), new_tokens)


def error(message):
    return json.dumps({"error": {"message": message, "code": 500}})


@pytest.mark.parametrize(
    ("second", "expected"),
    [
        (REFERENCE[1], 0),
        (Token(4, {4: -0.5, 5: -1.5, 6: -2.51}), 0.01),
        # Another token has come into the list, well above its last.
        (Token(4, {4: -0.5, 5: -1.5, 7: -2.0}), 0.5),
        (Token(5, REFERENCE[1].logprobs), 1),
        (Token(9, REFERENCE[1].logprobs), math.inf),
        (Token(4, {4: -0.5, 5: math.nan, 6: -2.5}), math.inf),
    ],
)
def test_the_same_greedy_start_does_not_hide_an_error(second, expected):
    assert logprob_error(REFERENCE, [REFERENCE[0], second]) == pytest.approx(expected)


def test_a_tie_may_fall_either_way():
    reference = [Token(1, {1: -1.0, 2: -1.000001}), REFERENCE[1]]
    answer = [Token(2, {2: -1.0, 1: -1.000001}), Token(8, {8: -0.1})]
    assert logprob_error(reference, answer) < tolerance_for([0])


def test_the_tolerance_lies_above_the_noise():
    assert 0.01 < tolerance_for([0, 0.01]) <= 0.1


@pytest.mark.parametrize(
    ("status", "text", "new_tokens", "ending"),
    [
        (200, reply([1, 2]), 2, "answered"),
        (200, reply([1]), None, "left"),
        (200, reply([1]), 2, "wrong"),
        (200, reply([]), None, "wrong"),
        (500, error("Internal server error"), 2, "error"),
        (200, error("Internal server error"), None, "error"),
        (400, error("Out of range float values are not JSON compliant: nan"), 2, "wrong"),
        (500, "Internal Server Error", 2, "broken"),
        (200, "[DONE]", None, "broken"),
        (200, '{"choices": []}', 2, "broken"),
        (200, '{"choices": [{"token_ids": [1, 2]}]}', 2, "broken"),
    ],
)
def test_how_a_reply_ends(status, text, new_tokens, ending):
    assert read_reply(status, text, new_tokens).ending == ending


@pytest.mark.parametrize("new_tokens", [2, None])
@pytest.mark.parametrize(
    ("trouble", "ending"), [(httpx.ReadTimeout, "hung"), (httpx.RemoteProtocolError, "lost")]
)
def test_silence_is_told_from_a_lost_connection(trouble, ending, new_tokens):
    def respond(_):
        raise trouble("no reply")

    assert ask(respond, new_tokens).ending == ending


def test_a_streamed_null_is_no_number():
    tokens = read_reply(200, reply([1], None), None).tokens
    assert logprob_error([Token(1, {1: -1.0})], tokens) == math.inf
