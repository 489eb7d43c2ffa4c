"""Sends the workload to one P and one D that carry the probe, and makes every comparison."""

import re
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import xxhash

from hybridkv.compat.known_bugs import RequestFacts, matches
from hybridkv.connector_table import offloaders_in
from hybridkv.errors import EngineError
from hybridkv.launch import Attached
from hybridkv.state import Snapshot
from hybridkv.state.capture_file import save_capture
from hybridkv_checks.compare.audit import TransferAudit
from hybridkv_checks.compare.delivery import Save
from hybridkv_checks.compare.paths import OFFLOADER_PATHS, possible_input_paths
from hybridkv_checks.report.evidence import Evidence
from hybridkv_checks.report.records import Report
from hybridkv_checks.scenario.caches import OF_OFFLOADERS
from hybridkv_checks.scenario.engines import Engines, Probes
from hybridkv_checks.scenario.inputs import with_adapters, with_images
from hybridkv_checks.scenario.plans import read_pair_facts
from hybridkv_checks.scenario.records import Conversation, Edges, Round
from hybridkv_checks.scenario.replicas import Replicas, turns
from hybridkv_checks.scenario.runner import Way
from hybridkv_checks.verify.caches import CacheTrial
from hybridkv_checks.verify.driver import Driver, Route, RunSettings, TokenizedPrompts
from hybridkv_checks.verify.examine import Examiner
from hybridkv_checks.verify.witness import Witness


class DirectDriver(Driver):
    def __init__(
        self, settings: RunSettings, route: Route, probes: Probes, labels: dict[str, str]
    ) -> None:
        """`labels` go into each saved capture."""
        super().__init__(settings)
        self._route, self._probes, self._labels = route, probes, labels
        self._ledger = self.new_ledger(route, probes)
        self._examiner: Examiner | None = None
        self._trials: list[CacheTrial] = []

    @property
    def failed(self) -> bool:
        return self._ledger.failed or any(trial.hits.failed for trial in self._trials)

    def reports(self, environment: dict[str, Any]) -> dict[Route, Report]:
        evidence: Evidence = self._examiner.limits() if self._examiner else {"tolerance": {}}
        gaps = self._examiner.gaps() if self._examiner and not self.failed else []
        remarks = [*self.remarks, *gaps, *(one for t in self._trials for one in t.remarks)]
        hits = [trial.hits.check(trial.tiers) for trial in self._trials]
        return {self._route: self._ledger.report(environment, evidence, remarks, hits)}

    def rounds(self) -> Generator[None, None, None]:
        settings, ledger = self.settings, self._ledger
        audit = TransferAudit(self._probes, settings.memory_budget, self._route[:2])
        engines = Engines(self._probes, settings.memory_budget, self._route[:2])
        ledger.note_coverage(audit.coverage)
        ledger.possible_paths = audit.possible_paths
        if engines.is_data_parallel:
            ledger.expect_replicas(*(probe.replicas for probe in engines.probes.values()))
        self._examiner = examiner = Examiner(engines, settings.calibrations)
        witness = Witness(audit, is_routed=False, needs_values=settings.save_to is not None)
        yield from self._try_offloaders()
        for round_, way_of in self._rounds_and_ways(engines, audit):
            with self._naming_a_death(round_), witness.watching(round_, way_of=way_of) as requests:
                for seen in requests:
                    number = next(settings.numbers)
                    save = self._saver(number, seen.sent.keys)
                    evidence = witness.evidence(seen, number, save)
                    examiner.examine(evidence, seen, save)
                    settings.tell(self._route, evidence, ledger.add(evidence))
                    if ledger.failed and settings.workload.ends_within_a_round:
                        return
            if ledger.hopeless:
                return
            yield

    @contextmanager
    def _naming_a_death(self, round_: Round) -> Iterator[None]:
        """The facts are read first, since a dead engine could not give them."""
        fatal = None
        if request := next((one for one in round_.requests if one.ends_in_image), None):
            pair = read_pair_facts(self._probes.deployment, self._route[:2])
            facts = RequestFacts(prompt_tokens=request.length, ends_in_image=True)
            found = matches(replace(pair, request=facts))
            fatal = next((match for match in found if match.bug.effect == "fatal"), None)
        try:
            yield
        except EngineError as error:
            if fatal is None or not re.search(fatal.bug.error, error.message):
                raise
            message = f"{error.message.removesuffix('.')}. {fatal.text}"
            raise EngineError(message, fatal.bug.advice) from None

    def _try_offloaders(self) -> Iterator[None]:
        """The default scenario evicts nothing, so it would never meet an offloader's load."""
        settings, ledger = self.settings, self._ledger
        if not settings.workload.is_default:
            return
        for name in sorted(set(self._route[:2]) - settings.offloaders_tried, reverse=True):
            if offloaders_in(self._probes[name].facts.transfer):
                settings.offloaders_tried.add(name)
                trial = CacheTrial(settings, self._probes, name, ledger, is_alone=False)
                self._trials.append(trial)
                ledger.possible_paths = [*ledger.possible_paths, *OFFLOADER_PATHS]
                yield from trial.lap(OF_OFFLOADERS)

    def _with_inputs(self, engines: Engines) -> Edges:
        """Only the default scenario has adapters and images."""
        workload, probes = self.settings.workload, [*engines.probes.values()]
        if not workload.is_default:
            return engines.edges
        is_attached = isinstance(self._probes.deployment, Attached)
        edges = with_adapters(engines.edges, [probe.engine for probe in probes], self.remarks)
        edges = with_images(edges, probes, self.remarks, is_attached=is_attached)
        caches = any(probe.facts.prefix_caching for probe in probes)
        paths = possible_input_paths(edges, prefix_caching=caches)
        self._ledger.possible_paths = [*self._ledger.possible_paths, *paths]
        return edges

    def _rounds_and_ways(
        self, engines: Engines, audit: TransferAudit
    ) -> Iterator[tuple[Round, Callable[[Conversation], Way]]]:
        edges, prefill = self._with_inputs(engines), engines.probes["prefill"].engine
        prompts = self.settings.workload.prompts
        given = TokenizedPrompts(prompts, prefill, edges.max_model_len, edges.vocab_size)
        next_replicas = turns(*(probe.replicas for probe in engines.probes.values())).__next__
        first_p, first_d = (probe.replicas[0] for probe in engines.probes.values())
        # Prompts that begin with the same block go the same way, or they could not hit.
        by_opening: dict[int, Replicas] = defaultdict(next_replicas)

        def way_of(conversation: Conversation) -> Way:
            prompt = conversation[0].prompt
            # One token moves nothing, so it must not use up a replica's turn.
            if len(prompt) == 1:
                return engines.way((first_p, first_d))
            return engines.way(by_opening[hash(tuple(prompt[: min(edges.block_sizes)]))])

        salt = ""
        for round_ in self.workload_rounds(edges, given, audit.budget_share):
            if round_.salt != salt:
                salt = round_.salt
                by_opening.clear()
            yield round_, way_of

    def _saver(self, number: int, tokens: list[int]) -> Save:
        def save(name: str, snapshot: Snapshot) -> None:
            if (folder := self.settings.save_to) is not None:
                prompt = xxhash.xxh3_64_hexdigest(str(tokens).encode())
                labels = self._labels | {"stage": name, "prompt": prompt}
                save_capture(folder / f"{number:04}-{name}.safetensors", snapshot, labels)

        return save
