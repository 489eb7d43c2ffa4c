"""Checks whether each URL answers, takes the key and the token, and has the role that it is
given as.
"""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import httpx

from hybridkv.client.attach import EngineInfo, attach
from hybridkv.client.deployment import Endpoint
from hybridkv.client.engine import http_client
from hybridkv.errors import HybridKVError
from hybridkv_checks.report.builder import CheckBuilder
from hybridkv_checks.report.catalogue import Code
from hybridkv_checks.wording import listed

SECONDS = 10.0
AT_ONCE = 32
_WHY_UNREACHABLE: dict[str, tuple[Code, str]] = {
    "CERTIFICATE_VERIFY_FAILED": (
        "tls-failed",
        "Give the certificate of the authority that signed it with --ca-file, and use a name that "
        "the server's certificate lists.",
    ),
    "SSL": ("tls-failed", "If the server has no TLS, write http:// in its URL."),
    "refused": (
        "engine-unreachable",
        "Nothing listens there. Wait until it has started, and check its --host and --port: one "
        "that listens on 127.0.0.1 cannot be reached from another machine.",
    ),
    "[Errno -": ("engine-unreachable", "The name does not resolve here. Check it, or use an IP."),
    "disconnected": ("engine-unreachable", "If the server uses TLS, write https:// in its URL."),
    "reset": ("engine-unreachable", "If the server uses TLS, write https:// in its URL."),
    "": (
        "engine-unreachable",
        "Check the route and any firewall or network policy. hybridkv uses no HTTP proxy.",
    ),
}


@dataclass(frozen=True)
class _Problem:
    check: str
    code: Code
    message: str
    hint: str


def check_reach(
    endpoints: Mapping[str, Endpoint], token: str | None
) -> tuple[list[CheckBuilder], list[Endpoint]]:
    """Returns the outcomes, and the endpoints that have no problem."""
    with ThreadPoolExecutor(AT_ONCE) as pool:
        seen = list(pool.map(lambda endpoint: _visit(endpoint, token), endpoints.values()))
    outcomes = {name: CheckBuilder(name) for name in ("http", "probe", "roles")}
    passed: dict[str, list[str]] = {name: [] for name in outcomes}
    sound = []
    for endpoint, found in zip(endpoints.values(), seen, strict=True):
        name = endpoint.name
        if isinstance(found, _Problem):
            outcomes[found.check].add(
                found.code, found.message, found.hint, level="error", where={"engine": name}
            )
            for check in list(passed)[: list(passed).index(found.check)]:
                passed[check].append(name)
            continue
        sound.append(endpoint)
        passed["http"].append(name)
        if found and found.facts:
            passed["probe"].append(name)
            passed["roles"].append(name)
        elif found:
            outcomes["probe"].add(
                "probe-absent",
                f"{name} at {endpoint.url} has no probe, so its role and its connector are "
                "unknown, and checks cannot see its state.",
                "`hybridkv serve --probe --dry-run` prints the flags to add.",
                level="warning",
                where={"engine": name},
            )
    engines = [name for name in endpoints if name != "router"]
    words = {"http": "reached", "probe": "the token is taken by", "roles": "as given for"}
    for check, outcome in outcomes.items():
        names = passed[check]
        outcome.summary = f"{words[check]} {listed(names)}" if names else "no engine's is known"
        if not (names and set(engines) <= set(names)):
            outcome.status = "not-checked"
    return list(outcomes.values()), sound


def _visit(endpoint: Endpoint, token: str | None) -> EngineInfo | _Problem | None:
    """Returns what an engine says of itself, or a problem. A router that answers gives None."""
    if problem := _knock(endpoint):
        return problem
    if endpoint.name == "router":
        return None
    sides = ([endpoint.url], []) if endpoint.role == "prefill" else ([], [endpoint.url])
    try:
        alone = attach(
            *sides, api_key=endpoint.api_key, ca_file=endpoint.ca_file, probe_token=token
        )
    except HybridKVError as error:
        # Alone, every engine is the first of its role.
        message = error.message.replace(f"{endpoint.role} at ", f"{endpoint.name} at ", 1)
        hint = error.hint or "Look at the engine's log."
        if "kv_role" in message:
            return _Problem("roles", "role-mismatch", message, hint)
        if "probe's token" in message:
            return _Problem("probe", "probe-token-refused", message, hint)
        if message.startswith("The probe on"):
            return _Problem("probe", "probe-refused", message, hint)
        return _Problem("http", "not-an-engine", message, hint)
    engine_info = alone.info[endpoint.role]
    if engine_info.facts and not engine_info.facts.transfer.get("kv_connector"):
        return _Problem(
            "roles",
            "role-mismatch",
            f"{endpoint.name} at {endpoint.url} runs no connector, so no state can move.",
            "Give it a --kv-transfer-config: `hybridkv serve --dry-run` prints one.",
        )
    return engine_info


def _knock(endpoint: Endpoint) -> _Problem | None:
    where = f"{endpoint.name} at {endpoint.url}"
    try:
        with http_client(endpoint, SECONDS) as http:
            models, health = http.get("/v1/models"), http.get("/health")
    except httpx.HTTPError as error:
        reason = str(error).rstrip(".") or type(error).__name__
        code, hint = next(why for word, why in _WHY_UNREACHABLE.items() if word in reason)
        return _Problem("http", code, f"Cannot reach {where}: {reason}.", hint)
    if models.status_code == 401:
        did = "refused the API key" if endpoint.api_key else "wants an API key"
        hint = "Set VLLM_API_KEY to the key that the server was started with."
        return _Problem("http", "api-key-refused", f"{where} {did}.", hint)
    if health.is_server_error:
        message = f"{where} answers /health with HTTP {health.status_code}."
        hint = "Look at its log: an engine has died, or a router has no healthy engine."
        return _Problem("http", "engine-unhealthy", message, hint)
    if endpoint.name == "router" and not (models.is_success or health.is_success):
        message = f"{where} answers neither /health nor /v1/models."
        return _Problem("http", "not-an-engine", message, "Give the URL that clients use.")
    return None
