"""What vLLM's GPU model runner needs from a platform in order to run on a CPU."""

from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, ClassVar

import psutil
import torch
from vllm.platforms.interface import Platform, PlatformEnum

from hybridkv.host.limits import refuse_what_needs_a_gpu

if TYPE_CHECKING:
    from vllm.config import VllmConfig


class HostPlatform(Platform):
    # PlatformEnum.CPU would select another runner, and C++ kernels that the CUDA wheel lacks.
    _enum = PlatformEnum.OOT
    device_name = "cpu"
    device_type = "cpu"
    dispatch_key = "CPU"
    dist_backend = "gloo"
    supported_dtypes: ClassVar = [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def pre_register_and_update(cls, parser: Any = None) -> None:
        from hybridkv.host import patches

        patches.patch_front_end()

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: "VllmConfig") -> None:
        from vllm.config import CompilationMode, CUDAGraphMode

        if (model := vllm_config.model_config) is not None:
            refuse_what_needs_a_gpu(model.architectures, vars(model.hf_text_config))
            model.enforce_eager = True
        vllm_config.compilation_config.mode = CompilationMode.NONE
        vllm_config.compilation_config.cudagraph_mode = CUDAGraphMode.NONE
        vllm_config.compilation_config.custom_ops = ["none"]

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        if vllm_config.parallel_config.worker_cls == "auto":
            vllm_config.parallel_config.worker_cls = "hybridkv.host.worker.HostWorker"
        vllm_config.parallel_config.disable_custom_all_reduce = True
        vllm_config.kernel_config.enable_jit_warmup = False

    @classmethod
    def get_attn_backend_cls(
        cls, selected_backend: Any, attn_selector_config: Any, num_heads: int | None = None
    ) -> str:
        from vllm.v1.attention.backends.registry import AttentionBackendEnum

        name = "TRITON_MLA" if attn_selector_config.use_mla else "TRITON_ATTN"
        if attn_selector_config.use_mla and attn_selector_config.use_sparse:
            name = "HOST_MLA_SPARSE"
        if selected_backend is not None and selected_backend.name != name:
            raise ValueError(
                f"The host platform has only the {name} backend, not {selected_backend.name}."
            )
        if name == "HOST_MLA_SPARSE":
            return "hybridkv.host.sparse_mla.HostSparseBackend"
        return AttentionBackendEnum[name].get_path()

    @classmethod
    def get_mla_prefill_backend_cls(cls, mla_selector_config: Any) -> Any:
        from vllm.v1.attention.backends.mla.prefill.cpu_sdpa import CPUSDPAMLAPrefillBackend

        return CPUSDPAMLAPrefillBackend

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return "hybridkv.host.communicator.HostCommunicator"

    @classmethod
    def support_hybrid_kv_cache(cls) -> bool:
        return True

    @classmethod
    def inference_mode(cls) -> AbstractContextManager[None]:
        return torch.no_grad()

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return "cpu"

    @classmethod
    def get_device_total_memory(cls, device_id: int = 0) -> int:
        return psutil.virtual_memory().total

    @classmethod
    def get_current_memory_usage(cls, device: torch.device | None = None) -> float:
        return float(psutil.Process().memory_info().rss)

    @classmethod
    def num_compute_units(cls, device_id: int = 0) -> int:
        return 1

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False

    @classmethod
    def discover_numa_topology(cls) -> list[list[int]]:
        return []

    @classmethod
    def manual_seed_all(cls, seed: int) -> None:
        """vLLM has seeded the CPU's generator already."""

    @classmethod
    def get_punica_wrapper(cls) -> str:
        """These are vLLM's own LoRA operations in torch."""
        return "vllm.lora.punica_wrapper.punica_cpu.PunicaWrapperCPU"

    @classmethod
    def set_device(cls, device: torch.device) -> None:
        """The host has only one device, so there is nothing to select."""

    @classmethod
    def import_kernels(cls) -> None:
        """The wheel's compiled kernels need a CUDA driver."""

    @classmethod
    def check_runner_kv_caches_multi_layer(cls) -> None:
        """Layers may share an index, as they may on CUDA."""
