"""Runs one row: its pair first, since a fault there makes the baseline needless."""

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec

from hybridkv.errors import EngineError, HybridKVError, UsageError
from hybridkv_checks.report.records import Finding
from hybridkv_checks.sweep import record
from hybridkv_checks.sweep.baselines import Baselines
from hybridkv_checks.sweep.eval_task import EvalTask, Question
from hybridkv_checks.sweep.journal import Journal, Key, Remark
from hybridkv_checks.sweep.options import SweepOptions
from hybridkv_checks.sweep.record import RowRecord
from hybridkv_checks.sweep.sources import EngineSource, Running

ARMS = ("pair", "baseline")


@dataclass(frozen=True, kw_only=True)
class Shared:
    """Holds what the rows of a sweep have in common."""

    eval_task: EvalTask
    options: SweepOptions
    baselines: Baselines
    stop: threading.Event
    progress: Callable[[str], None]


class RowRun:
    """Building one reads its journals, and raises `UsageError` if they cannot be resumed."""

    def __init__(
        self,
        name: str,
        source: EngineSource,
        folder: Path,
        shared: Shared,
        allowed: Sequence[str] = (),
    ) -> None:
        self._allowed = allowed
        self.name, self._source, self._folder, self._shared = name, source, folder, shared
        self.gpus_wanted = source.gpus_wanted
        self._journals = {arm: self._open(arm) for arm in ARMS}
        self._record = RowRecord(
            resumed=len(shared.eval_task.questions) - len(self._pending("pair"))
        )

    def record(self) -> RowRecord:
        entries = {arm: journal.entries() for arm, journal in self._journals.items()}
        questions = self._shared.eval_task.questions
        return replace(
            self._record,
            scenario=record.scenario_in(entries["pair"]),
            pair=record.answers_in(entries["pair"], questions),
            baseline=record.answers_in(entries["baseline"], questions),
            remarks=record.remarks_in(entries["pair"]),
        )

    def has_more_to_ask(self) -> bool:
        """Says whether a resumed sweep would go on with this row."""
        if self._record.ending == "stopped":
            return False
        return self._record.ending != "finished" or bool(self._pending("baseline"))

    def run(self, gpus: Sequence[str]) -> None:
        """Whatever goes wrong ends this row alone."""
        started, ended = time.monotonic(), self._record
        try:
            if gpus:
                self._source.place(gpus)
            if not self._reason_to_stop():
                self._ask("pair")
            if reason := self._reason_to_stop():
                ended.ending, ended.reason = "stopped", reason
            elif not self._shared.stop.is_set():
                self._run_baseline()
                if not self._shared.stop.is_set() or not self._pending("baseline"):
                    self._mark()
                    ended.ending = "finished"
        except Exception as error:
            if not self._shared.stop.is_set():
                ended.ending, ended.reason = "error", f"{type(error).__name__}: {error}"
                if isinstance(error, HybridKVError):
                    ended.reason, ended.hint = error.message, error.hint
                if isinstance(error, UsageError):
                    ended.usage_error = error
        ended.seconds = time.monotonic() - started
        self._shared.progress(f"{self.name}: {ended.reason or ended.ending}")

    def _run_baseline(self) -> None:
        self._journals["baseline"] = journal = self._open("baseline")
        if not self._source.shares_baselines:
            self._ask("baseline")
            return
        with self._shared.baselines.sharing(self._key("baseline"), journal) as known:
            cached = [
                msgspec.structs.replace(known[question.digest], question=question.number)
                for question in self._pending("baseline")
                if question.digest in known
            ]
            if cached:
                journal.add(cached)
                self._progress("baseline")(f"{len(cached):,} answers are cached")
            self._ask("baseline")

    def _mark(self) -> None:
        """Marks the answers now, so that little is left to do when a budget runs out."""
        answers = self.record()
        for arm in map(record.answered, (answers.pair, answers.baseline)):
            self._shared.eval_task.marks(
                {number: answer.text or "" for number, answer in arm.items()}
            )

    def _ask(self, arm: str) -> None:
        shared = self._shared
        has_work = self._pending(arm) or (arm == "pair" and self._owes_scenario())
        if not has_work or shared.stop.is_set():
            return

        def should_stop() -> bool:
            return shared.stop.is_set() or (arm == "pair" and self._reason_to_stop() is not None)

        def settings() -> dict[str, Any]:
            if arm == "pair":
                # Only now is it certain which commit of a hub model the engines have.
                self._journals[arm] = self._open(arm)
            self._progress(arm)(f"ready for {len(self._pending(arm)):,} questions")
            return {
                "eval_task": shared.eval_task,
                "journal": self._journals[arm],
                "concurrency": shared.options.concurrency,
                "should_stop": should_stop,
                "progress": self._progress(arm),
                "allowed": self._allowed,
            }

        sampled = record.sample(len(shared.eval_task.questions), shared.options.state_samples)
        with self._source.open(arm, self._folder / arm, sampled, settings) as asker:
            try:
                asker.ask_all(self._pending(arm))
            except EngineError as error:
                if arm == "pair" and not shared.stop.is_set():
                    death = Finding.of("earlier-error", f"An earlier try ended so: {error.message}")
                    self._journals[arm].add([Remark(finding=death)])
                raise

    def _owes_scenario(self) -> bool:
        """Only running engines can resume an earlier release's answers, which had no scenario."""
        scenario = record.scenario_in(self._journals["pair"].entries())
        return not scenario.is_whole if scenario else isinstance(self._source, Running)

    def _progress(self, arm: str) -> Callable[[str], None]:
        return lambda line: self._shared.progress(f"{self.name}, {arm}: {line}")

    def _reason_to_stop(self) -> str | None:
        if self._shared.options.keep_going:
            return None
        return record.reason_to_stop(self._journals["pair"].entries())

    def _pending(self, arm: str) -> list[Question]:
        questions = self._shared.eval_task.questions
        done = record.answered(record.answers_in(self._journals[arm].entries(), questions))
        return [question for question in questions if question.number not in done]

    def _open(self, arm: str) -> Journal:
        return Journal(self._folder / f"{arm}.jsonl", self._key(arm))

    def _key(self, arm: str) -> Key:
        eval_task, options = self._shared.eval_task, self._shared.options
        settings: dict[str, Any] = {"--concurrency": options.concurrency}
        if arm == "pair":
            settings["the task"] = [
                eval_task.name,
                eval_task.shots,
                options.fixed_shots,
                eval_task.max_tokens,
            ]
        if arm == "pair" and self._allowed:
            # A journal's findings are errors or warnings for good.
            settings["the allowed bugs"] = sorted(self._allowed)
        return self._source.key(arm, settings)
