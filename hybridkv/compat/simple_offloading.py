"""Lets vLLM's SimpleCPUOffloadConnector copy on the host platform.

Only the copy itself is ours. vLLM's thread still makes it, so stores and loads end some time after
their step, as they do on a GPU.
"""

from typing import Any

import torch
from vllm.v1.simple_kv_offload import copy_backend

from hybridkv.compat.offloading import FinishedEvent

Caches = dict[str, torch.Tensor]


def copy_on_the_host() -> None:
    """Call in a worker before its connector is made."""
    copy_backend.build_params = _pair_up
    copy_backend.copy_blocks = _copy_blocks
    torch.Event = FinishedEvent  # type: ignore[misc, assignment]
    torch.cuda.Stream.priority_range = staticmethod(lambda: (0, 0))  # type: ignore[method-assign, assignment]


def _pair_up(sources: Caches, targets: Caches, *_: Any, **__: Any) -> Any:
    return [(sources[name], targets[name]) for name in sources]


def _copy_blocks(sources: list[int], targets: list[int], pairs: Any) -> None:
    with torch.inference_mode():
        for source, target in pairs:
            target[targets] = source[sources]
