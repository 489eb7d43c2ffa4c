"""The side channel: request and reply over TCP. Calls block, so run them in an executor."""

import contextlib
import socket
import threading
import time
import weakref
from collections.abc import Callable
from typing import TypeVar

from hybridkv.connector.control import wire
from hybridkv.connector.control.executor import was_queued_at
from hybridkv.connector.control.wire import Address, Message, Refusal
from hybridkv.connector.failures import Cause, LoadFailure, NobodyListens
from hybridkv.errors import UsageError

R = TypeVar("R", bound=Message)
_MAX_SERVED_CONNECTIONS = 4096
# The server drops a connection that is silent for this long. The client then opens another.
_IDLE_SECONDS = 300.0
# For this long after a time-out, the jobs that were queued behind it fail at once: a queue behind
# a frozen peer drains in one time-out, not in one each. Later jobs ask, as the peer may be back.
_SHUN_SECONDS = 1.0


class Server:
    """One thread per connection, since an answer may wait for P's workers."""

    def __init__(self, address: Address, answer: Callable[[Message], Message]) -> None:
        try:
            family, *_, where = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)[0]
            self._listener = socket.create_server(where, family=family, backlog=1024)
        except OSError as error:
            raise UsageError(
                f"HybridKVConnector cannot listen on {address[0]} port {address[1]}: {error}. "
                "Set side_channel_host and side_channel_port; port 0 takes any free one."
            ) from None
        self.address: Address = (address[0], self._listener.getsockname()[1])
        self._answer = answer
        self._connections: set[socket.socket] = set()
        self._closed = False
        threading.Thread(target=self._accept, name="hybridkv-listen", daemon=True).start()

    def _accept(self) -> None:
        while not self._closed:
            try:
                connection, _ = self._listener.accept()
            except OSError:
                time.sleep(0.05)  # The listener is closed, or descriptors have run out for now.
                continue
            if len(self._connections) >= _MAX_SERVED_CONNECTIONS:
                connection.close()
                continue
            self._connections.add(connection)
            threading.Thread(
                target=self._serve, args=(connection,), name="hybridkv-serve", daemon=True
            ).start()

    def _serve(self, connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError):
            try:
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                connection.settimeout(_IDLE_SECONDS)
                while True:
                    wire.send(connection, self._reply(wire.receive(connection)))
            except LoadFailure as failure:
                wire.send(connection, wire.refusal(failure))
            finally:
                self._connections.discard(connection)

    def _reply(self, request: Message) -> Message:
        try:
            return self._answer(request)
        except LoadFailure as failure:
            return wire.refusal(failure)

    def close(self) -> None:
        self._closed = True
        for connection in (self._listener, *self._connections.copy()):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        self._listener.close()


def _name(address: Address) -> str:
    return f"P at {address[0]} port {address[1]}"


class _Idle:
    """One thread's connections between its calls. They close when the thread ends."""

    def __init__(self) -> None:
        self.connections: dict[Address, socket.socket] = {}

    def close(self) -> None:
        with contextlib.suppress(KeyError):
            while True:
                self.connections.popitem()[1].close()

    __del__ = close


class Client:
    """Thread-safe. A connection lasts as long as its thread, so a burst leaves none behind."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._lock = threading.Lock()
        self._thread = threading.local()
        self._idle: weakref.WeakSet[_Idle] = weakref.WeakSet()
        self._timed_out_at: dict[Address, float] = {}

    def call(self, address: Address, request: Message, expected: type[R]) -> R:
        return self._check(address, self._ask(address, request), expected)

    def poll(self, address: Address, request: Message, expected: type[R]) -> R | wire.Pending:
        """Like `call`, but returns `Pending` if P is not yet ready to answer."""
        reply = self._ask(address, request)
        return reply if isinstance(reply, wire.Pending) else self._check(address, reply, expected)

    def _ask(self, address: Address, request: Message) -> Message:
        peer = _name(address)
        silence = f"{peer} did not answer in {self._timeout:g} s"
        last = self._timed_out_at.get(address)
        if last is not None and time.monotonic() < last + _SHUN_SECONDS and was_queued_at(last):
            raise LoadFailure(Cause.TIMEOUT, silence)
        try:
            return self._exchange(address, request)
        except TimeoutError:
            now = time.monotonic()
            with self._lock:
                recent = {
                    it: at for it, at in self._timed_out_at.items() if now < at + _SHUN_SECONDS
                }
                self._timed_out_at = recent | {address: now}
            raise LoadFailure(Cause.TIMEOUT, silence) from None
        except ConnectionRefusedError as error:
            raise NobodyListens(Cause.UNREACHABLE, f"{peer}: {error}") from None
        except (OSError, UnicodeError) as error:
            raise LoadFailure(Cause.UNREACHABLE, f"{peer}: {error}") from None

    def _check(self, address: Address, reply: Message, expected: type[R]) -> R:
        if isinstance(reply, Refusal):
            raise LoadFailure(reply.cause, reply.message)
        if not isinstance(reply, expected):
            raise LoadFailure(Cause.INCOMPATIBLE, f"{_name(address)} sent {type(reply).__name__}")
        return reply

    def _exchange(self, address: Address, request: Message) -> Message:
        if connection := self._own().pop(address, None):
            # A kept connection may have been closed since, by a restart or for idleness.
            with contextlib.suppress(ConnectionError):
                return self._use(address, connection, request)
        connection = socket.create_connection(address, self._timeout)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return self._use(address, connection, request)

    def _own(self) -> dict[Address, socket.socket]:
        if not hasattr(self._thread, "idle"):
            self._thread.idle = _Idle()
            with self._lock:
                self._idle.add(self._thread.idle)
        return self._thread.idle.connections

    def _use(self, address: Address, connection: socket.socket, request: Message) -> Message:
        try:
            wire.send(connection, request)
            reply = wire.receive(connection)
        except BaseException:
            connection.close()
            raise
        self._own()[address] = connection
        return reply

    def close(self) -> None:
        with self._lock:
            for idle in self._idle:
                idle.close()
