"""Sends cache scenarios to one engine that carries the probe, and makes every comparison."""

import random
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace

from hybridkv.connector_table import CONNECTORS, MULTI, kind_of, offloaders_in
from hybridkv.errors import EngineError
from hybridkv.launch import Attached
from hybridkv_checks.compare.audit import TransferAudit
from hybridkv_checks.compare.cache_settings import CacheSettings
from hybridkv_checks.compare.due_hits import Served, due_from_prefix_cache
from hybridkv_checks.compare.evidence import RequestEvidence
from hybridkv_checks.compare.hits import Due, HitLedger, Tier, due_hits, has_room
from hybridkv_checks.compare.ledger import Ledger
from hybridkv_checks.compare.paths import possible_cache_paths, possible_input_paths
from hybridkv_checks.report.catalogue import Level
from hybridkv_checks.report.records import Finding
from hybridkv_checks.scenario.caches import SCENARIOS, WITH_HITS, CacheScenario, CacheWriter
from hybridkv_checks.scenario.engines import Engines, Probes
from hybridkv_checks.scenario.inputs import with_adapters, with_images
from hybridkv_checks.scenario.plans import read_plans
from hybridkv_checks.scenario.records import Round, longest_of
from hybridkv_checks.scenario.runner import Way
from hybridkv_checks.verify.driver import Route, RunSettings
from hybridkv_checks.verify.examine import Examiner
from hybridkv_checks.verify.witness import Witness, Witnessed
from hybridkv_checks.wording import listed

# Random prompts that agree in so many tokens have a common stem.
_OPENING = 8


def read_cache_settings(probes: Probes, name: str) -> CacheSettings:
    transfer = probes[name].facts.transfer
    offloader = next(iter(offloaders_in(transfer)), None)
    if transfer.get("kv_role") == "kv_both" and kind_of(transfer) not in CONNECTORS.values():
        # A class that is not known, and that joins the engine to no peer, can only cache.
        offloader = offloader or (transfer if transfer["kv_connector"] != MULTI else None)
    plan = read_plans(probes.deployment, [name])[name]
    return CacheSettings.of(probes[name].prepare_caches(), plan, offloader)


