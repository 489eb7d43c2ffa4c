"""One answer to each question that vLLM's releases answer differently. It imports no vLLM.

Each function looks at what vLLM has, and not at its version, so that it also serves a build from
main. `contract.py` lists every form that is tried here.
"""

from math import prod
from typing import Any

# By kernel, from a parameter's name in an older release to its name in the newest.
_RENAMED_KERNEL_PARAMETERS = {
    "vllm.model_executor.layers.mamba.checkpoint.store_cache_checkpoints_kernel": {
        "HAS_TOKEN_MAP": "has_token_map"
    },
}


def renamed_parameters(kernel: str) -> dict[str, str]:
    """The host platform's kernels take their parameters by the newest release's names."""
    return _RENAMED_KERNEL_PARAMETERS.get(kernel, {})


def chunk_limiter(scheduler: object) -> str:
    """The method that has the last word on a chunk's length, for running and waiting requests."""
    if hasattr(scheduler, "_reserve_prefill_lookahead"):  # 0.35
        return "_reserve_prefill_lookahead"
    return "_clip_prefill_chunk_end"


def planned_checkpoints(scheduler_output: Any) -> list[tuple[str, int, int]] | None:
    """The request, cache group and block of each recurrent checkpoint that a step is to write.

    None on 0.35, where a checkpoint goes to a column of the request's own table.
    """
    if not hasattr(scheduler_output, "mamba_prefill_checkpoints"):
        return None
    return [
        (request, group, block)
        for group, by_request in (scheduler_output.mamba_prefill_checkpoints or {}).items()
        for request, (_, block) in by_request.items()
    ]


def window_cache_dtype(cache_config: Any) -> str | None:
    """The type of sliding windows' K/V, where it is not that of other layers. 0.35 has one type."""
    return getattr(cache_config, "sliding_window_cache_dtype", None)


def state_offsets(spec: Any) -> list[int]:
    """The byte at which each state tensor begins in a page of a `MambaSpec`."""
    if hasattr(spec, "split"):
        import torch

        page = torch.empty((1, 1, 1, spec.page_size_bytes), dtype=torch.int8, device="meta")
        return [view.storage_offset() for view in spec.split(page).values()]
    # The spec of 0.35 cannot be asked.
    offsets, offset = [], 0
    for shape, dtype in zip(spec.shapes, spec.dtypes, strict=True):
        offsets.append(offset)
        size = prod(shape) * dtype.itemsize
        offset += size + -size % spec.state_alignment
    return offsets
