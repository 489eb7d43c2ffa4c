"""Takes a whole sweep from its plan to its report."""

import importlib.metadata
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hybridkv.compat.releases import installed_vllm
from hybridkv.errors import UsageError
from hybridkv.launch import keep_imports
from hybridkv.launch.planning.models import SEEDED_PREFIXES
from hybridkv_checks.report.records import (
    Report,
    attached_environment,
    base_environment,
    vllm_environment,
)
from hybridkv_checks.sweep.baselines import Baselines
from hybridkv_checks.sweep.eval_task import EvalTask
from hybridkv_checks.sweep.folder import SweepFolder
from hybridkv_checks.sweep.gate import judge_sweep
from hybridkv_checks.sweep.plan import RowPlan, SweepPlan
from hybridkv_checks.sweep.record import RowRecord
from hybridkv_checks.sweep.row import RowRun, Shared
from hybridkv_checks.sweep.schedule import run_jobs
from hybridkv_checks.sweep.sources import EngineSource, LaunchedEngines, Running
from hybridkv_checks.wording import counted, listed


class Sweep:
    """Building one loads the task and its data. The budget counts from `started`."""

    def __init__(self, plan: SweepPlan, progress: Callable[[str], None], started: float) -> None:
        self._plan, self._progress, self._started = plan, progress, started
        self._eval_task = EvalTask(plan.task, plan.options)
        self.interrupted = False

    def run(self, path: Path) -> Report:
        """Ctrl-C ends it with a report of what is in, and sets `interrupted`.

        Raises `UsageError` if a mistake in the settings ended every row.
        """
        plan = self._plan
        folder = SweepFolder(path, [row.row.name for row in plan.rows if row.can_run])
        shared = Shared(
            eval_task=self._eval_task,
            options=plan.options,
            baselines=Baselines(plan.options.fresh_baselines, self._progress),
            stop=threading.Event(),
            progress=self._progress,
        )
        with folder.claimed(plan.options.resume), keep_imports():
            runs = {
                name: RowRun(
                    name, self._source(row, shared.stop), folder.of_row(name), shared, row.row.allow
                )
                for row in plan.rows
                if row.can_run and (name := row.row.name)
            }
            self._announce(folder)
            for name in runs:
                folder.mark(name, finished=False)
            try:
                run_jobs([*runs.values()], plan.gpus, shared.stop, self._deadline(), self._progress)
            except KeyboardInterrupt:
                self.interrupted = True
            records = [self._record(row, runs.get(row.row.name)) for row in plan.rows]
            for row, record in zip(plan.rows, records, strict=True):
                record.fault_firings = folder.firings(row.row.name) if row.can_run else 0
            for name, run in runs.items():
                folder.mark(name, finished=not run.has_more_to_ask())
            seconds = time.monotonic() - self._started
            report = judge_sweep(plan, self._eval_task, records, sweep_environment(plan), seconds)
            mistakes = [record.usage_error for record in records if record.ending != "skipped"]
            # A fault that was found before the mistake showed must still be reported.
            if mistakes and all(mistakes) and report.verdict != "fail":
                raise next(filter(None, mistakes))
        return report

    def _source(self, row: RowPlan, stop: threading.Event) -> EngineSource:
        if row.attached:
            return Running(row.attached, attached_environment(row.attached)["device"])
        assert row.pair and row.baseline
        announced = row.pair.cautions

        def progress(line: str) -> None:
            if line not in announced:
                self._progress(f"{row.row.name}, {line}")

        return LaunchedEngines(row.pair, row.baseline, stop, progress)

    def _announce(self, folder: SweepFolder) -> None:
        plan, eval_task = self._plan, self._eval_task
        self._progress(
            f"{plan.matrix}: {counted(len(plan.rows), 'row')} of {eval_task.name}, each with "
            f"{counted(len(eval_task.questions), 'question')} and "
            f"{counted(eval_task.shots, 'shot')}"
        )
        if stand_ins := sweep_environment(plan)["stand_ins"]:
            self._progress(f"there is no GPU, so toys stand in for {listed(stand_ins)}")
        for row in plan.rows:
            for caution in row.pair.cautions if row.pair else ():
                self._progress(f"{row.row.name}, {caution}")
        self._progress(f"answers and logs are in {folder.path}")
        if plan.options.resume and not folder.journals():
            self._progress("it holds nothing to resume, so the sweep starts from the beginning")

    def _deadline(self) -> float | None:
        """The deadline leaves time to stop the engines, mark the answers and write the report."""
        if (budget := self._plan.options.budget) is None:
            return None
        return self._started + budget - min(60.0, 10.0 + budget / 30)

    def _record(self, row: RowPlan, run: RowRun | None) -> RowRecord:
        if row.error:
            mistake = row.error if isinstance(row.error, UsageError) else None
            return RowRecord(
                ending="error", reason=row.error.message, hint=row.error.hint, usage_error=mistake
            )
        if run is None:
            return RowRecord(ending="skipped", reason=row.skipped or "")
        record = run.record()
        if record.ending == "unfinished":
            record.reason = "It was interrupted." if self.interrupted else "The budget ran out."
        return record


def sweep_environment(plan: SweepPlan) -> dict[str, Any]:
    environment = base_environment() | {
        "matrix": plan.matrix,
        "connector": listed(dict.fromkeys(row.connector for row in plan.rows if row.pair)),
        "device": "cuda" if plan.gpus else "cpu",
        "toy": any(row.row.config.model.startswith(SEEDED_PREFIXES) for row in plan.rows),
        "stand_ins": {r.stands_in_for: r.row.config.model for r in plan.rows if r.stands_in_for},
        "planted": next((row.planted for row in plan.rows if row.planted), None),
        **vllm_environment(installed_vllm()),
        "lm_eval": importlib.metadata.version("lm-eval"),
        "rows": {row.row.name: row.settings() | {"task": plan.task} for row in plan.rows},
    }
    if allowed := [bug for row in plan.rows for bug in row.row.allow]:
        environment["allowed"] = list(dict.fromkeys(allowed))
    attached = plan.rows[0].attached
    return environment | attached_environment(attached) if attached else environment
