"""Has vLLM plan an engine's cache, from a model built on the meta device.

The engine core's own start-up does the planning, with workers that allocate nothing.
"""

import re
from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import msgspec
import torch
from vllm.config import CompilationMode, set_current_vllm_config
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor.abstract import Executor
from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs
from vllm.v1.worker.utils import AttentionGroup, prepare_kernel_block_sizes
from vllm.v1.worker.worker_base import WorkerBase

from hybridkv.probe.cache_plan.forked import Forked
from hybridkv.probe.cache_plan.platform import NothingOnTheGpu, become_rank_zero, unquantize_weights
from hybridkv.probe.cache_plan.reader import check_whole_on_each_rank, describe_cache
from hybridkv.probe.cache_plan.records import CachePlan
from hybridkv.probe.cache_plan.stages import joined_stages

# This is enough for any context, so vLLM never refuses a plan for the size of its pool.
_AMPLE_MEMORY = 1 << 44


def plan_cache(model: str, flags: Sequence[str]) -> CachePlan:
    return plan_configured(configure(model, flags))[0]


def plan_configured(config: Any) -> tuple[CachePlan, torch.nn.Module]:
    """Also returns the first stage's model, whose parameters have shapes and no values."""
    check_whole_on_each_rank(config)
    config.compilation_config.mode = CompilationMode.NONE
    if current_platform.is_cuda():
        # Triton runs unquantized experts on any GPU, and the search for a faster backend is slow.
        config.kernel_config.moe_backend = "triton"
    with set_current_vllm_config(config), ExitStack() as stack:
        later = [
            stack.enter_context(closing(Forked(partial(_WeightlessWorker, config, stage))))
            for stage in range(1, config.parallel_config.pipeline_parallel_size)
        ]
        first = _WeightlessWorker(config, 0)
        plan = joined_stages(_plan(config, _WeightlessExecutor(config, first, later)))
    pool = config.cache_config
    is_fixed = pool.num_gpu_blocks_override or pool.kv_cache_memory_bytes
    return plan if is_fixed else msgspec.structs.replace(plan, num_blocks=None), first.model


def configure(model: str, flags: Sequence[str]) -> Any:
    arguments = AsyncEngineArgs.from_cli_args(parse_flags(model, flags))
    return arguments.create_engine_config(UsageContext.OPENAI_API_SERVER)


def parse_flags(model: str, flags: Sequence[str]) -> Any:
    words = ["--model", model, *flags]
    parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser(prog="vllm serve"))
    if any(word.startswith("--") and not _knows(parser, word) for word in flags):
        # The API server's own flags take seconds more to import, and most plans have none.
        from vllm.entrypoints.common.cli_args import make_arg_parser

        parser = make_arg_parser(FlexibleArgumentParser(prog="vllm serve"))
    arguments = parser.parse_args(words)
    # These would load the tokenizer.
    arguments.reasoning_parser, arguments.reasoning_config = "", None
    return arguments


def _knows(parser: Any, flag: str) -> bool:
    return re.split("[=.]", flag)[0] in parser._option_string_actions


def build_drafter(config: Any, device: str = "meta") -> torch.nn.Module:
    """Call this once the target is built."""
    speculation = config.speculative_config
    if not speculation.uses_target_hidden_states:
        raise NotImplementedError(f"Speculation by {speculation.method} cannot be planned.")
    layers = config.compilation_config.static_forward_context
    own = set(layers)
    overridden = speculation.apply_draft_overrides(config)
    drafter = build_model(overridden, speculation.draft_model_config, device)
    for name in layers.keys() - own:
        layers[name].is_draft_layer = True
    return drafter


def build_model(config: Any, model_config: Any, device: str = "meta") -> torch.nn.Module:
    if config.quant_config is not None:
        unquantize_weights(config.quant_config)
    with set_default_torch_dtype(model_config.dtype), torch.device(device), NothingOnTheGpu():
        model: torch.nn.Module = initialize_model(config, model_config=model_config)
    return model


class _Planned(Exception):
    """Ends the engine core's start-up at the point where the cache would be allocated."""

    def __init__(self, stages: list[CachePlan]) -> None:
        self.stages = stages


class _WeightlessWorker(WorkerBase):
    """Stands for every rank of one stage of the pipeline."""

    def __init__(self, config: Any, stage: int) -> None:
        become_rank_zero(config, stage)
        super().__init__(config, 0, config.parallel_config.rank, "")
        self._stage = stage
        # Each layer that keeps state enters itself in the config as it is built.
        self.model = build_model(config, config.model_config)
        speculation = config.speculative_config
        if (
            speculation
            and stage == config.parallel_config.pipeline_parallel_size - 1
            and (draft := speculation.draft_model_config)
            and draft is not config.model_config
        ):
            build_drafter(config)
        current_platform.update_block_size_for_backend(config)

    def get_kv_cache_layer_configs(self) -> Any:
        return get_kv_cache_layer_configs(self.vllm_config)

    def extensible_kv_cache_unsupported_reason(self) -> None:
        """An extensible cache has the same pages, and only settles their number later."""

    def determine_available_memory(self) -> int:
        return self.cache_config.kv_cache_memory_bytes or _AMPLE_MEMORY

    def update_max_model_len(self, max_model_len: int) -> None:
        self.model_config.max_model_len = max_model_len

    def describe(self, caches: list[Any]) -> CachePlan:
        config, cache = self.vllm_config, caches[self._stage]
        return describe_cache(config, cache, _kernel_block_sizes(config, cache))


class _WeightlessExecutor(Executor):
    def __init__(self, config: Any, first: _WeightlessWorker, later: list[Forked]) -> None:
        self._first, self._later = first, later
        super().__init__(config)

    def _init_executor(self) -> None: ...

    def initialize_from_config(self, caches: list[Any]) -> None:
        raise _Planned(self.collective_rpc("describe", args=(caches,)))

    def collective_rpc(
        self, method: str, timeout: Any = None, args: Any = (), kwargs: Any = None, **_: Any
    ) -> list[Any]:
        first = getattr(self._first, method)(*args, **kwargs or {})
        return [first, *(stage.call(method, *args, **kwargs or {}) for stage in self._later)]

    def check_health(self) -> None: ...


def _plan(config: Any, executor: _WeightlessExecutor) -> list[CachePlan]:
    core = EngineCore.__new__(EngineCore)
    core.vllm_config, core.model_executor = config, executor
    try:
        core._initialize_kv_caches(config)
    except _Planned as planned:
        return planned.stages
    raise RuntimeError("vLLM's engine core started without allocating a cache.")


def _kernel_block_sizes(config: Any, cache: Any) -> list[int]:
    layers = config.compilation_config.static_forward_context
    by_group = [
        [
            AttentionGroup(layers[name].get_attn_backend(), [name], spec, index)
            for name, spec in group.kv_cache_specs.items()
            if spec.has_layer_views
        ]
        for index, group in enumerate(cache.kv_cache_groups)
    ]
    return prepare_kernel_block_sizes(cache, by_group)
