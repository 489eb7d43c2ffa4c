"""`hybridkv replay`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from hybridkv_checks import Report
from hybridkv_checks.hunt.case import load_case
from hybridkv_cli.check import Run, run_check
from hybridkv_cli.options import OutputOptions, Without, option, switch
from hybridkv_cli.options.engine import FlagOptions
from hybridkv_cli.options.known_bugs import KnownBugOptions


@dataclass(frozen=True, kw_only=True)
class ReplayOptions(FlagOptions):
    trust: Annotated[
        list[str] | None,
        option("--trust", "NAME", "Let the case use this model, connector or flag. Repeatable."),
    ] = None
    bisect: Annotated[
        bool, switch("--bisect", "Exit with 125 if it cannot check, so that git bisect skips.")
    ] = False


def replay(
    path: Annotated[Path, typer.Argument(metavar="CASE.json", help="A case that hunt wrote.")],
    options: ReplayOptions,
    known_bugs: KnownBugOptions,
    output: Annotated[OutputOptions, Without("against", "share")],
) -> None:
    """Run a case again. It fails while the bug is there, and passes once that is gone."""
    case, allowed = load_case(path, options.trust or ()), known_bugs.allowed()
    config = case.setup.config(options.device, options.vllm_args)

    def check(run: Run) -> Report:
        from hybridkv_checks.hunt.replay import replay_case  # It imports torch.

        return replay_case(case, config, run.folder, run.progress, allowed)

    run_check("replay", output, check)
