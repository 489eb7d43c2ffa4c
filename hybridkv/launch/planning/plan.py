"""Turn a `PairConfig` into exact commands, refusing whatever is already known to fail."""

import json
import math
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from hybridkv import transfer_config
from hybridkv.client.transports import PRINT_TABLES
from hybridkv.compat.architectures import absence
from hybridkv.compat.releases import installed_vllm, is_tested, refuse_if_too_old
from hybridkv.connector_table import NO_OFFLOADER, connector_name, members
from hybridkv.errors import EngineError, UsageError
from hybridkv.host import host_environment, platform_plugin
from hybridkv.host.limits import refuse_what_needs_a_gpu
from hybridkv.launch.planning import connector_limits, devices
from hybridkv.launch.planning.command import Command
from hybridkv.launch.planning.config import LOOPBACK, PairConfig
from hybridkv.launch.planning.confinement import Confinement, confine
from hybridkv.launch.planning.drafters import with_toy_drafter
from hybridkv.launch.planning.engine import (
    TP_FLAG,
    EnginePlan,
    program,
    rank_count,
    user_flags,
    with_one_api_server,
)
from hybridkv.launch.planning.flags import Flags, scaled_count
from hybridkv.launch.planning.models import ALLOW_LONG_VARIABLE, find_model
from hybridkv.launch.planning.needs import features_of
from hybridkv.launch.planning.network import network_environment, own_address
from hybridkv.launch.planning.ports import Port, claim_ports
from hybridkv.launch.planning.weights import unequal_weights
from hybridkv.probe.settings import TOKEN_VARIABLE, probe_environment, probe_flags
from hybridkv.roles import role_of
from hybridkv.transfer_config import KV_TRANSFER_FLAG
from hybridkv.twins.records import Twin

# Two engines at this share leave room on one GPU for both CUDA contexts.
_SHARED_GPU_MEMORY = "0.4"
MEMORY_FLAG = "--gpu-memory-utilization"
_SEQUENCES_FLAG = "--max-num-seqs"
_SHARED_GPU_SEQUENCES = 64
# vLLM's own default is 256 or 1,024, by the GPU's model.
_LEAST_DEFAULT_SEQUENCES, _MOST_DEFAULT_SEQUENCES = 256, 1024


