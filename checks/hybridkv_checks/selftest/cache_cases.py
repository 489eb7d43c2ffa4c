"""Gives the set-up in which `verify-cache` is shown each of its faults."""

import random
import secrets
from contextlib import closing
from dataclasses import replace

from hybridkv.faults.caches import CACHE_FAULTS
from hybridkv.launch import Pair, PairConfig
from hybridkv_checks import verify_cache
from hybridkv_checks.compare.ledger import Ledger
from hybridkv_checks.report.records import Report
from hybridkv_checks.scenario.caches import CacheWriter
from hybridkv_checks.scenario.engines import Probes
from hybridkv_checks.scenario.runner import Way
from hybridkv_checks.scenario.workload import DEFAULT_MEMORY_BUDGET, Workload
from hybridkv_checks.selftest.cases import FaultCase, FaultSetup
from hybridkv_checks.verify.caches import CacheTrial
from hybridkv_checks.verify.driver import RunSettings
from hybridkv_checks.verify.witness import Witness

_WORKLOAD = Workload(scenarios=("salts", "whole-blocks"))


def _check(engine: Pair) -> Report:
    return verify_cache(engine, _WORKLOAD)


def _greedy_answers(engine: Pair) -> list[list[int] | None]:
    """Returns what a user would see. The probe is there only to evict."""
    settings = RunSettings(_WORKLOAD, None, DEFAULT_MEMORY_BUDGET, lambda _: None)
    with closing(Probes(engine)) as probes:
        trial = CacheTrial(settings, probes, "decode", Ledger(), is_alone=True)
        writer = CacheWriter(trial.audit.edges, random.Random(0), trial.caches)
        salt, way = secrets.token_hex(8), Way(None, probes.client("decode"))
        scenarios = map(writer.write, _WORKLOAD.scenarios)
        rounds = [replace(one, salt=salt) for scenario in scenarios for one in scenario.rounds]
        witness = Witness(trial.audit, is_routed=False, needs_values=False)
        with witness.watching(*rounds, way_of=lambda _: way) as seen:
            return [one.sent.completion.token_ids if one.sent.completion else None for one in seen]


CACHE_SETUPS = (
    FaultSetup(
        PairConfig(one_engine=True, router=False, offloader="simple-offload"),
        # Each spoils only state under one run's salts, and no later run has those.
        tuple(FaultCase(fault.name, _check, _greedy_answers, False) for fault in CACHE_FAULTS),
    ),
)
