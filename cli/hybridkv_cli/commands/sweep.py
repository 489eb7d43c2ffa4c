"""`hybridkv sweep`."""

import json
import os
import time
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from hybridkv.connector_table import CHOICES
from hybridkv.errors import UsageError
from hybridkv.launch import PairConfig
from hybridkv_checks import Matrix, SweepOptions, load_matrix, load_suite
from hybridkv_checks.report.files import remove_report
from hybridkv_checks.sweep.matrix import named_rows
from hybridkv_checks.sweep.options import DEFAULT_MARGIN, DEFAULT_STATE_SAMPLES
from hybridkv_checks.sweep.plan import SweepPlan, plan_sweep
from hybridkv_cli import attaching, options, quantities
from hybridkv_cli.console import commands_of, print_dry_run, progress_printer, stdout
from hybridkv_cli.verdict import finish

_SUITE_VARIABLE = "HYBRID_SSM"
_CHOOSE_ROWS = ("hybrid_ssm", "sliding_window", "tp", "matrix", "only")


def _option(panel: str, metavar: str | None, help: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=help, rich_help_panel=panel)


def _switch(panel: str, name: str, help: str) -> Any:
    return _option(panel, None, help, name)


class SweepCommand(options.EngineCommand):
    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return super().collect_usage_pieces(ctx)[1:]


def sweep(
    ctx: typer.Context,
    hybrid_ssm: Annotated[
        bool, _switch("Rows", "--hybrid-ssm", "Granite, Qwen3.5 and Nemotron. Also HYBRID_SSM=1.")
    ] = False,
    sliding_window: Annotated[bool, _switch("Rows", "--sliding-window", "Gemma 3.")] = False,
    tp: Annotated[
        bool, _switch("Rows", "--tp", "Qwen3 at unequal TP and block size. The default.")
    ] = False,
    matrix: Annotated[Path | None, _option("Rows", "FILE", "Your own rows, in TOML.")] = None,
    model: Annotated[
        str | None,
        _option("Rows", "NAME", "One row of this model, or a suite's rows on it.", "--model"),
    ] = None,
    only: Annotated[
        list[str] | None, _option("Rows", "TEXT,...", "The rows with this in their name or model.")
    ] = None,
    task: Annotated[
        str | None, _option("Questions", "NAME", "A generative lm-eval task. Default: gsm8k.")
    ] = None,
    data: Annotated[
        Path | None, _option("Questions", "DIR", "test.jsonl and train.jsonl. Default: the hub.")
    ] = None,
    limit: Annotated[
        int | None, _option("Questions", "N", "The first so many. Default: all, or 16 for toys.")
    ] = None,
    shots: Annotated[int | None, _option("Questions", "N", "Default: the task's own.")] = None,
    fixed_shots: Annotated[
        bool, _switch("Questions", "--fixed-shots", "The same shots for all, which can be cached.")
    ] = False,
    max_tokens: Annotated[
        int | None, _option("Questions", "N", "For each answer. Default: the task's; 64 for toys.")
    ] = None,
    concurrency: Annotated[
        int | None, _option("Questions", "N", "Requests in flight. Default: 100, or 8 on the CPU.")
    ] = None,
    state_samples: Annotated[
        int, _option("Gate", "N", "How many requests of a row are compared byte for byte.")
    ] = DEFAULT_STATE_SAMPLES,
    margin: Annotated[
        float, _option("Gate", "SHARE", "The drop that confirmed accuracy rules out.")
    ] = DEFAULT_MARGIN,
    require_accuracy: Annotated[
        bool, _switch("Gate", "--require-accuracy", "Exit 3 if accuracy is unconfirmed.")
    ] = False,
    allow_skips: Annotated[
        bool, _switch("Gate", "--allow-skips", "Pass without rows that the machine cannot hold.")
    ] = False,
    keep_going: Annotated[
        bool, _switch("Gate", "--keep-going", "Ask every question of a row that has failed.")
    ] = False,
    budget: Annotated[
        str | None, _option("Long runs", "TIME", "End with a report within this time: 20m, 2h.")
    ] = None,
    resume: Annotated[
        bool, _switch("Long runs", "--resume", "Go on with the sweep in --out.")
    ] = False,
    fresh_baselines: Annotated[
        bool, _switch("Long runs", "--fresh-baselines", "Use no baseline of an earlier sweep.")
    ] = False,
    prefill: attaching.Prefill = None,
    decode: attaching.Decode = None,
    router: attaching.Router = None,
    api_key: attaching.ApiKey = None,
    ca_file: attaching.CaFile = None,
    token_file: attaching.TokenFile = None,
    http_only: attaching.HttpOnly = False,
    connector: Annotated[
        str | None, _option("Engines", "NAME", f"For every row: {CHOICES}.")
    ] = None,
    prefill_tp: options.PrefillTp = 1,
    decode_tp: options.DecodeTp = 1,
    prefill_args: options.PrefillArgs = None,
    decode_args: options.DecodeArgs = None,
    device: options.Device = "auto",
    startup_timeout: options.StartupTimeout = options.DEFAULT_STARTUP_TIMEOUT,
    plant: options.Plant = None,
    dry_run: options.DryRun = False,
    out: options.Out = None,
    against: options.Against = None,
    share: options.Share = False,
    as_json: options.Json = False,
) -> None:
    """Run gsm8k through pairs and plain engines, and gate on transfer, state and accuracy."""
    started = time.monotonic()
    settings = SweepOptions(
        task=task,
        data=data,
        limit=limit,
        shots=shots,
        fixed_shots=fixed_shots,
        max_tokens=max_tokens,
        concurrency=concurrency,
        state_samples=state_samples,
        margin=margin,
        require_accuracy=require_accuracy,
        allow_skips=allow_skips,
        keep_going=keep_going,
        budget=None if budget is None else quantities.seconds("--budget", budget),
        resume=resume,
        fresh_baselines=fresh_baselines,
        device=device,
        plant=plant,
    )
    if resume and out is None:
        raise UsageError("--resume needs --out, the folder of the sweep to go on with.")
    given = options.pair_config(
        ctx,
        model=options.DEFAULT_MODEL if model is None else model,
        prefill_tp=prefill_tp,
        decode_tp=decode_tp,
        prefill_args=prefill_args,
        decode_args=decode_args,
        startup_timeout=startup_timeout,
    )
    suites = {"hybrid-ssm": hybrid_ssm, "sliding-window": sliding_window, "tp": tp}
    if running := attaching.running_engines(ctx, *_CHOOSE_ROWS):
        plan = plan_sweep(running, settings)
    else:
        rows = _choose_rows([name for name in suites if suites[name]], matrix, model, given)
        if only:
            rows = rows.only([pattern for text in only for pattern in text.split(",")])
        plan = plan_sweep(_with_options(rows, given, connector), settings)
    if dry_run:
        _print_plan(plan, as_json)
        return

    options.load_baseline(against, "sweep", {})  # Refuses a bad file before the slow import.
    from hybridkv_checks.sweep.run import Sweep, sweep_environment  # Imports scipy.

    baseline = options.load_baseline(against, "sweep", sweep_environment(plan))
    run = Sweep(plan, progress_printer(), started)
    folder = options.run_folder(out, "sweep")
    report = run.run(folder, lambda: remove_report(folder, keep=against))
    finish(report, folder, as_json, interrupted=run.interrupted, baseline=baseline, share=share)