@dataclass(frozen=True, kw_only=True)
class PairPlan:
    """Everything about a pair that is settled before it starts. Made by `plan_pair`.

    `config` has the TP that the first engine of each role really gets, even where a vLLM flag set
    it, and `tp` has that of every engine.
    `max_model_len` and `vocab_size` are None where only a running engine can tell.
    """

    config: PairConfig
    device: str
    connector: str
    model_path: str
    served_model_name: str
    max_model_len: int | None
    vocab_size: int | None
    vllm_version: str
    shares_gpus: bool
    tp: Mapping[str, int]
    twin: Twin | None = field(default=None, repr=False)
    _absence: str | None = field(default=None, repr=False)
    """Says that vLLM has no code of its own for the model."""
    _engines: Mapping[str, EnginePlan] = field(repr=False)
    _features: tuple[str, ...] = field(repr=False)
    _ports: Mapping[str, Port] = field(repr=False)
    _confinement: Confinement = field(repr=False)
    _limits: tuple[connector_limits.Limit, ...] = field(default=(), repr=False)
    _unequal_weights: UsageError | None = field(default=None, repr=False, compare=False)

    @property
    def vllm_is_tested(self) -> bool:
        """Whether the installed vLLM is a release that hybridkv is tested with."""
        return is_tested(self.vllm_version)

    @property
    def commands(self) -> tuple[Command, ...]:
        """The engines and, if wanted, the router. They never hold a token or a key."""
        engines = tuple(
            engine.command(
                self._ports[name],
                self._ports[f"{name} side channel"],
                self._confinement.environment(name, self._ports),
            )
            for name, engine in self._engines.items()
        )
        return (*engines, self._router_command()) if self.config.router else engines

    @property
    def additions(self) -> tuple[Command, ...]:
        """What a user's own `vllm serve` lacks to be each engine. `argv` has the flags alone."""
        engines = zip(self._engines.values(), self.commands, strict=False)
        return tuple(engine.addition(command) for engine, command in engines)

    @property
    def cautions(self) -> list[str]:
        """What is known to go wrong with this connector and model."""
        limits = [f"{'error' if it.fatal else 'warning'}: {it.message}" for it in self._limits]
        others = filter(None, (self._absence, *self._confinement.cautions))
        return limits + [f"warning: {caution}" for caution in others]

    def check_connector(self, caution: Callable[[str], None]) -> None:
        """Raise `EngineError` if the connector is known not to carry this model, or cannot load.

        Planning does not check this, since a plan may be meant for another machine.
        """
        if refusal := next((limit for limit in self._limits if limit.fatal), None):
            raise EngineError(refusal.message, refusal.hint)
        if engine := next((e for e in self._engines.values() if e.uses_mooncake), None):
            connector_limits.check_mooncake_installed({**os.environ, **engine.env})
        for engine in self._engines.values():
            if "lmcache" in map(connector_name, members(self.transfer_of(engine.name))):
                connector_limits.check_lmcache_installed({**os.environ, **engine.env})
        for line in self.cautions:
            caution(line)

    def check_weights(self) -> None:
        """Raise `UsageError` if the engines would hold different random weights.

        Planning does not check this, since such engines can still be served or laid out.
        """
        if self._unequal_weights:
            raise self._unequal_weights

    def transfer_of(self, name: str) -> dict[str, Any]:
        """An engine's --kv-transfer-config and, under Mooncake, its `bootstrap_port`."""
        engine = self._engines[name]
        transfer = engine.flags.json_object(KV_TRANSFER_FLAG)
        if engine.uses_mooncake:
            transfer["bootstrap_port"] = self._ports[f"{name} side channel"].number
        return transfer

    def _router_engines(self) -> Iterator[str]:
        for name, engine in self._engines.items():
            yield from (f"--{role_of(name)}", self._ports[name].url)
            if engine.uses_mooncake and role_of(name) == "prefill":
                yield str(self.transfer_of(name)["bootstrap_port"])
        if self._engines["prefill"].uses_mooncake:
            yield from ("--kv-connector", "mooncake")

    def _router_command(self) -> Command:
        router, metrics = self._ports["router"], self._ports["router metrics"]
        argv = (
            program("vllm-router"),
            *("--host", router.host, "--port", str(router.number)),
            *("--prometheus-host", metrics.host, "--prometheus-port", str(metrics.number)),
            "--vllm-pd-disaggregation",
            *self._router_engines(),
            *("--worker-startup-check-interval", "1"),
            *("--worker-startup-timeout-secs", str(math.ceil(self.config.startup_timeout) + 60)),
            # A retry would hide a failed transfer. With one engine per role, an open breaker has
            # nowhere else to send requests, and would hide the engine's own error.
            "--disable-retries",
            "--disable-circuit-breaker",
        )
        # The engines are listed by address, since the router's client applies "*" to names only.
        direct = ",".join(sorted({self._ports[name].address for name in self._engines}))
        return Command("router", argv, {"NO_PROXY": direct, "no_proxy": direct})


class GpuNeeds(NamedTuple):
    """How many GPUs keep a pair's engines apart, and how few do if the engines share them."""

    apart: int
    least: int


def gpu_needs(config: PairConfig) -> GpuNeeds:
    """Counts the GPUs from the flags alone, and looks at neither the model nor the machine."""
    ranks = [rank_count(user_flags(config, name)) for name in config.engines]
    can_share = config.prefills == config.decodes == 1
    return GpuNeeds(apart=sum(ranks), least=max(ranks) if can_share else sum(ranks))


def plan_pair(config: PairConfig) -> PairPlan:
    """Check a pair against the model and this machine. Starts no engine and builds no toy.

    Raises `UsageError` for bad input. For a hub model, config.json is fetched unless cached.
    A twin is built unless cached.
    """
    return plan_engines(config, runs_kernels=True)


