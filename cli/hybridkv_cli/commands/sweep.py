"""`hybridkv sweep`."""

import json
import os
import time
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from hybridkv.connector_table import CHOICES
from hybridkv.errors import UsageError
from hybridkv.launch import DEFAULT_CONNECTOR, DEFAULT_MODEL, PairConfig
from hybridkv_checks import Matrix, Report, SweepOptions, load_matrix, load_suite
from hybridkv_checks.sweep.matrix import named_rows
from hybridkv_checks.sweep.options import DEFAULT_MARGIN, DEFAULT_STATE_SAMPLES
from hybridkv_cli.check import Run, run_check
from hybridkv_cli.console import stdout
from hybridkv_cli.dry_run import commands_of, print_dry_run
from hybridkv_cli.options import (
    AttachOptions,
    EngineOptions,
    KnownBugOptions,
    OutputOptions,
    Without,
    engine_option,
    option,
    quantities,
    switch,
)
from hybridkv_cli.target import running_engines

if TYPE_CHECKING:
    from hybridkv_checks.sweep.plan import SweepPlan

_COMMAND = "sweep"
_SUITE_VARIABLE = "HYBRID_SSM"

_row_option, _row_switch = partial(option, panel="Rows"), partial(switch, panel="Rows")
_QUESTIONS, _GATE, _LONG_RUNS = "Questions", "What passes", "Long runs"


@dataclass(frozen=True, kw_only=True)
class RowOptions(EngineOptions):
    """Chooses the rows. Each has its own model and connector, unless these name one for all."""

    model: Annotated[
        str | None,
        _row_option("--model", "NAME", "Run one row of this model, or a suite's rows on it."),
    ] = None  # type: ignore[assignment]
    connector: Annotated[
        str | None, engine_option("--connector", "NAME", f"For every row: {CHOICES}.")
    ] = None  # type: ignore[assignment]
    hybrid_ssm: Annotated[
        bool,
        _row_switch(
            "--hybrid-ssm",
            "The suite of Granite, Qwen3.5 and Nemotron. HYBRID_SSM=1 does the same.",
        ),
    ] = False
    sliding_window: Annotated[bool, _row_switch("--sliding-window", "The suite of Gemma 3.")] = (
        False
    )
    tp: Annotated[
        bool, _row_switch("--tp", "The default suite: Qwen3 at unequal TP and block sizes.")
    ] = False
    matrix: Annotated[Path | None, _row_option("--matrix", "FILE", "Your own rows, in TOML.")] = (
        None
    )
    only: Annotated[
        list[str] | None,
        _row_option("--only", "TEXT,...", "Keep the rows with this in their name or model."),
    ] = None

    def suites(self) -> list[str]:
        switches = {
            "hybrid-ssm": self.hybrid_ssm,
            "sliding-window": self.sliding_window,
            "tp": self.tp,
        }
        return [name for name, is_on in switches.items() if is_on]


