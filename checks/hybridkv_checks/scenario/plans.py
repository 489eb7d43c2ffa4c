"""Reads the cache's layout from running engines that carry the probe."""

from collections.abc import Sequence
from contextlib import closing

from hybridkv.client.engine import EngineClient
from hybridkv.client.rpc import call_probe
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
            plans[name] = call_probe(engine, token, ROUTE, DescribeCache(), CachePlan)[0]
    return plans
