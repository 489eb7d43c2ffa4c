"""vLLM's own KV checksum over the benchmark's cache. Importing this needs vLLM 0.36 or later.

Only the views are made here. The launches, their grouping and the host's work are vLLM's.
"""

from types import SimpleNamespace

import torch
from vllm.distributed.kv_transfer.kv_checksum.checksum import (
    MAX_KV_HEADS_PER_LAYER,
    KVChecksumBlocks,
)
from vllm.distributed.kv_transfer.kv_checksum.worker import (
    _NO_DCP,
    KVChecksumWorker,
    PendingKVChecksums,
    _GroupPlan,
    _LayerView,
)


def _pieces(view, part, is_recurrent):
    """From our [block, position, unit, word] to vLLM's [block, 1, head, token, piece]."""
    by_unit = view.permute(0, 2, 1, 3)
    if not is_recurrent:
        return by_unit.view(torch.int64).unsqueeze(1)
    return by_unit.view(torch.int16).view(len(view), 1, part.units // part.grain, 1, -1)


def checksummer(memory, extent):
    """A function that sums `extent`, and returns each group's sums once they are on the host."""
    groups, views = memory.map.groups, {}
    for number, layer in enumerate(memory.map.layers):
        first = number * MAX_KV_HEADS_PER_LAYER
        for part, view in zip(layer.page.parts, memory.views[number], strict=True):
            pieces = _pieces(view, part, groups[layer.page.group].recurrent)
            views.setdefault(layer.page.group, []).append(_LayerView(pieces, first, (1, 0)))
            first += pieces.shape[2]
    plans = {index: _GroupPlan.create(own, _NO_DCP) for index, own in views.items()}
    worker = SimpleNamespace(_block_sizes=[group.block_size for group in groups])
    live = {
        index: (0, (ids[-1:] if groups[index].recurrent else ids).tolist())
        for index, ids in enumerate(extent.table)
    }

    def checksum():
        pending = PendingKVChecksums((0, 0, 0), frozenset(), {}, {})
        KVChecksumWorker._compute(worker, {"": KVChecksumBlocks(extent.end, live)}, pending, plans)
        sums = [values.to("cpu", non_blocking=True) for *_, values in pending._groups]
        if not memory.on_host:
            torch.cuda.synchronize(memory.device)
        return sums

    return checksum
