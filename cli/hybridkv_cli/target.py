"""The engines that a command checks: a pair that it is to launch, or some that run already."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from hybridkv.launch import Attached, Deployment, PairPlan, launch_pair
from hybridkv_checks.report.records import attached_environment, pair_environment
from hybridkv_cli.console import describe_attached, describe_plan


class Target:
    def __init__(self, engines: PairPlan | Attached) -> None:
        self.engines = engines
        if isinstance(engines, Attached):
            self.environment = attached_environment(engines)
        else:
            self.environment = pair_environment(engines)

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
