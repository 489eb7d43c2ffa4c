"""Reads the cache's layout from running engines that carry the probe."""

from contextlib import closing

import msgspec

from hybridkv.client.engine import EngineClient
from hybridkv.launch import Deployment
from hybridkv.probe.cache_plan.records import CachePlan
from hybridkv.probe.protocol import ROUTE, TOKEN_HEADER, read_answers

_TIMEOUT_SECONDS = 60.0


def read_plans(engines: Deployment) -> dict[str, CachePlan]:
    """Returns each engine's plan under its name."""
    token = engines.required_token()
    from hybridkv.probe.capture.messages import DescribeCache  # Imports torch.

    plans = {}
    for name in engines.names():
        with closing(EngineClient(engines, name, _TIMEOUT_SECONDS)) as engine:
            reply = engine.post(ROUTE, msgspec.json.encode(DescribeCache()), {TOKEN_HEADER: token})
        plans[name] = read_answers(reply, CachePlan, name)[0]
    return plans
