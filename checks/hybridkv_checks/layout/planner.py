"""Runs the planner in a process of its own, so that the caller imports neither torch nor vLLM."""

import subprocess
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import msgspec

from hybridkv.client import logs
from hybridkv.compat.inspection import require
from hybridkv.errors import HybridKVError, UsageError
from hybridkv.jobs import run_job
from hybridkv.launch import Command, PairConfig
from hybridkv.launch.planning.engine import SECRET_FLAGS, user_flags
from hybridkv.launch.planning.models import TOY_PREFIX
from hybridkv.launch.process.fork_server import (
    READ_AFTER_IMPORT,
    import_environment,
    sharing_imports,
)
from hybridkv.probe.cache_plan.process import EngineToPlan, PlanningJob
from hybridkv.probe.cache_plan.records import CachePlan
from hybridkv.secrecy import is_secret_variable
from hybridkv.toys import get_toy
from hybridkv_checks.layout.setup import Capability, Setup

_IMPORT_LOG = "planner.log"


class NotPlanned(HybridKVError):
    def __init__(self, role: str, cause: str) -> None:
        super().__init__(f"vLLM could not plan the {role} engine's cache: {cause}")
        self.cause = cause


def plan_engines(
    setup: Setup, log_dir: Path, progress: Callable[[str], None]
) -> dict[str, CachePlan]:
    """Raises `UsageError` if vLLM refuses a flag, and `NotPlanned` with any other cause."""
    require("layout", "planner")
    if not setup.capability:
        require("host")
    if "nixl" in setup.pair.connector:
        require("layout-nixl")
    if setup.config.model.startswith(TOY_PREFIX):
        get_toy(setup.config.model.removeprefix(TOY_PREFIX)).build()
    progress(f"asking vLLM how it would lay out the cache on {setup.platform}")
    commands = [_with_secrets(command, setup.pair.config) for command in setup.commands]
    return plan_commands(commands, setup.capability, log_dir, setup.config.startup_timeout)


def _with_secrets(command: Command, config: PairConfig) -> Command:
    """Adds the secrets, which no planned command holds: a private model's config needs a token."""
    given = config.env_of(command.role)
    env = {name: value for name, value in given.items() if is_secret_variable(name, value)}
    env |= command.env
    if token := user_flags(config, command.role).value("--hf-token"):
        env[SECRET_FLAGS["--hf-token"]] = token
    return replace(command, env=env)


def plan_commands(
    commands: Sequence[Command], capability: Capability | None, log_dir: Path, timeout: float
) -> dict[str, CachePlan]:
    """Returns each command's plan under its role.

    Commands with the same variables share one import.
    """
    plans, import_log = {}, log_dir / _IMPORT_LOG
    with tempfile.TemporaryDirectory() as results:
        for alike in sharing_imports(commands):
            engines = [_engine(command, log_dir, Path(results)) for command in alike]
            job = PlanningJob(capability, engines)
            status = _run(job, import_environment(alike[0]), import_log, timeout)
            for command, engine in zip(alike, engines, strict=True):
                plans[command.role] = _collect(command.role, engine, import_log, status)
    return plans


def _engine(command: Command, log_dir: Path, results: Path) -> EngineToPlan:
    log = log_dir / f"{command.role}.log"
    # An earlier run's error must not pass for this one's.
    log.write_bytes(b"")
    return EngineToPlan(
        model=command.argv[2],
        flags=command.argv[3:],
        env={name: value for name, value in command.env.items() if name in READ_AFTER_IMPORT},
        log=str(log),
        result=str(results / command.role),
    )


def _run(job: PlanningJob, env: dict[str, str], log: Path, timeout: float) -> int:
    module = "hybridkv.probe.cache_plan.process"
    try:
        return run_job(module, msgspec.json.encode(job), env, log, timeout)
    except subprocess.TimeoutExpired:
        raise HybridKVError(
            f"Planning took more than {timeout:g} s.", "Raise --startup-timeout."
        ) from None


def _collect(role: str, engine: EngineToPlan, import_log: Path, status: int) -> CachePlan:
    with suppress(FileNotFoundError):
        return msgspec.json.decode(Path(engine.result).read_bytes(), type=CachePlan)
    log = import_log if status else Path(engine.log)
    if refusal := logs.refusal(log):
        raise UsageError(f"vLLM refused the {role} engine's settings: {refusal}")
    raise NotPlanned(role, logs.root_cause(log) or "the planner ended with no message")
