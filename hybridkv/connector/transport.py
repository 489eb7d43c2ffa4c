"""One-sided reads and writes over NIXL. Thread-safe, and the only module that knows NIXL."""

import contextlib
import os
import secrets
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from hybridkv.connector.control.wire import Worker
from hybridkv.connector.failures import Cause, LoadFailure, Unsupported
from hybridkv.connector.layout.addresses import Ints, RankMap
from hybridkv.connector.layout.plan import Runs

# NIXL's progress thread wakes for traffic, and otherwise at this interval. Its Python wrapper
# fixes the interval at 0, which spins a core, so this module uses `nixl.nixlAgent` itself.
_PROGRESS_INTERVAL_US = 100_000
_POLL_SECONDS = 0.0001


class Remote(NamedTuple):
    name: str
    memory_type: str
    device: int


class Transport:
    def __init__(self, device: torch.device, backend: str = "UCX") -> None:
        # Without a bound, UCX's registration cache can grow for ever. It reads this on loading.
        os.environ.setdefault("UCX_RCACHE_MAX_UNRELEASED", "1024")
        import nixl

        self._nixl = nixl
        self.memory_type = "DRAM" if device.type == "cpu" else "VRAM"
        self.device = 0 if device.type == "cpu" else device.index
        self._segments = {"DRAM": nixl.DRAM_SEG, "VRAM": nixl.VRAM_SEG}
        config = nixl.nixlAgentConfig()
        config.useProgThread = True
        config.pthrDelay = _PROGRESS_INTERVAL_US
        config.syncMode = nixl.NIXL_THREAD_SYNC_RW
        # A new name at every start: a restarted peer is never taken for its predecessor.
        self._agent = nixl.nixlAgent(f"hybridkv-{secrets.token_hex(16)}", config)
        if backend not in self._agent.getAvailPlugins():
            raise Unsupported(f"backend {backend!r}: this NIXL has no such plugin")
        self._agent.createBackend(backend, {})
        self._registered: list[tuple[Any, torch.Tensor]] = []
        self._dropped = threading.Condition()
        self._users: Counter[str] = Counter()
        self._broken_at: dict[str, float] = {}

    def register(self, memory: torch.Tensor) -> None:
        region = [(memory.data_ptr(), memory.nbytes, self.device, "")]
        descriptors = self._nixl.nixlRegDList(self._segments[self.memory_type], region)
        self._agent.registerMem(descriptors, [])
        self._registered.append((descriptors, memory))

    def metadata(self) -> bytes:
        return self._agent.getLocalMD()

    def describe(self, rank_map: RankMap, process: str = "") -> Worker:
        return Worker(self.metadata(), self.memory_type, self.device, rank_map, process)

    def connect(self, worker: Worker, patience: float = 0.0) -> Remote:
        """Each call is undone by one `disconnect`.

        NIXL has one connection to a peer, and keeps it when it breaks. It can be made again only
        after its last user has left, which this waits for until `patience` seconds after the break.
        """
        with self._dropped:
            name = self._load_peer(worker)
            if name in self._broken_at:
                seconds = self._broken_at[name] + patience - time.monotonic()
                if not self._dropped.wait_for(lambda: name not in self._broken_at, seconds):
                    raise LoadFailure(
                        Cause.TRANSPORT, "the connection broke, and earlier loads still hold it"
                    )
                self._load_peer(worker)
            self._users[name] += 1
        return Remote(name, worker.memory_type, worker.device)

    def _load_peer(self, worker: Worker) -> str:
        try:
            name = self._agent.loadRemoteMD(worker.agent)
        except Exception as error:
            raise LoadFailure(
                Cause.TRANSPORT, f"NIXL cannot connect to the peer: {error}"
            ) from None
        return name.decode() if isinstance(name, bytes) else name

    def mark_broken(self, remote: Remote) -> None:
        """Bars new users from the connection. Only one of its current users may call this."""
        with self._dropped:
            self._broken_at.setdefault(remote.name, time.monotonic())

    def disconnect(self, remote: Remote) -> None:
        with self._dropped:
            self._users[remote.name] -= 1
            if not self._users[remote.name]:
                del self._users[remote.name]
                # NIXL raises if it no longer knows the peer.
                with contextlib.suppress(Exception):
                    self._agent.invalidateRemoteMD(remote.name)
                self._broken_at.pop(remote.name, None)
                self._dropped.notify_all()

    def _descriptors(self, addresses: Ints, sizes: Ints, memory_type: str, device: int) -> Any:
        rows = np.empty((len(sizes), 3), dtype=np.uint64)
        rows[:, 0], rows[:, 1], rows[:, 2] = addresses, sizes, device
        return self._nixl.nixlXferDList(self._segments[memory_type], rows)

    def prepare(self, remote: Remote, runs: Runs) -> int:
        local = self._descriptors(runs.target, runs.size, self.memory_type, self.device)
        theirs = self._descriptors(runs.source, runs.size, remote.memory_type, remote.device)
        return self._agent.createXferReq(self._nixl.NIXL_READ, local, theirs, remote.name, b"", [])

    def prepare_write(self, remote: Remote, runs: Runs) -> int:
        local = self._descriptors(runs.source, runs.size, self.memory_type, self.device)
        theirs = self._descriptors(runs.target, runs.size, remote.memory_type, remote.device)
        return self._agent.createXferReq(self._nixl.NIXL_WRITE, local, theirs, remote.name, b"", [])

    def post(self, handle: int) -> None:
        self._check(self._agent.postXferReq(handle, b""))

    def running(self, handle: int) -> bool:
        return self._check(self._agent.getXferStatus(handle))

    def _check(self, status: Any) -> bool:
        if status not in (self._nixl.NIXL_SUCCESS, self._nixl.NIXL_IN_PROG):
            raise RuntimeError(status)
        return status == self._nixl.NIXL_IN_PROG

    def release(self, handle: int) -> bool:
        """False if NIXL refuses, which it may while the transfer is alive."""
        try:
            self._agent.releaseXferReq(handle)
        except Exception:
            return False
        return True

    def close(self) -> None:
        while self._registered:
            self._agent.deregisterMem(self._registered.pop()[0], [])

    def destroy(self) -> None:
        """End the agent, and with it every connection. No other call may be running."""
        self.close()
        del self._agent


