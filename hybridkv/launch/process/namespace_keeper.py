"""The first process of a network namespace: it relays connections in, and ends all that runs there.

Its stdin is a datagram-like socket. Each message is "ADDRESS PORT" with a listening socket, which
belongs to the launcher's namespace and so needs no interface or route between the two. When that
socket closes, or the launcher dies, the namespace is emptied, and the kernel then removes it.
"""

import asyncio
import os
import signal
import socket
import sys
import time
from contextlib import suppress
from functools import partial

_GRACE_SECONDS = 10.0
_CHUNK_BYTES = 1 << 18


async def _copy(source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
    # Either end's close is passed on whole: that is how a server learns of an abort.
    try:
        with suppress(OSError):
            while chunk := await source.read(_CHUNK_BYTES):
                sink.write(chunk)
                await sink.drain()
    finally:
        sink.close()


async def _relay(
    address: str, port: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> None:
    try:
        inner_reader, inner_writer = await asyncio.open_connection(address, port)
    except OSError:
        writer.close()
        return
    await asyncio.gather(_copy(reader, inner_writer), _copy(inner_reader, writer))


async def _serve(control: socket.socket, launcher: int) -> None:
    servers = []
    control.settimeout(1.0)
    # A process that the launcher forked holds the socket open too, hence the look at the parent.
    while os.getppid() == launcher:
        try:
            message, descriptors, _, _ = await asyncio.to_thread(socket.recv_fds, control, 256, 1)
        except TimeoutError:
            continue
        if not message:
            return
        address, port = message.decode().split()
        relay, listener = partial(_relay, address, int(port)), socket.socket(fileno=descriptors[0])
        servers.append(await asyncio.start_server(relay, sock=listener, backlog=4096))


def _namespace_of(pid: int | str) -> str | None:
    with suppress(OSError):
        return os.readlink(f"/proc/{pid}/ns/net")
    return None


def _end_residents() -> None:
    own, deadline = _namespace_of("self"), time.monotonic() + _GRACE_SECONDS
    asked: set[int] = set()
    while True:
        pids = {int(name) for name in os.listdir("/proc") if name.isdecimal()} - {os.getpid()}
        if not (residents := {pid for pid in pids if _namespace_of(pid) == own}):
            return
        patient = time.monotonic() < deadline
        for pid in residents - asked if patient else residents:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGTERM if patient else signal.SIGKILL)
        asked |= residents
        time.sleep(0.05)


def main() -> None:
    launcher, launchers_namespace = int(sys.argv[1]), sys.argv[2]
    # Everything in this namespace is ended, so it must be a new one.
    if _namespace_of("self") in (None, launchers_namespace):
        sys.exit("not in a network namespace of its own")
    control = socket.socket(fileno=os.dup(0))
    try:
        control.send(b"ready")
        asyncio.run(_serve(control, launcher))
    finally:
        _end_residents()


if __name__ == "__main__":
    main()
