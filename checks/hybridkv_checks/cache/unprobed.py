"""Sends the cache scenarios that need no probe, and judges what HTTP shows."""

import itertools
import random
import secrets
from collections.abc import Generator
from contextlib import closing
from dataclasses import replace

from hybridkv.client.engine import EngineClient
from hybridkv.client.metrics import Metrics
from hybridkv.errors import UsageError
from hybridkv.launch import Attached
from hybridkv.probe.caches.calls import CacheRules
from hybridkv_checks.compare.cache_settings import CacheSettings
from hybridkv_checks.compare.counters import Counters, Sources
from hybridkv_checks.compare.ledger import Ledger
from hybridkv_checks.report.builder import CheckBuilder
from hybridkv_checks.report.records import Finding
from hybridkv_checks.scenario.caches import SCENARIOS, WITH_HITS, CacheWriter
from hybridkv_checks.scenario.runner import Way, run_round
from hybridkv_checks.verify.driver import Route, RunSettings
from hybridkv_checks.verify.http_outputs import HttpOutputs
from hybridkv_checks.verify.unprobed import UnprobedDriver
from hybridkv_checks.wording import counted, listed

_OVER_HTTP = ("block-edges", "whole-blocks", "generated-answer", "branches", "twins", "busy-batch")


class UnprobedCacheDriver(UnprobedDriver):
    def __init__(self, settings: RunSettings, route: Route, engines: Attached) -> None:
        super().__init__(settings, route, engines)
        self._names = [route.decode]
        self._ledger = Ledger(("outputs",), self._explain, settings.workload.allow)
        self._served: Sources | None = None
        self._is_off = self._is_hit_due = False
        asked = settings.workload.scenarios or list(SCENARIOS)
        self._sent = [name for name in asked if name in _OVER_HTTP]
        self._unsent = [name for name in asked if name not in _OVER_HTTP]
        if not self._sent:
            raise UsageError(f"The scenario {asked[0]} needs the probe.")
        if self._unsent:
            message = f"With no probe, these scenarios were left out: {listed(self._unsent, 9)}."
            self.remarks.append(Finding.of("attached-not-flooded", message))

    def rounds(self) -> Generator[None, None, None]:
        workload = self.settings.workload
        with closing(EngineClient(self._engines, self._route.decode)) as engine:
            self._prefill = self._decode = engine
            self._way, self._counters = Way(None, engine), Counters([engine])
            edges, before = self._guess_edges(), self._counters.read()
            self._outputs = HttpOutputs(self._way, engine, (), edges)
            self._noise = self._outputs.noise
            self._is_off = before is not None and Metrics.of(engine).prefix_caching is False
            block = max(edges.block_sizes)
            rules = CacheRules(
                block=block, match_unit=block, lookahead=0, retention_interval=0, free_blocks=0
            )
            caches = CacheSettings(rules=rules, groups=(), prefix_caching=True)
            writer = CacheWriter(edges, random.Random(workload.seed), caches)
            for name in itertools.cycle(self._sent) if workload.repeats else self._sent:
                salt = secrets.token_hex(8)
                scenario = writer.write(name)
                self._is_hit_due |= name in WITH_HITS and not scenario.is_cut_short
                for round_ in scenario.rounds:
                    for sent in run_round(replace(round_, salt=salt), lambda _: self._way):
                        evidence = self._evidence(sent, "not-applicable", salt)
                        self.settings.tell(self._route, evidence, self._ledger.add(evidence))
                if before and (now := self._counters.read()):
                    self._served = Sources(*(a - b for a, b in zip(now, before, strict=True)))
                yield
                if self._ledger.requests >= (workload.requests or float("inf")):
                    return

    def _more_checks(self) -> list[CheckBuilder]:
        """Other traffic can only add to the counters, so they can show only that nothing hits."""
        tokens = self._served.cached + self._served.loaded if self._served else 0
        check = CheckBuilder("hits", f"the engine counted {counted(tokens, 'cached token')}")
        check.evidence["scenarios_not_sent"] = dict.fromkeys(self._unsent, "it needs the probe")
        if self._is_off:
            message = "--no-enable-prefix-caching switches the prefix cache off."
            check.add("caching-off", message, where={"flag": "--no-enable-prefix-caching"})
        elif self._served is None or not any(self._served):
            check.add("hits-not-checked", "The engine publishes no count of its cached tokens.")
        elif not tokens and not self._is_hit_due:
            check.add("hits-not-checked", "No prompt that had to hit was sent.")
        elif not tokens:
            check.add("never-hits", "The prefix cache never hits, though prompts were repeated.")
        return [check]
