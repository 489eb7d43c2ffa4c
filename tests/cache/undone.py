"""Two connectors, each in an engine where a file names one of vLLM's fixes to undo."""

import functools
import os
from pathlib import Path

from vllm.distributed.kv_transfer.kv_connector.v1.offloading.scheduler import (
    OffloadingConnectorScheduler,
)
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.worker import OffloadingConnectorWorker
from vllm.distributed.kv_transfer.kv_connector.v1.offloading_connector import OffloadingConnector
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.core.single_type_kv_cache_manager import MambaManager

from hybridkv.connector.connector import HybridKVConnector

__all__ = ["HybridKVConnector", "OffloadingConnector"]


def undoes(fix, owner, name):
    def install(old_code):
        fixed = getattr(owner, name)

        @functools.wraps(fixed)
        def choose(*args, **kwargs):
            is_undone = Path(os.environ["UNDONE_FIX"]).read_text() == fix
            return old_code(fixed, *args, **kwargs) if is_undone else fixed(*args, **kwargs)

        setattr(owner, name, choose)

    return install


@undoes("vllm#51100", OffloadingConnectorScheduler, "_lookup")
def _load_up_to_the_last_token(look_up, scheduler, *args, **kwargs):
    alignment, scheduler._mamba_align_size = scheduler._mamba_align_size, None
    try:
        return look_up(scheduler, *args, **kwargs)
    finally:
        scheduler._mamba_align_size = alignment


@undoes("vllm#29387", MambaManager, "has_unmaterialized_hit")
def _hit_state_that_this_step_has_yet_to_compute(*_):
    return False


@undoes("vllm#48425", Scheduler, "_get_local_prefix_cache_hit")
def _take_the_hit_of_attention_for_all_groups(_, scheduler, *args):
    return *scheduler.kv_cache_manager.get_computed_blocks_for_connector(*args)[:3], False


@undoes("vllm#51113", Scheduler, "_mamba_block_aligned_split")
def _end_chunks_anywhere(_, scheduler, request, new_tokens, *args, **kwargs):
    return new_tokens


@undoes("vllm#51113", MambaManager, "prepare_prefill_checkpoint")
def _note_no_state_as_inside_a_block(prepare, manager, *args, **kwargs):
    result = prepare(manager, *args, **kwargs)
    manager._mid_block_states.clear()
    return result


@undoes("vllm#29870", OffloadingConnectorWorker, "handle_preemptions")
def _reuse_blocks_before_their_store(handle, worker, metadata):
    metadata.jobs_to_flush = None
    handle(worker, metadata)


@undoes("adapters' keys", kv_cache_utils, "_gen_lora_extra_hash_keys")
def _hash_no_adapter(*_):
    return []


@undoes("images' keys", kv_cache_utils, "_gen_mm_extra_hash_keys")
def _hash_no_image(_, request, start, end, first_item):
    return [], first_item
