"""The probe's own port, for an engine whose HTTP port belongs to another front end.

The engine core serves it, since that process is there under every front end. Each data-parallel
replica has a core of its own, and listens one port further on, as NIXL's side channel does.
"""

import asyncio
import os
import socket
import threading
from collections import deque
from concurrent.futures import Future
from typing import Any

import msgspec
import uvicorn
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.types import Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from hybridkv.errors import UsageError
from hybridkv.probe.core import serve
from hybridkv.probe.guard import Refusal, guard, logger
from hybridkv.probe.protocol import TABLES_ROUTE, refuse_unless_supported, refused
from hybridkv.probe.route import CALLS, respond
from hybridkv.probe.settings import HOST_VARIABLE, PORT_VARIABLE, TOKEN_VARIABLE
from hybridkv.probe.tables.calls import Read, TableCall

MAX_CONNECTIONS = 256
IDLE_SECONDS = 10.0
_STARTING = "the start of its own port"


def serve_own_port(vllm_config: Any) -> None:
    """Call while the engine core is being built. Does nothing without HYBRIDKV_PROBE_PORT.

    A port that cannot be opened raises `UsageError`, since the user has asked for it.
    """
    replica = guard.run(_STARTING, lambda: vllm_config.parallel_config.data_parallel_index)
    if replica is not None and (listener := listen(replica)):
        guard.run(_STARTING, lambda: _serve_from_the_loop(listener))


def _serve_from_the_loop(listener: socket.socket) -> None:
    try:
        refuse_unless_supported("probe-port")
    except Refusal as refusal:
        # The routes on vLLM's API server do not need these internals, so the probe stays on.
        logger.error("%s.", refusal)
        listener.close()
        return
    from vllm.v1.engine import EngineCoreRequestType
    from vllm.v1.engine.core import DPEngineCoreProc, EngineCoreProc

    def start(core: Any, *_: Any, **__: Any) -> None:
        OwnPort(core, (EngineCoreRequestType.WAKEUP, None)).start(listener)

    # A scheduler is not told of its core, which first shows itself when it enters its loop.
    for kind in (EngineCoreProc, DPEngineCoreProc):
        guard.wrap(kind, "run_busy_loop", before=start, even_when_off=True)
    logger.info("The hybridkv probe listens on %s, port %d", *listener.getsockname()[:2])


def listen(replica: int) -> socket.socket | None:
    if not (first := os.environ.get(PORT_VARIABLE, "").strip()):
        return None
    if not first.isdecimal() or not 0 < float(first) < 65536 - replica:
        raise UsageError(f"{PORT_VARIABLE} must be from 1 to {65535 - replica}, not {first!r}.")
    if not os.environ.get(TOKEN_VARIABLE, "").strip():
        raise UsageError(f"{PORT_VARIABLE} is set and {TOKEN_VARIABLE} is not.")
    host = os.environ.get(HOST_VARIABLE, "").strip().strip("[]") or "127.0.0.1"
    port = int(first) + replica
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, dualstack_ipv6=host == "::")
    except (OSError, ValueError, TypeError) as error:
        raise UsageError(
            f"The probe cannot listen on {host}, port {port}: {error}. "
            f"Change {HOST_VARIABLE} or {PORT_VARIABLE}."
        ) from None


class OwnPort:
    """Each call wakes the core's loop through its input queue, and so runs between steps.

    vLLM's own utility calls would answer to a front end, which has asked nothing.
    """

    def __init__(self, core: Any, wake_up: object) -> None:
        self._core, self._wake_up = core, wake_up
        self._waiting: deque[tuple[Future[list[bytes]], str, str]] = deque()
        # The hook runs even when the probe is off, so that callers are told so.
        guard.wrap(core, "_handle_client_request", before=self._answer, even_when_off=True)

    def start(self, listener: socket.socket) -> uvicorn.Server:
        config = uvicorn.Config(
            self,
            interface="asgi3",
            loop="asyncio",
            http=_BoundedProtocol,
            ws="none",
            lifespan="off",
            log_config=None,
            proxy_headers=False,
            server_header=False,
        )
        server = uvicorn.Server(config)
        threading.Thread(
            target=server.run, args=([listener],), name="hybridkv-probe-port", daemon=True
        ).start()
        return server

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        response: Response = PlainTextResponse("This port serves the probe alone.", 404)
        if scope["path"] in CALLS:
            response = await respond(Request(scope, receive), self._ask)
        await response(scope, receive, send)

    async def _ask(self, route: str, call: str) -> list[list[bytes]]:
        if route == TABLES_ROUTE and self._needs_every_replica(call):
            reason = "an idle batch needs all replicas at once, and this port reaches one"
            return [[refused(Refusal(reason))]]
        result: Future[list[bytes]] = Future()
        self._waiting.append((result, route, call))
        self._core.input_queue.put_nowait(self._wake_up)
        return [await asyncio.wrap_future(result)]

    def _needs_every_replica(self, table_call: str) -> bool:
        """Replicas that share experts step together, so one that stepped alone would hang."""
        call = msgspec.json.decode(table_call, type=TableCall)
        in_lockstep = self._core.vllm_config.parallel_config.data_parallel_size > 1
        return in_lockstep and isinstance(call, Read) and call.idle_batch

    def _answer(self, *_: Any, **__: Any) -> None:
        while self._waiting:
            result, route, call = self._waiting.popleft()
            if result.set_running_or_notify_cancel():
                result.set_result(serve(self._core, route, call))


class _BoundedProtocol(H11Protocol):
    """Connections that send nothing must not use up the engine core's file descriptors.

    Nor may they keep their places. uvicorn's own timer starts only after a response, and the first
    byte that follows stops it.
    """

    _idle_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        if len(self.connections) > MAX_CONNECTIONS:
            transport.close()
        self._restart_idle_timer()

    def on_response_complete(self) -> None:
        self._restart_idle_timer()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        if self._idle_timer:
            self._idle_timer.cancel()
        super().connection_lost(exc)

    def _restart_idle_timer(self) -> None:
        if self._idle_timer:
            self._idle_timer.cancel()
        self._idle_timer = self.loop.call_later(IDLE_SECONDS, self._close_if_idle)

    def _close_if_idle(self) -> None:
        # A call without the token is answered at once, so an open one has the token.
        if self.cycle is None or self.cycle.response_complete:
            self.transport.close()
