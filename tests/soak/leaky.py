"""The bundled connector, on a D that keeps something of every tenth request, and one block."""

import itertools
import os
import threading

from hybridkv import connector

_finished = itertools.count(1)
_kept, _blocks = [], []


class HybridKVConnector(connector.HybridKVConnector):
    def request_finished_all_groups(self, request, block_ids):
        if self._decode and (number := next(_finished)) % 10 == 0:
            _kept.append((os.dup(2), os.urandom(2 << 20)))
            threading.Thread(target=threading.Event().wait, daemon=True).start()
            # Late, since every rest from then on waits for it in vain. The pool may be full now.
            pool = self._kv_cache_manager.block_pool
            if number >= 300 and not _blocks and pool.get_num_free_blocks():
                _blocks.extend(pool.get_new_blocks(1))
        return super().request_finished_all_groups(request, block_ids)
