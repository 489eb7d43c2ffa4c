"""Each engine's --kv-transfer-config, and the variables that its connector needs."""

import importlib.util
import os
from collections.abc import Mapping
from importlib.machinery import PathFinder
from typing import Any

from hybridkv.connector_table import (
    CONNECTORS,
    DEFAULT_CONNECTOR,
    EXTRA,
    MULTI,
    NO_OFFLOADER,
    OFFLOAD_SIZE,
    OFFLOAD_SUFFIX,
    Connector,
    TransferConfig,
    carrier,
    connector_name,
    extra_of,
    kind_of,
    members,
)
from hybridkv.errors import UsageError
from hybridkv.roles import role_of

KV_TRANSFER_FLAG = "--kv-transfer-config"
# NixlConnector reads the first pair of variables and the bundled connector the second. A
# module:Class may be built on either, so every engine gets both.
SIDE_CHANNEL_PREFIXES = ("VLLM_NIXL_SIDE_CHANNEL", "HYBRIDKV_SIDE_CHANNEL")
PREFILL_NETWORKS_VARIABLE = "HYBRIDKV_PREFILL_NETWORKS"
# Mooncake's side channel is a small HTTP server on P, where D and the router look P up.
BOOTSTRAP_PORT_VARIABLE = "VLLM_MOONCAKE_BOOTSTRAP_PORT"

_KV_ROLES = {"prefill": "kv_producer", "decode": "kv_consumer"}
# vLLM does not hand these settings down to the connectors inside a MultiConnector.
_INHERITED = ("kv_buffer_device", "kv_load_failure_policy")


def transfer_configs(
    connector: str, device: str, given: Mapping[str, TransferConfig]
) -> dict[str, TransferConfig]:
    """Complete what the user gave for each engine, changing none of it."""
    configs = {}
    for engine, config in given.items():
        role = role_of(engine)
        if "kv_connector" not in config:
            config = named_connector(connector, config)
        buffer = {"kv_buffer_device": "cpu"} if device == "cpu" else {}
        configs[engine] = _completed({"kv_role": _KV_ROLES[role], **buffer, **config}, role, device)
        _check(role, configs[engine], connector)

    ids = [config["engine_id"] for config in configs.values() if config.get("engine_id")]
    if shared := [engine_id for engine_id in ids if ids.count(engine_id) > 1]:
        which = "both" if len(configs) == 2 else "several"
        raise UsageError(
            f"{KV_TRANSFER_FLAG} gives {which} engines the engine_id {shared[0]!r}.",
            "Leave engine_id out, and each engine makes up its own.",
        )
    return configs


def offloader_config(offloader: str, device: str, given: TransferConfig) -> TransferConfig:
    """Completes the --kv-transfer-config of one engine alone. It is empty with no offloader."""
    if "kv_connector" not in given:
        given = {} if offloader == NO_OFFLOADER else named_connector(offloader, given)
    elif offloader != NO_OFFLOADER and not is_named(given, offloader):
        raise UsageError(
            f"--connector is {offloader}, but {KV_TRANSFER_FLAG} names {connector_name(given)}.",
            "Name the connector once.",
        )
    if not given:
        return {}
    if kind_of(carrier(given)).protocol and kind_of(carrier(given)) in CONNECTORS.values():
        raise UsageError(f"One engine has no peer, so it takes no {connector_name(given)}.")
    buffer = {"kv_buffer_device": "cpu"} if device == "cpu" else {}
    return _completed({"kv_role": "kv_both", **buffer, **given}, None, device)


def named_connector(connector: str, given: Mapping[str, Any] | None = None) -> TransferConfig:
    """The settings that a value of --connector stands for, with the `given` ones on top."""
    given = given or {}
    extra = dict(_extra(given))
    if connector.endswith(OFFLOAD_SUFFIX):
        size = {OFFLOAD_SIZE: extra.pop(OFFLOAD_SIZE)} if OFFLOAD_SIZE in extra else {}
        # vLLM loads from the first member that offers anything, and P offers the whole prompt.
        children = [
            named_connector(connector.removesuffix(OFFLOAD_SUFFIX), {EXTRA: extra}),
            named_connector("offload", {EXTRA: size}),
        ]
        return {"kv_connector": MULTI, **given, EXTRA: {"connectors": children}}
    module, _, name = connector.rpartition(":")
    kind = CONNECTORS.get(connector) or Connector(class_name=name, module=module)
    config: TransferConfig = {"kv_connector": kind.class_name}
    if kind.module:
        config["kv_connector_module_path"] = kind.module
    return _with_extra({**config, **given}, kind.marks)


