"""Reads the cache's layout from running engines that carry the probe."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

from hybridkv.client.engine import EngineClient
from hybridkv.client.rpc import call_probe
from hybridkv.client.stages import joined_plan
from hybridkv.compat.known_bugs import PairFacts, Side
from hybridkv.errors import EngineError
from hybridkv.launch import Deployment
from hybridkv.probe.cache_plan.records import CachePlan
from hybridkv.probe.protocol import ROUTE

_TIMEOUT_SECONDS = 60.0


def read_plans(engines: Deployment, names: Sequence[str] = ()) -> dict[str, CachePlan]:
    """Returns the plan of each of the named engines, or of all, under its name."""
    token = engines.required_token()
    from hybridkv.probe.capture.messages import DescribeCache  # Imports torch.

    plans = {}
    for name in names or engines.names():
        with closing(EngineClient(engines, name, _TIMEOUT_SECONDS)) as engine:
            plans[name] = joined_plan(call_probe(engine, token, ROUTE, DescribeCache(), CachePlan))
    return plans


def read_pair_facts(engines: Deployment, route: Sequence[str]) -> PairFacts:
    """Returns what decides which known bugs a prefill and a decode engine have."""
    try:
        plans = read_plans(engines, list(dict.fromkeys(route)))
        facts = PairFacts.of_plans(*(plans[name] for name in route))
        # The bugs of a connector between two engines excuse nothing in one engine alone.
        return facts if len(plans) > 1 else replace(facts, connectors=())
    except EngineError:
        # A fault stands all the same, though under no bug's name.
        return PairFacts(prefill=Side(), decode=Side())
