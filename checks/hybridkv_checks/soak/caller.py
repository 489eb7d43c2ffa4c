"""One request to one engine, and how it ended."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import httpx

from hybridkv.client.engine import EngineClient, http_client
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
        self._model, self._timeout = pair.served_model_name, timeout
        self._title = pair.endpoints[role].title
        self._http = http_client(pair.endpoints[role], timeout)

    def close(self) -> None:
        self._http.close()

    def ask(
        self,
        prompt: list[int],
        new_tokens: int,
        fields: dict[str, Any],
        *,
        leave_stream: bool = False,
        hang_up_after: float | None = None,
    ) -> Reply:
        """Closing the connection, after a stream's first tokens or so many seconds, aborts."""
        body = {
            "model": self._model,
            "prompt": prompt,
            "max_tokens": new_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "logprobs": _LOGPROBS,
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
            "stream": leave_stream,
            **fields,
        }
        timeout = httpx.Timeout(self._timeout, read=hang_up_after or self._timeout)
        try:
            with self._http.stream("POST", "/v1/completions", json=body, timeout=timeout) as reply:
                if leave_stream and reply.is_success:
                    event = next(filter(None, reply.iter_lines()), "")
                    return read_reply(reply.status_code, event.removeprefix("data: "), None)
                reply.read()
                return read_reply(reply.status_code, reply.text, new_tokens)
        except httpx.HTTPError as error:
            if hang_up_after and isinstance(error, httpx.TimeoutException):
                return Reply("left")
            return _no_reply(error, self._title, self._timeout)


class LegFailed(EngineError):
    def __init__(self, reply: Reply) -> None:
        super().__init__(reply.message)
        self.reply = reply


class FirstLeg(EngineClient):
    """P's client for `hand_over`. It raises `LegFailed`, which tells a failure as `Caller` does."""

    def post(self, path: str, body: bytes, headers: Mapping[str, str] | None = None) -> bytes:
        headers = {"Content-Type": "application/json", **(headers or {})}
        try:
            response = self._http.post(path, content=body, headers=headers)
        except httpx.HTTPError as error:
            raise LegFailed(_no_reply(error, self._title, self._timeout)) from None
        if not response.is_success:
            raise LegFailed(read_reply(response.status_code, response.text, 1))
        return response.content

    def prefill(self, tokens: Sequence[int], **fields: Any) -> dict[str, Any] | None:
        try:
            return super().prefill(tokens, **fields)
        except _MALFORMED as error:
            message = f"The {self._title}'s reply is malformed: {error!r}"
            raise LegFailed(Reply("broken", message=message)) from None


def _no_reply(error: httpx.HTTPError, title: str, timeout: float) -> Reply:
    if isinstance(error, httpx.TimeoutException):
        return Reply("hung", message=f"The {title} was silent for {timeout:g} s.")
    return Reply("lost", message=f"Lost the {title}: {error}")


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
