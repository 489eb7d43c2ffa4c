"""One answer to each question that vLLM's releases answer differently. It imports no vLLM.

Each function looks at what vLLM has, and not at its version, so that it also serves a build from
main. `contract.py` lists the forms whose loss would otherwise go unnoticed.
"""

import copy
from collections.abc import Collection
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


def cache_dtype_flag(cache_config: Any) -> str:
    """The value of --kv-cache-dtype. From 0.36 on, vLLM splits one that names two types."""
    if of_windows := getattr(cache_config, "sliding_window_cache_dtype", None):
        return f"{cache_config.cache_dtype}_swa_{of_windows}"
    return str(cache_config.cache_dtype)


def checks_sums(kv_transfer_config: Any) -> bool:
    """Whether vLLM checks each load by sums of its own, which it can from 0.36 on."""
    return bool(getattr(kv_transfer_config, "enable_kv_checksum", False))


def hash_lookahead(vllm_config: Any) -> int:
    """How many tokens beyond a block's end two prompts must share, for one to hit the other's."""
    return int(vllm_config.num_hash_lookahead_tokens)


def member_loads(connector: Any, request_id: str, tokens: int) -> list[tuple[int, int]]:
    """The members of a MultiConnector that load a request's `tokens`, in order, with their shares.

    It is empty for any other connector. From 0.36 on, load_policy can split a load between members.
    """
    if plan := getattr(connector, "_load_plans", {}).get(request_id):
        return [(load.connector_index, load.load_range.num_tokens) for load in plan.assignments]
    index = getattr(connector, "_requests_to_connector", {}).get(request_id)
    return [] if index is None else [(index, tokens)]


def default_scheduler(vllm_config: Any) -> Any:
    """The class that vLLM would have chosen, had --scheduler-cls not taken its choice away."""
    unnamed = copy.copy(vllm_config.scheduler_config)
    unnamed.scheduler_cls = None
    # vLLM makes this one choice earlier, as it builds the config, and cannot be asked again.
    if getattr(vllm_config, "diffusion_config", None) is not None:
        name = "DiffusionAsyncScheduler" if unnamed.async_scheduling else "DiffusionScheduler"
        unnamed.scheduler_cls = f"vllm.v1.core.sched.diffusion_scheduler.{name}"
    return unnamed.get_scheduler_cls()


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


def layers_by_stage(cache: Any) -> list[Collection[str]]:
    """Returns nothing without a pipeline. Stages name their layers from 0.36 on."""
    if len(cache.pipeline_stages) < 2:
        return []
    if not hasattr(cache.pipeline_stages[0], "layers"):
        raise ValueError("HybridKVConnector needs vLLM 0.36 for pipeline parallelism on decode.")
    return [stage.layers for stage in cache.pipeline_stages]
