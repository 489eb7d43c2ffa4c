"""The addresses and variables that decide which network an engine talks on."""

import ipaddress
import os
import socket

import psutil

from hybridkv.errors import UsageError
from hybridkv.launch.planning.config import LOOPBACK


def network_environment(device: str, address: str = LOOPBACK) -> dict[str, str]:
    """Keep an engine's own traffic on loopback, and let NIXL reach the peers of `address`."""
    env = {"VLLM_HOST_IP": LOOPBACK, "GLOO_SOCKET_IFNAME": "lo"}
    # A user would export these to try another layout or transport, so exported values win.
    defaults = {"VLLM_SSM_CONV_STATE_LAYOUT": "DS"}
    is_local = ipaddress.ip_address(address).is_loopback
    if is_local:
        defaults["UCX_NET_DEVICES"] = "lo"
    elif device == "cpu":
        # With GPUs the choice stays UCX's: naming the address's interface would rule out RDMA.
        defaults["UCX_NET_DEVICES"] = _interfaces()[address]
    if device == "cpu":
        defaults["UCX_TLS"] = "self,sm,tcp" if is_local else "self,tcp"
    else:
        defaults["NCCL_SOCKET_IFNAME"] = "lo"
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
        if address in interfaces or ipaddress.ip_address(address).is_loopback:
            return address
    raise UsageError(
        f"With --role, --host must be an address at which the other side reaches this machine, "
        f"and {host} is not.",
        f"This machine has {', '.join(interfaces)}.",
    )


def _interfaces() -> dict[str, str]:
    """Interface names by address. Link-local addresses are left out, as peers cannot use them."""
    return {
        entry.address: name
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family in (socket.AF_INET, socket.AF_INET6) and "%" not in entry.address
    }
