"""`hybridkv scan-tables`."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

from hybridkv.errors import UsageError
from hybridkv.host.traits import trait_environment
from hybridkv.launch import PairConfig, PairPlan, plan_pair
from hybridkv_checks import DEFAULT_SCAN_REQUESTS, Report, scan_trace
from hybridkv_checks.selftest.table_cases import setup_for
from hybridkv_checks.tables.options import ScanOptions, can_be_poisoned
from hybridkv_cli.check import Run, run_check
from hybridkv_cli.console import stderr
from hybridkv_cli.options import (
    AttachOptions,
    EngineOptions,
    KnownBugOptions,
    OutputOptions,
    Without,
    engine_option,
    engine_switch,
    option,
    switch,
    workload_option,
)
from hybridkv_cli.target import Target, running_engines

_COMMAND = "scan-tables"
_TRACE_FILE = "tables.trace"


@dataclass(frozen=True, kw_only=True)
class ScanWorkloadOptions(KnownBugOptions):
    requests: Annotated[
        int, workload_option("--requests", "N", "Roughly how many requests to send.")
    ] = DEFAULT_SCAN_REQUESTS
    seed: Annotated[int, workload_option("--seed", "N", "Chooses the random prompts.")] = 0
    save: Annotated[
        bool, switch("--save", f"Keep a trace of every step, as {_TRACE_FILE} beside the report.")
    ] = False


@dataclass(frozen=True, kw_only=True)
class ScanEngineOptions(EngineOptions):
    one_engine: Annotated[
        bool, engine_switch("--one-engine", "Start decode alone, with no connector.")
    ] = False
    pool_blocks: Annotated[
        int | None,
        engine_option(
            "--pool-blocks", "N", "The cache blocks to use. Default: enough for a few requests."
        ),
    ] = None
    poison: Annotated[
        bool,
        engine_switch("--poison", "Fill freed blocks with NaN, also beside an offloader."),
    ] = False
    no_poison: Annotated[
        bool, engine_switch("--no-poison", "Leave freed blocks as they are, in place of NaN.")
    ] = False
    whole_tiles: Annotated[
        bool,
        engine_switch(
            "--whole-tiles", "On the CPU: imitate GPU kernels that load 128 keys at a time."
        ),
    ] = False
    kernel_block: Annotated[
        int | None,
        engine_option(
            "--kernel-block", "N", "On the CPU: split each block into kernel blocks of N tokens."
        ),
    ] = None


def scan_tables(
    *,
    workload: ScanWorkloadOptions,
    trace: Annotated[
        Path | None, option("--trace", "FILE", "Check a saved trace, with no engine.")
    ] = None,
    engine: ScanEngineOptions,
    running: Annotated[AttachOptions, Without("router", "http_only")],
    output: OutputOptions,
) -> None:
    """Check the block tables that the kernels read, at every step.

    It sends requests through a small cache, so that blocks are freed and reused.
    """
    config = engine.config(probe=True, router=False)
    if trace is not None:
        if workload.given or engine.given or engine.vllm_args or running.given:
            raise UsageError(
                "--trace starts no engine, so it takes only --against, --out, --share and --json."
            )
        run_check(_COMMAND, output, lambda run: scan_trace(trace))
        return

    if engine.one_engine and "--connector" in engine.given:
        raise UsageError("--one-engine has no connector, so it takes no --connector.")
    if engine.poison and engine.no_poison:
        raise UsageError("Give --poison or --no-poison, and not both.")
    options = ScanOptions(
        workload.requests, workload.seed, engine.poison, engine.pool_blocks, workload.allowed()
    )
    engines = running_engines(running, engine) or _plan(engine, config)
    # A planted fault shows as it does in selftest, which does not poison.
    if isinstance(engines, PairPlan) and not (engine.no_poison or engine.plant):
        options = replace(options, poison=engine.poison or can_be_poisoned(engines))

    def check(run: Run) -> Report:
        from hybridkv_checks.tables.run import Scan  # It imports torch.

        save_to = run.folder / _TRACE_FILE if workload.save else None
        scan = Scan(engines, options, save_to, run.progress)
        try:
            run.drive(scan.drive, scan.cut_short, needs=[_COMMAND])
        except UsageError:
            scan.discard()
            raise
        return scan.finish()

    run_check(_COMMAND, output, check, Target(engines, engine.dry_run))


def _plan(engine: ScanEngineOptions, config: PairConfig) -> PairPlan:
    traits = trait_environment(whole_tiles=engine.whole_tiles, kernel_block=engine.kernel_block)
    config = replace(config, prefill_env=traits, decode_env=traits, one_engine=engine.one_engine)
    config = engine.planted(config)
    if engine.plant:
        fault = engine.plant.partition("@")[0]
        config = _with_selftest_setup(config, fault, may_choose_model="MODEL" not in engine.given)
    plan = plan_pair(config)
    if traits and (plan.device, engine.kernels) != ("cpu", "torch"):
        raise UsageError("--whole-tiles and --kernel-block need --device cpu and --kernels torch.")
    return plan


def _with_selftest_setup(config: PairConfig, fault: str, *, may_choose_model: bool) -> PairConfig:
    """Adds the set-up in which selftest makes a fault show. The user's own settings override it."""
    setup = setup_for(fault)
    if setup is None or not (may_choose_model or config.model == setup.model):
        return config
    variables = (f"{name}={value}" for name, value in setup.decode_env.items())
    stderr.print(f"Set up as in selftest: {' '.join([*variables, setup.model, *setup.vllm_args])}")
    return replace(
        config,
        model=setup.model,
        vllm_args=(*setup.vllm_args, *config.vllm_args),
        prefill_env={**setup.prefill_env, **config.prefill_env},
        decode_env={**setup.decode_env, **config.decode_env},
    )
