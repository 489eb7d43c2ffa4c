"""What the user asks for, checked as far as it can be without looking at the machine."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from hybridkv.connector_table import (
    DEFAULT_CONNECTOR,
    NO_OFFLOADER,
    check_connector,
    check_offloader,
)
from hybridkv.errors import UsageError
from hybridkv.roles import ENGINE_ROLES, engine_names, role_of

DEFAULT_MODEL = "toy:nemotron-h"
# The default allows for a large model's first download and compilation. A death is noticed at once.
DEFAULT_STARTUP_TIMEOUT = 1800.0

LOOPBACK = "127.0.0.1"
MAX_INSTANCES = 64

_VARIABLE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


@dataclass(frozen=True, kw_only=True)
class PairConfig:
    """A prefill and decode pair. Building one with a bad value raises `UsageError`.

    `vllm_args` go to both engines, and a role's own `*_args` override them. `host` and `port` are
    the router's; with no `port`, a free one is taken. With `one_engine`, only decode starts, as a
    plain engine whose only connector is its `offloader`. `gpus`, out of `find_gpus()`, confines the
    engines to those.

    With more `prefills` or `decodes`, the engines are named "prefill", "prefill-2" and so on, and
    `engine_args` and `engine_env` override a role's settings by name. With a `role`, only that side
    starts, and `host` and `port` are its own.

    Decode takes state only from the prefill engines that start with it, and from
    `prefill_networks`. With neither, it takes state from the network that `host` is in.
    """

    model: str = DEFAULT_MODEL
    connector: str = DEFAULT_CONNECTOR
    prefill_tp: int = 1
    decode_tp: int = 1
    vllm_args: Sequence[str] = ()
    prefill_args: Sequence[str] = ()
    decode_args: Sequence[str] = ()
    prefill_env: Mapping[str, str] = field(default_factory=dict, hash=False)
    decode_env: Mapping[str, str] = field(default_factory=dict, hash=False)
    prefills: int = 1
    decodes: int = 1
    engine_args: Mapping[str, Sequence[str]] = field(default_factory=dict, hash=False)
    engine_env: Mapping[str, Mapping[str, str]] = field(default_factory=dict, hash=False)
    role: str | None = None
    device: str = "auto"
    gpus: Sequence[str] = ()
    kernels: str = "torch"
    probe: bool = False
    router: bool = True
    one_engine: bool = False
    host: str = LOOPBACK
    port: int | None = None
    startup_timeout: float = DEFAULT_STARTUP_TIMEOUT
    prefill_networks: Sequence[str] = ()
    offloader: str = NO_OFFLOADER

    def __post_init__(self) -> None:
        object.__setattr__(self, "model", os.fspath(self.model))
        for name in ("vllm_args", "prefill_args", "decode_args", "gpus", "prefill_networks"):
            object.__setattr__(self, name, _words(name, getattr(self, name)))
        for name in ("prefill_env", "decode_env"):
            object.__setattr__(self, name, _variables(name, getattr(self, name)))
        for name, convert in (("engine_args", _words), ("engine_env", _variables)):
            given = getattr(self, name).items()
            object.__setattr__(self, name, {key: convert(name, value) for key, value in given})

        if not self.model.strip() or self.model.startswith("-"):
            raise UsageError(f"MODEL must be a hub name, a folder or toy:NAME, not {self.model!r}.")
        check_connector(self.connector)
        check_offloader(self.offloader)
        if self.offloader != NO_OFFLOADER and not self.one_engine:
            raise UsageError("offloader is for one engine.", "A pair takes connector NAME+offload.")
        for role in ENGINE_ROLES:
            tp = getattr(self, f"{role}_tp")
            if type(tp) is not int or tp < 1:
                raise UsageError(f"--{role}-tp must be a whole number from 1 up, not {tp!r}.")
        self._check_engines()
        if self.device not in ("auto", "cuda", "cpu"):
            raise UsageError(f"--device must be auto, cuda or cpu, not {self.device!r}.")
        if self.gpus and self.device == "cpu":
            raise UsageError("gpus are given, but the device is cpu.")
        if len(set(self.gpus)) < len(self.gpus):
            raise UsageError(f"gpus must name each GPU once, but is {', '.join(self.gpus)}.")
        if self.kernels not in ("torch", "vllm"):
            raise UsageError(f"--kernels must be torch or vllm, not {self.kernels!r}.")
        if not self.host:
            raise UsageError("--host is empty.")
        if self.port is not None and (type(self.port) is not int or not 0 < self.port < 65536):
            raise UsageError(f"--port must be between 1 and 65535, not {self.port!r}.")
        if not 0 < self.startup_timeout < float("inf"):
            raise UsageError(
                f"--startup-timeout must be a positive number, not {self.startup_timeout!r}."
            )

    @property
    def engines(self) -> list[str]:
        """The names of the engines that start."""
        roles = ["decode"] if self.one_engine else [self.role] if self.role else ENGINE_ROLES
        return [name for role in roles for name in engine_names(role, getattr(self, f"{role}s"))]

    def env_of(self, name: str) -> dict[str, str]:
        return {**getattr(self, f"{role_of(name)}_env"), **self.engine_env.get(name, {})}

    def _check_engines(self) -> None:
        for option in ("prefills", "decodes"):
            count = getattr(self, option)
            if type(count) is not int or not 0 < count <= MAX_INSTANCES:
                raise UsageError(f"--{option} must be from 1 to {MAX_INSTANCES}, not {count!r}.")
        has_prefill = self.prefill_args or self.prefill_tp != 1 or self.prefills != 1
        has_decode = self.decode_args or self.decode_tp != 1 or self.decodes != 1
        if self.one_engine and (self.router or self.role or has_prefill or self.decodes != 1):
            raise UsageError(
                "One engine has no prefill engine and no router beside it.",
                "Set it up with --decode-tp, --decode-args or flags after the --.",
            )
        if self.role not in (None, *ENGINE_ROLES):
            raise UsageError(f"--role must be prefill or decode, not {self.role!r}.")
        if self.role and self.router:
            raise UsageError("One side has no router beside it.", "Pass router=False.")
        if self.role and (has_decode if self.role == "prefill" else has_prefill):
            other = next(role for role in ENGINE_ROLES if role != self.role)
            raise UsageError(f"--role {self.role} starts no {other} engine to take its options.")
        for name in (*self.engine_args, *self.engine_env):
            if name not in self.engines:
                raise UsageError(f"No engine is named {name!r}, only: {', '.join(self.engines)}.")


def _words(name: str, words: Any) -> tuple[str, ...]:
    if isinstance(words, str):
        raise UsageError(f"{name} must be a list of words, not one string.", "Use shlex.split().")
    return tuple(str(word) for word in words)


def _variables(name: str, variables: Any) -> dict[str, str]:
    for variable in variables:
        if not _VARIABLE_NAME.fullmatch(variable):
            raise UsageError(f"{name} has {variable!r}, which is no variable name.")
    return {variable: str(value) for variable, value in variables.items()}
