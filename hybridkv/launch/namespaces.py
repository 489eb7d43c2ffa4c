"""Two hosts on this machine, joined by a link that can be slowed, cut and healed.

Each host is a network namespace with no name. The machine's own interfaces and routes stay as they
are, and whatever runs on the hosts ends with them, however this process ends.
"""

import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

from hybridkv.errors import HybridKVError, UsageError
from hybridkv.launch.planning.config import LOOPBACK
from hybridkv.launch.process import namespace_keeper

_PACKAGES = {
    **dict.fromkeys(("ip", "tc"), "iproute2"),
    **dict.fromkeys(("unshare", "nsenter", "mount"), "util-linux"),
}
# UCX finds its devices in /sys, which shows the interfaces of whoever mounted it.
_WITH_OWN_SYS = 'mount -t sysfs sysfs /sys && exec "$@"'
_LINK_UP_SECONDS = 10.0
_FRAME_OVERHEAD = 100


class NoNamespaces(HybridKVError):
    """This machine does not let this user make network namespaces, or shape a link in them."""


@dataclass(frozen=True)
class Host:
    """A network namespace. `interface` is its end of the link, which carries both addresses."""

    interface: str
    ipv4: str
    ipv6: str
    _pid: int = field(repr=False)
    _enter: tuple[str, ...] = field(repr=False)
    _control: socket.socket = field(repr=False)

    @property
    def prefix(self) -> tuple[str, ...]:
        """The words to put before a command to run it on this host, under the same process id."""
        return (*self._enter, _program("unshare"), "--mount", "sh", "-c", _WITH_OWN_SYS, "sh")

    def forward(self, port: int, address: str | None = None) -> str:
        """A URL on this process's loopback for a port of the host, by default at `ipv4`.

        It does not use the link. While nothing listens at the port, connections are closed at once.
        """
        with socket.create_server((LOOPBACK, 0), backlog=4096) as listener:
            message = f"{address or self.ipv4} {port}".encode()
            socket.send_fds(self._control, [message], [listener.fileno()])
            return f"http://{LOOPBACK}:{listener.getsockname()[1]}"

    def _run(self, program: str, words: str) -> str:
        return _output([*self._enter, _program(program), *words.split()])


