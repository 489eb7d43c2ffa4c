"""Every change that each host engine makes to torch, NIXL and vLLM, with its reason."""

import contextlib
import ctypes
import functools
import importlib
import os
import sys
import time
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from hybridkv.compat.inspection import as_loaded, problems
from hybridkv.host.environment import selected_kernels

_NAP_MILLISECONDS = 3
_YIELD_SECONDS = 0.0004
_NIXL_POLL_MICROSECONDS = 100_000
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


@functools.cache
def patch_front_end() -> None:
    """The patches that must be in place before an engine is configured."""
    inspect_models_in_process()
    _let_queue_readers_sleep()
    _allow_kv_checksums()


@functools.cache
def patch_worker() -> None:
    """The patches that must be in place before vLLM's GPU worker is imported."""
    # vLLM's own stand-ins for streams, events and pinned memory.
    importlib.import_module("vllm.v1.worker.cpu.shm")
    patch_front_end()
    _claim_a_recent_gpu()
    _capture_no_graph()
    _let_nixl_sleep()
    _ask_for_nixl_alone()
    _look_for_kernels_in_vllm_alone()
    _decode_delta_nets_in_triton()
    _send_between_stages_over_gloo()
    _allow_ungated_experts()
    _index_as_on_cuda()
    _allow_any_latent_width()
    _copy_out_latent_prefills()
    _compile_nothing()
    _allow_aligned_state_indices()
    _keep_freed_memory()
    _warm_up_no_replacement()

    from hybridkv.host.interpreter import patch_triton

    patch_triton()
    from hybridkv.host import kernels

    if selected_kernels() == "torch":
        kernels.tiles.choose()
    install_kernels()


def install_kernels() -> None:
    from hybridkv.host import kernels

    kernels.install(everything=selected_kernels() == "torch")


@contextlib.contextmanager
def starting_polite_threads() -> Iterator[None]:
    """Threads started inside do not preempt others when they wake.

    gloo's socket thread otherwise preempts the sender that holds its lock, and spins on that lock.
    """
    policy, parameters = os.sched_getscheduler(0), os.sched_getparam(0)
    # Some sandboxes forbid the call, which only costs speed.
    with contextlib.suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, policy, parameters)


def inspect_models_in_process() -> None:
    """vLLM imports a new architecture in a subprocess, only to keep CUDA uninitialised."""
    from vllm.model_executor.models import registry

    if not problems("model-inspection", as_loaded):
        registry._run_in_subprocess = lambda inspect: inspect()


def _let_queue_readers_sleep() -> None:
    """TP workers spin for a second after each message, on cores that their peers need.

    They nap through that second instead. A longer sleep would stall the engine, as the writer
    drops a wake-up that closely follows another.
    """
    from vllm.distributed.device_communicators import shm_broadcast

    wait = shm_broadcast.SpinCondition.wait

    def wait_napping(self: Any, timeout_ms: int | None = None) -> None:
        self.busy_loop_s = 0
        if time.monotonic() < self.last_read + 1:
            timeout_ms = min(timeout_ms or _NAP_MILLISECONDS, _NAP_MILLISECONDS)
        wait(self, timeout_ms)

    shm_broadcast.SpinCondition.wait = wait_napping
    # The engine core spins through each step too, and a worker while a transfer is under way.
    shm_broadcast.sched_yield = lambda: time.sleep(_YIELD_SECONDS)


def _allow_kv_checksums() -> None:
    """vLLM allows them by the platform's name, though Triton's interpreter can run their kernel."""
    with contextlib.suppress(ImportError):
        from vllm.distributed.kv_transfer.kv_checksum import checksum

        checksum.kv_checksum_platform_supported = lambda: True


def _claim_a_recent_gpu() -> None:
    """Triton launchers ask CUDA directly when they choose a tile size."""
    torch.cuda.get_device_capability = lambda device=None: (9, 0)


def _capture_no_graph() -> None:
    """Nemotron 4 asks CUDA directly whether a graph is being captured."""
    torch.cuda.is_current_stream_capturing = lambda: False


def _decode_delta_nets_in_triton() -> None:
    """vLLM asks whether its C++ kernel for drafts can run only if the platform is CUDA."""
    os.environ["VLLM_GDN_DECODE_KERNEL"] = "triton"


def _send_between_stages_over_gloo() -> None:
    """vLLM would first try CUDA's copy engines. By "nccl" it means the group's own backend."""
    os.environ["VLLM_PP_TRANSPORT"] = "nccl"


