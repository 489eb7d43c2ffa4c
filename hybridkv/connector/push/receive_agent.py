"""The NIXL agent through which P writes to one rank of D, and how D shuts a lost writer out.

No call stops a peer's write. Bytes that a killed P left in a socket, or that wait behind a cut
link, land whenever they arrive. Only the end of the receiving agent closes their way. So writes
come through an agent of their own, which is replaced when P cannot vouch for one of them.
"""

import os
import secrets
import threading
from dataclasses import dataclass
from pathlib import Path

import msgspec
import psutil

from hybridkv.connector.control import wire
from hybridkv.connector.layout.memory import Memory
from hybridkv.connector.transport import Transport


@dataclass(eq=False)
class ReceiveAgent:
    transport: Transport
    # An encoded `wire.Receiver`.
    receiver: bytes
    # The number of running loads. A retired agent stays open until they have ended.
    users: int = 0
    closed: bool = False


class ReceiveAgents:
    """Opens, shares and retires one rank's receive agents. Thread-safe; every call can block."""

    def __init__(self, memory: Memory, tp: int, backend: str) -> None:
        self._memory, self._tp, self._backend = memory, tp, backend
        self._name = secrets.token_hex(16)
        self._lock = threading.Lock()
        self._current: ReceiveAgent | None = self._open()

    def _open(self) -> ReceiveAgent:
        transport = Transport(self._memory.device, self._backend)
        for segment in self._memory.segments:
            transport.register(segment)
        receiver = wire.Receiver(self._name, self._tp, transport.describe(self._memory.map))
        return ReceiveAgent(transport, msgspec.msgpack.encode(receiver))

    def acquire(self) -> ReceiveAgent:
        with self._lock:
            self._current = self._current or self._open()
            self._current.users += 1
            return self._current

    def release(self, receive_agent: ReceiveAgent) -> None:
        with self._lock:
            receive_agent.users -= 1
            self._close_if_unused(receive_agent)

    def retire(self, receive_agent: ReceiveAgent) -> None:
        """The agent takes no new load, and closes when its last one has ended."""
        with self._lock:
            if self._current is receive_agent:
                self._current = None
            self._close_if_unused(receive_agent)

    def _close_if_unused(self, receive_agent: ReceiveAgent) -> None:
        if (
            receive_agent is not self._current
            and not receive_agent.users
            and not receive_agent.closed
        ):
            receive_agent.transport.destroy()
            receive_agent.closed = True

    def close(self) -> None:
        if receive_agent := self._current:
            self.retire(receive_agent)


def this_process() -> str:
    """Names this process by the machine's boot id, its PID namespace and its PID."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot} {os.readlink('/proc/self/ns/pid')} {os.getpid()}"


def can_bypass_receive_agent(process: str, *, on_gpu: bool, is_gone: bool) -> bool:
    """Whether that worker of P could write with no connection, as a neighbour on a machine can.

    `is_gone`: its side channel refuses connections, or is another engine's by now.
    """
    ours, theirs = this_process().split(), process.split()
    if theirs[:1] != ours[:1]:
        return False
    if theirs[:2] != ours[:2]:
        # Containers can share GPU memory without seeing each other's processes.
        return on_gpu and not is_gone
    return len(theirs) == 3 and theirs[2].isdecimal() and _is_alive(int(theirs[2]))


def _is_alive(pid: int) -> bool:
    try:
        # Sends no signal. Unlike /proc, it also knows of other users' hidden processes.
        os.kill(pid, 0)
        worker = psutil.Process(pid)
        # A process shows as a zombie once its first thread has ended.
        return worker.status() != psutil.STATUS_ZOMBIE or worker.num_threads() > 1
    except (ProcessLookupError, OverflowError):
        return False
    except (PermissionError, psutil.Error):
        return True
