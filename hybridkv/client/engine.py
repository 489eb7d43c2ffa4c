"""Requests to an engine or a router, with no retries: a retry would hide a failed transfer."""

import functools
import json
import ssl
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from typing import Any, Literal, NamedTuple

import httpx

from hybridkv.client import logs
from hybridkv.client.completion import Completion
from hybridkv.client.deployment import Deployment, Endpoint
from hybridkv.client.images import Image, generate_body
from hybridkv.errors import EngineError, UsageError
from hybridkv.probe.protocol import IMAGES_ROUTE, TOKEN_HEADER
from hybridkv.roles import ENGINE_ROLES

Prompt = Sequence[int] | str | Sequence[Mapping[str, Any]]
"""Token ids, text or chat messages."""

COMPLETIONS = "/v1/completions"
_CHAT = "/v1/chat/completions"
DEFAULT_REQUEST_TIMEOUT = 600.0
_JSON = {"Content-Type": "application/json"}
_DEATH_NOTICE_SECONDS = 2.0
_POLL_SECONDS = 0.2
_MAX_IN_FLIGHT = 4096
_REPLICA_HEADER = "X-data-parallel-rank"
# What vllm-router sends with the first leg of a request.
_ASK_FOR_STATE = {
    "do_remote_decode": True,
    "do_remote_prefill": False,
    "remote_engine_id": None,
    "remote_block_ids": None,
    "remote_host": None,
    "remote_port": None,
}


class RequestFailed(EngineError):
    """The engine lives, but answered with an error or not in time."""

    def __init__(self, message: str, status: int | None = None, *, is_clean: bool = True) -> None:
        super().__init__(message)
        self.status = status
        """It is None if no answer came in time."""
        self.is_clean = is_clean
        """An answer that is not clean is neither a completion nor an error of vLLM's."""


class ConnectionLost(EngineError):
    """The connection was refused, or broke off."""

    def __init__(self, message: str, engine: str = "") -> None:
        super().__init__(message)
        self.engine = engine


class MalformedReply(EngineError):
    """A reply with a good status is not one of vLLM's."""


class Exchange(NamedTuple):
    """How one HTTP request ended. Without a response, `text` says what happened in its place."""

    ending: Literal["responded", "timed-out", "lost"]
    status: int = 0
    text: str = ""


