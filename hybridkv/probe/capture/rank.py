"""The probe on one rank, once a check has asked for its captures."""

from typing import Any

import torch
from vllm.distributed import get_pp_group, get_tensor_model_parallel_rank, get_tp_group
from vllm.distributed.kv_transfer import get_kv_transfer_group, has_kv_transfer_group

from hybridkv.probe.capture.hooks import install_barrier, install_hooks
from hybridkv.probe.capture.layers import survey
from hybridkv.probe.capture.messages import RankInfo
from hybridkv.probe.capture.recorder import Recorder
from hybridkv.probe.capture.store import CaptureStore
from hybridkv.probe.facts import describe_engine
from hybridkv.probe.history.fingerprinter import poison_fingerprint
from hybridkv.probe.samples.digester import Digester


class RankProbe:
    def __init__(self, runner: Any) -> None:
        connector = get_kv_transfer_group() if has_kv_transfer_group() else None
        if connector is not None:
            install_barrier(runner, connector, get_tp_group().barrier)
        self._runner, self._stage = runner, get_pp_group().rank_in_group
        self._rank = self._stage * get_tp_group().world_size + get_tensor_model_parallel_rank()
        self._replica = runner.parallel_config.data_parallel_index
        self._layers = survey(runner, self._rank)
        self._parts = self._layers.parts
        self._engine = engine = describe_engine(runner.vllm_config)
        self._recorder = Recorder(
            self._parts,
            self._rank,
            prefix_caching=engine.prefix_caching,
            draft_tokens=engine.draft_tokens,
            has_output=get_pp_group().is_last_rank,
        )
        install_hooks(runner, self._recorder, connector)
        self.store = CaptureStore(self._recorder, self._replica, self._rank)
        self.store.start_expiring()
        self.digester = Digester(self._recorder, self._rank)

    def describe(self) -> RankInfo:
        return RankInfo(
            engine=self._engine,
            arithmetic=self._arithmetic(),
            replica=self._replica,
            stage=self._stage,
            parts=[paged.part for paged in self._parts],
            kinds=self._layers.kinds,
            opaque=self._layers.opaque,
            unchecked=self._layers.unchecked,
            bytes_per_token=sum(p.nbytes((0, 1)) for p in self._parts if not p.part.is_recurrent),
            recurrent_bytes=sum(p.nbytes(p.span(1, 1)) for p in self._parts if p.part.is_recurrent),
            poison=[poison_fingerprint(paged) for paged in self._parts],
        )

    def _arithmetic(self) -> dict[str, str]:
        config, device = self._runner.vllm_config, self._runner.device
        groups = [group for alike in self._runner.attn_groups for group in alike]
        return {
            "TP": str(self._engine.tp),
            "expert parallelism": str(config.parallel_config.enable_expert_parallel),
            "dtype": self._engine.dtype,
            "vLLM": self._engine.vllm,
            "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
            "kernels": self._engine.kernels,
            "backends": ", ".join(sorted({group.backend.__name__ for group in groups})),
            "compilation": str(config.compilation_config.mode),
        }
