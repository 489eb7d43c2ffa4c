"""What is known to go wrong with a connector, told before any engine starts."""

import importlib.util
import itertools
import subprocess
import sys
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from hybridkv.compat.known_bugs import Match, PairFacts, Side, State, matches
from hybridkv.connector_table import carrier, connector_name, members, offloader_ahead
from hybridkv.errors import EngineError
from hybridkv.launch.planning.config import PairConfig
from hybridkv.launch.planning.engine import DRAFTS_FLAG, TP_FLAG, EnginePlan
from hybridkv.launch.planning.models import Model
from hybridkv.launch.planning.network import has_only_loopback, is_loopback
from hybridkv.roles import ENGINE_ROLES, role_of
from hybridkv.transfer_config import KV_TRANSFER_FLAG


@dataclass(frozen=True)
class Limit:
    """A `fatal` limit stops the launch. Any other only warns, since a check may want to see it."""

    message: str
    hint: str = ""
    fatal: bool = True


_LMCACHE_CONNECTOR = "vllm.distributed.kv_transfer.kv_connector.v1.lmcache_mp_connector"
_MOONCAKE_IS_OPEN = Limit(
    "Mooncake listens on every interface, with no authentication. On a shared network, "
    "run this in a network namespace or behind a firewall.",
    fatal=False,
)
_MOONCAKE_WOULD_BE_OPEN = Limit(
    "Mooncake would listen on every interface, with no authentication, and cannot be kept to "
    "loopback.",
    "Run this in a network namespace: unshare --user --map-root-user --net sh -c "
    "'ip link set lo up && hybridkv ...'. Or, behind a firewall, ask for an outside address by "
    "ending the command with -- --host 0.0.0.0.",
)


def limits_of(
    model: Model, engines: Collection[EnginePlan], vllm: str, config: PairConfig
) -> tuple[Limit, ...]:
    # One side that is launched alone stands for its peer too.
    sides = [[it for it in engines if role_of(it.name) == role] or engines for role in ENGINE_ROLES]
    limits = [
        _limit(match)
        for prefill, decode in itertools.product(*sides)
        for match in matches(pair_facts(model, prefill, decode, vllm, config.router))
    ]
    for engine in engines:
        limits += _pipeline_limits(engine, config.probe) if engine.is_pipeline else ()
        if transfer := engine.flags.json_object(KV_TRANSFER_FLAG):
            state = State.of(model.text_config(engine.flags))
            limits += [*_order_limits(transfer, state), *_offloader_limits(transfer, state)]
    return tuple(dict.fromkeys([*limits, *_mooncake_limits(engines, config.host)]))


def _pipeline_limits(engine: EnginePlan, probe: bool) -> Iterator[Limit]:
    given = members(engine.flags.json_object(KV_TRANSFER_FLAG))
    names = set(map(connector_name, given))
    if engine.flags.json_object(DRAFTS_FLAG) and (probe or names & {"bundled", "bundled-push"}):
        yield Limit(
            f"The {'probe' if probe else 'bundled connector'} does not support pipeline "
            "parallelism with speculative decoding.",
            "Leave out one of the two.",
        )
    if names & {"nixl", "nixl-push"} and engine.carrier["kv_role"] != "kv_producer":
        yield Limit(
            "vLLM's NIXL connectors support pipeline parallelism only on a prefill engine "
            "whose kv_role is kv_producer.",
            "Use --connector bundled.",
        )


def _mooncake_limits(engines: Collection[EnginePlan], host: str) -> Iterator[Limit]:
    """Its library and vLLM's bootstrap server bind the wildcard address, whatever they are told."""
    for engine in engines:
        given = members(engine.flags.json_object(KV_TRANSFER_FLAG))
        names = [str(member.get("kv_connector")) for member in given]
        if any(name.startswith("Mooncake") for name in names) and not has_only_loopback():
            is_private = is_loopback(host) and is_loopback(engine.http_port().host)
            yield _MOONCAKE_WOULD_BE_OPEN if is_private else _MOONCAKE_IS_OPEN


