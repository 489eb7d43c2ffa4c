"""Every change that lets one process stand for rank 0 of an engine, with no GPU and no weights.

Call `choose_platform` before anything else imports vLLM's layers, which read the platform.
"""

import importlib
import os
import sys
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from hybridkv.host import patches

# These extensions link against the CUDA driver. Planning calls none of their kernels.
_EXTENSIONS = (
    "vllm._C_stable_libtorch",
    "vllm.vllm_flash_attn._vllm_fa2_C",
    "vllm.vllm_flash_attn._vllm_fa3_C",
)
_GPU_MEMORY = 80 << 30


def choose_platform(capability: tuple[int, int] | None) -> None:
    """vLLM's CUDA platform for a GPU of that compute capability, or else the host platform."""
    import vllm.platforms

    vllm.platforms._current_platform = _cuda(capability) if capability else _host()
    if capability:
        _stand_in_for_kernels()
    else:
        # Some layers are refused by the platform's name as they are built.
        patches.patch_worker()
    patches.inspect_models_in_process()


def _host() -> Any:
    from hybridkv.host.platform import HostPlatform

    return HostPlatform()


def _cuda(capability: tuple[int, int]) -> Any:
    # Without this, vLLM asks NVIDIA's server for FlashInfer's kernels, which can change the plan.
    os.environ["VLLM_HAS_FLASHINFER_CUBIN"] = "1"
    for name in _EXTENSIONS:
        sys.modules[name] = ModuleType(name)
    from vllm.platforms.cuda import NonNvmlCudaPlatform
    from vllm.platforms.interface import DeviceCapability

    class ImaginedGpu(NonNvmlCudaPlatform):
        @classmethod
        def get_device_capability(cls, device_id: int = 0) -> Any:
            return DeviceCapability(*capability)

        @classmethod
        def get_device_name(cls, device_id: int = 0) -> str:
            return "sm{}{}".format(*capability)

        @classmethod
        def get_device_total_memory(cls, device_id: int = 0) -> int:
            return _GPU_MEMORY

        @classmethod
        def device_count(cls) -> int:
            return sys.maxsize

        @classmethod
        def num_compute_units(cls, device_id: int = 0) -> int:
            return 1

        @classmethod
        def current_device(cls) -> torch.device:
            return torch.device("meta")

    major, minor = capability
    properties = SimpleNamespace(
        major=major, minor=minor, multi_processor_count=1, total_memory=_GPU_MEMORY
    )
    # What layers ask of CUDA directly as they are built.
    stand_ins = {
        "get_device_capability": lambda device=None: capability,
        "get_device_properties": lambda device=None: properties,
        "current_device": ImaginedGpu.current_device,
        "Stream": torch.cpu.Stream,
        "Event": type("Event", (), {"__init__": lambda *_, **__: None}),
    }
    vars(torch.cuda).update(stand_ins)
    return ImaginedGpu()


class _AbsentKernel:
    """Layers look compiled kernels up as they are built, and ask some what they support."""

    def __call__(self, *arguments: Any) -> bool:
        return False

    def __getattr__(self, overload: str) -> "_AbsentKernel":
        if overload.startswith("__"):
            raise AttributeError(overload)
        return self


def _stand_in_for_kernels() -> None:
    # These modules load first, since they register shape functions for the kernels they find.
    importlib.import_module("vllm._cpu_ops")
    importlib.import_module("vllm._custom_ops")

    class Kernels(type(torch.ops._C)):  # type: ignore[misc]
        def __getattr__(self, name: str) -> Any:
            return super().__getattr__(name) if name.startswith("__") else _AbsentKernel()

    torch.ops._C.__class__ = Kernels


class NothingOnTheGpu(torch.overrides.TorchFunctionMode):
    """Some layers name the GPU for their scratch buffers. Those go to the meta device too."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs["device"] = "meta"
        elif function is torch.tensor and args and isinstance(args[0], int | float):
            # Some layers compute a constant as they are built, and read it back.
            kwargs["device"] = kwargs.get("device") or "cpu"
        return function(*args, **kwargs)


def unquantize_weights(quantization: Any) -> None:
    """Quantized layers refuse to be built without their kernels. K/V quantization stays."""
    from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
    from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod

    quant_method = type(quantization).get_quant_method

    def of_the_cache_only(self: Any, layer: Any, prefix: str) -> Any:
        if isinstance(layer, AttentionLayerBase):
            return quant_method(self, layer, prefix)
        return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None

    type(quantization).get_quant_method = of_the_cache_only


def become_rank_zero(config: Any, stage: int = 0) -> None:
    """Sets up vLLM's parallel groups over torch's fake backend, which has no peers to wait for.

    The process is then the first TP rank of that stage of the pipeline.
    """
    from torch.testing._internal.distributed.fake_pg import FakeStore
    from vllm.distributed import parallel_state

    parallel = config.parallel_config
    ranks = list(range(parallel.world_size_across_dp))
    parallel.rank = rank = stage * parallel.tensor_parallel_size
    torch.distributed.init_process_group(
        "fake", rank=rank, world_size=len(ranks), store=FakeStore()
    )
    new_group = torch.distributed.new_group
    # vLLM asks for a gloo group beside each, and gloo would wait for the other ranks.
    torch.distributed.new_group = lambda ranks, **_: new_group(ranks, backend="fake")

    def silent_group(group_ranks: Any, local_rank: int, backend: str, **options: Any) -> Any:
        name = options.get("group_name")
        return parallel_state.GroupCoordinator(group_ranks, 0, backend, False, group_name=name)

    parallel_state.init_model_parallel_group = silent_group
    parallel_state._WORLD = silent_group([ranks], 0, "fake", group_name="world")
    parallel_state._NODE_COUNT = 1
    parallel_state.initialize_model_parallel(
        parallel.tensor_parallel_size, parallel.pipeline_parallel_size
    )
