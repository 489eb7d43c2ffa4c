"""The connector's options, from `kv_connector_extra_config` and the environment."""

import ipaddress
import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec

from hybridkv.connector.control.networks import PrefillNetworks
from hybridkv.errors import UsageError

Seconds = Annotated[float, msgspec.Meta(gt=0, le=86_400)]
_FROM_ENVIRONMENT = {
    "side_channel_host": "HYBRIDKV_SIDE_CHANNEL_HOST",
    "side_channel_port": "HYBRIDKV_SIDE_CHANNEL_PORT",
    "prefill_networks": "HYBRIDKV_PREFILL_NETWORKS",
}


class Settings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    transfer_mode: Literal["pull", "push"] = "pull"
    side_channel_host: str = "127.0.0.1"
    side_channel_port: Annotated[int, msgspec.Meta(ge=0, le=65_535)] = 0
    prefill_networks: tuple[str, ...] = ()
    digest: bool = True
    lease_seconds: Seconds = 30.0
    peer_timeout_seconds: Seconds = 10.0
    read_timeout_seconds: Seconds = 30.0
    backend: str = "UCX"
    model_id: str | None = None
    weights_id: str | None = None


def read_settings(extra_config: Mapping[str, Any]) -> Settings:
    """The config wins over the environment. A misspelt option is an error."""
    given: dict[str, Any] = {
        key: os.environ[name] for key, name in _FROM_ENVIRONMENT.items() if os.environ.get(name)
    }
    if "prefill_networks" in given:
        given["prefill_networks"] = [it.strip() for it in given["prefill_networks"].split(",")]
    try:
        settings = msgspec.convert({**given, **extra_config}, Settings, strict=False)
    except msgspec.ValidationError as error:
        options = ", ".join(Settings.__struct_fields__)
        raise UsageError(f"HybridKVConnector: {error}. Its options are {options}.") from None
    try:
        PrefillNetworks(settings.prefill_networks)
    except ValueError as error:
        raise UsageError(f"HybridKVConnector: prefill_networks: {error}.") from None
    host = settings.side_channel_host.removeprefix("[").removesuffix("]")
    if _is_wildcard(host):
        raise UsageError(
            f"HybridKVConnector: side_channel_host is {host!r}, but decode engines are told to "
            "connect to it. Give an address at which they can reach this machine."
        )
    return msgspec.structs.replace(settings, side_channel_host=host)


def _is_wildcard(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_unspecified
    except ValueError:
        return not host
