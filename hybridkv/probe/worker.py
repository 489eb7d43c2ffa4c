"""Answers the probe's calls on each rank."""

from typing import Any

import msgspec
from vllm.distributed import get_tensor_model_parallel_rank, get_tp_group
from vllm.distributed.kv_transfer import get_kv_transfer_group, has_kv_transfer_group
from vllm.v1.core.sched.scheduler import Scheduler

from hybridkv.compat.differences import chunk_limiter
from hybridkv.probe.cache_plan_reader import describe_running
from hybridkv.probe.facts import DescribeEngine, describe_engine
from hybridkv.probe.hooks import install_hooks
from hybridkv.probe.keeper import Keeper
from hybridkv.probe.layers import survey
from hybridkv.probe.messages import (
    Call,
    Describe,
    DescribeCache,
    RankInfo,
)
from hybridkv.probe.protocol import answered
from hybridkv.probe.recorder import Recorder
from hybridkv.probe.samples.calls import SampleCall
from hybridkv.probe.samples.digester import Digester
from hybridkv.probe.settings import SCHEDULER_CLASS
from hybridkv.probe.tables.calls import Refusal
from hybridkv.probe.tables.tracer import Tracer

_PARALLELISM = {
    "pipeline_parallel_size": "pipeline parallelism",
    "decode_context_parallel_size": "context parallelism",
    "prefill_context_parallel_size": "context parallelism",
}
_SCHEDULER_INTERNALS = ("_connector_finished", chunk_limiter(Scheduler))
_RUNNER_INTERNALS = ("block_tables", "execute_model_state", "kv_caches_by_layer", "kv_connector")


class ProbeExtension:
    """vLLM mixes this into its worker. Until the first call, the worker runs untouched."""

    def hybridkv_probe(self: Any, call: str) -> bytes:
        def work() -> object:
            asked = msgspec.json.decode(call, type=Call)
            if isinstance(asked, DescribeCache):
                return describe_running(self.model_runner)
            if isinstance(asked, DescribeEngine):
                return describe_engine(self.vllm_config)
            probe = _probe_of(self)
            return probe.describe() if isinstance(asked, Describe) else probe.keeper.answer(asked)

        return answered(work)

    def hybridkv_samples(self: Any, call: bytes, ready: list[str]) -> bytes:
        """Called by the engine core alone."""
        asked = msgspec.json.decode(call, type=SampleCall)
        return answered(lambda: _probe_of(self).digester.answer(asked, ready))

    def hybridkv_tables(self: Any, action: str, *args: Any) -> bytes:
        """Called by the engine core alone, with the name of a method of `Tracer`."""

        def work() -> object:
            if not hasattr(self, "_hybridkv_tracer"):
                _check_support(self.model_runner)
                self._hybridkv_tracer = Tracer(self)
            return getattr(self._hybridkv_tracer, action)(*args)

        return answered(work)


class _Probe:
    def __init__(self, runner: Any) -> None:
        _check_support(runner)
        self._runner, self._rank = runner, get_tensor_model_parallel_rank()
        self._replica = runner.parallel_config.data_parallel_index
        self._layers = survey(runner, self._rank)
        self._parts = self._layers.parts
        prefix_caching = runner.cache_config.enable_prefix_caching
        self._recorder = Recorder(self._parts, self._rank, prefix_caching=prefix_caching)
        connector = get_kv_transfer_group() if has_kv_transfer_group() else None
        install_hooks(runner, self._recorder, connector, get_tp_group().barrier)
        self.keeper = Keeper(self._recorder, self._replica, self._rank)
        self.keeper.start_expiring()
        self.digester = Digester(self._recorder, self._rank)

    def describe(self) -> RankInfo:
        config = self._runner.vllm_config
        return RankInfo(
            replica=self._replica,
            parts=[paged.part for paged in self._parts],
            kinds=self._layers.kinds,
            opaque=self._layers.opaque,
            unchecked=self._layers.unchecked,
            bytes_per_token=sum(p.nbytes((0, 1)) for p in self._parts if not p.part.is_recurrent),
            recurrent_bytes=sum(p.nbytes(p.span(1, 1)) for p in self._parts if p.part.is_recurrent),
            max_model_len=self._runner.max_model_len,
            max_batched_tokens=config.scheduler_config.max_num_batched_tokens,
            vocab_size=config.model_config.get_vocab_size(),
            prefix_caching=config.cache_config.enable_prefix_caching,
            async_scheduling=bool(config.scheduler_config.async_scheduling),
            draft_tokens=config.num_speculative_tokens,
            has_experts=bool(config.model_config.is_moe),
        )


def _probe_of(worker: Any) -> _Probe:
    if not hasattr(worker, "_hybridkv_probe"):
        worker._hybridkv_probe = _Probe(worker.model_runner)
    probe: _Probe = worker._hybridkv_probe
    return probe


def _check_support(runner: Any) -> None:
    missing = [name for name in _RUNNER_INTERNALS if not hasattr(runner, name)]
    missing += [name for name in _SCHEDULER_INTERNALS if not hasattr(Scheduler, name)]
    if missing:
        raise Refusal(f"this vLLM lacks internals that the probe needs: {', '.join(missing)}")
    if runner.vllm_config.scheduler_config.scheduler_cls != SCHEDULER_CLASS:
        raise Refusal(f"the engine does not run {SCHEDULER_CLASS}")
    for setting, name in _PARALLELISM.items():
        if getattr(runner.parallel_config, setting) > 1:
            raise Refusal(f"it does not support {name}")
