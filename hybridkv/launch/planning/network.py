"""The addresses and variables that decide which network an engine talks on."""

import ipaddress
import os
import socket

import psutil

from hybridkv.errors import UsageError
from hybridkv.launch.planning.config import LOOPBACK


def network_environment(
    device: str, address: str = LOOPBACK, *, outlives_peers: bool = False
) -> dict[str, str]:
    """Keep an engine's own traffic on loopback, and let NIXL reach the peers of `address`."""
    env = {"VLLM_HOST_IP": LOOPBACK, "GLOO_SOCKET_IFNAME": "lo"}
    # A user would export these to try another layout or transport, so exported values win.
    defaults = {"VLLM_SSM_CONV_STATE_LAYOUT": "DS"}
    is_local = is_loopback(address)
    if is_local:
        defaults["UCX_NET_DEVICES"] = "lo"
    elif device == "cpu":
        # With GPUs the choice stays UCX's: naming the address's interface would rule out RDMA.
        defaults["UCX_NET_DEVICES"] = _interfaces()[address]
    if device == "cpu":
        defaults["UCX_TLS"] = "self,sm,tcp" if is_local else "self,tcp"
    else:
        defaults["NCCL_SOCKET_IFNAME"] = "lo"
    if device != "cpu" and is_local:
        # Without NVLink UCX turns these reads off, and with RDMA ruled out only TCP would be left.
        defaults["UCX_CUDA_IPC_ENABLE_GET_ZCOPY"] = "on"
        if outlives_peers:
            # UCX would keep an ended peer's memory mapped, and its successor would find no room.
            defaults["UCX_CUDA_IPC_CACHE"] = "n"
    if ":" in address:
        defaults["UCX_TCP_AF_PRIO"] = "inet6"
    return env | {name: os.environ.get(name, value) for name, value in defaults.items()}


def own_address(host: str) -> str:
    """The address of this machine that `host` names. Peers are told to connect to it."""
    interfaces = _interfaces()
    try:
        found = [str(info[4][0]) for info in socket.getaddrinfo(host.strip("[]"), None)]
    except (OSError, UnicodeError):
        found = []
    for address in found:
        if address in interfaces or is_loopback(address):
            return address
    raise UsageError(
        f"With --role, --host must be an address at which the other side reaches this machine, "
        f"and {host} is not.",
        f"This machine has {', '.join(interfaces)}.",
    )


def network_of(address: str) -> ipaddress.IPv4Network | ipaddress.IPv6Network:
    """The network that one of this machine's addresses is in, by its interface's mask."""
    entries = psutil.net_if_addrs()[_interfaces()[address]]
    mask = next(entry.netmask for entry in entries if entry.address == address)
    # `ip_network` takes no IPv6 mask, only its length.
    length = f"/{int(ipaddress.ip_address(mask)).bit_count()}" if mask else ""
    return ipaddress.ip_network(address + length, strict=False)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


def has_only_loopback() -> bool:
    """A link-local address counts as another, since a neighbour can reach it."""
    return all(
        is_loopback(entry.address)
        for entries in psutil.net_if_addrs().values()
        for entry in entries
        if entry.family in (socket.AF_INET, socket.AF_INET6)
    )


def _interfaces() -> dict[str, str]:
    """Interface names by address. Link-local addresses are left out, as peers cannot use them."""
    return {
        entry.address: name
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family in (socket.AF_INET, socket.AF_INET6) and "%" not in entry.address
    }
