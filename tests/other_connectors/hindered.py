"""vLLM's push connector, and the probe beside it, with mishaps that a file switches on."""

import os
import time
from pathlib import Path

from vllm.distributed.kv_transfer.kv_connector.v1 import nixl
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.push_worker import NixlPushConnectorWorker
from vllm.distributed.parallel_state import GroupCoordinator, get_tensor_model_parallel_rank

from hybridkv.probe.capture.recorder import Recorder

NixlPushConnector = nixl.NixlPushConnector

_poison_load, _barrier = Recorder.poison_load, GroupCoordinator.barrier
_xfer_blocks = NixlPushConnectorWorker._xfer_blocks


def _is_on(mishap):
    return mishap in Path(os.environ["HYBRIDKV_TEST_MISHAPS"]).read_text().split()


def _poison_late(*args, **kwargs):
    if _is_on("slow-rank") and get_tensor_model_parallel_rank() == 1:
        time.sleep(1.5)
    return _poison_load(*args, **kwargs)


def _wait_for_nobody(group):
    if not _is_on("no-barrier"):
        _barrier(group)


def _write_nothing(worker, **given):
    """D is told that its state has come."""
    if not _is_on("lost-write"):
        return _xfer_blocks(worker, **given)
    # vLLM 0.35 keeps the rank in a record.
    rank = given["read_spec"].remote_rank if "read_spec" in given else given["remote_rank"]
    agent = worker._remote_agents[given["dst_engine_id"]][0, rank]
    note = f"{given['remote_request_id']}:{worker.world_size}"
    worker.nixl_wrapper.send_notif(agent, note.encode())
    return None


Recorder.poison_load = _poison_late
GroupCoordinator.barrier = _wait_for_nobody
NixlPushConnectorWorker._xfer_blocks = _write_nothing
