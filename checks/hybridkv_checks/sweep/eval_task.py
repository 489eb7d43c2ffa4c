"""Builds a task's requests, and the marks for their answers, both as lm-eval makes them.

Sending is left to the sweep. lm-eval's own client would retry errors, cut long prompts, and keep
nothing of a run that is interrupted.
"""

import copy
import io
import json
import logging
import numbers
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import xxhash

from hybridkv.errors import HybridKVError, UsageError
from hybridkv_checks.sweep.options import SweepOptions
from hybridkv_checks.wording import listed

_RIGHT_OR_WRONG = ("exact_match", "em", "acc")


@dataclass(frozen=True)
class Question:
    """`body` is for /v1/completions, and lacks the model. `text` is the prompt without shots."""

    number: int
    body: dict[str, Any]
    text: str = ""
    target: str = ""

    @cached_property
    def digest(self) -> str:
        return xxhash.xxh3_128_hexdigest(json.dumps(self.body, sort_keys=True).encode())


class EvalTask:
    def __init__(self, task: str, options: SweepOptions) -> None:
        with _quiet(), _blaming(task):
            from lm_eval.models.openai_completions import LocalCompletionsAPI

            from hybridkv_checks.sweep.task import build_task

            self._task = build_task(task, options)
            self._api = LocalCompletionsAPI(model="", tokenizer_backend=None)
            self.name: str = self._task.task_name
            self.shots: int = self._task.config.num_fewshot
            if self.shots and (there := len(self._task.sampler.df)) < self.shots:
                raise UsageError(f"The data has {there} records to draw {self.shots} shots from.")
            with redirect_stderr(io.StringIO()):  # It draws a progress bar.
                self._task.build_all_requests(limit=options.limit)
            self._instances = list(self._task.instances)
            if len({instance.doc_id for instance in self._instances}) < len(self._instances):
                raise UsageError(f"The task {task} makes several requests for one question.")
            self.questions = [
                self._question(number, instance, options.max_tokens)
                for number, instance in enumerate(self._instances)
            ]
            self.max_tokens: int = max(q.body["max_tokens"] for q in self.questions)
            trial = self._metrics({0: self.questions[0].target})
        self._marks: dict[tuple[str, int, str], bool] = {}
        self._marking = threading.Lock()
        self.filters = list(trial)
        self.filter = next((name for name in trial if name.startswith("strict")), self.filters[0])
        self.metric = self._choose_metric(trial[self.filter][0])

    def text_of(self, reply: dict[str, Any]) -> str:
        return self._api.parse_generations(reply)[0] or ""

    def marks(self, answers: Mapping[int, str]) -> dict[str, dict[int, bool]]:
        """Says, by filter and question, whether the answer got full marks.

        Each is marked just once.
        """
        with self._marking:
            new = {
                n: text for n, text in answers.items() if (self.filter, n, text) not in self._marks
            }
            for name, by_number in self._metrics(new).items() if new else ():
                for number, scores in by_number.items():
                    self._marks[name, number, new[number]] = bool(scores[self.metric] >= 1)
            return {
                name: {number: self._marks[name, number, text] for number, text in answers.items()}
                for name in self.filters
            }

    def _metrics(self, answers: Mapping[int, str]) -> dict[str, dict[int, dict[str, Any]]]:
        instances = {number: copy.copy(self._instances[number]) for number in answers}
        for number, instance in instances.items():
            instance.resps, instance.filtered_resps = [answers[number]], {}
        self._task._instances = list(instances.values())
        self._task.apply_filters()
        return {
            name: {
                number: self._task.process_results(instance.doc, [instance.filtered_resps[name]])
                for number, instance in instances.items()
            }
            for name in self._task.instances[0].filtered_resps
        }

    def _question(self, number: int, instance: Any, max_tokens: int | None) -> Question:
        prompt, settings = instance.args
        body = self._api._create_payload(prompt, generate=True, gen_kwargs=copy.deepcopy(settings))
        del body["model"]
        most = body["max_tokens"] = max_tokens or body["max_tokens"]
        if type(most) is not int or most < 1:
            raise UsageError(
                f"The task {self.name} lets an answer have {most!r} tokens.",
                "Set max_gen_toks to a whole number above 0, or give --max-tokens.",
            )
        text, target = self._task.doc_to_text(instance.doc), self._task.doc_to_target(instance.doc)
        return Question(number, body, str(text), str(target))

    def _choose_metric(self, scores: dict[str, Any]) -> str:
        better = self._task.higher_is_better()
        shares = [
            name
            for name, score in scores.items()
            if isinstance(score, numbers.Real) and 0 <= float(score) <= 1 and better.get(name, True)
        ]
        if not shares:
            raise UsageError(
                f"The task {self.name} does not mark each answer: it has {listed(scores)}.",
                "A sweep needs a metric such as exact_match.",
            )
        return next((name for name in shares if name in _RIGHT_OR_WRONG), shares[0])


@contextmanager
def _quiet() -> Iterator[None]:
    """lm-eval warns of settings that the sweep chose on purpose."""
    logger = logging.getLogger("lm_eval")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


@contextmanager
def _blaming(task: str) -> Iterator[None]:
    try:
        yield
    except HybridKVError:
        raise
    except Exception as error:  # A task is a user's templates and code, run on a user's data.
        message = f"lm-eval could not build the task {task}: {type(error).__name__}: {error}"
        raise UsageError(message) from error
