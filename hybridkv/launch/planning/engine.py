"""One engine's flags and variables: the launcher's defaults, with the user's on top."""

import os
import shutil
import sysconfig
from collections.abc import Mapping
from dataclasses import dataclass, field
from math import prod
from typing import Any

from hybridkv.connector_table import NO_OFFLOADER, OFFLOAD_SUFFIX, carrier, connector_name, extra_of
from hybridkv.errors import HybridKVError, UsageError
from hybridkv.launch.planning.command import Command
from hybridkv.launch.planning.config import LOOPBACK, PairConfig
from hybridkv.launch.planning.flags import Flags
from hybridkv.launch.planning.ports import Port
from hybridkv.probe.settings import SCHEDULER_CLASS, probe_flags
from hybridkv.roles import role_of
from hybridkv.secrecy import is_secret_variable, refuse_secrets
from hybridkv.transfer_config import (
    BOOTSTRAP_PORT_VARIABLE,
    KV_TRANSFER_FLAG,
    PREFILL_NETWORKS_VARIABLE,
    SIDE_CHANNEL_PREFIXES,
    named_connector,
    router_protocol,
)

TP_FLAG = "--tensor-parallel-size"
DRAFTS_FLAG = "--speculative-config"
_DP_FLAG = "--data-parallel-size"
_PP_FLAG = "--pipeline-parallel-size"
_RANK_FLAGS = (TP_FLAG, _DP_FLAG, _PP_FLAG, "--prefill-context-parallel-size")
_ONE_ADDRESS = f"All of an engine's ranks start here, behind one address: give {_DP_FLAG} alone."
# A command line shows in every process list, and vLLM logs it, so these go by variable.
SECRET_FLAGS = {"--api-key": "VLLM_API_KEY", "--hf-token": "HF_TOKEN"}
_ADDED = (*SIDE_CHANNEL_PREFIXES, PREFILL_NETWORKS_VARIABLE, "VLLM_SSM_CONV_STATE_LAYOUT", "UCX_")
_ADDED_FOR_MOONCAKE = (BOOTSTRAP_PORT_VARIABLE, "VLLM_HOST_IP", "MC_")
_REFUSED_FLAGS = {
    "--model": "Give the model as MODEL, before the --.",
    **dict.fromkeys(
        ("--grpc", "--headless", "--ssl-certfile", "--ssl-keyfile", "--uds"),
        "The launcher and the router reach each engine over plain HTTP.",
    ),
    **dict.fromkeys(
        (
            *("--data-parallel-rank", "--data-parallel-start-rank", "--data-parallel-hybrid-lb"),
            *("--data-parallel-external-lb", "--data-parallel-multi-port-external-lb"),
        ),
        _ONE_ADDRESS,
    ),
    **dict.fromkeys(("--help", "-h"), "Run `vllm serve --help` for vLLM's flags."),
}


@dataclass(frozen=True)
class EnginePlan:
    """An engine's command, all but its ports, which may still move when it is launched."""

    name: str
    model_path: str
    flags: Flags = field(repr=False)
    env: Mapping[str, str] = field(repr=False)
    host: str = LOOPBACK

    @property
    def secrets(self) -> dict[str, str]:
        """The variables that no command shows."""
        given = {k: value for k, value in self.env.items() if is_secret_variable(k, value)}
        given |= {v: value for flag, v in SECRET_FLAGS.items() if (value := self.flags.value(flag))}
        return {variable: value for variable, value in given.items() if value}

    @property
    def carrier(self) -> Mapping[str, Any]:
        return carrier(self.flags.json_object(KV_TRANSFER_FLAG))

    @property
    def is_pipeline(self) -> bool:
        return (self.flags.count(_PP_FLAG) or 1) > 1

    @property
    def uses_mooncake(self) -> bool:
        return router_protocol(self.flags.json_object(KV_TRANSFER_FLAG)) == "mooncake"

    def command(self, http: Port, side_channel: Port, confinement: Mapping[str, str]) -> Command:
        env = {name: value for name, value in self.env.items() if name not in self.secrets}
        env |= confinement
        for prefix in SIDE_CHANNEL_PREFIXES:
            env.setdefault(f"{prefix}_HOST", side_channel.host)
            env.setdefault(f"{prefix}_PORT", str(side_channel.number))
        if self.uses_mooncake:
            env.setdefault(BOOTSTRAP_PORT_VARIABLE, str(side_channel.number))
        address = ("--host", http.host, "--port", str(http.number))
        flags = self.flags.without("--host", "--port", *SECRET_FLAGS).words()
        return Command(
            self.name, (program("vllm"), "serve", self.model_path, *address, *flags), env
        )

    def addition(self, command: Command) -> Command:
        """The flags and variables of `command` that the connector and the probe need."""
        words = []
        if KV_TRANSFER_FLAG in self.flags:
            words += [KV_TRANSFER_FLAG, *self.flags.values(KV_TRANSFER_FLAG)]
        if SCHEDULER_CLASS in command.argv:
            words += probe_flags()
        added = _ADDED_FOR_MOONCAKE if self.uses_mooncake else _ADDED
        env = {name: value for name, value in command.env.items() if name.startswith(added)}
        return Command(self.name, tuple(words), env)

    def http_port(self) -> Port:
        return _port(self.flags.value("--host") or self.host, self.flags.value("--port"), "--port")

    def side_channel_port(self) -> Port:
        def given(suffix: str) -> str | None:
            names = (f"{prefix}_{suffix}" for prefix in SIDE_CHANNEL_PREFIXES)
            return next((self.env[name] for name in names if name in self.env), None)

        if self.uses_mooncake:
            return _port(self.host, self.env.get(BOOTSTRAP_PORT_VARIABLE), BOOTSTRAP_PORT_VARIABLE)
        # Each data-parallel rank listens one port further on.
        count = self.flags.count(_DP_FLAG) or 1
        return _port(given("HOST") or self.host, given("PORT"), "The side channel's port", count)

    def side_channel_addresses(self, planned: Port) -> list[tuple[str, int]]:
        """What the bundled connector of each replica tells D. Port 0 stands for a free one."""

        def setting(name: str, default: object) -> str:
            variable = self.env.get(f"HYBRIDKV_{name.upper()}", default)
            return str(extra_of(self.carrier).get(name, variable))

        host = setting("side_channel_host", planned.host).strip("[]")
        if (number := setting("side_channel_port", planned.number)) == "0":
            return [(host, 0)]
        first = _port(host, number, "side_channel_port", planned.count).number
        return [(host, first + replica) for replica in range(planned.count)]