class CacheTrial:
    def __init__(
        self, settings: RunSettings, probes: Probes, name: str, ledger: Ledger, *, is_alone: bool
    ) -> None:
        """Unless it `is_alone`, the engine is one of a pair, and only its offloader is on trial."""
        self._settings, self._ledger, self._name = settings, ledger, name
        self._probe = probe = probes[name]
        self._is_attached = isinstance(probes.deployment, Attached)
        # With no transfer, one engine has both roles.
        self.audit = TransferAudit(probes, settings.memory_budget, (name, name))
        engines = Engines(probes, settings.memory_budget, (name, name))
        self._replicas = [engines.way((one, one)).decode for one in probe.replicas]
        self.examiner = Examiner(engines, settings.calibrations)
        self.coverage = self.audit.coverage
        self.caches = caches = read_cache_settings(probes, name)
        self.hits = HitLedger(caches, "" if is_alone else name)
        self.tiers: list[Tier] = []
        """These are the tiers that the scenarios so far were to hit."""
        self.remarks: list[Finding] = []
        edges, asked = self.audit.edges, settings.workload.scenarios or SCENARIOS
        if is_alone and "adapters" in asked:
            edges = with_adapters(edges, [probe.engine], self.remarks)
        if is_alone and "images" in asked:
            edges = with_images(edges, [probe], self.remarks, is_attached=self._is_attached)
        self._edges = edges
        self.possible_paths = [
            *possible_cache_paths(probe.model, caches),
            *possible_input_paths(edges, prefix_caching=caches.prefix_caching),
        ]
        self.skipped: dict[str, str] = {}
        """This says, by scenario, why it was not sent."""
        self._rng, self._is_alone = random.Random(settings.workload.seed), is_alone

    def lap(self, names: Sequence[str]) -> Iterator[None]:
        """Sends each scenario to each replica, and yields whenever nothing is in flight or held."""
        writer = CacheWriter(self._edges, self._rng, self.caches)
        for name in names:
            for engine in self._replicas:
                scenario = writer.write(name)
                if scenario.is_cut_short:
                    message = f"The context is too short for the scenario {name}."
                    level: Level = "gap" if self._is_alone else "warning"
                    self._remark(Finding.of("hits-not-checked", message, level=level))
                elif not scenario.rounds:
                    self.skipped[name] = "the engine has nothing that it is about"
                elif scenario.pool_blocks and self._is_attached:
                    self.skipped[name] = "a running engine is never flooded"
                else:
                    self._try(scenario, Way(None, engine), needs_a_hit=name in WITH_HITS)
                    yield
        if writer.too_long:
            message = f"The context is too short to try {listed(writer.too_long)}."
            self._remark(Finding.of("edge-not-tried", message))

    def send(self, rounds: Sequence[Round], *, pool_requests: float) -> None:
        longest = max(max(longest_of(one)) for round_ in rounds for one in round_.conversations)
        pool = int(pool_requests * self.caches.most_blocks(longest)) or None
        for engine in self._replicas:
            self._try(CacheScenario(rounds, pool), Way(None, engine), needs_a_hit=False)

    def _try(self, scenario: CacheScenario, way: Way, *, needs_a_hit: bool) -> None:
        served, dues = self._send(scenario, way, lists_blocks=False)
        if missed := {(due.tier, due.request.turn) for due in dues if due.is_missed}:
            # Other traffic or a slow store may explain one miss, but not the same one again.
            served, dues = self._send(scenario, way, lists_blocks=True)
            dues = [d for d in dues if not d.is_missed or (d.tier, d.request.turn) in missed]
        self.hits.add(served, dues)
        due_tiers = {due.tier for due in dues}
        offloader = self.caches.offloader
        if offloader and (scenario.needs_a_load or offloader.switched_off_by):
            due_tiers.add("offloader")
        if self._is_alone and (needs_a_hit or self._misses_a_cache):
            due_tiers.add("prefix cache")
        self.tiers = sorted({*self.tiers, *due_tiers}, reverse=True)
        if offloader and not has_room(served, self.caches, "offloader"):
            self._note_no_room("offloader")
        if not scenario.pool_blocks and not has_room(served, self.caches, "prefix cache"):
            self._note_no_room("prefix cache")

    @property
    def _misses_a_cache(self) -> bool:
        """Chosen rounds are about state, and only the scenarios about the cache itself."""
        return not self.caches.prefix_caching and not self._settings.workload.rounds

    def _note_no_room(self, tier: Tier) -> None:
        message = f"The {tier} is too small for some scenarios, so no hit was due there."
        self._remark(Finding.of("hits-not-checked", message, level="warning"))

    def _send(
        self, scenario: CacheScenario, way: Way, *, lists_blocks: bool
    ) -> tuple[list[Served], list[Due]]:
        salt, settings = secrets.token_hex(8), self._settings
        rounds = [replace(one, salt=salt) for one in scenario.rounds]
        witness = Witness(self.audit, is_routed=False, needs_values=False)
        witness.lists_blocks = lists_blocks
        served: list[Served] = []
        with witness.watching(*rounds, way_of=lambda _: way, around=self._pool(scenario)) as seen:
            for one in seen:
                evidence = witness.evidence(one, next(settings.numbers))
                self.examiner.examine(evidence, one, lambda *_: None)
                self._note_hits(served, one, evidence, scenario)
                settings.tell(Route("", self._name), evidence, self._ledger.add(evidence))
                if self._ledger.failed and settings.workload.ends_within_a_round:
                    return [], []
        floods = scenario.needs_a_load and bool(scenario.pool_blocks)
        return served, list(due_hits(served, self.caches, floods=floods))

    @contextmanager
    def _pool(self, scenario: CacheScenario) -> Iterator[None]:
        if scenario.pool_blocks:
            self._probe.prepare_caches(scenario.pool_blocks)
        try:
            yield
        finally:
            if scenario.pool_blocks:
                with suppress(EngineError):  # A dead engine has no pool to give back.
                    self._probe.prepare_caches()

    def _note_hits(
        self,
        served: list[Served],
        seen: Witnessed,
        evidence: RequestEvidence,
        scenario: CacheScenario,
    ) -> None:
        """Adds the request to `served`, and to its evidence the paths that only those show."""
        assert seen.legs is not None
        sent, stints = seen.sent, seen.legs[1].stints
        if not stints:
            return
        is_whole = sent.completion and len(stints) == 1 and not sent.request.is_aborted
        # An eviction of one request's blocks also takes them from all that share its prefix.
        evicts = any(
            request.keep_cached is not None and request.prompt[:_OPENING] == sent.prompt[:_OPENING]
            for round_ in scenario.rounds[: sent.turn[0] + 1]
            for request in round_.requests
        )
        request = Served(
            number=evidence.number,
            label=evidence.label,
            namespace=sent.request.namespace,
            prompt=sent.keys,
            answer=sent.completion.token_ids if sent.completion and is_whole else (),
            turn=sent.turn,
            began_at=stints[0].steps[0].start,
            step_ends=[step.stop for step in stints[0].steps],
            admission=stints[0].admission,
            was_evicted=evicts or bool(scenario.pool_blocks),
        )
        if scenario.pool_blocks and (
            request.local_hit < due_from_prefix_cache(request, served, self.caches)
            or request.admission.offloaded
        ):
            evidence.paths.append("return after an eviction")
        served.append(request)

    def _remark(self, finding: Finding) -> None:
        if finding not in self.remarks:
            self.remarks.append(finding)
