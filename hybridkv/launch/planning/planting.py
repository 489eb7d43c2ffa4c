"""Chooses the planted fault, from outside the engines."""

import difflib
import os
from dataclasses import replace
from pathlib import Path

from hybridkv.errors import EngineError, UsageError
from hybridkv.faults.catalogue import FAULTS
from hybridkv.faults.plugin import PLUGIN_NAME, unplantable_path
from hybridkv.faults.settings import PLANT_VARIABLE, ROLE_VARIABLE, SWITCH_PREFIX
from hybridkv.files import replace_when_done
from hybridkv.launch.planning.config import PairConfig
from hybridkv.launch.planning.engine import carrier_name
from hybridkv.roles import role_of

# `planted_in` gives this for a pair whose fault is chosen while it runs.
SWITCHED = "a switch"


def planting(config: PairConfig, fault: str) -> PairConfig:
    """Returns `config` with one fault planted for as long as the pair runs.

    "FAULT@ENGINE" plants it in that engine alone.
    """
    fault, _, engine = fault.partition("@")
    connectors = FAULTS[known_fault(fault)].connectors
    if connectors and carrier_name(config) not in connectors:
        raise UsageError(f"{fault} can be planted only with --connector {' or '.join(connectors)}.")
    everywhere = _with_variable(config, fault)
    if not engine:
        return everywhere
    env = {**config.engine_env.get(engine, {}), PLANT_VARIABLE: fault}
    env[ROLE_VARIABLE] = role_of(engine)
    return replace(config, engine_env={**config.engine_env, engine: env})


def planted_in(config: PairConfig) -> str | None:
    for engine, env in config.engine_env.items():
        if fault := env.get(PLANT_VARIABLE):
            return f"{fault}@{engine}"
    value = (os.environ | dict(config.decode_env)).get(PLANT_VARIABLE)
    value = value or config.prefill_env.get(PLANT_VARIABLE)
    return SWITCHED if value and value.startswith(SWITCH_PREFIX) else value or None


class FaultSwitch:
    """Changes the fault of a running pair, through a file that its processes read."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path).absolute()
        self.plant(None)
        unplantable_path(self._path).unlink(missing_ok=True)

    def wire(self, config: PairConfig) -> PairConfig:
        """Returns `config` with its engines set to read their fault from this switch."""
        return _with_variable(config, f"{SWITCH_PREFIX}{self._path}")

    def plant(self, fault: str | None, *, guarded: bool = False) -> None:
        """Takes effect at once, so call it while the pair is idle.

        A transfer fault also turns the bundled connector's own checks off, unless `guarded`.
        Raises `EngineError` if an engine has found no place for the fault in its vLLM.
        """
        words = [] if fault is None else [known_fault(fault)]
        if fault and (reason := self.why_unplantable(fault)):
            raise EngineError(reason)
        if fault and guarded:
            words.append("guarded")
        with replace_when_done(self._path) as draft:
            draft.write_text(" ".join(words))

    def why_unplantable(self, fault: str) -> str | None:
        path = unplantable_path(self._path)
        for line in path.read_text().splitlines() if path.exists() else ():
            name, _, reason = line.partition(" ")
            if name == fault:
                return reason
        return None


def known_fault(fault: str) -> str:
    if fault not in FAULTS:
        close = difflib.get_close_matches(fault, FAULTS, n=1)
        guess = f" Did you mean {close[0]}?" if close else ""
        raise UsageError(f"There is no fault {fault!r}.{guess}", "See `hybridkv selftest --list`.")
    return fault


def _with_variable(config: PairConfig, value: str) -> PairConfig:
    for env in (config.prefill_env, config.decode_env):
        allowed = (os.environ | dict(env)).get("VLLM_PLUGINS")
        if allowed is not None and PLUGIN_NAME not in allowed.split(","):
            raise UsageError(f"VLLM_PLUGINS must name {PLUGIN_NAME}, or no fault is planted.")
    return replace(
        config,
        prefill_env={**config.prefill_env, PLANT_VARIABLE: value, ROLE_VARIABLE: "prefill"},
        decode_env={**config.decode_env, PLANT_VARIABLE: value},
    )
