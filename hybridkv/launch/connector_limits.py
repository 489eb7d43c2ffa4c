"""What is known to go wrong with a connector, told before any engine starts."""

import importlib.util
import subprocess
import sys
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from hybridkv.errors import EngineError
from hybridkv.launch.connector_table import carrier, connector_name, kind_of, members
from hybridkv.launch.connectors import KV_TRANSFER_FLAG
from hybridkv.launch.engine import TP_FLAG, EnginePlan
from hybridkv.launch.models import Model

_RECURRENT_LAYERS = {"mamba", "linear_attention", "conv"}
_NIXL = ("nixl", "nixl-push")
_USE_BUNDLED = "--connector bundled carries it."


@dataclass(frozen=True)
class Limit:
    """A `fatal` one stops the launch. Any other is a caution, since a check may want to see it."""

    message: str
    hint: str = ""
    fatal: bool = True


@dataclass(frozen=True)
class State:
    """What a model keeps between tokens. Each is False where its config does not tell."""

    recurrent: bool
    short_conv: bool
    without_attention: bool
    windows: bool

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> "State":
        family, listed = config.get("model_type"), config.get("layer_types")
        listed = listed or config.get("layers_block_type")
        layers = set(map(str, listed)) if isinstance(listed, list) else set()
        return cls(
            recurrent=family in ("mamba2", "falcon_h1", "lfm2", "qwen3_next")
            or "M" in str(config.get("hybrid_override_pattern"))
            or bool(config.get("linear_attn_config"))
            or bool(layers & _RECURRENT_LAYERS),
            short_conv=family == "lfm2" or "conv" in layers,
            without_attention=family == "mamba2",
            windows="sliding_attention" in layers
            if layers
            else bool(config.get("sliding_window") and config.get("use_sliding_window", True)),
        )


def limits_of(model: Model, engines: Collection[EnginePlan], is_tested: bool) -> tuple[Limit, ...]:
    """`is_tested` is whether the installed vLLM is the release whose limits are known."""
    unequal = len({engine.flags.count(TP_FLAG) or 1 for engine in engines}) > 1
    limits: list[Limit] = []
    for engine in engines:
        if not (transfer := engine.flags.json_object(KV_TRANSFER_FLAG)):
            continue
        state = State.of(model.text_config(engine.flags))
        limits += _order_limits(transfer, state)
        if is_tested:
            limits += _vllm_limits(transfer, state, unequal_tp=unequal)
        if engine.uses_mooncake:
            limits += _mooncake_limits(engine.host)
    return tuple(dict.fromkeys(limits))


def _vllm_limits(transfer: Mapping[str, Any], state: State, *, unequal_tp: bool) -> Iterator[Limit]:
    """Those of vLLM's own connectors in the tested release. A module:Class may have lifted them."""
    for member in members(transfer):
        is_own = not member.get("kv_connector_module_path")
        if is_own and state.recurrent and not kind_of(member).hybrid:
            yield Limit(
                f"{member['kv_connector']} cannot carry this model: it does not support vLLM's "
                "hybrid cache manager, which recurrent state needs.",
                "The bundled connector and vLLM's NIXL, Mooncake and offloading connectors do.",
            )
    name, title = connector_name(carrier(transfer)), carrier(transfer)["kv_connector"]
    if name in _NIXL and state.short_conv:
        yield Limit(
            f"{title} cannot carry this model: it moves Mamba2 and Gated DeltaNet state, and not "
            "a short convolution's.",
            _USE_BUNDLED,
        )
    if name in _NIXL and state.without_attention:
        yield Limit(f"{title} cannot carry a model that has no attention layer.", _USE_BUNDLED)
    if name in (*_NIXL, "mooncake") and state.windows and not state.recurrent:
        yield Limit(
            f"At some prompt lengths {title} leaves out the block in which D's sliding window "
            "starts, and D's answer changes.",
            fatal=False,
        )
    if name == "mooncake" and state.recurrent and unequal_tp:
        yield Limit(
            f"{title} cuts recurrent state between unequal TP sizes as if it were K/V. "
            "Expect wrong state, or refused loads.",
            fatal=False,
        )


def _order_limits(transfer: Mapping[str, Any], state: State) -> Iterator[Limit]:
    """The bundled connector can hold an offloader back only if it sees each request first."""
    name, title = connector_name(carrier(transfer)), carrier(transfer)["kv_connector"]
    first = members(transfer)[0]
    is_decode = carrier(transfer)["kv_role"] != "kv_producer"
    if name.startswith("bundled") and state.windows and is_decode and not kind_of(first).protocol:
        yield Limit(
            f"{first['kv_connector']} is listed before {title}, where it would store blocks of "
            "a sliding window that a load has filled only in part.",
            f"List {title} first.",
        )


def _mooncake_limits(host: str) -> Iterator[Limit]:
    if ":" in host:
        yield Limit(
            f"Mooncake's bootstrap server listens on IPv4 alone, so D cannot find P at {host}.",
            "Give --host an IPv4 address.",
        )
    yield Limit(
        "Mooncake listens on every interface, with no authentication. On a shared network, "
        "run this in a network namespace or behind a firewall.",
        fatal=False,
    )


def check_mooncake_installed(env: Mapping[str, str]) -> None:
    """Imports it in a child, since only loading it shows which system library is missing."""
    if importlib.util.find_spec("mooncake") is None:
        raise EngineError(
            "Mooncake's transfer engine is not installed.",
            "Without a GPU, install hybridkv's mooncake extra. With one, install "
            "mooncake-transfer-engine, or mooncake-transfer-engine-cuda13 for CUDA 13.",
        )
    # A CUDA build finds its runtime among the libraries that torch has loaded.
    for imports in ("mooncake.engine", "torch, mooncake.engine"):
        argv = [sys.executable, "-P", "-c", f"import {imports}"]
        done = subprocess.run(argv, capture_output=True, text=True, env=env)
        if done.returncode == 0:
            return
        if "libcud" not in done.stderr:
            break
    cause = done.stderr.strip().rpartition("\n")[2] or f"exit code {done.returncode}"
    raise EngineError(
        f"Mooncake's transfer engine does not load: {cause}",
        "On Debian or Ubuntu it needs libibverbs1, libnuma1 and libcurl4. "
        "A CUDA build also needs a driver and the same CUDA release as torch.",
    )
