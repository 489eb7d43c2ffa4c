"""Tells apart the ways in which a request can end."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from hybridkv.client.completion import Token
from hybridkv.client.engine import ConnectionLost, MalformedReply, RequestFailed
from hybridkv.errors import EngineError
from hybridkv_checks.scenario.runner import Sent

FAILURES = (RequestFailed, ConnectionLost, MalformedReply)
"""These end one request. Any other error, such as an engine's death, ends the run."""

# vLLM cannot put NaN into JSON and answers with this error, but the damage is in the state.
_NOT_A_NUMBER = "Out of range float values"


@dataclass(frozen=True)
class Reply:
    ending: Literal["answered", "left", "error", "wrong", "hung", "broken", "lost"]
    tokens: list[Token] = field(default_factory=list)
    message: str = ""
    lost_engine: str = ""


def reply_to(send: Callable[[], Sent]) -> Reply:
    try:
        sent = send()
    except FAILURES as error:
        return failed(error)
    if sent.failure:
        return failed(sent.failure)
    completion = sent.completion or sent.beginning
    assert completion is not None
    tokens, due = completion.answer, None if sent.request.hangs_up else sent.request.new_tokens
    if len(tokens) != len(completion.token_ids):
        return Reply("broken", message="The reply lacks the logprobs of some of its tokens.")
    if not tokens or due not in (None, len(tokens)):
        return Reply("wrong", message=f"It has {len(tokens)} tokens, of {due or 'some'}.")
    return Reply("answered" if due else "left", tokens)


def failed(error: EngineError) -> Reply:
    if isinstance(error, ConnectionLost):
        return Reply("lost", message=error.message, lost_engine=error.engine)
    if not isinstance(error, RequestFailed) or not error.is_clean:
        return Reply("broken", message=error.message)
    if error.status is None:
        return Reply("hung", message=error.message)
    return Reply("wrong" if _NOT_A_NUMBER in error.message else "error", message=error.message)
