"""`hybridkv soak`."""

from typing import Annotated, Any

import typer

from hybridkv_checks.report.files import remove_report
from hybridkv_checks.soak import options as defaults
from hybridkv_checks.soak.options import SoakOptions, plan_soak
from hybridkv_cli import options, quantities
from hybridkv_cli.console import describe_plan, print_dry_run, progress_printer
from hybridkv_cli.verdict import finish


def _load_option(metavar: str, help: str) -> Any:
    return typer.Option(metavar=metavar, help=help, rich_help_panel="Load")


def soak(
    ctx: typer.Context,
    model: options.Model = options.DEFAULT_MODEL,
    requests: Annotated[
        int, _load_option("N", "So many between the faults, and more during them.")
    ] = defaults.DEFAULT_REQUESTS,
    concurrency: Annotated[
        int, _load_option("N", "Requests in flight at once.")
    ] = defaults.DEFAULT_CONCURRENCY,
    pool_blocks: Annotated[
        int, _load_option("N", "The blocks in decode's pool. Prefill has thrice as many.")
    ] = defaults.DEFAULT_POOL_BLOCKS,
    patience: Annotated[
        str, _load_option("TIME", "How long an answer, a recovery or a block's return may take.")
    ] = f"{defaults.DEFAULT_PATIENCE:g}",
    seed: Annotated[int, _load_option("N", "Chooses the prompts and their order.")] = 0,
    connector: options.Connector = options.DEFAULT_CONNECTOR,
    prefill_tp: options.PrefillTp = 1,
    decode_tp: options.DecodeTp = 1,
    prefill_args: options.PrefillArgs = None,
    decode_args: options.DecodeArgs = None,
    device: options.Device = "auto",
    kernels: options.Kernels = "torch",
    startup_timeout: options.StartupTimeout = options.DEFAULT_STARTUP_TIMEOUT,
    plant: options.Plant = None,
    dry_run: options.DryRun = False,
    out: options.Out = None,
    share: options.Share = False,
    as_json: options.Json = False,
) -> None:
    """Load a pair for long, cut its link and kill prefill, and show that nothing is lost."""
    wanted = SoakOptions(
        requests=requests,
        concurrency=concurrency,
        pool_blocks=pool_blocks,
        patience=quantities.seconds("--patience", patience),
        seed=seed,
    )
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
    )
    plan = plan_soak(options.with_plant(config, plant), wanted)
    if dry_run:
        print_dry_run(plan, as_json)
        return

    folder = options.run_folder(out, "soak")
    remove_report(folder)
    progress = progress_printer()
    progress(describe_plan(plan))
    progress(f"logs are in {folder}")

    from hybridkv_checks.soak.run import run_soak  # Imports torch.

    report = run_soak(plan, wanted, folder, progress)
    interrupted = any(finding.code == "interrupted" for finding in report.findings)
    finish(report, folder, as_json, interrupted, share=share)
