"""`hybridkv hunt`."""

import re
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from hybridkv.errors import EngineError, UsageError
from hybridkv.launch import PairConfig, plan_pair
from hybridkv_checks import Finding, Report
from hybridkv_checks.report.records import gap_for
from hybridkv_cli.check import Run, run_check
from hybridkv_cli.options import OutputOptions, Without, option, quantities, switch
from hybridkv_cli.options.engine import FlagOptions
from hybridkv_cli.options.known_bugs import KnownBugOptions

_COMMAND = "hunt"
_MOST_SHARDS = 10_000


@dataclass(frozen=True, kw_only=True)
class HuntOptions(FlagOptions):
    models: Annotated[
        list[str] | None,
        typer.Argument(metavar="[MODEL...]", help="The models to try. Default: nine toys."),
    ] = None
    connector: Annotated[
        list[str] | None,
        option(
            "--connector",
            "NAME",
            "Try only this one. none or an offloader means one engine alone. Repeatable.",
        ),
    ] = None
    budget: Annotated[str, option("--budget", "TIME", "End with a report within this time.")] = (
        "10m"
    )
    seed: Annotated[int, option("--seed", "N", "Another seed searches elsewhere.")] = 0
    shard: Annotated[str, option("--shard", "K/N", "Be the Kth of N hunts that share nothing.")] = (
        "1/1"
    )
    until_fail: Annotated[bool, switch("--until-fail", "End with the first case.")] = False
    no_known_bugs: Annotated[
        bool, switch("--no-known-bugs", "Treat vLLM's known bugs like new ones.")
    ] = False
    base: Annotated[
        str | None,
        option("--base", "PYTHON", "What also fails in this environment is only a warning."),
    ] = None
    merge: Annotated[
        bool, switch("--merge", "Take shards' folders in place of models, and join their reports.")
    ] = False


def hunt(
    options: HuntOptions,
    known_bugs: KnownBugOptions,
    output: Annotated[OutputOptions, Without("against", "share")],
) -> None:
    """Search set-ups and scenarios for faults, and shrink each to a case that replays.

    With no options, it hunts on toy models for ten minutes, and needs no GPU.
    Flags after -- pin a setting. To resume a hunt, give the same options and --out.
    """
    began = time.monotonic()
    if options.merge:
        _merge(options, known_bugs, output)
        return
    if (budget := quantities.seconds("--budget", options.budget)) <= 0:
        raise UsageError("--budget must be more than 0.")
    shard, shards = _shard(options.shard)
    allowed = known_bugs.allowed()
    plan = plan_pair(PairConfig(device=options.device, router=False))

    # These import torch.
    from hybridkv_checks.hunt.journal import Terms
    from hybridkv_checks.hunt.search import Hunt, space_of

    terms = Terms(
        models=tuple(dict.fromkeys(options.models or ())),
        connectors=tuple(dict.fromkeys(options.connector or ())),
        pinned=options.vllm_args,
        allow=allowed,
        seed=options.seed,
        shards=shards,
        base=options.base and _checked_base(options.base),
        known_bugs=not options.no_known_bugs,
        device=plan.device,
        vllm=plan.vllm_version,
    )
    space_of(terms).check(plan.device)
    gaps: list[Finding] = []

    def cut_short(error: EngineError | KeyboardInterrupt) -> None:
        gaps.append(gap_for(error))

    def check(run: Run) -> Report:
        search = Hunt(terms, shard, run.folder, run.progress, until_fail=options.until_fail)
        run.progress(f"logs and cases are in {run.folder}")
        with run.ending_early(cut_short):
            search.run(budget, began)
        return search.journal.report(gaps)

    run_check(_COMMAND, output, check)


def _merge(options: HuntOptions, known_bugs: KnownBugOptions, output: OutputOptions) -> None:
    stray = [*options.given_except("MODELS", "--merge"), *known_bugs.given, *options.vllm_args]
    if stray:
        raise UsageError(f"--merge runs nothing, so it takes no {stray[0]}.")
    if not options.models:
        raise UsageError("--merge needs the folders that the shards wrote.")
    from hybridkv_checks.hunt.journal import merge  # It imports torch.

    folders = [Path(name) for name in options.models]
    run_check(_COMMAND, output, lambda run: merge(folders, run.folder))


def _shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([0-9]{1,5})/([0-9]{1,5})", text.strip())
    if not match or not 1 <= int(match[1]) <= int(match[2]) <= _MOST_SHARDS:
        raise UsageError(f"--shard must be K/N with K from 1 to N, such as 2/8, not {text!r}.")
    return int(match[1]), int(match[2])


def _checked_base(python: str) -> str:
    from hybridkv_checks.hunt.settling import run_in

    try:
        has_replay = run_in(python, ["replay", "--help"], timeout=120) == 0
    except (OSError, subprocess.TimeoutExpired) as error:
        raise UsageError(f"Cannot run --base {python}: {error}.") from None
    if not has_replay:
        raise UsageError(
            f"--base {python} has no `hybridkv replay`.", "Install hybridkv there too."
        )
    return python
