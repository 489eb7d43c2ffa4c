"""`hybridkv verify-cache`."""

from dataclasses import dataclass, replace
from typing import Annotated

from hybridkv.connector_table import NO_OFFLOADER, OFFLOADER_CHOICES
from hybridkv.errors import UsageError
from hybridkv.launch import DEFAULT_CONNECTOR, Attached, plan_pair
from hybridkv_checks import Report
from hybridkv_checks.scenario.caches import SCENARIOS
from hybridkv_checks.scenario.workload import DEFAULT_MEMORY_BUDGET
from hybridkv_cli.check import Run, run_check
from hybridkv_cli.options import (
    AttachOptions,
    EngineOptions,
    OutputOptions,
    Without,
    WorkloadOptions,
    attach_option,
    engine_option,
    workload_option,
)
from hybridkv_cli.target import Target, running_engines

_COMMAND = "verify-cache"


@dataclass(frozen=True, kw_only=True)
class ScenarioOptions(WorkloadOptions):
    scenario: Annotated[
        list[str] | None,
        workload_option("--scenario", "NAME", f"Send only this one of: {', '.join(SCENARIOS)}."),
    ] = None
    requests: Annotated[
        int | None, workload_option("--requests", "N", "Repeat the scenarios for N requests.")
    ] = None


@dataclass(frozen=True, kw_only=True)
class OneEngineOptions(EngineOptions):
    connector: Annotated[
        str, engine_option("--connector", "NAME", f"The offloader: {OFFLOADER_CHOICES}.")
    ] = NO_OFFLOADER
    decode_tp: Annotated[int, engine_option("--tp", "N", "The tensor-parallel (TP) size.")] = 1


@dataclass(frozen=True, kw_only=True)
class OneUrlOptions(AttachOptions):
    decode: Annotated[
        list[str] | None, attach_option("--engine", "URL", "Check this engine, and start none.")
    ] = None


def verify_cache(
    requests: Annotated[ScenarioOptions, Without("lengths", "prompts", "concurrency", "save")],
    engine: Annotated[OneEngineOptions, Without("prefill_tp", "prefill_args", "decode_args")],
    running: Annotated[OneUrlOptions, Without("prefill", "router")],
    output: OutputOptions,
) -> None:
    """Check that one engine's prefix cache and offloader serve the right state.

    With no options, it starts an engine on a toy model, and needs no GPU.
    To check an engine of your own, give --engine URL.
    """
    workload = replace(requests.workload(), scenarios=tuple(dict.fromkeys(requests.scenario or ())))
    budget = requests.budget() or DEFAULT_MEMORY_BUDGET
    if attached := _running_engine(running, engine):
        target = Target(attached)
    else:
        config = engine.config(
            connector=DEFAULT_CONNECTOR,
            offloader=engine.connector,
            one_engine=True,
            probe=True,
            router=False,
        )
        target = Target(plan_pair(engine.planted(config)), engine.dry_run)

    def check(run: Run) -> Report:
        from hybridkv_checks.cache.run import CacheRun  # It imports torch.

        cache = CacheRun(target.environment(), workload, None, budget, run.progress)
        run.drive(cache.send_through, cache.cut_short, needs=[_COMMAND])
        return cache.report()

    run_check(_COMMAND, output, check, target)


def _running_engine(running: OneUrlOptions, engine: OneEngineOptions) -> Attached | None:
    if running.given and not running.decode:
        raise UsageError(f"{running.given[0]} is for a running engine.", "Give --engine URL.")
    if len(running.decode or ()) > 1:
        raise UsageError("verify-cache checks one engine.", "Give --engine once.")
    if running.decode and "--connector" in engine.given:
        raise UsageError("A running engine names its own offloader, so it takes no --connector.")
    return running_engines(running, engine)