class EngineClient:
    """Safe to share between threads. With a `replica`, it asks that data-parallel rank alone."""

    def __init__(
        self,
        pair: Deployment,
        name: str,
        timeout: float = DEFAULT_REQUEST_TIMEOUT,
        *,
        replica: int | None = None,
    ) -> None:
        if name not in pair.endpoints:
            raise UsageError(f"This pair has no {name}, only: {', '.join(pair.endpoints)}.")
        self.name, self.endpoint, self.replica = name, pair.endpoints[name], replica
        self._pair = pair
        self._timeout = timeout
        self._senders = ThreadPoolExecutor(_MAX_IN_FLIGHT)
        self._title = self.endpoint.title
        self._http = http_client(self.endpoint, timeout)
        if replica is not None:
            self._http.headers[_REPLICA_HEADER] = str(replica)

    def close(self) -> None:
        self._senders.shutdown(wait=False)
        self._http.close()

    def tokenize(self, prompt: str | Sequence[Any], **fields: Any) -> list[int]:
        """Text, or chat messages, as the engine's own endpoints would encode them."""
        body = {"prompt" if isinstance(prompt, str) else "messages": prompt, **fields}
        with self._understanding():
            return list(json.loads(self.post("/tokenize", self._encode(body)))["tokens"])

    def adapters(self) -> list[str]:
        """The names of the LoRA adapters that it serves."""
        with self._understanding():
            cards = json.loads(self.get("/v1/models"))["data"]
            return [card["id"] for card in cards if card.get("parent")]

    def expand(self, tokens: list[int], image: Image, salt: str) -> tuple[list[int], range]:
        """Runs a prompt with an image's marker. Returns its real tokens, and the image's place."""
        body = self.completion_body(tokens, 1, images=[image], cache_salt=salt)
        with self._understanding():
            reply = json.loads(self.post(IMAGES_ROUTE, body, self._headers([image])))
            (place,) = reply["mm_placeholders"]["image"]
            start = place["offset"]
            return list(reply["prompt_token_ids"]), range(start, start + place["length"])

    def completion_body(
        self, tokens: Prompt, max_tokens: int, images: Sequence[Image] = (), **fields: Any
    ) -> bytes:
        """Asks for a greedy completion of exactly `max_tokens`, with `fields` on top."""
        body = {
            "messages" if _path(tokens) == _CHAT else "prompt": tokens,
            "max_tokens": max_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
        }
        if _path(tokens) == _CHAT and "logprobs" in fields:
            fields |= {"logprobs": True, "top_logprobs": fields["logprobs"]}
        return self._encode(generate_body(body | fields, images) if images else body | fields)

    def complete(
        self,
        tokens: Prompt,
        max_tokens: int = 1,
        *,
        on_first_token: Callable[[], None] | None = None,
        images: Sequence[Image] = (),
        **fields: Any,
    ) -> Completion:
        """A greedy completion of exactly `max_tokens`. `fields` go into the request's body.

        With `on_first_token`, the answer is streamed. `images` need the probe.
        """
        path, headers = IMAGES_ROUTE if images else _path(tokens), self._headers(images)
        with self._understanding():
            if on_first_token is None:
                body = self.completion_body(tokens, max_tokens, images, **fields)
                reply = json.loads(self.post(path, body, headers))
                if images and reply["prompt_token_ids"] != list(tokens):
                    raise EngineError(f"The {self._title} made other tokens of an image this time.")
                return Completion.of([reply])
            body = self.completion_body(tokens, max_tokens, images, stream=True, **fields)
            send = functools.partial(self._post_for_stream, on_first_token)
            lines = self._request(send, path, content=body, headers=headers).splitlines()
            events = [json.loads(line[5:]) for line in lines if line.startswith(b"data: {")]
            for error in filter(None, (event.get("error") for event in events)):
                message = f"The {self._title} answered HTTP {error['code']}: {error['message']}"
                raise RequestFailed(message, error["code"])
            return Completion.of(events)

    def prefill(self, tokens: Prompt, **fields: Any) -> dict[str, Any] | None:
        """Has the engine compute a prompt and hold its state. Returns what D needs to fetch it."""
        asked = {**_ASK_FOR_STATE, **fields.pop("kv_transfer_params", {})}
        return self.complete(tokens, kv_transfer_params=asked, **fields).kv_transfer_params

    def load_refusal(self, request_id: str) -> str | None:
        """The reason that the engine's log gives for a failed load. A reply never carries it."""
        return logs.load_refusal(self.endpoint.log, request_id) if self.endpoint.log else None

    def get(self, path: str) -> bytes:
        return self._request(self._http.get, path)

    def post(self, path: str, body: bytes, headers: Mapping[str, str] | None = None) -> bytes:
        return self._request(
            self._http.post, path, content=body, headers={**_JSON, **(headers or {})}
        )

    def hang_up(self, tokens: Prompt, max_tokens: int, **fields: Any) -> Completion:
        """Aborts a completion once its answer has begun, and returns that beginning."""
        body = self.completion_body(tokens, max_tokens, stream=True, **fields)
        ending, status, text = self._first_event(_path(tokens), body)
        if ending != "responded":
            self._raise_if_dying()
            raise RequestFailed(text) if ending == "timed-out" else ConnectionLost(text, self.name)
        if not httpx.codes.is_success(status) or '"choices"' not in text:
            message = f"The {self._title} answered: {text[:300]}"
            raise RequestFailed(message, _status(status, text), is_clean=_is_error(text))
        with self._understanding():
            return Completion.of([json.loads(text)])

    def _first_event(self, path: str, body: bytes) -> Exchange:
        """Closes the connection after a stream's first event, which makes vLLM abort it."""
        try:
            with self._http.stream("POST", path, content=body, headers=_JSON) as response:
                if response.is_success:
                    event = next(filter(None, response.iter_lines()), "")
                    return Exchange("responded", response.status_code, event.removeprefix("data: "))
                response.read()
                return Exchange("responded", response.status_code, response.text)
        except httpx.TimeoutException:
            return Exchange(
                "timed-out", text=f"The {self._title} was silent for {self._timeout:g} s."
            )
        except httpx.HTTPError as error:
            return Exchange("lost", text=f"Lost the {self._title}: {error}")

    def _post_for_stream(
        self, on_event: Callable[[], None], path: str, **request: Any
    ) -> httpx.Response:
        with self._http.stream("POST", path, **request) as response:
            chunks = []
            for chunk in response.iter_bytes():
                on_event()
                chunks.append(chunk)
        return httpx.Response(response.status_code, content=b"".join(chunks))

    def _request(self, send: Callable[..., httpx.Response], path: str, **request: Any) -> bytes:
        try:
            response = self._watching_the_pair(send, path, **request)
        except httpx.TimeoutException:
            message = f"The {self._title} gave no answer in {self._timeout:g} s."
            raise RequestFailed(message) from None
        except httpx.TransportError as error:
            self._raise_if_dying()
            raise ConnectionLost(f"Lost the {self._title}: {error}", self.name) from None
        if response.is_success:
            return response.content
        reason = _reason(response)
        if response.is_server_error:
            if self.endpoint.log and self._is_unhealthy():
                self._raise_if_dying()
            reason = self._pair.root_cause(self.name) or reason
        message = f"The {self._title} answered HTTP {response.status_code}: {reason}"
        raise RequestFailed(message, response.status_code, is_clean=_is_error(response.text))

    @contextmanager
    def _understanding(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            message = f"The {self._title} did not reply as vLLM does: {error!r}."
            raise MalformedReply(message) from None

    def _headers(self, images: Sequence[Image]) -> dict[str, str]:
        return _JSON | {TOKEN_HEADER: self._pair.required_token()} if images else _JSON

    def _encode(self, body: dict[str, Any]) -> bytes:
        return json.dumps({"model": self._pair.served_model_name, **body}).encode()

    def _watching_the_pair(
        self, send: Callable[..., httpx.Response], path: str, **request: Any
    ) -> httpx.Response:
        """A dead server's socket stays open in its children, so a request to it would just hang."""
        response = self._senders.submit(send, path, **request)
        while not wait([response], _POLL_SECONDS).done:
            self._pair.raise_if_dead()
        return response.result()

    def _is_unhealthy(self) -> bool:
        """A router's own health says little of the engines behind it, so they are asked."""
        names = [self.name] if self.endpoint.role in ENGINE_ROLES else self._pair.names()
        urls = (f"{self._pair.endpoints[name].url}/health" for name in names)
        try:
            return not all(self._watching_the_pair(self._http.get, url).is_success for url in urls)
        except httpx.TransportError:
            return True

    def _raise_if_dying(self) -> None:
        """An engine fails its requests a moment before its processes are seen to end."""
        deadline = time.monotonic() + _DEATH_NOTICE_SECONDS
        while self.endpoint.log and time.monotonic() < deadline:
            self._pair.raise_if_dead()
            time.sleep(_POLL_SECONDS)


def _path(prompt: Prompt) -> str:
    return _CHAT if prompt and isinstance(prompt[0], Mapping) else COMPLETIONS


def _status(status: int, event: str) -> int:
    """A stream has its status before it begins, so a later error carries its own."""
    with suppress(ValueError, LookupError, TypeError):
        return int(json.loads(event)["error"]["code"])
    return status


def _is_error(text: str) -> bool:
    with suppress(ValueError, LookupError, TypeError):
        return "message" in json.loads(text)["error"]
    return False


def http_client(endpoint: Endpoint, timeout: float) -> httpx.Client:
    is_tls = endpoint.url.startswith("https:")
    return httpx.Client(
        base_url=endpoint.url,
        headers={"Authorization": f"Bearer {endpoint.api_key}"} if endpoint.api_key else {},
        # Loading the system's certificates takes longer than a request does.
        verify=is_tls and ssl.create_default_context(cafile=endpoint.ca_file),
        timeout=timeout,
        # The server closes an idle connection after 5 s, and a request may race with that.
        limits=httpx.Limits(max_connections=None, keepalive_expiry=2),
        # A proxy would see the probe's token.
        trust_env=False,
    )


def _reason(response: httpx.Response) -> str:
    try:
        return str(response.json()["error"]["message"])
    except (ValueError, KeyError, TypeError):
        return response.text[:500]
