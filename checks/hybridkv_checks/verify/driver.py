"""Holds what the ways of sending a workload have in common. It starts no engine."""

import itertools
import random
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from hybridkv.client.engine import EngineClient, RequestFailed
from hybridkv.errors import HybridKVError, UsageError
from hybridkv_checks.compare.evidence import RequestEvidence
from hybridkv_checks.compare.judge import COMPARISONS, RequestFault
from hybridkv_checks.compare.known_bugs import known_bug
from hybridkv_checks.compare.ledger import Ledger
from hybridkv_checks.report.records import Finding, Report
from hybridkv_checks.scenario.default import default_scenario
from hybridkv_checks.scenario.engines import Probes
from hybridkv_checks.scenario.plans import read_pair_facts
from hybridkv_checks.scenario.prompts import Prompt
from hybridkv_checks.scenario.records import Edges, Request, Round, random_tokens
from hybridkv_checks.scenario.workload import Workload, check_length, check_tokens
from hybridkv_checks.verify.calibration import Calibrations
from hybridkv_checks.wording import counted, listed

# Under load a round is longer than the number in flight, so that requests end as others begin.
_WAVES = 4
# D holds three captures of each request of a round, and the references need room beside them.
_ROUND_SHARE = 0.1
# All that was computed under one salt is remembered, so the user's prompts get a new one in time.
_REQUESTS_PER_SALT, _SHARE_PER_SALT = 256, 8.0
_PROGRESS_SECONDS = 5.0
_PROGRESS_REQUESTS = 60
# So many of the user's tokens are prepared before the first request. They take about 40 MB.
_TOKENS_AHEAD = 1 << 20


class Route(NamedTuple):
    """Names a prefill and a decode engine. Both names are "" where only the router knows.

    One engine alone is a route with no prefill engine.
    """

    prefill: str
    decode: str
    via_router: bool = False

    def __str__(self) -> str:
        if self.decode and not self.prefill:
            return f"{self.decode} alone"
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
        self.offloaders_tried: set[str] = set()
        self.observe: Callable[[RequestEvidence], None] = lambda _: None
        """This is called with each request, once it has been judged."""
        self.calibrations: Calibrations = {}
        self._progress, self._last_progress = progress, 0.0

    def tell(self, route: Route, evidence: RequestEvidence, fault: RequestFault | None) -> None:
        self.observe(evidence)
        now, number = time.monotonic(), evidence.number
        if number <= _PROGRESS_REQUESTS or now > self._last_progress + _PROGRESS_SECONDS:
            self._last_progress = now
            way = f", {route}" if self.names_routes else ""
            size = counted(evidence.prompt_tokens, "token")
            has_moved = evidence.moved or evidence.counted
            outcome = "ok" if has_moved else "ok, nothing to move"
            if evidence.alone_on:
                outcome = f"ok, {evidence.local_hit:,} cached"
            outcome = fault.code if fault else outcome
            self._progress(f"request {number}{way}: {size}, {evidence.label}: {outcome}")


