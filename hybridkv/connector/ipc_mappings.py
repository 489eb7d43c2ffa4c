"""UCX keeps a peer's GPU memory mapped for as long as this process lives, and cannot be told to
let go. All that the connector can do is to say why a replaced peer finds no room."""

import os
from collections.abc import Iterable

from hybridkv.connector.control.executor import logger
from hybridkv.connector.transport import Remote

_VARIABLE = "UCX_CUDA_IPC_CACHE"
_OFF = ("n", "no", "off", "0")


def warn_of_lost_peer(remotes: Iterable[Remote]) -> None:
    is_cached = os.environ.get(_VARIABLE, "").lower() not in _OFF
    if is_cached and any(remote.memory_type == "VRAM" for remote in remotes):
        logger.warning(
            "HybridKVConnector has lost a peer. If that has ended and was reached over cuda_ipc, "
            "its GPU memory stays allocated until this engine ends too. Starting this engine with "
            "%s=n prevents that.",
            _VARIABLE,
        )
