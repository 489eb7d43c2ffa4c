"""Ports that stay free between the moment they are chosen and the moment a server binds them.

An engine binds its ports many seconds after it starts. Two things keep others off them meanwhile.
They lie outside the range from which the kernel serves `bind(0)` and outgoing connections. And a
launch claims each one by binding an abstract Unix socket named after it, which other launches see
whatever their user, and which disappears with its process.
"""

import errno
import random
import socket
from collections.abc import Collection, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from hybridkv.errors import HybridKVError, UsageError
from hybridkv.launch.planning.config import LOOPBACK

# The range is below Kubernetes' node ports (from 30000), and torch's and the router's defaults.
_CANDIDATES = range(20000, 29000)
_KERNEL_RANGE = Path("/proc/sys/net/ipv4/ip_local_port_range")


@dataclass(frozen=True)
class Port:
    """`count` consecutive ports from `number`. A `fixed` one is the user's choice."""

    host: str = LOOPBACK
    number: int = 0
    count: int = 1
    fixed: bool = False

    @property
    def address(self) -> str:
        """Where a client on this machine reaches the port."""
        return {"0.0.0.0": LOOPBACK, "::": "::1"}.get(self.host, self.host)

    @property
    def url(self) -> str:
        host = f"[{self.address}]" if ":" in self.address else self.address
        return f"http://{host}:{self.number}"


def claim_ports(wanted: Mapping[str, Port], claims: ExitStack) -> dict[str, Port]:
    """Claim every port until `claims` closes. One that is not fixed moves if it is taken."""
    granted = {}
    for name, port in sorted(wanted.items(), key=lambda item: not item[1].fixed):
        if port.fixed:
            try:
                _claim(port, claims)
            except OSError as error:
                raise _refusal(name, port, error) from None
            granted[name] = port
        else:
            granted[name] = _claim_any(port, claims)
    return granted


def _claim_any(port: Port, claims: ExitStack) -> Port:
    # Test suites seed the shared generator, so with it every launch would try the same ports.
    numbers = random.SystemRandom().sample(list(_candidates()), 200)
    for number in [port.number, *numbers] if port.number else numbers:
        candidate = replace(port, number=number)
        try:
            _claim(candidate, claims)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise UsageError(f"Cannot listen on {port.host}: {error.strerror}.") from None
        else:
            return candidate
    raise HybridKVError(f"Found no free port on {port.host}.")


def _candidates() -> Collection[int]:
    with suppress(OSError, ValueError):
        low, high = map(int, _KERNEL_RANGE.read_text().split())
        outside = [number for number in _CANDIDATES if not low <= number <= high]
        if len(outside) >= 1000:
            return outside
    return _CANDIDATES


def _claim(port: Port, claims: ExitStack) -> None:
    family = socket.AF_INET6 if ":" in port.host else socket.AF_INET
    with ExitStack() as held:
        for number in range(port.number, port.number + port.count):
            held.enter_context(socket.socket(socket.AF_UNIX)).bind(f"\0hybridkv-port-{number}")
            with socket.socket(family) as trial:
                # The servers set SO_REUSEADDR too, so a port that just closed counts as free.
                trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                trial.bind((port.host, number))
        claims.enter_context(held.pop_all())


def _refusal(name: str, port: Port, error: OSError) -> UsageError:
    if error.errno == errno.EADDRINUSE:
        return UsageError(
            f"Port {port.number} on {port.host}, asked for as the {name} port, is already in use.",
            "Choose another port, or name none to get a free one.",
        )
    return UsageError(f"Cannot listen on {port.host} port {port.number}: {error.strerror}.")