def _allow_ungated_experts() -> None:
    """vLLM's last check of an MoE config refuses Nemotron's experts by the platform's name."""
    from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig

    check = FusedMoEConfig.__post_init__

    def check_all_but_the_platform(self: Any) -> None:
        try:
            check(self)
        except NotImplementedError as refusal:
            if "is_act_and_mul=False" not in str(refusal):
                raise

    FusedMoEConfig.__post_init__ = check_all_but_the_platform


def _allow_aligned_state_indices() -> None:
    """vLLM finds Kimi K3's state blocks with a kernel whose launcher insists on a GPU tensor."""
    from vllm.v1.worker import mamba_utils

    class ClaimsCuda(torch.Tensor):
        is_cuda = True

    context = getattr(mamba_utils, "MambaSpecDecodeGPUContext", None)
    if context and (compute := getattr(context, "compute_aligned_state_indices", None)):
        context.compute_aligned_state_indices = lambda self, seq_lens, *args: compute(
            self, seq_lens.as_subclass(ClaimsCuda), *args
        )


def _index_as_on_cuda() -> None:
    """The sparse indexer refuses platforms by name. All that it calls on CUDA is replaced."""
    with contextlib.suppress(ImportError, AttributeError):
        from vllm.model_executor.layers.sparse_attn_indexer import SparseAttnIndexer

        SparseAttnIndexer.forward_native = SparseAttnIndexer.forward_cuda


def _allow_any_latent_width() -> None:
    """MLA's metadata takes only the three widths that GPU kernels are built for."""
    with contextlib.suppress(ImportError):
        from vllm.model_executor.layers.attention.mla_attention import MLACommonBackend

        MLACommonBackend.get_supported_head_sizes = classmethod(lambda backend: [])


def _copy_out_latent_prefills() -> None:
    """vLLM's CPU prefill for MLA offers to write in place, and refuses that for cached tokens.

    Kimi's layer takes up the offer when only some of a step's prefills have cached tokens.
    """
    with contextlib.suppress(ImportError):
        from vllm.v1.attention.backends.mla.prefill.cpu_sdpa import CPUSDPAMLAPrefillBackend

        CPUSDPAMLAPrefillBackend.supports_out = lambda backend: False


def _compile_nothing() -> None:
    """Some of vLLM's helpers ask for torch.compile even in eager mode, which takes many seconds."""
    torch.compiler.set_stance("force_eager")


def _warm_up_no_replacement() -> None:
    """Kimi's layer asks a kernel to compile early, which vLLM's wrapper of a replacement cannot."""
    from vllm.triton_utils.dispatcher import KernelOverride

    KernelOverride.register_warmup = lambda self, *args, **kwargs: None


def _look_for_kernels_in_vllm_alone() -> None:
    """To replace a kernel, vLLM searches every loaded module, which takes most of a second."""
    from vllm.triton_utils import dispatcher

    class Sys:
        @property
        def modules(self) -> dict[str, Any]:
            # Two of FlashInfer's kernels are replaced too.
            loaded = list(sys.modules.items())
            return {name: one for name, one in loaded if "vllm" in name or "flashinfer." in name}

    dispatcher.sys = Sys()


def _ask_for_nixl_alone() -> None:
    """To learn NIXL's version, each worker lists every package's files, which takes a second."""
    from vllm.distributed import nixl_utils

    if check := getattr(nixl_utils, "check_nixl_version", None):
        nixl_utils.check_nixl_version = mock.patch(
            "importlib.metadata.packages_distributions", lambda: {"nixl": ["nixl"]}
        )(check)


def _keep_freed_memory() -> None:
    """glibc hands each large tensor back to the kernel, so every step would fault it in again."""
    with contextlib.suppress(AttributeError):
        configure = ctypes.CDLL(None).mallopt
        configure(_M_MMAP_THRESHOLD, 32 << 20)
        configure(_M_TRIM_THRESHOLD, 256 << 20)


def _let_nixl_sleep() -> None:
    """NIXL's Python API gives the progress thread no poll timeout, so each agent spins a core.

    With a timeout the thread still wakes at once on traffic.
    """
    from vllm.distributed import nixl_utils

    # NIXL is imported through vLLM, which sets a UCX limit first.
    if nixl_utils.NixlWrapper is None:
        return
    bindings = importlib.import_module(nixl_utils.NixlWrapper.__module__).nixlBind
    create_agent = bindings.nixlAgent

    def create_sleeping_agent(name: str, config: Any) -> Any:
        config.pthrDelay = config.pthrDelay or _NIXL_POLL_MICROSECONDS
        return create_agent(name, config)

    bindings.nixlAgent = create_sleeping_agent