def plan_engines(config: PairConfig, *, runs_kernels: bool) -> PairPlan:
    """Unless it `runs_kernels`, as for `layout`, the CPU takes any architecture."""
    vllm_version = installed_vllm()
    refuse_if_too_old(vllm_version)
    names = config.engines
    given = {name: user_flags(config, name) for name in names}
    model = find_model(config.model, given[names[0]])
    given = {name: with_toy_drafter(model, given[name]) for name in names}
    defaults = Flags.parse(["--served-model-name", config.model, *model.default_args])
    flags = {name: defaults | given[name] for name in names}
    tp = {name: flags[name].count(TP_FLAG) or 1 for name in names}
    for name in names:
        model.check_architecture(flags[name])
        model.check_tp(role_of(name), tp[name], flags[name])
        model.check_drafter(flags[name])
        if ALLOW_LONG_VARIABLE not in os.environ | config.env_of(name):
            model.check_length(flags[name])

    gpus = _assign_gpus(config, flags)
    device = "cuda" if gpus else "cpu"
    if runs_kernels and not gpus:
        architectures = model.config.get("architectures") or ()
        refuse_what_needs_a_gpu(architectures, model.text_config(flags[names[0]]))
    in_use = [gpu for assigned in gpus.values() for gpu in assigned]
    if shares_gpus := len(set(in_use)) < len(in_use):
        flags = _sharing_memory(flags)
    for name in gpus:
        on_gpus = Flags.parse(model.gpu_args) | _fitting_sequences(flags[name], shares_gpus)
        flags[name] = flags[name] | on_gpus | given[name]
    transfer = {name: flags[name].json_object(KV_TRANSFER_FLAG) for name in names}
    if config.one_engine:
        own = transfer_config.offloader_config(config.offloader, device, transfer["decode"])
        if not own and KV_TRANSFER_FLAG in flags["decode"]:
            raise UsageError(f"One engine has no connector, so no {KV_TRANSFER_FLAG}.")
        transfer = {"decode": own}
    else:
        transfer = transfer_config.transfer_configs(config.connector, device, transfer)

    host = own_address(config.host) if config.role else LOOPBACK
    engines = {}
    for name in names:
        engine_flags = flags[name]
        if device == "cpu" or config.probe:
            engine_flags = with_one_api_server(engine_flags)
        if transfer[name]:
            engine_flags = engine_flags.without(KV_TRANSFER_FLAG)
            engine_flags |= Flags.parse([KV_TRANSFER_FLAG, json.dumps(transfer[name])])
        if config.probe:
            engine_flags = _with_probe(engine_flags, given[name])
        if name == config.role and config.port:
            engine_flags |= Flags.parse(["--port", str(config.port)])
        env = _environment(config, name, gpus.get(name), host, transfer[name])
        env |= transfer_config.connector_environment(transfer[name], os.environ | env)
        engines[name] = EnginePlan(name, model.path, engine_flags, env, host)

    limits = [model.max_model_len(flags[name]) for name in names]
    kinds = dict.fromkeys(connector_name(one) if one else NO_OFFLOADER for one in transfer.values())
    return PairPlan(
        config=replace(config, prefill_tp=tp.get("prefill", 1), decode_tp=tp.get("decode", 1)),
        device=device,
        connector=" to ".join(kinds),
        model_path=model.path,
        served_model_name=_served_model_name(flags),
        max_model_len=min((limit for limit in limits if limit), default=None),
        vocab_size=model.vocab_size(flags[names[0]]),
        vllm_version=vllm_version,
        shares_gpus=shares_gpus,
        tp=tp,
        twin=model.twin,
        _absence=None if model.default_args else absence(model.config.get("architectures")),
        _features=tuple(
            feature
            for engine in engines.values()
            for feature in features_of(engine, model, on_host=not gpus, probe=config.probe)
        ),
        _engines=engines,
        _ports=_choose_ports(config, engines),
        _confinement=confine(config, engines.values()),
        _limits=connector_limits.limits_of(model, engines.values(), vllm_version, config),
        _unequal_weights=unequal_weights(model, engines.values()),
    )


