"""Running engines, as a check sees them, whoever started them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hybridkv.errors import UsageError
from hybridkv.roles import ENGINE_ROLES, role_of


@dataclass(frozen=True, kw_only=True)
class Endpoint:
    """One engine, or the router. `transfer` is what is known of its --kv-transfer-config."""

    name: str
    url: str
    api_key: str | None = field(default=None, repr=False)
    ca_file: Path | None = None
    log: Path | None = None
    transfer: Mapping[str, Any] = field(default_factory=dict, hash=False)

    @property
    def role(self) -> str:
        return role_of(self.name)

    @property
    def title(self) -> str:
        return f"{self.name} engine" if self.role in ENGINE_ROLES else self.name


class Deployment:
    """`endpoints` is keyed by name: "prefill", "prefill-2", "decode", and so on, and "router"."""

    def __init__(
        self, endpoints: Mapping[str, Endpoint], served_model_name: str, probe_token: str | None
    ) -> None:
        self.endpoints = dict(endpoints)
        self.served_model_name = served_model_name
        self.probe_token = probe_token
        urls = {name: endpoint.url for name, endpoint in endpoints.items()}
        self.prefill_url = urls.get("prefill", "")
        self.decode_url = urls.get("decode", "")
        self.router_url = urls.get("router")

    def names(self, *roles: str) -> list[str]:
        """The names of all engines, or of the endpoints that have one of `roles`."""
        return [name for name in self.endpoints if role_of(name) in (roles or ENGINE_ROLES)]

    def routes(self) -> list[tuple[str, str]]:
        return [(p, d) for p in self.names("prefill") for d in self.names("decode")]

    def required_token(self) -> str:
        """Returns the probe's token. Raises `UsageError` if the pair has no probe."""
        if self.probe_token is None:
            raise UsageError("The pair has no probe.", "Launch it with PairConfig(probe=True).")
        return self.probe_token

    def firings(self) -> int:
        """How often a fault that the launcher planted has changed something since the start."""
        return 0

    def root_cause(self, name: str) -> str | None:
        """The latest error in an engine's log, where that can be read."""
        return None

    def raise_if_dead(self) -> None:
        """Raise `EngineError` if a process is known to have ended."""
