"""Faulty mechanisms in a worker of vLLM's SimpleCPUOffloadConnector."""

from typing import Any

import torch

from hybridkv.faults.firings import fired
from hybridkv.faults.plugin import Mechanism, breaks_vllm

# By a store's event, the blocks that it writes in the offloader's memory.
_stores: dict[int, list[int]] = {}


@breaks_vllm("SimpleCPUOffloadWorker.bind_connector_metadata", "store-damaged")
def _note_the_store(bind: Mechanism, worker: Any, metadata: Any) -> None:
    _stores[metadata.store_event] = list(metadata.store_cpu_blocks)
    bind(worker, metadata)


@breaks_vllm("SimpleCPUOffloadWorker.build_connector_worker_meta", "store-damaged")
def _damage_what_was_stored(report: Mechanism, worker: Any) -> Any:
    ended = report(worker)
    for event in ended.completed_store_events if ended else ():
        if blocks := _stores.pop(event, None):
            fired()
            with torch.inference_mode():
                for pool in worker.cpu_kv_caches.values():
                    pool[blocks, 0] ^= 1
    return ended


@breaks_vllm("SimpleCPUOffloadWorker.bind_connector_metadata", "load-cut-short")
def _drop_the_last_block(bind: Mechanism, worker: Any, metadata: Any) -> None:
    if len(metadata.load_cpu_blocks) > 1:
        fired()
        metadata.load_cpu_blocks = metadata.load_cpu_blocks[:-1]
        metadata.load_gpu_blocks = metadata.load_gpu_blocks[:-1]
    bind(worker, metadata)