def user_flags(config: PairConfig, engine: str) -> Flags:
    """The flags that the user gave this engine, with its TP among them."""
    role = role_of(engine)
    shared = Flags.parse(config.vllm_args)
    if "--port" in shared:
        raise UsageError(
            "--port after the -- would give both engines one port.",
            "Put --port before the -- for the router, or in --prefill-args or --decode-args.",
        )
    own = Flags.parse(getattr(config, f"{role}_args"), f"--{role}-args")
    alone = Flags.parse(config.engine_args.get(engine, ()), f"the flags of {engine}")
    flags = shared | own | alone
    refuse_secrets(flags.without(*SECRET_FLAGS).words())
    for name, hint in _REFUSED_FLAGS.items():
        if name in flags:
            raise UsageError(f"{name} cannot be passed to the engines.", hint)
    if "--kv-offloading-size" in flags and not config.one_engine:
        raise UsageError(
            "--kv-offloading-size would replace the connector between P and D.",
            f"Use --connector NAME{OFFLOAD_SUFFIX}, which runs the two side by side.",
        )
    if "--kv-offloading-size" in flags and (
        config.offloader != NO_OFFLOADER or KV_TRANSFER_FLAG in flags
    ):
        raise UsageError(
            "--kv-offloading-size would replace the connector that is to be checked.",
            "Give its size as cpu_bytes_to_use in kv_connector_extra_config.",
        )
    ranks = flags.count(_DP_FLAG) or 1
    if flags.value(f"{_DP_FLAG}-local") not in (None, str(ranks)):
        raise UsageError(f"{_DP_FLAG}-local differs from {_DP_FLAG}, {ranks}.", _ONE_ADDRESS)
    variables = {**os.environ, **config.env_of(engine)}
    if len(flags.values("--api-key")) > 1:
        raise UsageError("--api-key takes one key here, which the engine gets as VLLM_API_KEY.")
    if config.router and ("--api-key" in flags or variables.get("VLLM_API_KEY")):
        raise UsageError(
            "Engines with an API key would refuse every request: "
            "vllm-router does not pass a client's key on to them.",
            "Leave out --api-key and unset VLLM_API_KEY.",
        )

    option, flag = getattr(config, f"{role}_tp"), (shared | own).count(TP_FLAG)
    if option != 1 and flag not in (None, option):
        raise UsageError(f"--{role}-tp is {option}, but {TP_FLAG} is {flag}.", "Give only one.")
    return Flags.parse([TP_FLAG, str(option)]) | flags


def carrier_name(config: PairConfig) -> str:
    """The connector that moves state between the engines, or one engine's offloader."""
    if config.one_engine:
        return config.offloader
    given = user_flags(config, config.engines[-1]).json_object(KV_TRANSFER_FLAG)
    transfer = given if "kv_connector" in given else named_connector(config.connector, given)
    return connector_name(carrier(transfer))


def with_one_api_server(flags: Flags) -> Flags:
    """By default vLLM starts an API server per data-parallel rank, and each imports vLLM anew."""
    if (flags.count(_DP_FLAG) or 1) == 1:
        return flags
    return Flags.parse(["--api-server-count", "1"]) | flags


def rank_count(flags: Flags) -> int:
    return prod(flags.count(name) or 1 for name in _RANK_FLAGS)


def program(name: str) -> str:
    """A console script, preferably of the Python that runs hybridkv, activated or not."""
    path = shutil.which(name, path=sysconfig.get_path("scripts")) or shutil.which(name)
    if path is None:
        raise HybridKVError(f"Cannot find the {name} command.", f"Run `pip install {name}`.")
    return path


def _port(host: str, number: str | None, what: str, count: int = 1) -> Port:
    if number is None:
        return Port(host, count=count)
    if not number.isdecimal() or not 0 < int(number) <= 65536 - count:
        raise UsageError(f"{what} must be between 1 and 65535, not {number!r}.")
    return Port(host, int(number), count, fixed=True)