def pair_facts(
    model: Model, prefill: EnginePlan, decode: EnginePlan, vllm: str, router: bool
) -> PairFacts:
    """The facts about a pair that config.json and the flags give."""

    def side(engine: EnginePlan) -> Side:
        return Side(vllm=vllm, tp=engine.flags.count(TP_FLAG) or 1, host=engine.host)

    transfers = (engine.flags.json_object(KV_TRANSFER_FLAG) for engine in (prefill, decode))
    return PairFacts(
        prefill=side(prefill),
        decode=side(decode),
        connectors={connector_name(member) for given in transfers for member in members(given)},
        state=State.of(model.text_config(decode.flags)),
        behind_vllm_router=router,
    )


def _limit(match: Match) -> Limit:
    if match.is_certain and match.bug.effect == "refused":
        return Limit(match.text, match.bug.advice)
    return Limit(f"{match.text} {match.hint}", fatal=False)


def _offloader_limits(transfer: Mapping[str, Any], state: State) -> Iterator[Limit]:
    names = {str(member["kv_connector"]) for member in members(transfer)}
    if state.without_attention and "SimpleCPUOffloadConnector" in names:
        yield Limit(
            "SimpleCPUOffloadConnector needs a cache group of full attention, and this model has "
            "none.",
            "Use --connector offload.",
        )


def _order_limits(transfer: Mapping[str, Any], state: State) -> Iterator[Limit]:
    """The bundled connector can hold an offloader back only if it sees each request first."""
    title = carrier(transfer)["kv_connector"]
    is_decode = carrier(transfer)["kv_role"] != "kv_producer"
    if state.windows and is_decode and (first := offloader_ahead(transfer)):
        yield Limit(
            f"{first} is listed before {title}, where it would store blocks of "
            "a sliding window that a load has filled only in part.",
            f"List {title} first.",
        )


def check_mooncake_installed(env: Mapping[str, str]) -> None:
    """Imports Mooncake in a child, since only loading it shows which system library is missing."""
    if importlib.util.find_spec("mooncake") is None:
        raise EngineError(
            "Mooncake's transfer engine is not installed.",
            "Without a GPU, install hybridkv's mooncake extra. With one, install "
            "mooncake-transfer-engine, or mooncake-transfer-engine-cuda13 for CUDA 13.",
        )
    cause = _import_error("mooncake.engine", env)
    if "libcud" in cause:
        # A CUDA build finds its runtime among the libraries that torch has loaded.
        cause = _import_error("torch, mooncake.engine", env)
    if cause:
        raise EngineError(
            f"Mooncake's transfer engine does not load: {cause}",
            "On Debian or Ubuntu it needs libibverbs1, libnuma1 and libcurl4. "
            "A CUDA build also needs a driver and the same CUDA release as torch.",
        )


def check_lmcache_installed(env: Mapping[str, str]) -> None:
    """LMCache imports vLLM's internals, so only loading it shows whether the two fit."""
    if importlib.util.find_spec("lmcache") is None:
        raise EngineError(
            "LMCache is not installed.",
            "LMCache 0.5.7 runs beside neither vLLM 0.35 nor 0.36: see docs/verify-cache.md.",
        )
    if cause := _import_error(_LMCACHE_CONNECTOR, env):
        raise EngineError(
            f"This LMCache does not load beside this vLLM, on any device: {cause}",
            "Install an LMCache that supports this vLLM. To check an engine that runs LMCache "
            "elsewhere, give verify-cache its URL as --engine.",
        )


def _import_error(modules: str, env: Mapping[str, str]) -> str:
    """Returns the last line of the error in a child that imports them, or "" if there is none."""
    argv = [sys.executable, "-P", "-c", f"import {modules}"]
    done = subprocess.run(argv, capture_output=True, text=True, env=env)
    last_line = done.stderr.strip().rpartition("\n")[2] or f"exit code {done.returncode}"
    return last_line if done.returncode else ""
