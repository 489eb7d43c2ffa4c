"""Checks whether the address that each prefill engine gives to its decode engines can work."""

import ipaddress
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import httpx

from hybridkv.client.attach import Attached
from hybridkv.client.engine import EngineClient
from hybridkv.client.handoff import bootstrap_address
from hybridkv.errors import HybridKVError
from hybridkv.launch.planning.network import own_address
from hybridkv.transfer_config import SIDE_CHANNEL_PREFIXES, router_protocol
from hybridkv_checks.doctor.reach import AT_ONCE, SECONDS
from hybridkv_checks.report.builder import CheckBuilder
from hybridkv_checks.wording import listed

_HERE = frozenset({"here"})
# Low ids are in every vocabulary. P sends no state for a prompt of one token.
_PROMPT = (5, 6, 7, 8)
# The request queues behind the engine's other traffic.
_REQUEST_SECONDS = 60.0
_VARIABLES = " or ".join(f"{prefix}_HOST" for prefix in SIDE_CHANNEL_PREFIXES)


def check_side_channels(engines: Attached) -> CheckBuilder:
    outcome = CheckBuilder("side-channel")
    names = engines.names("prefill")
    if not names:
        return CheckBuilder(outcome.name, "there is no prefill engine to ask", "not-checked")
    decodes = {name: _machine(engines.endpoints[name].url) for name in engines.names("decode")}
    with ThreadPoolExecutor(AT_ONCE) as pool:
        parts = list(pool.map(lambda name: _check(engines, name, decodes), names))
    outcome.findings = [finding for part in parts for finding in part.findings]
    outcome.summary = f"from here, connected to {listed(part.summary for part in parts)}"
    return outcome


def _check(engines: Attached, name: str, decodes: dict[str, frozenset[str]]) -> CheckBuilder:
    outcome = CheckBuilder("side-channel")

    def leave_open(message: str, hint: str) -> CheckBuilder:
        outcome.add("side-channel-unknown", message, hint, where={"engine": name})
        return outcome

    try:
        host, port = _advertised(engines, name)
    except HybridKVError as error:
        return leave_open(
            f"The side channel of {name} is unknown. {error.message}",
            "`hybridkv verify-transfer` with the same URLs tries a real transfer.",
        )
    outcome.summary = f"{host} port {port}"
    machine = _machine(engines.endpoints[name].url)
    if _is_loopback(host):
        if far := [decode for decode, place in decodes.items() if place.isdisjoint(machine)]:
            outcome.add(
                "side-channel-on-loopback",
                f"{name} tells its peers to connect to {outcome.summary}, which on another "
                f"machine, as for {listed(far)}, is that machine itself.",
                f"Restart {name} with {_VARIABLES} set to an address that its peers can reach.",
                where={"engine": name},
            )
            return outcome
        if machine != _HERE:
            # From here, that address would be some other program's.
            return leave_open(
                f"{name} has its side channel on its loopback, which cannot be tried from here.",
                f"Run doctor on its machine. For peers elsewhere, set {_VARIABLES}.",
            )
    try:
        socket.create_connection((host, port), SECONDS).close()
    except (OSError, UnicodeError) as error:
        # This is no error: a cluster may rightly admit its decode engines, and not this machine.
        outcome.add(
            "side-channel-unreachable",
            f"The side channel of {name}, {outcome.summary}, does not answer from here: {error}.",
            "Run doctor on a decode engine's machine. If it fails there too, open the port, or "
            f"correct {_VARIABLES} on {name}.",
            where={"engine": name},
        )
    return outcome


def _advertised(engines: Attached, name: str) -> tuple[str, int]:
    endpoint = engines.endpoints[name]
    if router_protocol(endpoint.transfer) == "mooncake":
        host, _, port = bootstrap_address(endpoint.url, endpoint.transfer).rpartition(":")
        if not port.isdecimal():
            raise HybridKVError("Its bootstrap_server_address has no port.")
        return host.strip("[]"), int(port)
    if name in engines.behind_front_end:
        raise HybridKVError("Its URL takes no completions.")
    # Only a reply names it. P frees the request's blocks when their lease ends.
    with (
        closing(EngineClient(engines, name, _REQUEST_SECONDS)) as prefill,
        suppress(ValueError, LookupError, TypeError, AttributeError),
    ):
        params = prefill.prefill(_PROMPT) or {}
        host, number = params["remote_host"].strip("[]"), int(params["remote_port"])
        if host and 0 < number <= 65535:
            return host, number
    raise HybridKVError("Its reply names none.")


def _is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.lower() == "localhost"
    return address.is_loopback or address.is_unspecified


def _machine(url: str) -> frozenset[str]:
    """Two URLs are taken for one machine if these sets overlap."""
    host = httpx.URL(url).host
    with suppress(HybridKVError):
        if _is_loopback(host) or own_address(host):
            return _HERE
    with suppress(OSError):
        return frozenset(str(info[4][0]) for info in socket.getaddrinfo(host, None))
    return frozenset({host})
