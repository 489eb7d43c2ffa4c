"""`hybridkv scan-tables`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from hybridkv.compat.inspection import require
from hybridkv.errors import EngineError, UsageError
from hybridkv.host.traits import trait_environment
from hybridkv.launch import PairConfig, plan_pair
from hybridkv_checks import DEFAULT_SCAN_REQUESTS, scan_trace
from hybridkv_checks.report.files import remove_report
from hybridkv_checks.selftest.table_cases import setup_for
from hybridkv_checks.tables.options import ScanOptions
from hybridkv_cli import attaching, options
from hybridkv_cli.console import print_dry_run, progress_printer, stderr
from hybridkv_cli.target import Target
from hybridkv_cli.verdict import finish

_COMMAND = "scan-tables"
_TRACE_FILE = "tables.trace"
_NEED_A_LAUNCH = ("one_engine", "whole_tiles", "kernel_block", "poison", "pool_blocks")
_WITH_A_TRACE = ("trace", "against", "out", "share", "as_json")


def _option(panel: str, metavar: str | None, help: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=help, rich_help_panel=panel)


def scan_tables(
    ctx: typer.Context,
    model: options.Model = options.DEFAULT_MODEL,
    requests: Annotated[
        int, _option("Workload", "N", "About so many requests.")
    ] = DEFAULT_SCAN_REQUESTS,
    seed: Annotated[int, _option("Workload", "N", "Chooses the random prompts.")] = 0,
    pool_blocks: Annotated[
        int | None, _option("Workload", "N", "Blocks in play. Default: a few requests' worth.")
    ] = None,
    poison: Annotated[
        bool, _option("Workload", None, "Fill freed blocks with NaN.", "--poison")
    ] = False,
    save: Annotated[
        bool, typer.Option("--save", help=f"Keep the trace, as {_TRACE_FILE} beside the report.")
    ] = False,
    trace: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Judge a saved trace, with no engine.")
    ] = None,
    prefill: attaching.Prefill = None,
    decode: attaching.Decode = None,
    api_key: attaching.ApiKey = None,
    ca_file: attaching.CaFile = None,
    token_file: attaching.TokenFile = None,
    one_engine: Annotated[
        bool, _option("Engines", None, "Start decode alone, with no connector.", "--one-engine")
    ] = False,
    connector: options.Connector = options.DEFAULT_CONNECTOR,
    prefill_tp: options.PrefillTp = 1,
    decode_tp: options.DecodeTp = 1,
    prefill_args: options.PrefillArgs = None,
    decode_args: options.DecodeArgs = None,
    device: options.Device = "auto",
    kernels: options.Kernels = "torch",
    whole_tiles: Annotated[
        bool,
        _option(
            "Engines",
            None,
            "On the CPU: a model of GPU kernels that load whole 128-key tiles.",
            "--whole-tiles",
        ),
    ] = False,
    kernel_block: Annotated[
        int | None, _option("Engines", "N", "On the CPU: split blocks into kernel blocks of N.")
    ] = None,
    plant: options.Plant = None,
    startup_timeout: options.StartupTimeout = options.DEFAULT_STARTUP_TIMEOUT,
    dry_run: options.DryRun = False,
    against: options.Against = None,
    out: options.Out = None,
    share: options.Share = False,
    as_json: options.Json = False,
) -> None:
    """Drive a small pool, and judge the block tables that the kernels read at every step."""
    config = options.pair_config(
        ctx,
        model=model,
        connector=connector,
        prefill_tp=prefill_tp,
        decode_tp=decode_tp,
        prefill_args=prefill_args,
        decode_args=decode_args,
        device=device,
        kernels=kernels,
        startup_timeout=startup_timeout,
        probe=True,
        router=False,
    )
    if trace is not None:
        if config.vllm_args or any(
            options.is_given(ctx, n) for n in ctx.params if n not in _WITH_A_TRACE
        ):
            raise UsageError(
                "--trace starts no engine, so it takes only --against, --out, --share and --json."
            )
        baseline = options.load_baseline(against, _COMMAND, {})
        if out is not None and out.is_dir():
            remove_report(out, keep=against)
        report = scan_trace(trace)
        finish(report, options.run_folder(out, _COMMAND), as_json, baseline=baseline, share=share)

    if one_engine and options.is_given(ctx, "connector"):
        raise UsageError("--one-engine has no connector, so it takes no --connector.")
    scan_options = ScanOptions(requests, seed, poison, pool_blocks)
    if running := attaching.running_engines(ctx, *_NEED_A_LAUNCH):
        target = Target(running)
    else:
        traits = trait_environment(whole_tiles=whole_tiles, kernel_block=kernel_block)
        config = replace(config, prefill_env=traits, decode_env=traits, one_engine=one_engine)
        config = options.with_plant(config, plant)
        if plant:
            may_choose = not options.is_given(ctx, "model")
            config = _so_that_it_bites(config, plant.partition("@")[0], may_choose_model=may_choose)
        target = Target(plan := plan_pair(config))
        if traits and (plan.device, kernels) != ("cpu", "torch"):
            raise UsageError(
                "--whole-tiles and --kernel-block need --device cpu and --kernels torch."
            )
    baseline = options.load_baseline(against, _COMMAND, target.environment)
    if dry_run:
        print_dry_run(plan, as_json)
        return

    folder = options.run_folder(out, _COMMAND)
    remove_report(folder, keep=against)
    progress = progress_printer()

    from hybridkv_checks.tables.run import Scan  # Imports torch.

    scan = Scan(target.engines, scan_options, folder / _TRACE_FILE if save else None, progress)
    target.announce(folder, progress)
    try:
        if not running:
            require("scan-tables")
        with target.open(folder, progress) as pair:
            scan.drive(pair)
    except (EngineError, KeyboardInterrupt) as error:
        scan.cut_short(error)
        finish(
            scan.finish(),
            folder,
            as_json,
            isinstance(error, KeyboardInterrupt),
            baseline,
            share=share,
        )
    except UsageError:
        scan.discard()
        raise
    finish(scan.finish(), folder, as_json, baseline=baseline, share=share)


def _so_that_it_bites(config: PairConfig, fault: str, *, may_choose_model: bool) -> PairConfig:
    """On the toy that selftest uses for a fault, selftest's set-up goes beneath the user's."""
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