def _assign_gpus(config: PairConfig, flags: Mapping[str, Flags]) -> dict[str, list[str]]:
    """Each engine's GPUs, or nothing for the host platform."""
    if not (gpus := devices.choose_gpus(devices.find_gpus(config.device), config.gpus)):
        return {}
    if platform_plugin():
        # The engines would inherit the switch, and a verdict from the CPU would say "cuda".
        raise UsageError(
            "The environment switches the host platform on, so engines cannot use the GPU.",
            "Unset HYBRIDKV_HOST, or use --device cpu.",
        )
    assigned = devices.assign_gpus(gpus, {name: rank_count(flags[name]) for name in flags})
    for name in flags:
        if chosen := config.env_of(name).get("CUDA_VISIBLE_DEVICES"):
            assigned[name] = chosen.split(",")
            if config.gpus and not set(assigned[name]) <= set(config.gpus):
                raise UsageError(
                    f"{name}_env sets CUDA_VISIBLE_DEVICES to {chosen}, which is not within gpus "
                    f"({', '.join(config.gpus)})."
                )
    return assigned


def _sharing_memory(given: Mapping[str, Flags]) -> dict[str, Flags]:
    flags = {name: Flags.parse([MEMORY_FLAG, _SHARED_GPU_MEMORY]) | given[name] for name in given}
    shares = [flags[name].values(MEMORY_FLAG)[0] for name in flags]
    with suppress(ValueError):
        if sum(map(float, shares)) > 1:
            raise UsageError(
                f"There are too few GPUs to keep the engines apart, and their {MEMORY_FLAG} "
                f"({' and '.join(shares)}) adds up to more than 1.",
                "Lower it, or make more GPUs visible.",
            )
    return flags


def _fitting_sequences(flags: Flags, shares_gpus: bool) -> Flags:
    """Under full CUDA graphs, vLLM refuses a recurrent model more sequences than it has blocks."""
    limits = [_SHARED_GPU_SEQUENCES] if shares_gpus else []
    blocks = scaled_count(flags.value("--num-gpu-blocks-override") or "")
    if blocks and blocks < _MOST_DEFAULT_SEQUENCES:
        limits.append(min(blocks, _LEAST_DEFAULT_SEQUENCES))
    if not limits:
        return Flags()
    default = scaled_count(flags.value(_SEQUENCES_FLAG) or "") or _LEAST_DEFAULT_SEQUENCES
    return Flags.parse([_SEQUENCES_FLAG, str(min(default, *limits))])


def _environment(
    config: PairConfig, name: str, gpus: list[str] | None, host: str, transfer: dict[str, Any]
) -> dict[str, str]:
    if gpus:
        env = {"CUDA_VISIBLE_DEVICES": ",".join(gpus)}
        env |= network_environment("cuda", host, outlives_peers=bool(config.role))
    else:
        env = host_environment(
            kernels="vllm" if config.kernels == "vllm" else "torch"
        ) | network_environment("cpu", host)
    if not config.one_engine:
        env |= transfer_config.mooncake_environment(transfer, host)
    if config.probe:
        env |= probe_environment("")
        env |= {name: os.environ.get(name, value) for name, value in PRINT_TABLES.items()}
    env |= config.env_of(name)
    env.pop(TOKEN_VARIABLE, None)
    return env


def _with_probe(flags: Flags, given: Flags) -> Flags:
    needed = Flags.parse(probe_flags())
    if conflicts := needed.conflicts(given):
        raise UsageError(f"{conflicts[0]} cannot be set, because the probe needs that flag.")
    return flags | needed


def _served_model_name(flags: Mapping[str, Flags]) -> str:
    served = {engine: flags[engine].values("--served-model-name") for engine in flags}
    (first, names), *others = served.items()
    for other, theirs in others:
        if not (common := tuple(name for name in names if name in theirs)):
            raise UsageError(
                f"The {first} engine would serve {names[0]!r} and the {other} engine "
                f"{theirs[0]!r}.",
                "A request names one model for both: put --served-model-name after the --.",
            )
        names = common
    return names[0]


def _choose_ports(config: PairConfig, engines: Mapping[str, EnginePlan]) -> dict[str, Port]:
    wanted = {}
    for name, engine in engines.items():
        wanted[name] = engine.http_port()
        wanted[f"{name} side channel"] = engine.side_channel_port()
    if config.router:
        wanted["router"] = Port(config.host, config.port or 0, fixed=config.port is not None)
        wanted["router metrics"] = Port(LOOPBACK)
    # A plan holds nothing: the launch claims these again, and moves any that were taken since.
    with ExitStack() as claims:
        return claim_ports(wanted, claims)
