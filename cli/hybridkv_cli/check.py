"""`run_check`, the one way in which a command runs a check and ends with its verdict."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from hybridkv.compat.inspection import require
from hybridkv.errors import EngineError
from hybridkv.launch import Deployment, PairPlan
from hybridkv_checks import Report
from hybridkv_checks.capacity import check_gpu_memory
from hybridkv_checks.report.firings import with_firings
from hybridkv_cli.console import progress_printer
from hybridkv_cli.dry_run import print_dry_run
from hybridkv_cli.options.output import OutputOptions, run_folder
from hybridkv_cli.target import Target
from hybridkv_cli.verdict import Drawing, finish

# A check records with this why it ended early, so that its report withholds the pass.
CutShort = Callable[[EngineError | KeyboardInterrupt], None]


class Run:
    """Gives a check its folder, its progress lines and its engines."""

    def __init__(self, command: str, out: Path | None, target: Target | None) -> None:
        self._command, self._out, self._target = command, out, target
        self.progress = progress_printer()
        self.interrupted = False
        """Ctrl-C ended the run. A check that catches Ctrl-C itself must set this."""
        self.engines: Deployment | None = None
        """`drive` has opened these."""

    @cached_property
    def folder(self) -> Path:
        """The folder is made on first use, so that bad usage leaves no empty one behind."""
        return run_folder(self._out, self._command)

    def drive(
        self, send: Callable[[Deployment], None], cut_short: CutShort, needs: Sequence[str] = ()
    ) -> None:
        """Opens the target, calls `send` with it, and stops any engines that it started.

        `needs` names features of `hybridkv.compat` that vLLM must have before an engine starts.
        """
        assert self._target, "run_check was given no target"
        with self.ending_early(cut_short):
            if needs and isinstance(self._target.engines, PairPlan):
                require(*needs)
            with self._target.open(self.folder, self.progress) as engines:
                self.engines = engines
                send(engines)

    @contextmanager
    def ending_early(self, cut_short: CutShort) -> Iterator[None]:
        """Hands an engine's failure or Ctrl-C to `cut_short`, so that a report still follows."""
        try:
            yield
        except (EngineError, KeyboardInterrupt) as error:
            cut_short(error)
            self.interrupted = isinstance(error, KeyboardInterrupt)


def run_check(
    command: str,
    output: OutputOptions,
    check: Callable[[Run], Report],
    target: Target | None = None,
    *,
    environment: dict[str, Any] | None = None,
    drawing: Drawing | None = None,
) -> None:
    """Runs `check`, prints and writes its report, and ends the command with its exit code.

    The report of --against must fit the target or, with no target, `environment`. `drawing`
    prints below the verdict.
    """
    baseline = output.baseline(command, target.environment() if target else environment or {})
    if target and isinstance(target.engines, PairPlan):
        target.engines.check_weights()
    if target and target.dry_run:
        assert isinstance(target.engines, PairPlan)
        print_dry_run(target.engines, output.as_json)
        return
    if target and isinstance(target.engines, PairPlan):
        check_gpu_memory(target.engines)
    run = Run(command, output.out, target)
    if target:
        target.announce(run.folder, run.progress)
    report = check(run)
    if run.engines:
        report = with_firings(report, run.engines.firings())
    finish(
        report,
        run.folder,
        as_json=output.as_json,
        interrupted=run.interrupted,
        baseline=baseline,
        share=output.share,
        drawing=drawing,
    )
