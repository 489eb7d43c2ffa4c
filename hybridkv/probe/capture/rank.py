"""The probe on one rank, once a check has asked for its captures."""

from typing import Any

from vllm.distributed import get_tensor_model_parallel_rank, get_tp_group
from vllm.distributed.kv_transfer import get_kv_transfer_group, has_kv_transfer_group

from hybridkv.probe.capture.hooks import install_barrier, install_hooks
from hybridkv.probe.capture.layers import survey
from hybridkv.probe.capture.messages import RankInfo
from hybridkv.probe.capture.recorder import Recorder
from hybridkv.probe.capture.store import CaptureStore
from hybridkv.probe.samples.digester import Digester


class RankProbe:
    def __init__(self, runner: Any) -> None:
        install_barrier(runner, get_tp_group().barrier)
        self._runner, self._rank = runner, get_tensor_model_parallel_rank()
        self._replica = runner.parallel_config.data_parallel_index
        self._layers = survey(runner, self._rank)
        self._parts = self._layers.parts
        prefix_caching = runner.cache_config.enable_prefix_caching
        self._recorder = Recorder(self._parts, self._rank, prefix_caching=prefix_caching)
        connector = get_kv_transfer_group() if has_kv_transfer_group() else None
        install_hooks(runner, self._recorder, connector)
        self.store = CaptureStore(self._recorder, self._replica, self._rank)
        self.store.start_expiring()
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
