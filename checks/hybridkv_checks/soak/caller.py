"""One request to one engine, and how it ended."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import httpx

from hybridkv.client.engine import COMPLETIONS, EngineClient, Exchange, Prompt
from hybridkv.errors import EngineError
from hybridkv.launch import Deployment
from hybridkv_checks.soak.answers import Token

_LOGPROBS = 5
# vLLM cannot put NaN into JSON and answers with this error, but the damage is in the state.
_NOT_A_NUMBER = "Out of range float values"
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError)


@dataclass(frozen=True)
class Reply:
    ending: Literal["answered", "left", "error", "wrong", "hung", "broken", "lost"]
    tokens: list[Token] = field(default_factory=list)
    message: str = ""


class Caller:
    def __init__(self, pair: Deployment, role: str, timeout: float) -> None:
        self._engine = EngineClient(pair, role, timeout)

    def close(self) -> None:
        self._engine.close()

    def ask(
        self,
        prompt: list[int],
        new_tokens: int,
        fields: dict[str, Any],
        *,
        leave_stream: bool = False,
        hang_up_after: float | None = None,
    ) -> Reply:
        """The request is aborted after a stream's first tokens, or after so many seconds."""
        fields = {"logprobs": _LOGPROBS, "stream": leave_stream, **fields}
        exchange = self._engine.exchange(
            COMPLETIONS,
            self._engine.completion_body(prompt, new_tokens, **fields),
            first_event_only=leave_stream,
            hang_up_after=hang_up_after,
        )
        return _reply_of(exchange, None if leave_stream else new_tokens)


class LegFailed(EngineError):
    def __init__(self, reply: Reply) -> None:
        super().__init__(reply.message)
        self.reply = reply


class FirstLeg(EngineClient):
    """P's client for `hand_over`. It raises `LegFailed`, which tells a failure as `Caller` does."""

    def post(self, path: str, body: bytes, headers: Mapping[str, str] | None = None) -> bytes:
        assert not headers, "only calls to the probe have headers, and they take another client"
        exchange = self.exchange(path, body)
        if not httpx.codes.is_success(exchange.status):
            raise LegFailed(_reply_of(exchange, 1))
        return exchange.text.encode()

    def prefill(self, tokens: Prompt, **fields: Any) -> dict[str, Any] | None:
        try:
            return super().prefill(tokens, **fields)
        except _MALFORMED as error:
            message = f"The {self.endpoint.title}'s reply is malformed: {error!r}"
            raise LegFailed(Reply("broken", message=message)) from None


def _reply_of(exchange: Exchange, new_tokens: int | None) -> Reply:
    if exchange.ending == "responded":
        return read_reply(exchange.status, exchange.text, new_tokens)
    if exchange.ending == "hung-up":
        return Reply("left")
    return Reply("hung" if exchange.ending == "timed-out" else "lost", message=exchange.text)


def read_reply(status: int, text: str, new_tokens: int | None) -> Reply:
    """With no `new_tokens`, `text` is the first event of a stream."""
    try:
        body = json.loads(text)
        if error := body.get("error"):
            ending = "wrong" if _NOT_A_NUMBER in error["message"] else "error"
            message = f"HTTP {error.get('code', status)}: {error['message'][:300]}"
            return Reply(ending, message=message)  # type: ignore[arg-type]
        choice = body["choices"][0]
        tokens = [
            Token(chosen, {int(k.removeprefix("token_id:")): _number(v) for k, v in top.items()})
            for chosen, top in zip(
                choice["token_ids"], choice["logprobs"]["top_logprobs"], strict=True
            )
        ]
    except _MALFORMED:
        return Reply("broken", message=f"HTTP {status} with no answer and no error: {text[:200]!r}")
    if not tokens or new_tokens not in (None, len(tokens)):
        return Reply("wrong", message=f"It has {len(tokens)} tokens, of {new_tokens or 'some'}.")
    return Reply("answered" if new_tokens else "left", tokens)


def _number(value: float | None) -> float:
    """A stream writes NaN as null."""
    return math.nan if value is None else float(value)
