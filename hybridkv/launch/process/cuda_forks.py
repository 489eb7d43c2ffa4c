"""When a process that is bound for a GPU may be forked. None of this has run on one.

A fork cannot use CUDA once its parent has initialized the driver, and it keeps whatever the imports
learnt about the parent's GPU. Wherever either is in doubt, the command is executed instead.
"""

import ctypes
import importlib
import os
from collections.abc import Mapping

from hybridkv.compat.inspection import as_loaded, problems

START_METHOD_VARIABLE = "VLLM_WORKER_MULTIPROC_METHOD"
_COMPATIBILITY_VARIABLE = "VLLM_ENABLE_CUDA_COMPATIBILITY"
_CUDA_ERROR_NOT_INITIALIZED = 3


def setting_against(env: Mapping[str, str]) -> str | None:
    """The variable of an engine's environment that rules forks out, if one does."""
    if env.get(START_METHOD_VARIABLE, "fork") != "fork":
        return START_METHOD_VARIABLE
    # vLLM then edits LD_LIBRARY_PATH, which only a newly executed process reads.
    if env.get(_COMPATIBILITY_VARIABLE, "").strip().lower() in ("1", "true"):
        return _COMPATIBILITY_VARIABLE
    return None


def driver_is_initialized() -> bool:
    """Never loads or initializes the driver: until `cuInit`, its calls all give one error."""
    try:
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        return False
    return driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _CUDA_ERROR_NOT_INITIALIZED


def vllm_would_fork() -> bool:
    """Call after the imports. From here on vLLM asks the driver, too, before it forks.

    vLLM spawns instead under WSL, or where torch has initialized CUDA. But another library can do
    that without torch, now or while an engine starts, and so can NVML under some drivers.
    """
    processes = vars(importlib.import_module("vllm.utils.system_utils"))
    if problems("gpu-forks", as_loaded):
        return False
    by_torch = processes["cuda_is_initialized"]
    processes["cuda_is_initialized"] = lambda: by_torch() or driver_is_initialized()
    method = processes["get_mp_context"]().get_start_method()
    return method == "fork" and not driver_is_initialized()
