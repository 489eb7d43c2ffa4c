"""Sends the workload to one P and one D themselves, and makes all four comparisons."""

import itertools
from collections import defaultdict
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import Any

import xxhash

from hybridkv.state import Snapshot
from hybridkv.state.capture_file import save_capture
from hybridkv_checks.compare.delivery import Save
from hybridkv_checks.compare.ledger import Ledger, outcome_of
from hybridkv_checks.compare.tolerance import Tolerance
from hybridkv_checks.report.evidence import Evidence
from hybridkv_checks.report.records import Report
from hybridkv_checks.scenario.engines import Engines, Probes, Sent
from hybridkv_checks.scenario.replicas import Replicas, turns
from hybridkv_checks.scenario.workload import Case
from hybridkv_checks.transfer.driver import Driver, Route, RunSettings, TokenizedPrompts
from hybridkv_checks.transfer.examine import Examiner

# Under load a round is longer than the number in flight, so that requests end as others begin.
_WAVES = 4
# D holds two captures of each request of a round, and the references need room beside them.
_ROUND_SHARE = 0.2


@dataclass(frozen=True)
class _DirectRequest:
    number: int
    case: Case
    salt: str
    replicas: Replicas


class DirectDriver(Driver):
    def __init__(
        self, settings: RunSettings, route: Route, probes: Probes, labels: dict[str, str]
    ) -> None:
        """`labels` go into each saved capture."""
        super().__init__(settings)
        self._route, self._probes, self._labels = route, probes, labels
        self._ledger = Ledger()
        self._tolerance = Tolerance()

    @property
    def failed(self) -> bool:
        return self._ledger.failed

    def reports(self, environment: dict[str, Any]) -> dict[Route, Report]:
        evidence: Evidence = {"tolerance": self._tolerance.table()}
        remarks = [*self.gaps, *self.notes]
        return {self._route: self._ledger.report(environment, evidence, remarks)}

    def rounds(self) -> Generator[None, None, None]:
        engines = Engines(self._probes, self.settings.memory_budget, self._route[:2])
        ledger = self._ledger
        ledger.note_coverage(engines.coverage)
        if engines.is_data_parallel:
            ledger.expect_replicas(*(probe.replicas for probe in engines.probes.values()))
        self._tolerance = Tolerance(
            engines.dtypes,
            engines.has_experts,
            first_layer=engines.first_layer,
            before_quantized=engines.before_quantized,
        )
        examiner = Examiner(engines, self._tolerance)
        requests = itertools.islice(self._requests(engines), self.settings.workload.requests)
        for batch in self._batches(requests, engines):
            with engines.holding():
                sent = self.settings.together(
                    lambda r: engines.transfer(r.case.tokens, r.salt, r.replicas), batch
                )
                for request, one in zip(batch, sent, strict=True):
                    self._judge(request, one, examiner, engines)
            if ledger.hopeless:
                return
            yield

    def _requests(self, engines: Engines) -> Iterator[_DirectRequest]:
        edges, prefill = engines.edges, engines.probes["prefill"].engine
        prompts = self.settings.workload.prompts
        given = TokenizedPrompts(prompts, prefill, edges.max_model_len, edges.vocab_size)
        next_way = turns(*(probe.replicas for probe in engines.probes.values())).__next__
        first_p, first_d = (probe.replicas[0] for probe in engines.probes.values())
        for cases, salt in self.laps(edges, given):
            # Prompts that begin with the same block go the same way, or they could not hit.
            ways: dict[int, Replicas] = defaultdict(next_way)
            for case in cases:
                # One token moves nothing, so it must not use up a replica's turn.
                start = hash(tuple(case.tokens[: min(edges.block_sizes)]))
                way = ways[start] if len(case.tokens) > 1 else (first_p, first_d)
                yield _DirectRequest(next(self.settings.numbers), case, salt, way)

    def _batches(
        self, requests: Iterator[_DirectRequest], engines: Engines
    ) -> Iterator[list[_DirectRequest]]:
        in_flight = self.settings.workload.concurrency
        longest = 1 if in_flight == 1 else _WAVES * in_flight
        batch: list[_DirectRequest] = []
        share = 0.0
        for request in requests:
            batch.append(request)
            share += engines.budget_share(len(request.case.tokens))
            if len(batch) == longest or (len(batch) >= in_flight and share > _ROUND_SHARE):
                yield batch
                batch, share = [], 0.0
        if batch:
            yield batch

    def _judge(
        self, request: _DirectRequest, sent: Sent, examiner: Examiner, engines: Engines
    ) -> None:
        case = request.case
        evidence = examiner.examine(request.number, case, sent, self._saver(request))
        evidence.prefix = hash((request.salt, *case.tokens[: min(engines.edges.block_sizes)]))
        outcome = outcome_of(evidence, self._ledger.add(evidence))
        self.settings.tell(self._route, request.number, len(case.tokens), case.label, outcome)

    def _saver(self, request: _DirectRequest) -> Save:
        def save(name: str, snapshot: Snapshot) -> None:
            if (folder := self.settings.save_to) is not None:
                prompt = xxhash.xxh3_64_hexdigest(str(request.case.tokens).encode())
                labels = self._labels | {"stage": name, "prompt": prompt}
                save_capture(folder / f"{request.number:04}-{name}.safetensors", snapshot, labels)

        return save