def router_protocol(config: Mapping[str, Any]) -> str:
    return kind_of(carrier(config)).protocol or "nixl"


def connector_environment(config: TransferConfig, env: Mapping[str, str]) -> dict[str, str]:
    """What an engine with the variables `env` lacks for its connectors, as to import them."""
    needed: dict[str, str] = {}
    for member in members(config):
        if "LMCache" in str(member.get("kv_connector")) and "LMCACHE_TRACK_USAGE" not in env:
            # LMCache would report each launch to its makers.
            needed["LMCACHE_TRACK_USAGE"] = "false"
        needed |= _import_path(str(member.get("kv_connector_module_path") or ""), env)
    return needed


def mooncake_environment(config: TransferConfig, host: str) -> dict[str, str]:
    if router_protocol(config) != "mooncake":
        return {}
    # Workers tell their peers to connect to this address.
    env = {"VLLM_HOST_IP": host}
    if extra_of(carrier(config)).get("mooncake_protocol") == "tcp":
        # Otherwise the transfer engine looks for RDMA devices, whatever its protocol.
        env["MC_FORCE_TCP"] = "1"
    return env


def fits_role(config: Mapping[str, Any], role: str) -> bool:
    return config.get("kv_role") in (_KV_ROLES[role], "kv_both")


def _extra(config: Mapping[str, Any]) -> Mapping[str, Any]:
    if not isinstance(config.get(EXTRA, {}), Mapping):
        raise UsageError(f"{EXTRA} in {KV_TRANSFER_FLAG} must be a JSON object.")
    return extra_of(config)


def _with_extra(config: TransferConfig, defaults: Mapping[str, Any]) -> TransferConfig:
    extra = {**defaults, **_extra(config)}
    return config | {EXTRA: extra} if extra else config


def _completed(config: TransferConfig, role: str | None, device: str) -> TransferConfig:
    if config["kv_connector"] != MULTI:
        kind = kind_of(config)
        on_cpu = kind.cpu_defaults if device == "cpu" else {}
        return _with_extra(config, {**kind.defaults, **on_cpu})
    given = _extra(config).get("connectors")
    if not (given and isinstance(given, list)) or not all(
        isinstance(child, dict) and child.get("kv_connector") for child in given
    ):
        raise UsageError(
            f"A {MULTI} needs a list of connectors, each with a kv_connector, under "
            f"{EXTRA}.connectors.",
            f"--connector NAME{OFFLOAD_SUFFIX} writes one for you; see it with --dry-run.",
        )
    inherited = {key: config[key] for key in _INHERITED if key in config}
    children = []
    for child in given:
        kv_role = _KV_ROLES[role] if role and kind_of(child).protocol else "kv_both"
        children.append(_completed({"kv_role": kv_role, **inherited, **child}, role, device))
    return config | {EXTRA: {**config[EXTRA], "connectors": children}}


def _import_path(module: str, env: Mapping[str, str]) -> dict[str, str]:
    if not (package := module.partition(".")[0]):
        return {}
    search_path = [entry for entry in env.get("PYTHONPATH", "").split(os.pathsep) if entry]
    if PathFinder.find_spec(package, search_path):
        return {}
    if PathFinder.find_spec(package, [os.getcwd()]) and package != "hybridkv":
        return {"PYTHONPATH": os.pathsep.join([*search_path, os.getcwd()])}
    if importlib.util.find_spec(package):
        return {}
    raise UsageError(
        f"Cannot find the connector's module {module!r}.",
        "Install it, put it on PYTHONPATH, or run from the folder that holds it.",
    )


def is_named(config: Mapping[str, Any], connector: str) -> bool:
    """Whether that value of --connector, in any spelling, is the config's or its carrier's."""
    wanted = connector_name(named_connector(connector))
    return wanted in (connector_name(config), connector_name(carrier(config)))


def _check(role: str, config: TransferConfig, connector: str) -> None:
    for part in (config, carrier(config)):
        if not fits_role(part, role):
            raise UsageError(
                f"{KV_TRANSFER_FLAG} gives the {role} engine the kv_role {part['kv_role']!r}.",
                "Leave kv_role out, and each engine gets its own.",
            )
    name = connector_name(config)
    if connector != DEFAULT_CONNECTOR and not is_named(config, connector):
        raise UsageError(
            f"--connector is {connector}, but the {role} engine's {KV_TRANSFER_FLAG} names {name}.",
            "Name the connector once.",
        )
