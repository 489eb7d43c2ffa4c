"""The engines that a command checks: a pair that it is to start, or some that run already."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hybridkv.errors import UsageError
from hybridkv.launch import Attached, Deployment, PairPlan, attach, launch_pair
from hybridkv_checks.report.records import attached_environment, pair_environment
from hybridkv_cli.console import describe_attached, describe_plan
from hybridkv_cli.options import AttachOptions, EngineOptions


@dataclass(frozen=True)
class Target:
    engines: PairPlan | Attached
    dry_run: bool = False
    """The plan is to be printed, and not started."""

    def environment(self) -> dict[str, Any]:
        if isinstance(self.engines, Attached):
            return attached_environment(self.engines)
        return pair_environment(self.engines)

    def announce(self, folder: Path, progress: Callable[[str], None]) -> None:
        if isinstance(self.engines, Attached):
            progress(describe_attached(self.engines))
        else:
            progress(describe_plan(self.engines))
            progress(f"logs are in {folder}")

    def open(
        self, folder: Path, progress: Callable[[str], None]
    ) -> AbstractContextManager[Deployment]:
        if isinstance(self.engines, Attached):
            return nullcontext(self.engines)
        return launch_pair(self.engines, folder, progress)


def running_engines(running: AttachOptions, engine: EngineOptions) -> Attached | None:
    """Attaches to the engines that the options name, or returns None if they name none.

    It refuses the options of the group that does not apply, so that none is silently ignored.
    """
    if not (running.prefill or running.decode):
        if running.given:
            raise UsageError(
                f"{running.given[0]} is for running engines.", "Give --prefill URL --decode URL."
            )
        return None
    stray = engine.given_except("MODEL", "--model", "--connector")
    if engine.vllm_args:
        stray.append("What follows --")
    if stray:
        raise UsageError(
            f"{stray[0]} is for engines that hybridkv starts, and these run already.",
            "To add the probe to an engine, see `hybridkv serve --probe --dry-run`.",
        )
    names_model = "MODEL" in engine.given or "--model" in engine.given
    return attach(
        running.prefill or (),
        running.decode or (),
        router=running.router,
        model=engine.model if names_model else None,
        api_key=running.key(),
        ca_file=running.ca_file,
        probe_token=running.probe_token(),
        connector=engine.connector if "--connector" in engine.given else None,
        http_only=running.http_only,
    )
