"""What hybridkv knows of each connector, and how to recognise one in a --kv-transfer-config."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from hybridkv.errors import UsageError

EXTRA = "kv_connector_extra_config"
MULTI = "MultiConnector"
OFFLOAD_SIZE = "cpu_bytes_to_use"

TransferConfig = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Connector:
    class_name: str
    module: str = ""
    marks: Mapping[str, Any] = field(default_factory=dict)
    """The extra config that sets it apart from another use of the same class."""
    protocol: Literal["nixl", "mooncake"] | None = "nixl"
    """vllm-router's name for the way a request's legs are sent. None: a cache within one engine."""
    lease_seconds: float = 30.0
    """How long P holds state that nobody fetches, unless the extra config says."""
    short_timers: Mapping[str, float] = field(default_factory=dict)
    """The extra config that makes each of its leases and time-outs last seconds, for a soak."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    cpu_defaults: Mapping[str, Any] = field(default_factory=dict)


_BUNDLED = Connector(
    class_name="HybridKVConnector",
    module="hybridkv.connector",
    short_timers={"lease_seconds": 6, "peer_timeout_seconds": 4, "read_timeout_seconds": 5},
)
# NIXL's lease is in whole seconds, and is renewed at a sixth of that.
_NIXL = Connector(class_name="NixlConnector", short_timers={"kv_lease_duration": 6})

# The connectors, by the name that --connector has for each.
CONNECTORS = {
    "bundled": _BUNDLED,
    "bundled-push": replace(_BUNDLED, marks={"transfer_mode": "push"}),
    "nixl": _NIXL,
    "nixl-push": replace(_NIXL, class_name="NixlPushConnector"),
    "mooncake": Connector(
        class_name="MooncakeConnector",
        protocol="mooncake",
        lease_seconds=480.0,
        cpu_defaults={"mooncake_protocol": "tcp"},
    ),
    "offload": Connector(
        class_name="OffloadingConnector",
        protocol=None,
        defaults={OFFLOAD_SIZE: 4 << 30},
        cpu_defaults={OFFLOAD_SIZE: 64 << 20},
    ),
    "simple-offload": Connector(
        class_name="SimpleCPUOffloadConnector",
        protocol=None,
        defaults={OFFLOAD_SIZE: 4 << 30},
        cpu_defaults={OFFLOAD_SIZE: 64 << 20},
    ),
    "lmcache": Connector(class_name="LMCacheMPConnector", protocol=None),
}
# These can be named in a --kv-transfer-config only.
_OTHERS = (
    Connector(class_name="MooncakeStoreConnector", protocol=None),
    *(
        Connector(class_name=name, protocol=None)
        for name in ("ExampleConnector", "FlexKVConnectorV1", "HF3FSKVConnector")
    ),
    *(Connector(class_name=name) for name in ("LMCacheConnectorV1", "MoRIIOConnector")),
)
# NixlPullConnector is another name of NixlConnector.
CLASS_NAMES = (
    *(MULTI, "NixlPullConnector"),
    *(connector.class_name for connector in (*CONNECTORS.values(), *_OTHERS)),
)

CARRIERS = tuple(name for name, connector in CONNECTORS.items() if connector.protocol)
OFFLOAD_SUFFIX = "+offload"
CHOICES = f"{', '.join(CARRIERS)} or module:Class, each with or without {OFFLOAD_SUFFIX}"
DEFAULT_CONNECTOR = "bundled"
OFFLOADERS = tuple(name for name in CONNECTORS if name not in CARRIERS)
NO_OFFLOADER = "none"
OFFLOADER_CHOICES = f"{NO_OFFLOADER}, {', '.join(OFFLOADERS)} or module:Class"
_CLASS_PATH = re.compile(r"[^\W\d]\w*(\.[^\W\d]\w*)*:[^\W\d]\w*")


def check_connector(connector: str) -> None:
    name = connector.removesuffix(OFFLOAD_SUFFIX)
    if name not in CARRIERS and not _CLASS_PATH.fullmatch(name):
        raise UsageError(f"Unknown connector {connector!r}.", f"Use {CHOICES}.")


def check_offloader(offloader: str) -> None:
    if offloader not in (NO_OFFLOADER, *OFFLOADERS) and not _CLASS_PATH.fullmatch(offloader):
        hint = f"Use {OFFLOADER_CHOICES}."
        if offloader.removesuffix(OFFLOAD_SUFFIX) in CARRIERS:
            hint += f" {offloader} joins two engines, which verify-transfer checks."
        raise UsageError(f"Unknown offloader {offloader!r}.", hint)


def extra_of(config: Mapping[str, Any]) -> Mapping[str, Any]:
    extra = config.get(EXTRA)
    return extra if isinstance(extra, Mapping) else {}


def members(config: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """The connectors inside a MultiConnector, at any depth. Any other is its own only member."""
    children = extra_of(config).get("connectors")
    if config.get("kv_connector") != MULTI or not isinstance(children, list):
        return [config]
    inner = [one for child in children if isinstance(child, Mapping) for one in members(child)]
    return inner or [config]


def kind_of(config: Mapping[str, Any]) -> Connector:
    """Matches by class name alone, since a copy or subclass of that name has the same protocol."""
    name, extra = str(config.get("kv_connector")), extra_of(config)
    # vLLM has two spellings for each of NIXL's modes.
    if name == "NixlConnector" and extra.get("transfer_mode") == "push":
        name = "NixlPushConnector"
    elif name == "NixlPullConnector":
        name = "NixlConnector"
    fitting = [
        connector
        for connector in (*CONNECTORS.values(), *_OTHERS)
        if connector.class_name == name and connector.marks.items() <= extra.items()
    ]
    return max(fitting, key=lambda it: len(it.marks), default=Connector(class_name=name))


def carrier(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """The member that takes state from P to D, as far as names tell."""
    moving = [member for member in members(config) if kind_of(member).protocol]
    known = [member for member in moving if kind_of(member) in CONNECTORS.values()]
    return next(iter(known or moving), config)


def offloaders_in(config: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """The members that cache within the engine. A class that is not known may do so or not."""
    has_carrier = kind_of(carrier(config)) in CONNECTORS.values()
    return [
        member
        for member in (members(config) if config.get("kv_connector") else ())
        if not kind_of(member).protocol or (has_carrier and member is not carrier(config))
    ]


def offloader_ahead(config: Mapping[str, Any]) -> str | None:
    """The offloader that sees each request before the bundled connector can hold it back."""
    first = members(config)[0]
    if connector_name(carrier(config)).startswith("bundled") and not kind_of(first).protocol:
        return str(first["kv_connector"])
    return None


def lease_seconds(config: Mapping[str, Any]) -> float:
    member = carrier(config)
    given = [extra_of(member).get(name) for name in ("lease_seconds", "kv_lease_duration")]
    numbers = [value for value in given if isinstance(value, int | float)]
    return max(numbers, default=kind_of(member).lease_seconds)


def connector_name(config: Mapping[str, Any]) -> str:
    """The connector's --connector name, or else vLLM's. A MultiConnector's is "a+b"."""
    return "+".join(map(_member_name, members(config)))


def _member_name(config: Mapping[str, Any]) -> str:
    kind, module = kind_of(config), config.get("kv_connector_module_path") or ""
    for name, connector in CONNECTORS.items():
        if connector is kind and connector.module == module:
            return name
    return f"{module}:{config.get('kv_connector')}".removeprefix(":")
