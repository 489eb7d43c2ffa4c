"""The probe's HTTP routes. They are the same in vLLM's API server and on the probe's own port."""

import hmac
import os
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from hybridkv.probe.caches.calls import PrepareCaches
from hybridkv.probe.capture.messages import Call
from hybridkv.probe.guard import Refusal
from hybridkv.probe.images import generate
from hybridkv.probe.protocol import (
    CACHES_ROUTE,
    CORE_METHOD,
    IMAGES_ROUTE,
    MAX_CALL_BYTES,
    ROUTE,
    SAMPLES_ROUTE,
    TABLES_ROUTE,
    TOKEN_HEADER,
    refused,
)
from hybridkv.probe.samples.calls import SampleCall
from hybridkv.probe.settings import SCHEDULER_CLASS, TOKEN_VARIABLE
from hybridkv.probe.tables.calls import TableCall

CALLS: dict[str, Any] = {
    ROUTE: Call,
    TABLES_ROUTE: TableCall,
    SAMPLES_ROUTE: SampleCall,
    CACHES_ROUTE: PrepareCaches,
}

AskCores = Callable[[str, str], Awaitable[list[list[bytes]]]]
"""Takes a route and a call to the engine core. It returns the answers of each replica."""


class ProbeRoute:
    """Middleware for vLLM's API server."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def ask(route: str, call: str) -> Any:
            # vLLM's own collective_rpc keeps the answers of the first data-parallel replica alone.
            cores = scope["app"].state.engine_client.engine_core
            return await cores.call_utility_all_async(CORE_METHOD, route, call)

        is_ours = scope["type"] == "http" and scope["path"] in (*CALLS, IMAGES_ROUTE)
        responder = await respond(Request(scope, receive), ask) if is_ours else self._app
        await responder(scope, receive, send)


async def respond(request: Request, ask: AskCores) -> Response:
    """Nothing is read before the token is checked, and only a valid call reaches the engine."""
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    offered = request.headers.get(TOKEN_HEADER, "")
    if not token or not hmac.compare_digest(offered.encode(), os.fsencode(token)):
        return PlainTextResponse("The probe's token is missing or wrong.", 403)
    if request.method != "POST":
        return PlainTextResponse("A call is a POST.", 405, {"Allow": "POST"})
    path = request.scope["path"]
    try:
        if (body := await _read(request)) is None:
            message = f"A call may have {MAX_CALL_BYTES:,} bytes at most."
            return PlainTextResponse(message, 413, {"Connection": "close"})
        if path == IMAGES_ROUTE:
            return await generate(bytes(body), request)
        call = msgspec.json.encode(msgspec.json.decode(body, type=CALLS[path])).decode()
    except (msgspec.DecodeError, UnicodeError, RecursionError, ClientDisconnect) as error:
        return PlainTextResponse(f"Not a call to the probe: {str(error)[:200]}", 400)
    try:
        answers = [answer for replica in await ask(path, call) for answer in replica]
    except Exception as error:
        reason = f"the engine core, which must run {SCHEDULER_CLASS}, did not answer ({error})"
        answers = [refused(Refusal(reason))]
    return Response(msgspec.msgpack.encode(answers), media_type="application/msgpack")


async def _read(request: Request) -> bytearray | None:
    """Returns the body, or None as soon as it is known to be over the limit."""
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and float(declared) > MAX_CALL_BYTES:
        return None
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_CALL_BYTES:
            return None
    return body
