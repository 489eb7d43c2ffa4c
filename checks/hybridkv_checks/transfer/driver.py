"""Holds what the ways of sending a workload have in common. It starts no engine."""

import itertools
import random
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from hybridkv.client.engine import EngineClient, RequestFailed
from hybridkv.errors import HybridKVError, UsageError
from hybridkv_checks.report.records import Finding, Report
from hybridkv_checks.scenario.prompts import Prompt
from hybridkv_checks.scenario.workload import (
    Case,
    Edges,
    Workload,
    check_length,
    check_tokens,
    edge_cases,
    random_tokens,
)
from hybridkv_checks.wording import counted, listed

T = TypeVar("T")
R = TypeVar("R")

_PROGRESS_SECONDS = 5.0
_PROGRESS_REQUESTS = 40
# So many of the user's tokens are prepared before the first request. They take about 40 MB.
_TOKENS_AHEAD = 1 << 20


class Route(NamedTuple):
    """Names a prefill and a decode engine. Both names are "" where only the router knows."""

    prefill: str
    decode: str
    via_router: bool = False

    def __str__(self) -> str:
        ends = f"{self.prefill} to {self.decode}" if self.prefill else "any route"
        return f"{ends} through the router" if self.via_router else ends


class RunSettings:
    """Holds the settings of one run, and numbers its requests over all routes."""

    def __init__(
        self,
        workload: Workload,
        save_to: Path | None,
        memory_budget: int,
        progress: Callable[[str], None],
    ) -> None:
        self.workload, self.save_to, self.memory_budget = workload, save_to, memory_budget
        self.numbers = itertools.count(1)
        self.names_routes = False
        self._progress, self._last_progress = progress, 0.0

    def tell(self, route: Route, number: int, tokens: int, label: str, outcome: str) -> None:
        now = time.monotonic()
        if number <= _PROGRESS_REQUESTS or now > self._last_progress + _PROGRESS_SECONDS:
            self._last_progress = now
            way = f", {route}" if self.names_routes else ""
            self._progress(f"request {number}{way}: {counted(tokens, 'token')}, {label}: {outcome}")

    def together(self, send: Callable[[T], R], batch: Iterable[T]) -> list[R]:
        pool = ThreadPoolExecutor(self.workload.concurrency)
        try:
            return list(pool.map(send, batch))
        finally:
            # Waiting would hold up Ctrl-C until the engines had answered.
            pool.shutdown(wait=False, cancel_futures=True)


class Driver(ABC):
    """A driver sends the workload in one way. Its reports can be had at any time."""

    def __init__(self, settings: RunSettings) -> None:
        self.settings = settings
        self.gaps: list[Finding] = []
        self.notes: list[Finding] = []

    @property
    @abstractmethod
    def failed(self) -> bool: ...

    @abstractmethod
    def rounds(self) -> Generator[None, None, None]:
        """Yields whenever nothing is in flight or held, so that other routes get their turn."""

    @abstractmethod
    def reports(self, environment: dict[str, Any]) -> dict[Route, Report]: ...

    def laps(
        self, edges: Edges, given: Iterable[Case], *, endless: bool = False
    ) -> Iterator[tuple[Iterator[Case], str]]:
        """Yields each lap's prompts, and a salt with which they hit only each other's cache.

        `given` stands for the workload's own prompts, and is gone through once in each lap.
        """
        workload = self.settings.workload
        for length in workload.lengths:
            check_length("--lengths", length, edges.max_model_len)
        rng = random.Random(workload.seed)
        for lap in itertools.count() if endless or workload.repeats else [0]:
            cases = [
                Case("random tokens", random_tokens(rng, length, edges.vocab_size))
                for length in workload.lengths
            ]
            if not cases and not workload.prompts:
                cases, too_long = edge_cases(edges, rng)
                if too_long and lap == 0:
                    message = f"The context is too short to try {listed(too_long)}."
                    note = Finding(code="edge-not-tried", severity="note", message=message)
                    self.notes.append(note)
                if not cases:
                    return
            yield itertools.chain(cases, given), secrets.token_hex(8)


class TokenizedPrompts:
    """Gives the user's prompts as tokens, and holds only the first ones in memory.

    A bad prompt among those raises `UsageError` before any request. The rest are tokenized as they
    are sent. A bad one there ends the route with a gap, so that the run keeps what it has found.
    """

    def __init__(
        self, prompts: Sequence[Prompt], engine: EngineClient, limit: int, vocab_size: int | None
    ) -> None:
        self._prompts, self._engine = prompts, engine
        self._limit, self._vocab_size = limit, vocab_size
        self._first: list[Case] = []
        held = 0
        for prompt in prompts:
            self._first.append(case := self._tokenized(prompt))
            if (held := held + len(case.tokens)) >= _TOKENS_AHEAD:
                break

    def __iter__(self) -> Iterator[Case]:
        yield from self._first
        try:
            yield from map(self._tokenized, itertools.islice(self._prompts, len(self._first), None))
        except UsageError as error:
            raise HybridKVError(error.message, error.hint) from None

    def _tokenized(self, prompt: Prompt) -> Case:
        try:
            tokens = prompt.token_ids or self._engine.tokenize(prompt.content)
        except RequestFailed as failure:
            if failure.status not in (400, 422):
                raise
            raise UsageError(f"{prompt.label} cannot be tokenized. {failure.message}") from None
        check_tokens(prompt.label, tokens, self._limit, self._vocab_size)
        return Case(prompt.label, tokens)
