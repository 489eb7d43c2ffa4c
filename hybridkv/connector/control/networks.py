"""The setting `prefill_networks`: where D lets a request name P."""

import ipaddress
import re
from collections.abc import Iterable
from contextlib import suppress

from hybridkv.connector.control.wire import Address
from hybridkv.connector.failures import Cause, LoadFailure

_HOST_AND_PORT = re.compile(r"(?:\[([A-Za-z0-9:.%_-]+)\]|([A-Za-z0-9_.-]+)):(\d{1,5})")


class PrefillNetworks:
    """Each entry is a network or a HOST:PORT, where 0 is any port. With no entry, all is allowed.

    A name is never resolved, since it could resolve to another address when D connects.
    """

    def __init__(self, entries: Iterable[str]) -> None:
        """Raises `ValueError` for a bad entry."""
        self._entries = list(entries)
        self._networks: list[ipaddress.IPv4Network | ipaddress.IPv6Network] = []
        self._addresses: set[Address] = set()
        for entry in self._entries:
            if (one := _HOST_AND_PORT.fullmatch(entry)) and int(one[3]) <= 65_535:
                self._addresses.add((_one_spelling(one[1] or one[2]), int(one[3])))
            else:
                self._networks.append(ipaddress.ip_network(entry))

    def check(self, address: Address) -> None:
        host, port = _one_spelling(address[0]), address[1]
        if not self._entries or {(host, port), (host, 0)} & self._addresses:
            return
        with suppress(ValueError):
            if any(ipaddress.ip_address(host) in network for network in self._networks):
                return
        raise LoadFailure(
            Cause.BAD_PARAMS,
            f"P's address {entry_for(*address)} is not in prefill_networks, "
            f"which is {', '.join(self._entries)}",
        )


def entry_for(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _one_spelling(host: str) -> str:
    try:
        return str(ipaddress.ip_address(host))
    except ValueError:
        return host
