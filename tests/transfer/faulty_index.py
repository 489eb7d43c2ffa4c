"""The bundled connector beside a sparse indexer, with one thing wrong at a time."""

import copy
import dataclasses

from hybridkv.connector.connector import HybridKVConnector
from hybridkv.connector.layout.plan import Route
from hybridkv.connector.pull.digester import Digester
from tests.transfer.faulty_nixl import planted

_plan, _finish = Route.plan, Digester.finish


def _plan_without_scales(route, *extents):
    """So it goes when a part-filled page is cut after its last token's share of bytes."""
    if planted("scales-left-behind"):
        route = copy.copy(route)
        route.links = [dataclasses.replace(link, direct=link.direct[:1]) for link in route.links]
    return _plan(route, *extents)


Route.plan = _plan_without_scales
Digester.finish = lambda *args: None if planted("scales-left-behind") else _finish(*args)


class FaultyIndex(HybridKVConnector):
    has_run = False

    def start_load_kv(self, forward_context, **kwargs):
        super().start_load_kv(forward_context, **kwargs)
        self.has_run = bool(kwargs.get("num_tokens"))

    def wait_for_save(self):
        super().wait_for_save()
        has_run, self.has_run = self.has_run, False
        if planted("old-key-changed") and has_run and self._kv_transfer_config.is_kv_consumer:
            layers = self._vllm_config.compilation_config.static_forward_context
            last = [name for name in layers if "index" in name][-1]
            layers[last].kv_cache[1:, 0, 5] += 1
