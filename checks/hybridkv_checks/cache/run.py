"""Drives the cache scenarios over one engine, launched or attached."""

import itertools
from collections.abc import Generator, Sequence
from typing import Any

from hybridkv.errors import UsageError
from hybridkv.launch import Attached, Deployment
from hybridkv_checks.cache.unprobed import UnprobedCacheDriver
from hybridkv_checks.compare.ledger import OF_ONE_ENGINE
from hybridkv_checks.report.builder import CheckBuilder
from hybridkv_checks.report.evidence import Evidence
from hybridkv_checks.report.records import Finding, Report
from hybridkv_checks.scenario.caches import SCENARIOS
from hybridkv_checks.scenario.engines import Probes
from hybridkv_checks.verify.caches import CacheTrial
from hybridkv_checks.verify.driver import Driver, Route, RunSettings
from hybridkv_checks.verify.run import TransferRun
from hybridkv_checks.wording import listed

_OPAQUE = "Only logprobs vouch for opaque attention, whose tokens have no fingerprints."


class CacheRun(TransferRun):
    COMMAND = "verify-cache"

    def _choose_drivers(self, deployment: Deployment, probes: Probes) -> list[Driver]:
        names = deployment.names()
        if len(names) != 1:
            raise UsageError(f"verify-cache checks one engine, and not {listed(names)}.")
        if isinstance(deployment, Attached):
            deployment.require(self.COMMAND, requests=True)
            if deployment.without_probe:
                return [UnprobedCacheDriver(self._settings, Route("", names[0]), deployment)]
        return [CacheDriver(self._settings, names[0], probes)]


class CacheDriver(Driver):
    def __init__(self, settings: RunSettings, name: str, probes: Probes) -> None:
        super().__init__(settings)
        self._route, self._probes = Route("", name), probes
        self._ledger = self.new_ledger(Route(name, name), probes, OF_ONE_ENGINE)
        self._trial: CacheTrial | None = None

    @property
    def failed(self) -> bool:
        return self._ledger.failed or bool(self._trial and self._trial.hits.failed)

    def rounds(self) -> Generator[None, None, None]:
        workload, ledger = self.settings.workload, self._ledger
        self._trial = trial = CacheTrial(
            self.settings, self._probes, self._route.decode, ledger, is_alone=True
        )
        ledger.note_coverage(trial.coverage)
        if trial.coverage.opaque_blocks:
            ledger.note_blind(f"restored: {_OPAQUE.removesuffix('.')}")
        ledger.possible_paths = trial.possible_paths
        if workload.rounds:
            trial.send(workload.rounds, pool_requests=workload.pool_requests)
            return
        for _ in itertools.count() if workload.repeats else [0]:
            sent = ledger.requests
            for _ in trial.lap(workload.scenarios or list(SCENARIOS)):
                yield
                if ledger.requests >= (workload.requests or float("inf")):
                    return
            if ledger.requests == sent:
                return

    def reports(self, environment: dict[str, Any]) -> dict[Route, Report]:
        evidence: Evidence = {}
        remarks = list(self.remarks)
        checks: Sequence[CheckBuilder] = ()
        if trial := self._trial:
            evidence = trial.examiner.limits() | {"scenarios_not_sent": trial.skipped}
            remarks += [*trial.remarks, *([] if self.failed else trial.examiner.gaps())]
            remarks += self._left_out(trial)
            checks = [trial.hits.check(trial.tiers)]
        return {self._route: self._ledger.report(environment, evidence, remarks, checks)}

    def _left_out(self, trial: CacheTrial) -> list[Finding]:
        if isinstance(self._probes.deployment, Attached):
            message = (
                "A running engine is never reset or flooded, so no request met an eviction or a "
                "preemption that other requests caused. The check evicted only its own blocks."
            )
            return [Finding.of("attached-not-flooded", message)]
        workload = self.settings.workload
        is_chosen = workload.scenarios or workload.rounds or workload.repeats
        is_whole = not (is_chosen or self.remarks or self.failed)
        if is_whole and trial.caches.prefix_caching:
            path = "return after an eviction"
            if not self._ledger.paths[path]:
                return [Finding.of("hits-not-checked", f"No request took the path: {path}.")]
        return []