def sweep(
    *,
    rows: Annotated[RowOptions, Without("kernels")],
    task: Annotated[
        str | None,
        option("--task", "NAME", "A generative lm-eval task. Default: gsm8k.", _QUESTIONS),
    ] = None,
    data: Annotated[
        Path | None,
        option(
            "--data",
            "DIR",
            "A folder with test.jsonl and train.jsonl. Default: download them.",
            _QUESTIONS,
        ),
    ] = None,
    limit: Annotated[
        int | None,
        option("--limit", "N", "Ask the first N. Default: all, or 16 for toys.", _QUESTIONS),
    ] = None,
    shots: Annotated[
        int | None,
        option("--shots", "N", "Examples before each question. Default: the task's.", _QUESTIONS),
    ] = None,
    fixed_shots: Annotated[
        bool,
        switch(
            "--fixed-shots", "Use the same examples for all, so they can be cached.", _QUESTIONS
        ),
    ] = False,
    max_tokens: Annotated[
        int | None,
        option(
            "--max-tokens",
            "N",
            "The longest answer. Default: the task's, or 64 for toys.",
            _QUESTIONS,
        ),
    ] = None,
    concurrency: Annotated[
        int | None,
        option(
            "--concurrency", "N", "Requests in flight. Default: 100, or 8 on the CPU.", _QUESTIONS
        ),
    ] = None,
    state_samples: Annotated[
        int, option("--state-samples", "N", "Requests of each row to compare byte for byte.", _GATE)
    ] = DEFAULT_STATE_SAMPLES,
    margin: Annotated[
        float,
        option(
            "--margin", "SHARE", "Accuracy is confirmed once a drop this large is ruled out.", _GATE
        ),
    ] = DEFAULT_MARGIN,
    require_accuracy: Annotated[
        bool, switch("--require-accuracy", "Exit 3 unless accuracy is confirmed.", _GATE)
    ] = False,
    allow_skips: Annotated[
        bool, switch("--allow-skips", "Pass even if some rows do not fit this machine.", _GATE)
    ] = False,
    keep_going: Annotated[
        bool, switch("--keep-going", "Finish a row even after it has failed.", _LONG_RUNS)
    ] = False,
    budget: Annotated[
        str | None,
        option("--budget", "TIME", "End with a report within this time: 20m, 2h.", _LONG_RUNS),
    ] = None,
    resume: Annotated[bool, switch("--resume", "Continue the sweep in --out.", _LONG_RUNS)] = False,
    fresh_baselines: Annotated[
        bool,
        switch(
            "--fresh-baselines", "Reuse no plain engine's answers from earlier sweeps.", _LONG_RUNS
        ),
    ] = False,
    known_bugs: KnownBugOptions,
    running: AttachOptions,
    output: OutputOptions,
) -> None:
    """Check transfer, state and gsm8k accuracy over many set-ups, to gate CI.

    A row is one set-up of a prefill and a decode engine. Its answers are compared
    with those of a plain engine. A suite is a list of rows that comes with hybridkv.
    """
    from hybridkv_checks.sweep.plan import plan_sweep  # It would slow down --help.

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
        device=rows.device,
        plant=rows.plant,
        allow=known_bugs.allowed(),
    )
    if resume and output.out is None:
        raise UsageError("--resume needs --out, the folder of the sweep to go on with.")
    model = DEFAULT_MODEL if rows.model is None else rows.model
    given = rows.config(model=model, connector=DEFAULT_CONNECTOR)
    plan = plan_sweep(running_engines(running, rows) or _matrix(rows, given), settings)
    if rows.dry_run:
        _print_plan(plan, output.as_json)
        return

    output.baseline(_COMMAND, {})  # A bad file is refused before the slow import.
    from hybridkv_checks.sweep.run import Sweep, sweep_environment  # It imports scipy.

    def check(run: Run) -> Report:
        runner = Sweep(plan, run.progress, started)
        report = runner.run(run.folder)
        run.interrupted = runner.interrupted
        return report

    run_check(_COMMAND, output, check, environment=sweep_environment(plan))


def _matrix(options: RowOptions, given: PairConfig) -> Matrix:
    matrix = _choose_rows(options.suites(), options.matrix, options.model, given)
    if options.only:
        matrix = matrix.only([pattern for text in options.only for pattern in text.split(",")])
    return _with_options(matrix, given, options.connector)


def _choose_rows(
    suites: list[str], file: Path | None, model: str | None, given: PairConfig
) -> Matrix:
    if suites and file:
        raise UsageError(f"--matrix and --{suites[0]} each choose the rows.", "Give only one.")
    if not suites and not file:
        # As in vLLM's own script, any value selects the suite, except one that means "no".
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


def _print_plan(plan: "SweepPlan", as_json: bool) -> None:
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
                    "allowed": list(row.row.allow),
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
        if row.row.allow:
            notes.append(f"Allowed known bugs: {', '.join(row.row.allow)}")
        if reason:
            notes.append(f"It cannot run. {reason}")
        stdout.print("".join(f"\n# {line}" for note in notes for line in note.splitlines()))
        for engines in filter(None, arms.values()):
            print_dry_run(engines)
    if as_json:
        stdout.print(json.dumps({"schema": 1, "task": plan.task, "rows": rows}))
