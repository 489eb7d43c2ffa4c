"""Runs a process in which one NIXL agent reads another's memory, as the bundled connector does."""

import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from hybridkv.connector.layout.plan import Runs
from hybridkv.connector.transport import Transfers, Transport

_BYTES = 4 << 20
_SECONDS = 30.0


def read_over_loopback(device: torch.device) -> dict[str, int]:
    source = torch.randint(256, (_BYTES,), dtype=torch.uint8).to(device)
    # Every byte starts wrong, so one that is never written cannot pass.
    target = ~source
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    owner, reader = Transport(device), Transport(device)
    owner.register(source)
    reader.register(target)
    peer: Any = SimpleNamespace(
        agent=owner.metadata(), memory_type=owner.memory_type, device=owner.device
    )
    remote = reader.connect(peer)
    reads = Transfers(reader)
    run = (source.data_ptr(), target.data_ptr(), _BYTES)
    reads.start([(remote, Runs(*(np.array([number]) for number in run)))])
    reads.finish(_SECONDS)
    reader.disconnect(remote)
    reader.close()
    owner.close()
    return {"bytes": _BYTES, "differing": int((source != target).sum())}


if __name__ == "__main__":
    result = read_over_loopback(torch.device(sys.argv[2], 0))
    Path(sys.argv[1]).write_text(json.dumps(result))
    # Where RDMA drivers are installed, NIXL's libnl and the system's crash in their exit handlers.
    os._exit(0)