class Transfers:
    """The reads of one load, or the writes to one rank.

    Releasing a handle does not stop its transfer: a frozen peer that wakes still gets the bytes.
    So a handle is kept until NIXL says that it has ended, and until `settled` the targets belong
    to this load, whatever became of the request.
    """

    def __init__(self, transport: Transport, *, write: bool = False) -> None:
        self._transport = transport
        self._prepare = transport.prepare_write if write else transport.prepare
        self._handles: list[int] = []
        self.error: Exception | None = None

    def start(self, transfers: Sequence[tuple[Remote, Runs]]) -> None:
        try:
            for remote, runs in transfers:
                self._handles.append(self._prepare(remote, runs))
                self._transport.post(self._handles[-1])
        except Exception as error:
            self.error = error

    def running(self) -> int:
        self._handles = [handle for handle in self._handles if not self._ended(handle)]
        return len(self._handles)

    def settled(self) -> bool:
        return not self.running()

    def _ended(self, handle: int) -> bool:
        try:
            if self._transport.running(handle):
                return False
        except Exception as error:
            self.error = self.error or error
        return self._transport.release(handle)

    def finish(self, seconds: float) -> None:
        self._wait(self.settled, time.monotonic(), seconds)

    def run(
        self, batches: Sequence[Sequence[tuple[Remote, Runs]]], seconds: float
    ) -> Iterator[int]:
        """Gives each batch's index once it and all before it have landed. None waits to start."""
        since = time.monotonic()
        # How many handles each batch that has not been given yet has, oldest first.
        counts: deque[int] = deque()

        def oldest_has_ended() -> bool:
            while counts[0] and self._ended(self._handles[0]):
                del self._handles[0]
                counts[0] -= 1
            return not counts[0]

        for number, batch in enumerate(batches, start=1):
            self.start(batch)
            self._raise_any_error()
            counts.append(len(batch))
            while counts and (number == len(batches) or oldest_has_ended()):
                self._wait(oldest_has_ended, since, seconds)
                yield number - len(counts)
                counts.popleft()

    def _wait(self, is_over: Callable[[], bool], since: float, seconds: float) -> None:
        while not is_over() and self.error is None:
            if time.monotonic() > since + seconds:
                raise LoadFailure(Cause.TIMEOUT, f"a read from P did not finish in {seconds:g} s")
            time.sleep(_POLL_SECONDS)
        self._raise_any_error()

    def _raise_any_error(self) -> None:
        if self.error is not None:
            raise LoadFailure(Cause.TRANSPORT, f"a read from P failed: {self.error}")
