"""`hybridkv layout`."""

import json
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated

from hybridkv_checks import Report
from hybridkv_cli.check import Run, run_check
from hybridkv_cli.console import stdout
from hybridkv_cli.options import (
    AttachOptions,
    EngineOptions,
    KnownBugOptions,
    OutputOptions,
    Without,
    engine_option,
    option,
    quantities,
)
from hybridkv_cli.pages import draw_layout
from hybridkv_cli.target import running_engines

if TYPE_CHECKING:
    from hybridkv_checks.layout.setup import Setup

_COMMAND = "layout"


@dataclass(frozen=True, kw_only=True)
class LayoutEngineOptions(EngineOptions):
    compute_capability: Annotated[
        str | None,
        engine_option(
            "--compute-capability",
            "X.Y",
            "Plan for a GPU that need not be here: 8.0 (A100), 9.0 (H100), 10.0 (B200).",
        ),
    ] = None


def layout(
    *,
    lengths: Annotated[
        str | None,
        option("--lengths", "N,N,...", "Show the bytes that prompts of these lengths move."),
    ] = None,
    known_bugs: KnownBugOptions,
    engine: Annotated[LayoutEngineOptions, Without("kernels", "plant")],
    running: Annotated[AttachOptions, Without("router", "http_only")],
    output: OutputOptions,
) -> None:
    """Draw a model's cache pages, and check that the connector can move them.

    It asks vLLM for its plan and loads no weights, or it reads running engines.
    """
    # These imports would slow down --help and completion.
    from hybridkv_checks.layout.run import check_lengths, planned_report, running_report
    from hybridkv_checks.layout.setup import set_up

    tokens = [] if lengths is None else quantities.whole_numbers("--lengths", lengths)
    config, allowed = engine.config(), known_bugs.allowed()
    attached = running_engines(running, engine)
    environment = {"source": "running" if attached else "planned"}
    if not attached:
        output.baseline(_COMMAND, environment)  # A bad file is refused before the model is read.
        setup = set_up(config, engine.compute_capability)
        check_lengths(tokens, setup.pair.max_model_len)
        if engine.dry_run:
            _print_dry_run(setup, output.as_json)
            return

    def check(run: Run) -> Report:
        if attached:
            return running_report(attached, tokens, allowed)
        run.progress(f"logs are in {run.folder}")
        return planned_report(setup, tokens, run.folder, run.progress, allowed)

    run_check(_COMMAND, output, check, environment=environment, drawing=draw_layout)


def _print_dry_run(setup: "Setup", as_json: bool) -> None:
    # The commands' variables are left out, since they are the planner's and hide every GPU.
    commands = setup.commands
    if as_json:
        engines = [{"role": command.role, "argv": command.argv} for command in commands]
        stdout.print(json.dumps({"schema": 1, "platform": setup.platform, "commands": engines}))
        return
    stdout.print(f"# These engines would be planned for {setup.platform}, and not started.")
    for command in commands:
        print(f"\n# {command.role}\n{replace(command, env={}).shell()}", flush=True)
