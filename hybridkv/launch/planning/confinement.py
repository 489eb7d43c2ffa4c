"""Where each launched engine lets a request name P."""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from hybridkv.connector.control.networks import PrefillNetworks, entry_for
from hybridkv.connector_table import CLASS_NAMES, CONNECTORS, extra_of, members
from hybridkv.errors import UsageError
from hybridkv.launch.planning.config import PairConfig
from hybridkv.launch.planning.engine import EnginePlan
from hybridkv.launch.planning.network import is_loopback, network_of
from hybridkv.launch.planning.ports import Port
from hybridkv.transfer_config import KV_TRANSFER_FLAG, PREFILL_NETWORKS_VARIABLE

_OPTION = "--prefill-networks"
_SETTING = "prefill_networks"


@dataclass(frozen=True)
class Confinement:
    """`engines` are confined to `networks`, and to the side channels of `prefills`."""

    engines: Collection[str] = ()
    networks: tuple[str, ...] = ()
    prefills: tuple[EnginePlan, ...] = ()
    cautions: tuple[str, ...] = ()

    def environment(self, name: str, ports: Mapping[str, Port]) -> dict[str, str]:
        """Takes the ports, since they may move until the engines are launched."""
        if name not in self.engines:
            return {}
        channels = [
            entry_for(*address)
            for prefill in self.prefills
            for address in prefill.side_channel_addresses(ports[f"{prefill.name} side channel"])
        ]
        return {PREFILL_NETWORKS_VARIABLE: ",".join([*channels, *self.networks])}


def confine(config: PairConfig, engines: Collection[EnginePlan]) -> Confinement:
    """An engine's own setting or variable is left as the user gave it."""
    loading = [engine for engine in engines if _has_role(engine, "kv_consumer")]
    able = [engine for engine in loading if _may_be_bundled(engine)]
    names = [engine.name for engine in able if not _is_set_by_user(engine)]
    named = _checked(_OPTION, config.prefill_networks)
    if named and not able:
        raise UsageError(
            f"{_OPTION} needs a decode engine with the bundled connector.",
            "vLLM's own connectors have no such setting. Confine them with a firewall.",
        )
    if named and names != [engine.name for engine in able]:
        raise UsageError(f"{_OPTION} is given beside an engine's own {_SETTING}.", "Give only one.")
    if not config.role:
        prefills = tuple(engine for engine in engines if _has_role(engine, "kv_producer"))
        return Confinement(names, named, prefills)
    if not loading:
        return Confinement()
    host = loading[0].host
    if not able and not is_loopback(host):
        caution = (
            "With this connector, the decode engine connects to whatever address a request "
            "names. Let only a router reach it, and limit its connections with a firewall."
        )
        return Confinement(cautions=(caution,))
    exported = os.environ.get(PREFILL_NETWORKS_VARIABLE, "").replace(",", " ").split()
    if named := named or _checked(PREFILL_NETWORKS_VARIABLE, exported):
        return Confinement(names, named)
    return _to_own_network(names, host)


def _to_own_network(names: Collection[str], host: str) -> Confinement:
    if is_loopback(host):
        return Confinement(names, ("127.0.0.0/8", "::1/128"))
    network = network_of(host)
    caution = (
        f"The network of {host} holds no other address, so the decode engine will refuse every "
        f"prefill engine on another machine. Name theirs with {_OPTION}."
    )
    is_alone = bool(names) and network.num_addresses == 1
    return Confinement(names, (str(network),), cautions=(caution,) if is_alone else ())


def _checked(source: str, entries: Collection[str]) -> tuple[str, ...]:
    try:
        PrefillNetworks(entries)
    except ValueError as error:
        raise UsageError(
            f"{source}: {error}.", "Give networks such as 10.0.0.0/16, or HOST:PORT."
        ) from None
    return tuple(entries)


def _has_role(engine: EnginePlan, kv_role: str) -> bool:
    return engine.carrier.get("kv_role") in (kv_role, "kv_both")


def _may_be_bundled(engine: EnginePlan) -> bool:
    """A class that hybridkv does not know may be built on the bundled connector."""
    name = engine.carrier.get("kv_connector")
    return name == CONNECTORS["bundled"].class_name or name not in CLASS_NAMES


def _is_set_by_user(engine: EnginePlan) -> bool:
    given = members(engine.flags.json_object(KV_TRANSFER_FLAG))
    return PREFILL_NETWORKS_VARIABLE in engine.env or any(_SETTING in extra_of(it) for it in given)
