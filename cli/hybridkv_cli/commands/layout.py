"""`hybridkv layout`."""

import json
from dataclasses import replace
from typing import Annotated

import typer

from hybridkv_checks.layout.run import check_lengths, planned_report, running_report
from hybridkv_checks.layout.setup import Setup, set_up
from hybridkv_checks.report.files import remove_report
from hybridkv_cli import attaching, options, quantities
from hybridkv_cli.console import progress_printer, stdout
from hybridkv_cli.pages import draw_layout
from hybridkv_cli.verdict import finish


def layout(
    ctx: typer.Context,
    model: options.Model = options.DEFAULT_MODEL,
    lengths: Annotated[
        str | None,
        typer.Option(metavar="N,N,...", help="Show the bytes that prompts of so many tokens move."),
    ] = None,
    prefill: attaching.Prefill = None,
    decode: attaching.Decode = None,
    api_key: attaching.ApiKey = None,
    ca_file: attaching.CaFile = None,
    token_file: attaching.TokenFile = None,
    connector: options.Connector = options.DEFAULT_CONNECTOR,
    prefill_tp: options.PrefillTp = 1,
    decode_tp: options.DecodeTp = 1,
    prefill_args: options.PrefillArgs = None,
    decode_args: options.DecodeArgs = None,
    device: options.Device = "auto",
    compute_capability: Annotated[
        str | None,
        typer.Option(
            metavar="X.Y",
            help="Plan for a GPU that need not be here: 8.0 (A100), 9.0 (H100), 10.0 (B200).",
            rich_help_panel="Engines",
        ),
    ] = None,
    startup_timeout: options.StartupTimeout = options.DEFAULT_STARTUP_TIMEOUT,
    dry_run: options.DryRun = False,
    against: options.Against = None,
    out: options.Out = None,
    share: options.Share = False,
    as_json: options.Json = False,
) -> None:
    """Show the cache pages that vLLM plans for a model, with no weights, or a running engine's."""
    tokens = [] if lengths is None else quantities.whole_numbers("--lengths", lengths)
    config = options.pair_config(
        ctx,
        model=model,
        connector=connector,
        prefill_tp=prefill_tp,
        decode_tp=decode_tp,
        prefill_args=prefill_args,
        decode_args=decode_args,
        device=device,
        startup_timeout=startup_timeout,
    )
    running = attaching.running_engines(ctx, "compute_capability")
    source = "running" if running else "planned"
    baseline = options.load_baseline(against, "layout", {"source": source})
    if running:
        report = running_report(running, tokens)
        folder = options.run_folder(out, "layout")
        remove_report(folder, keep=against)
    else:
        setup = set_up(config, compute_capability)
        check_lengths(tokens, setup.pair.max_model_len)
        if dry_run:
            _print_dry_run(setup, as_json)
            return
        folder = options.run_folder(out, "layout")
        remove_report(folder, keep=against)
        progress = progress_printer()
        progress(f"logs are in {folder}")
        report = planned_report(setup, tokens, folder, progress)
    if not as_json:
        draw_layout(report)
    finish(report, folder, as_json, baseline=baseline, share=share)


def _print_dry_run(setup: Setup, as_json: bool) -> None:
    # The variables in the commands are the planner's, which hide every GPU.
    commands = setup.commands
    if as_json:
        engines = [{"role": command.role, "argv": command.argv} for command in commands]
        stdout.print(json.dumps({"schema": 1, "platform": setup.platform, "commands": engines}))
        return
    stdout.print(f"# These engines would be planned for {setup.platform}, and not started.")
    for command in commands:
        print(f"\n# {command.role}\n{replace(command, env={}).shell()}", flush=True)
