"""Puts a task's questions to running engines, once each, and records what comes back."""

import os
import threading
import time
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

from msgspec.structs import replace

from hybridkv.client.engine import RequestFailed
from hybridkv.errors import UsageError
from hybridkv_checks.compare.audit import TransferAudit
from hybridkv_checks.scenario.workload import DEFAULT_MEMORY_BUDGET
from hybridkv_checks.sweep.accuracy import count_drafts
from hybridkv_checks.sweep.eval_task import EvalTask, Question
from hybridkv_checks.sweep.journal import SHARED_PREFIX, Answer, Journal, Remark
from hybridkv_checks.sweep.record import scenario_in
from hybridkv_checks.sweep.scenario import run_scenario
from hybridkv_checks.sweep.sender import Sender
from hybridkv_checks.wording import counted, duration

_POLL_SECONDS = 0.2
_PROGRESS_SECONDS = 15.0
_SHORTEST_SHARED_PREFIX = 200


class Arm:
    """Asks a plain engine.

    `should_stop` is asked between answers, and requests in flight are let go.
    """

    def __init__(
        self,
        sender: Sender,
        eval_task: EvalTask,
        journal: Journal,
        *,
        concurrency: int,
        should_stop: Callable[[], bool],
        progress: Callable[[str], None],
        allowed: Sequence[str] = (),
    ) -> None:
        self._sender, self._eval_task, self._journal = sender, eval_task, journal
        self._concurrency, self._should_stop, self._progress = concurrency, should_stop, progress
        self._allowed = allowed
        self._resources = ExitStack()

    def close(self) -> None:
        self._resources.close()

    def ask_all(self, questions: Sequence[Question]) -> None:
        self._prepare(questions)
        # Sent alone, it fills the prefix caches. Else the first wave would each compute a copy.
        prompts = [question.body["prompt"] for question in questions]
        prefix = os.path.commonprefix(prompts)  # noqa: RUF071 (they are not paths)
        if len(questions) > 1 and len(prefix) >= _SHORTEST_SHARED_PREFIX:
            body = questions[0].body | {"prompt": prefix, "max_tokens": 1}
            self._ask_together([Question(SHARED_PREFIX, body)])
        self._ask_together(questions)

    def _prepare(self, questions: Sequence[Question]) -> None:
        """This runs before the first request."""

    def _run_scenario(self) -> None:
        """Call it last in `_prepare`, so that a mistake in the settings shows before it."""
        earlier = scenario_in(self._journal.entries())
        if (earlier and earlier.is_whole) or self._should_stop():
            return
        self._progress("running the default scenario")
        engines, started = self._sender.engines, time.monotonic()
        run = run_scenario(engines, self._allowed, self._should_stop)
        self._journal.add([run])
        engines.raise_if_dead()
        requests, seconds = counted(run.result.requests, "request"), time.monotonic() - started
        self._progress(f"the default scenario took {duration(seconds)}, for {requests}")

    def _record(self, answers: list[Answer]) -> None:
        self._journal.add(answers)

    def _longest(self, questions: Sequence[Question], limit: int) -> int:
        """Refuses a prompt that is too long, which behind the router would look like a fault."""
        longest = 0
        for question in questions:
            if self._should_stop():
                break
            tokens = self._sender.count_tokens(question.body["prompt"])
            new = question.body["max_tokens"]
            if tokens + new > limit:
                raise UsageError(
                    f"Question {question.number} has {tokens:,} tokens and may get {new:,} more, "
                    f"but the engines hold {limit:,}.",
                    "No prompt is ever cut. Raise --max-model-len, or lower --shots.",
                )
            longest = max(longest, tokens)
        return longest

    def _ask_together(self, questions: Sequence[Question]) -> None:
        if self._should_stop():
            return
        pool = ThreadPoolExecutor(self._concurrency)
        started = last_news = time.monotonic()
        try:
            waiting = {pool.submit(self._ask, question) for question in questions}
            while waiting and not self._should_stop():
                done, waiting = wait(waiting, _POLL_SECONDS, FIRST_COMPLETED)
                if answers := [future.result() for future in done if not future.exception()]:
                    self._record(sorted(answers, key=lambda answer: answer.question))
                for future in done:
                    future.result()
                if (now := time.monotonic()) > last_news + _PROGRESS_SECONDS:
                    last_news = now
                    self._progress(self._news(len(questions), len(waiting), now - started))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _news(self, asked: int, left: int, seconds: float) -> str:
        total = len(self._eval_task.questions)
        if left == asked:
            return f"waiting for the first answer, after {duration(seconds)}"
        estimate = duration(seconds * left / (asked - left))
        return f"{total - left:,} of {total:,} answered, about {estimate} left"

    def _ask(self, question: Question) -> Answer:
        return self._send(question, {})[0]

    def _send(
        self, question: Question, fields: dict[str, Any], is_sample: bool = False
    ) -> tuple[Answer, dict[str, Any] | RequestFailed]:
        """Returns the answer, and the reply or the failure."""
        answer = Answer(question=question.number, request=question.digest)
        try:
            reply = dict(self._sender.send(question.body, fields, is_sample).reply)
            try:
                text = self._eval_task.text_of(reply)
                ending = reply["choices"][0].get("finish_reason")
            except (ValueError, LookupError, TypeError):
                raise RequestFailed(f"The reply is no completion: {str(reply)[:200]}") from None
            if ending in ("abort", "error"):
                raise RequestFailed(f"The completion ended with the reason {ending!r}.")
        except RequestFailed as failure:
            return replace(answer, error=failure.message), failure
        if counts := (reply.get("metrics") or {}).get("speculative_decoding"):
            answer.drafts = count_drafts(
                counts["per_step_accepted"] or [],
                counts["per_step_drafted"] or [],
                resumed=self._sender.moves,
            )
        return replace(answer, text=text), reply


class PairArm(Arm):
    """Asks engines with the probe.

    Every request is watched, and the `sampled` ones are compared.
    """

    def __init__(self, sender: Sender, sampled: Collection[int], **options: Any) -> None:
        super().__init__(sender, **options)
        self._sampled = sampled

    def _prepare(self, questions: Sequence[Question]) -> None:
        self._audit = audit = TransferAudit(self._sender.engines, DEFAULT_MEMORY_BUDGET)
        self._resources.callback(self._audit.close)
        # D holds two captures of a request, and the budget must last for all that are in flight.
        share = 2 * audit.budget_share(self._longest(questions, audit.edges.max_model_len))
        self._room = threading.Semaphore(max(1, int(0.9 / max(share, 1e-6))))
        findings = [*audit.coverage.gaps(), *audit.coverage.warnings()]
        self._journal.add([Remark(finding=finding) for finding in findings])
        self._run_scenario()

    def _ask(self, question: Question) -> Answer:
        # The shared prefix moves just once, so it would otherwise never be compared.
        shared = question.number == SHARED_PREFIX
        capture = shared or question.number in self._sampled
        room: AbstractContextManager = self._room if capture else nullcontext()
        with room:
            watch = self._audit.watch(capture=capture)
            answer, reply = self._send(question, watch.fields, capture)
            failure = reply if isinstance(reply, RequestFailed) else None
            label = "the shots" if shared else "the question of that number"
            number = max(question.number, 0)
            outcome = self._audit.judge(watch, number, label, failure, self._allowed)
        return replace(
            answer,
            moved=outcome.moved,
            state=outcome.state,
            bytes_compared=outcome.bytes_compared,
            blind=outcome.blind,
            finding=outcome.finding,
            route=outcome.route,
        )
