"""The class that --worker-extension-cls names. It answers the probe's calls on each rank.

What stands on vLLM is imported by the call that needs it. So a release that has moved something
costs that call alone, and never the engine's start.
"""

from typing import TYPE_CHECKING, Any

import msgspec

from hybridkv.connector_table import MULTI
from hybridkv.probe.capture.messages import Call, Describe, DescribeCache, SumWeights
from hybridkv.probe.facts import DescribeEngine, describe_engine
from hybridkv.probe.guard import Refusal, guard
from hybridkv.probe.protocol import answered, refuse_unless_supported
from hybridkv.probe.samples.calls import SampleCall

if TYPE_CHECKING:
    from hybridkv.probe.capture.rank import RankProbe

_PARALLELISM = {
    "decode_context_parallel_size": "context parallelism",
    "prefill_context_parallel_size": "context parallelism",
}


class ProbeExtension:
    """vLLM mixes this into its worker. Until the first call, the worker runs untouched."""

    def hybridkv_probe(self: Any, call: str) -> bytes:
        def work() -> object:
            guard.refuse_if_off()
            asked = msgspec.json.decode(call, type=Call)
            if isinstance(asked, DescribeEngine):
                refuse_unless_supported()
                return describe_engine(self.vllm_config)
            if isinstance(asked, DescribeCache):
                refuse_unless_supported("layout")
                from hybridkv.probe.cache_plan.reader import describe_running

                return describe_running(self.model_runner)
            if isinstance(asked, SumWeights):
                from hybridkv.probe.capture.weights import weight_sums

                return weight_sums(self.model_runner.get_model())
            probe = _probe_of(self)
            return probe.describe() if isinstance(asked, Describe) else probe.store.answer(asked)

        return answered(work)

    def hybridkv_samples(self: Any, call: bytes, ready: list[str]) -> bytes:
        """Called by the engine core alone."""

        def work() -> object:
            guard.refuse_if_off()
            asked = msgspec.json.decode(call, type=SampleCall)
            return _probe_of(self).digester.answer(asked, ready)

        return answered(work)

    def hybridkv_tables(self: Any, action: str, *args: Any) -> bytes:
        """Called by the engine core alone, with the name of a method of `WorkerTracer`."""

        def work() -> object:
            # Stopping rids the pool of poison, which an engine needs most once the probe is off.
            if action != "stop":
                guard.refuse_if_off()
            if not hasattr(self, "_hybridkv_tracer"):
                _check_support(self.vllm_config, "scan-tables")
                from hybridkv.probe.tables.tracer import WorkerTracer

                self._hybridkv_tracer = WorkerTracer(self)
                guard.refuse_if_off()
            return getattr(self._hybridkv_tracer, action)(*args)

        return answered(work)


def _probe_of(worker: Any) -> "RankProbe":
    if not hasattr(worker, "_hybridkv_probe"):
        _check_support(worker.vllm_config, "probe")
        if (transfer := worker.vllm_config.kv_transfer_config) and transfer.kv_connector == MULTI:
            refuse_unless_supported("probe-members")
        from hybridkv.probe.capture.rank import RankProbe

        worker._hybridkv_probe = guard.run("its start", lambda: RankProbe(worker.model_runner))
        guard.refuse_if_off()
    probe: RankProbe = worker._hybridkv_probe
    return probe


def _check_support(config: Any, feature: str) -> None:
    refuse_unless_supported(feature)
    for setting, name in _PARALLELISM.items():
        if getattr(config.parallel_config, setting) > 1:
            raise Refusal(f"it does not support {name}")
    if config.speculative_config and config.parallel_config.pipeline_parallel_size > 1:
        # An earlier stage hears which drafts were accepted only some steps later.
        raise Refusal("it does not support pipeline parallelism with speculative decoding")
