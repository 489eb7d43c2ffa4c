"""`hybridkv verify-transfer`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from hybridkv.errors import EngineError, UsageError
from hybridkv.launch import plan_pair
from hybridkv_checks import Workload
from hybridkv_checks.report.files import remove_report
from hybridkv_checks.scenario.prompts import PromptFile
from hybridkv_checks.scenario.workload import DEFAULT_MEMORY_BUDGET
from hybridkv_cli import attaching, options, quantities
from hybridkv_cli.console import print_dry_run, progress_printer
from hybridkv_cli.target import Target
from hybridkv_cli.verdict import finish

_NOT_WITH_WATCH = ("lengths", "prompts", "concurrency", "seed", "save", "router", "http_only")


def _workload_option(metavar: str | None, help: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=help, rich_help_panel="Workload")


def verify_transfer(
    ctx: typer.Context,
    model: options.Model = options.DEFAULT_MODEL,
    lengths: Annotated[
        str | None,
        _workload_option("N,N,...", "Random prompts of so many tokens. Default: every edge."),
    ] = None,
    prompts: Annotated[
        Path | None,
        _workload_option("FILE", "Lines of text, or JSONL with a prompt, messages or token_ids."),
    ] = None,
    concurrency: Annotated[int, _workload_option("N", "Requests in flight at once.")] = 1,
    requests: Annotated[
        int | None, _workload_option("N", "Go round the prompts until each route has had so many.")
    ] = None,
    duration: Annotated[
        str | None, _workload_option("TIME", "Go round the prompts for so long: 90, 20m, 2h.")
    ] = None,
    until_fail: Annotated[
        bool, _workload_option(None, "Go round the prompts until one fails.", "--until-fail")
    ] = False,
    seed: Annotated[int, _workload_option("N", "Chooses the random prompts.")] = 0,
    save: Annotated[
        bool, typer.Option("--save", help="Keep each request's captures, for `hybridkv diff`.")
    ] = False,
    memory_budget: Annotated[
        str | None,
        typer.Option(
            metavar="SIZE",
            help=f"For each engine's captures. Default: {DEFAULT_MEMORY_BUDGET >> 30}GiB, "
            "or 1GiB with --watch.",
        ),
    ] = None,
    prefill: attaching.Prefill = None,
    decode: attaching.Decode = None,
    router: attaching.Router = None,
    api_key: attaching.ApiKey = None,
    ca_file: attaching.CaFile = None,
    token_file: attaching.TokenFile = None,
    http_only: attaching.HttpOnly = False,
    watch: Annotated[
        bool, attaching.option("--watch", None, "Send nothing, and sample their own traffic.")
    ] = False,
    sample: Annotated[
        float | None, attaching.option("--sample", "SHARE", "How much of it. Default: 0.1.")
    ] = None,
    connector: options.Connector = options.DEFAULT_CONNECTOR,
    prefills: options.Prefills = None,
    decodes: options.Decodes = None,
    prefill_tp: options.PrefillTps = "1",
    decode_tp: options.DecodeTps = "1",
    prefill_args: options.PrefillArgs = None,
    decode_args: options.DecodeArgs = None,
    device: options.Device = "auto",
    kernels: options.Kernels = "torch",
    startup_timeout: options.StartupTimeout = options.DEFAULT_STARTUP_TIMEOUT,
    plant: options.Plant = None,
    dry_run: options.DryRun = False,
    against: options.Against = None,
    out: options.Out = None,
    share: options.Share = False,
    as_json: options.Json = False,
) -> None:
    """Move state from prefill to decode, and prove it or name what differs."""
    budget = (
        None if memory_budget is None else quantities.byte_count("--memory-budget", memory_budget)
    )
    if watch and (stray := options.first_given(ctx, _NOT_WITH_WATCH)):
        raise UsageError(f"--watch sends no request and fetches no state, so it takes no {stray}.")
    if sample is not None and not watch:
        raise UsageError("--sample is for --watch.")
    if sample is not None and not 0 < sample <= 1:
        raise UsageError(f"--sample is a share above 0 and up to 1, not {sample:g}.")
    workload = Workload(
        lengths=() if lengths is None else quantities.whole_numbers("--lengths", lengths),
        prompts=() if prompts is None else PromptFile(prompts),
        concurrency=concurrency,
        requests=requests,
        duration=None if duration is None else quantities.seconds("--duration", duration),
        until_fail=until_fail,
        seed=seed,
    )
    if running := attaching.running_engines(ctx):
        target = Target(running)
    else:
        config = options.pair_config(
            ctx,
            model=model,
            connector=connector,
            **options.instances(prefill=(prefills, prefill_tp), decode=(decodes, decode_tp)),
            prefill_args=prefill_args,
            decode_args=decode_args,
            device=device,
            kernels=kernels,
            startup_timeout=startup_timeout,
            probe=True,
            router=False,
        )
        target = Target(plan := plan_pair(options.with_plant(config, plant)))
        workload.check_against(plan)
    baseline = options.load_baseline(against, "verify-transfer", target.environment)
    if dry_run:
        print_dry_run(plan, as_json)
        return

    folder = options.run_folder(out, "verify-transfer")
    captures = folder / "captures" if save else None
    if captures and any(captures.glob("*.safetensors")):
        raise UsageError(f"{captures} holds an earlier run's captures.", "Choose another --out.")
    remove_report(folder, keep=against)
    progress = progress_printer()
    target.announce(folder, progress)

    from hybridkv_checks.live import LiveRun, Sampling  # These import torch.
    from hybridkv_checks.transfer.run import TransferRun

    run: LiveRun | TransferRun
    if running and watch:
        sampling = Sampling(
            share=Sampling.share if sample is None else sample,
            requests=requests,
            duration=workload.duration,
            until_fail=until_fail,
            memory_budget=budget or Sampling.memory_budget,
        )
        run = LiveRun(running, sampling, progress)
    else:
        budget = budget or DEFAULT_MEMORY_BUDGET
        run = TransferRun(target.environment, workload, captures, budget, progress)
    interrupted = False
    try:
        with target.open(folder, progress) as engines:
            if isinstance(run, LiveRun):
                run.watch()
            else:
                run.send_through(engines)
    except (EngineError, KeyboardInterrupt) as error:
        run.cut_short(error)
        interrupted = isinstance(error, KeyboardInterrupt)
    finish(run.report(), folder, as_json, interrupted, baseline, share)
