"""The connector, with mishaps for the engine tests. A request picks one by a word in its id."""

import os
import time
from pathlib import Path

from hybridkv.connector import HybridKVConnector
from tests.connector.waiting import until

GATES_VARIABLE = "HYBRIDKV_TEST_GATES"


class FaultyConnector(HybridKVConnector):
    def register_kv_caches(self, kv_caches):
        super().register_kv_caches(kv_caches)
        if self._loader is None:
            return
        from vllm.distributed import get_tp_group

        read, group = self._loader.read, get_tp_group()

        def read_with_mishaps(load, peer, plan):
            request_id = load.order.request_id
            if "gated" in request_id:
                self._wait_at_gate(group.rank_in_group)
            read(load, peer, plan)
            # On one rank only: the others' success must not save the request.
            if group.is_last_rank:
                for part in ("kv", "conv.B", "ssm"):
                    if f"flip-{part}" in request_id:
                        self._flip_a_bit(load.extent, part)

        self._loader.read = read_with_mishaps
        load_and_check = self._loader._load

        def damage_after_the_check(load, fence):
            load_and_check(load, fence)
            if "late-flip" in load.order.request_id:
                self._flip_a_bit(load.extent, "kv")

        self._loader._load = damage_after_the_check

    def wait_for_save(self):
        """While the file "crawl" exists, each step of a pushed prefill takes a while."""
        if self._orders.pushes and (Path(os.environ[GATES_VARIABLE]) / "crawl").exists():
            time.sleep(0.5)
        super().wait_for_save()

    def _wait_at_gate(self, rank):
        gates = Path(os.environ[GATES_VARIABLE])
        (gates / f"waiting-{rank}").touch()
        until((gates / "open").exists, seconds=60, pause=0.01)

    def _flip_a_bit(self, extent, name):
        import numpy as np

        for layer, views in zip(self._memory.map.layers, self._memory.views, strict=True):
            for part, view in zip(layer.page.parts, views, strict=True):
                if part.name == name:
                    last = np.array([extent.positions(layer.page, part)[-1]])
                    (block,), (slot,) = extent.locate(layer.page, part, last)
                    view.numpy()[block, slot, 0, 0] ^= 1
                    return