def _choose_rows(
    suites: list[str], file: Path | None, model: str | None, given: PairConfig
) -> Matrix:
    if suites and file:
        raise UsageError(f"--matrix and --{suites[0]} each choose the rows.", "Give only one.")
    if not suites and not file:
        # As in vLLM's own script, any value selects it. A plain "no" is spared.
        if os.environ.get(_SUITE_VARIABLE, "").lower() not in ("", "0", "false", "no", "off"):
            suites = ["hybrid-ssm"]
        elif model is not None:
            shape = PairConfig(model=model, prefill_tp=given.prefill_tp, decode_tp=given.decode_tp)
            return Matrix(name=model, rows=named_rows([shape]))
    if (given.prefill_tp, given.decode_tp) != (1, 1):
        raise UsageError(
            "Each row of a suite or matrix has its own TP.",
            "Choose rows with --only, or give --prefill-tp and --decode-tp with --model alone.",
        )
    if file:
        rows = load_matrix(file)
    else:
        chosen = [load_suite(name) for name in suites or ["tp"]]
        name = ", ".join(suite.name for suite in chosen)
        rows = replace(chosen[0], name=name, rows=[row for suite in chosen for row in suite.rows])
    return rows if model is None else rows.on_model(model)


def _with_options(matrix: Matrix, given: PairConfig, connector: str | None) -> Matrix:
    def changed(config: PairConfig) -> PairConfig:
        return replace(
            config,
            connector=config.connector if connector is None else connector,
            startup_timeout=given.startup_timeout,
            vllm_args=(*config.vllm_args, *given.vllm_args),
            prefill_args=(*config.prefill_args, *given.prefill_args),
            decode_args=(*config.decode_args, *given.decode_args),
        )

    return replace(matrix, rows=[replace(row, config=changed(row.config)) for row in matrix.rows])


def _print_plan(plan: SweepPlan, as_json: bool) -> None:
    rows = []
    for row in plan.rows:
        reason = row.error.message if row.error else row.skipped
        arms = {"pair": row.pair, "baseline": row.baseline}
        if as_json:
            rows.append(
                {
                    "name": row.row.name,
                    "model": row.row.config.model,
                    "stands_in_for": row.stands_in_for,
                    "expected": row.row.expected,
                    "cannot_run": reason,
                    "cautions": row.pair.cautions if row.pair else [],
                    **{
                        arm: commands_of(engines) if engines else []
                        for arm, engines in arms.items()
                    },
                }
            )
            continue
        notes = [f"Row {row.row.name}"]
        if row.stands_in_for:
            notes.append(f"There is no GPU, so a toy stands in for {row.stands_in_for}.")
        if row.row.expected is not None:
            notes.append(f"Expected score: {row.row.expected:g} ± {row.row.band:g}")
        if reason:
            notes.append(f"It cannot run. {reason}")
        stdout.print("".join(f"\n# {line}" for note in notes for line in note.splitlines()))
        for engines in filter(None, arms.values()):
            print_dry_run(engines)
    if as_json:
        stdout.print(json.dumps({"schema": 1, "task": plan.task, "rows": rows}))