class Driver(ABC):
    """A driver sends the workload in one way. Its reports can be had at any time."""

    def __init__(self, settings: RunSettings) -> None:
        self.settings = settings
        self.remarks: list[Finding] = []
        """These are the gaps, warnings and notes that belong to no request."""

    @property
    @abstractmethod
    def failed(self) -> bool: ...

    @abstractmethod
    def rounds(self) -> Generator[None, None, None]:
        """Yields whenever nothing is in flight or held, so that other routes get their turn."""

    @abstractmethod
    def reports(self, environment: dict[str, Any]) -> dict[Route, Report]: ...

    def new_ledger(self, route: Route, probes: Probes, made: Sequence[str] = COMPARISONS) -> Ledger:
        pair = cache(lambda: read_pair_facts(probes.deployment, route[:2]))
        allowed = self.settings.workload.allow
        return Ledger(made, lambda fault: known_bug(fault, pair()), allowed)

    def workload_rounds(
        self,
        edges: Edges,
        given: Iterable[Request],
        budget_share: Callable[[int], float] = lambda _: 0,
    ) -> Iterator[Round]:
        """Yields the rounds of every lap, up to the number of requests that was asked for."""
        if rounds := self.settings.workload.rounds:
            salt = secrets.token_hex(8)
            return (replace(one, salt=salt) for one in rounds)
        laps = self.laps(edges, given, budget_share)
        return limited(itertools.chain.from_iterable(laps), self.settings.workload.requests)

    def laps(
        self,
        edges: Edges,
        given: Iterable[Request],
        budget_share: Callable[[int], float],
        *,
        endless: bool = False,
    ) -> Iterator[Iterator[Round]]:
        """`given` stands for the workload's own prompts, and is gone through in each lap."""
        workload = self.settings.workload
        for length in workload.lengths:
            check_length("--lengths", length, edges.max_model_len)
        rng = random.Random(workload.seed)
        chosen, passes = len(workload.lengths) + len(workload.prompts), 1
        if chosen and workload.repeats and workload.concurrency > 1:
            # A round ends with its lap, so a lap of few prompts would leave most places empty.
            passes = -(-_WAVES * workload.concurrency // chosen)

        def drawn() -> list[Request]:
            return [
                Request("random tokens", random_tokens(rng, n, edges.vocab_size), first_step=True)
                for n in workload.lengths
            ]

        for lap in itertools.count() if endless or workload.repeats else [0]:
            singles: Iterable[Request] = (
                request for _ in range(passes) for request in itertools.chain(drawn(), given)
            )
            rounds: list[Round] = []
            if not chosen:
                scenario = default_scenario(edges, rng)
                singles, rounds = scenario.singles, scenario.rounds
                if scenario.too_long and lap == 0:
                    message = f"The context is too short to try {listed(scenario.too_long)}."
                    self.remarks.append(Finding.of("edge-not-tried", message))
                if not singles:
                    return
            batches = self._batched(singles, edges, budget_share)
            yield itertools.chain(batches, (self._salted(one) for one in rounds))

    def _salted(self, round_: Round) -> Round:
        in_flight = max(round_.in_flight, self.settings.workload.concurrency)
        return replace(round_, in_flight=in_flight, salt=secrets.token_hex(8))

    def _batched(
        self, requests: Iterable[Request], edges: Edges, budget_share: Callable[[int], float]
    ) -> Iterator[Round]:
        in_flight = self.settings.workload.concurrency
        longest = 1 if in_flight == 1 else _WAVES * in_flight
        batch: list[list[Request]] = []
        salt, share, salted, salted_share = secrets.token_hex(8), 0.0, 0, 0.0
        for request in requests:
            room = max(edges.max_model_len - len(request.prompt), 1)
            batch.append([replace(request, new_tokens=min(request.new_tokens, room))])
            share += budget_share(len(request.prompt))
            if len(batch) == longest or (len(batch) >= in_flight and share > _ROUND_SHARE):
                yield Round(batch, in_flight, salt=salt)
                salted, salted_share = salted + len(batch), salted_share + share
                batch, share = [], 0.0
                if salted >= _REQUESTS_PER_SALT or salted_share > _SHARE_PER_SALT:
                    salt, salted, salted_share = secrets.token_hex(8), 0, 0.0
        if batch:
            yield Round(batch, in_flight, salt=salt)


def limited(rounds: Iterable[Round], requests: int | None) -> Iterator[Round]:
    for round_ in rounds:
        if requests is None:
            yield round_
            continue
        yield round_.first(requests)
        if (requests := requests - len(round_.requests)) <= 0:
            return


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
        self._first: list[Request] = []
        held = 0
        for prompt in prompts:
            self._first.append(request := self._tokenized(prompt))
            if (held := held + len(request.prompt)) >= _TOKENS_AHEAD:
                break

    def __iter__(self) -> Iterator[Request]:
        yield from self._first
        try:
            yield from map(self._tokenized, itertools.islice(self._prompts, len(self._first), None))
        except UsageError as error:
            raise HybridKVError(error.message, error.hint) from None

    def _tokenized(self, prompt: Prompt) -> Request:
        try:
            tokens = prompt.token_ids or self._engine.tokenize(prompt.content)
        except RequestFailed as failure:
            if failure.status not in (400, 422):
                raise
            raise UsageError(f"{prompt.label} cannot be tokenized. {failure.message}") from None
        check_tokens(prompt.label, tokens, self._limit, self._vocab_size)
        return Request(prompt.label, tokens, first_step=True)