class Link:
    """The two hosts and the wire between them, as given by `two_hosts`."""

    def __init__(self, prefill: Host, decode: Host) -> None:
        self.prefill, self.decode = prefill, decode
        self._queue = "pfifo limit 10000"
        self._is_cut = False
        self._mtu = 1500

    def set_mtu(self, mtu: int) -> None:
        """Call `limit` afterwards. A connection never exceeds the MTU that it was opened at."""
        for host in (self.prefill, self.decode):
            host._run("ip", f"link set {host.interface} mtu {mtu}")
        self._mtu = mtu

    def limit(self, megabits_per_second: float | None) -> None:
        """The rate in each direction. None lifts the limit."""
        if megabits_per_second is None:
            self._queue = "pfifo limit 10000"
        elif not 0.01 <= megabits_per_second <= 1e6:
            raise UsageError(f"A link carries 0.01 to 1e6 Mbit/s, not {megabits_per_second!r}.")
        else:
            bits = round(megabits_per_second * 1e6)
            # The burst is 1 ms of traffic: more would let a short transfer through unslowed.
            burst = max(bits // 8000, 4096, self._mtu + _FRAME_OVERHEAD)
            self._queue = f"tbf rate {bits}bit burst {burst} latency 200ms"
        if not self._is_cut:
            self.heal()

    def cut(self) -> None:
        """Drops every packet in silence, as a dead switch does. Both interfaces stay up."""
        self._is_cut = True
        self._install("blackhole")

    def heal(self) -> None:
        self._is_cut = False
        self._install(self._queue)

    def bytes_sent(self, host: Host) -> int:
        """What has left `host` over the link, with the packets' headers."""
        shown = json.loads(host._run("ip", f"-json -statistics link show {host.interface}"))
        return int(shown[0]["stats64"]["tx"]["bytes"])

    def packets_dropped(self) -> int:
        """The packets dropped in both directions, by the cut in force or else by the rate limit."""
        return sum(
            json.loads(host._run("tc", f"-json -s qdisc show dev {host.interface}"))[0]["drops"]
            for host in (self.prefill, self.decode)
        )

    def _install(self, queue: str) -> None:
        for host in (self.prefill, self.decode):
            host._run("tc", f"qdisc replace dev {host.interface} root {queue}")


@contextmanager
def two_hosts() -> Iterator[Link]:
    """Leaving the block ends every process on the hosts. Raises `NoNamespaces`, with the reason."""
    with ExitStack() as stack:
        first, in_user_namespace = _first_host(stack)
        second = _host(2, [], stack, first._enter if in_user_namespace else ())
        peer = f"peer name {second.interface} netns {second._pid}"
        first._run("ip", f"link add name {first.interface} type veth {peer}")
        for host in (first, second):
            host._run("ip", f"address add {host.ipv4}/24 dev {host.interface}")
            if os.path.exists("/proc/net/if_inet6"):
                host._run("ip", f"address add {host.ipv6}/64 dev {host.interface} nodad")
            host._run("ip", "link set lo up")
            host._run("ip", f"link set {host.interface} up")
        link = Link(first, second)
        link.heal()
        for host in (first, second):
            _wait_until_up(host)
        yield link


@contextmanager
def loopback_only() -> Iterator[tuple[str, ...]]:
    """Yields the `prefix` of a host with no link. Otherwise like `two_hosts`."""
    with ExitStack() as stack:
        host, _ = _first_host(stack)
        host._run("ip", "link set lo up")
        yield host.prefix


def _first_host(stack: ExitStack) -> tuple[Host, bool]:
    """Also says whether the host is in a user namespace."""
    for name in _PACKAGES:
        _program(name)
    try:
        return _host(1, ["--user", "--map-root-user"], stack), True
    except NoNamespaces:
        # Where user namespaces are switched off, root can still do without one.
        return _host(1, [], stack), False


def _host(number: int, flags: list[str], stack: ExitStack, beside: Sequence[str] = ()) -> Host:
    control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    keeper = [sys.executable, "-I", namespace_keeper.__file__, str(os.getpid())]
    keeper.append(os.readlink("/proc/self/ns/net"))
    with theirs:
        process = subprocess.Popen(
            [*beside, _program("unshare"), *flags, "--net", *keeper],
            stdin=theirs.fileno(),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
    stack.callback(process.wait)
    stack.enter_context(control)
    # Closing alone would not reach the other end while a fork of this process lives.
    stack.callback(control.shutdown, socket.SHUT_RDWR)
    assert process.stderr is not None
    with process.stderr as errors:
        if not control.recv(16):
            raise _refusal(errors.read().decode(errors="replace"))
    enter: tuple[str, ...] = (_program("nsenter"), f"--target={process.pid}", "--net")
    if flags or beside:
        enter += ("--user", "--preserve-credentials")
    # The addresses come from the ranges that are set aside for documentation.
    addresses = f"198.51.100.{number}", f"2001:db8::{number}"
    return Host(f"hkv{secrets.token_hex(4)}", *addresses, process.pid, enter, control)


def _wait_until_up(host: Host) -> None:
    """UCX passes over an interface that the kernel has not yet marked as running."""
    deadline = time.monotonic() + _LINK_UP_SECONDS
    state = f"/sys/class/net/{host.interface}/operstate"
    while _output([*host.prefix, "cat", state]).strip() != "up":
        if time.monotonic() > deadline:
            raise _refusal(f"{host.interface} did not come up")
        time.sleep(0.05)


def _output(argv: Sequence[str]) -> str:
    done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode:
        raise _refusal(done.stderr or f"exit code {done.returncode}")
    return done.stdout


def _program(name: str) -> str:
    # An ordinary user's PATH often lacks the folders that hold ip and tc.
    if path := shutil.which(name) or shutil.which(name, path="/usr/sbin:/sbin"):
        return path
    raise NoNamespaces(f"Cannot find the {name} command.", f"Install {_PACKAGES[name]}.")


def _refusal(reason: str) -> NoNamespaces:
    return NoNamespaces(
        f"Cannot set up two hosts in network namespaces: {' '.join(reason.split())}",
        "It takes Linux with veth, and unprivileged user namespaces or root. "
        "A container needs --privileged.",
    )
