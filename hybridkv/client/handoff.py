"""The two legs of one request, sent in the way that the engines' connector expects of a router."""

import os
import secrets
from collections.abc import Callable, Mapping
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from dataclasses import replace
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import httpx

from hybridkv.client.engine import EngineClient, Prompt, http_client
from hybridkv.connector_table import CONNECTORS, carrier, extra_of, kind_of
from hybridkv.errors import EngineError
from hybridkv.transfer_config import BOOTSTRAP_PORT_VARIABLE, router_protocol

T = TypeVar("T")
Ticket = dict[str, Any]

_FOR_DECODE = {"do_remote_prefill": True, "do_remote_decode": False}
# All that vllm-router keeps of the reply of a P that pushes.
_ADDRESS_KEYS = ("remote_engine_id", "remote_host", "remote_port", "tp_size")
_DEFAULT_BOOTSTRAP_PORT = "8998"
_BOOTSTRAP_TIMEOUT_SECONDS = 30.0

_pushers: WeakKeyDictionary[EngineClient, Ticket] = WeakKeyDictionary()


def hand_over(
    prefill: EngineClient,
    tokens: Prompt,
    fields: Mapping[str, Any],
    decode_leg: Callable[[Ticket | None], T],
) -> T:
    """Has P compute `tokens`, with `fields` in the body, and returns the result of `decode_leg`.

    `decode_leg` sends D its request with the `kv_transfer_params` that it is given, and may run on
    another thread. A P that pushes finds D's request by its id, so `fields` must hold the
    `request_id` that `decode_leg` sends.
    """
    if router_protocol(prefill.endpoint.transfer) == "mooncake":
        return decode_leg(_prefill_for_mooncake(prefill, tokens, fields))
    if kind_of(carrier(prefill.endpoint.transfer)) is CONNECTORS["nixl-push"]:
        # NixlPushConnector pairs the legs by this id, and without it moves nothing.
        fields = {**fields, "kv_transfer_params": _new_transfer_id()}
    if ticket := _push_ticket(prefill, fields):
        return _at_once(lambda: _prefill(prefill, tokens, fields), lambda: decode_leg(ticket))
    reply = _prefill(prefill, tokens, fields)
    return decode_leg(_push_ticket(prefill, fields) or reply)


def _prefill(prefill: EngineClient, tokens: Prompt, fields: Mapping[str, Any]) -> Ticket | None:
    """Sends P its leg, and remembers P's address if the reply says that P pushes."""
    try:
        reply = prefill.prefill(tokens, **fields)
    except EngineError:
        _pushers.pop(prefill, None)  # P may come back as another engine.
        raise
    if reply and reply.get("transfer_mode") == "push":
        _pushers[prefill] = {key: reply.get(key) for key in _ADDRESS_KEYS}
    return reply


def _push_ticket(prefill: EngineClient, fields: Mapping[str, Any]) -> Ticket | None:
    address, request_id = _pushers.get(prefill), fields.get("request_id")
    if address is None or request_id is None:
        return None
    name = fields.get("kv_transfer_params", {})
    return {**_FOR_DECODE, **address, **name, "remote_request_id": request_id}


def _new_transfer_id() -> Ticket:
    return {"transfer_id": f"xfer-{secrets.token_hex(16)}"}


def _at_once(prefill_leg: Callable[[], object], decode_leg: Callable[[], T]) -> T:
    """Runs both legs at once. P's failure is raised without waiting for D, which gets no state."""
    pool = ThreadPoolExecutor(2)
    first, second = pool.submit(prefill_leg), pool.submit(decode_leg)
    pool.shutdown(wait=False)
    legs: list[Future[Any]] = [first, second]
    wait(legs, return_when=FIRST_EXCEPTION)
    first.result()
    return second.result()


def _prefill_for_mooncake(
    prefill: EngineClient, tokens: Prompt, fields: Mapping[str, Any]
) -> Ticket:
    """Mooncake's P returns no ticket: the client names the transfer, and tells D where P is."""
    address = _look_up(prefill)
    name = _new_transfer_id()
    asked = {"do_remote_decode": True, "do_remote_prefill": False, **name}
    prefill.complete(tokens, kv_transfer_params=asked, **fields)
    return {**_FOR_DECODE, **name, **address}


def _look_up(prefill: EngineClient) -> Ticket:
    endpoint = prefill.endpoint
    url = f"http://{bootstrap_address(endpoint.url, endpoint.transfer)}"
    # The API key is the engine's, and this is another server.
    server = replace(endpoint, url=url, api_key=None)
    try:
        with http_client(server, _BOOTSTRAP_TIMEOUT_SECONDS) as http:
            ranks = http.get("/query").raise_for_status().json()
        engine_id = ranks[str(prefill.replica or 0)]["engine_id"]
    except (httpx.HTTPError, httpx.InvalidURL, ValueError, LookupError, TypeError) as error:
        raise EngineError(
            f"Mooncake's bootstrap server at {url} did not name the {endpoint.title}: {error!r}.",
            f"Set {BOOTSTRAP_PORT_VARIABLE} as that engine has it.",
        ) from None
    return {"remote_bootstrap_addr": url, "remote_engine_id": engine_id}


def bootstrap_address(engine_url: str, transfer: Mapping[str, Any]) -> str:
    if shared := extra_of(carrier(transfer)).get("bootstrap_server_address"):
        return str(shared)
    port = transfer.get("bootstrap_port") or os.environ.get(BOOTSTRAP_PORT_VARIABLE)
    host = httpx.URL(engine_url).host
    return f"{f'[{host}]' if ':' in host else host}:{port or _DEFAULT_BOOTSTRAP_PORT}"
