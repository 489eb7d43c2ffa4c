"""Choose between GPUs and the host platform, and deal GPUs out to the engines."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from hybridkv.errors import HybridKVError, UsageError
from hybridkv.roles import ENGINE_ROLES, role_of

_DEV = Path("/dev")
_PCI_DEVICES = Path("/sys/bus/pci/devices")
_NVIDIA_VENDOR = "0x10de"
_DISPLAY_CLASS = "0x03"
_USE_THE_CPU = "Use --device cpu to run without a GPU."


def find_gpus(device: str = "auto") -> list[str]:
    """The GPUs to use, as entries of CUDA_VISIBLE_DEVICES. Empty means the host platform.

    `auto` falls back only where there is no GPU, or the user hid them all: a pass on the CPU must
    never stand in for a GPU that failed to come up.
    """
    if device == "cpu":
        return []
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None and visible.strip() in ("", "-1"):
        if device == "auto":
            return []
        raise UsageError(f"--device cuda needs a GPU, but CUDA_VISIBLE_DEVICES is {visible!r}.")

    uuids, problem = _ask_driver()
    if uuids:
        return [str(i) for i in range(len(uuids))] if visible is None else _visible(visible, uuids)
    if _has_nvidia_hardware():
        raise HybridKVError(
            f"This machine has an NVIDIA GPU, but it cannot be used: {problem}.",
            f"Check nvidia-smi, and that a container was given the GPU. {_USE_THE_CPU}",
        )
    if (_DEV / "kfd").exists():
        raise UsageError("This machine has an AMD GPU, which is not supported yet.", _USE_THE_CPU)
    if device == "cuda":
        raise UsageError("--device cuda needs a GPU, and this machine has none.", _USE_THE_CPU)
    return []


class GpuModel(NamedTuple):
    name: str
    memory_bytes: int


def describe_gpu(gpu: str) -> GpuModel:
    """What the driver says of one entry of `find_gpus`."""
    import pynvml

    uuids, _ = _ask_driver()
    try:
        uuid = (
            uuids[int(gpu)]
            if gpu.isdecimal()
            else next(u for u in (*uuids, gpu) if u.startswith(gpu))
        )
        pynvml.nvmlInit()
        try:
            handle = pynvml.nvmlDeviceGetHandleByUUID(uuid)
            memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
            return GpuModel(pynvml.nvmlDeviceGetName(handle), memory.total)
        finally:
            pynvml.nvmlShutdown()
    except (pynvml.NVMLError, IndexError) as error:
        raise HybridKVError(f"The driver cannot describe GPU {gpu}: {error}.") from None


def gpus_are_alike() -> bool:
    """Checks all GPUs of the machine, since CUDA and NVML order unlike GPUs differently."""
    uuids, _ = _ask_driver()
    try:
        return len(set(map(describe_gpu, uuids))) == 1
    except HybridKVError:
        return False


def choose_gpus(found: list[str], chosen: Sequence[str]) -> list[str]:
    """The `chosen` GPUs in their order or, if none is chosen, all that were `found`."""
    for gpu in chosen:
        if gpu not in found:
            raise UsageError(
                f"gpus names {gpu!r}, but the GPUs that can be used are: "
                f"{', '.join(found) or 'none'}.",
                "Spell them as CUDA_VISIBLE_DEVICES does, if that is set.",
            )
    return list(chosen) or found


def assign_gpus(gpus: list[str], needs: Mapping[str, int]) -> dict[str, list[str]]:
    """Give each engine the next GPUs. With too few for that, one P and one D overlap."""
    for name, need in needs.items():
        if need > len(gpus):
            raise UsageError(
                f"The {name} engine needs {need} GPUs, and only {len(gpus)} can be used.",
                f"Lower --{role_of(name)}-tp or its data-parallel size, or check "
                f"CUDA_VISIBLE_DEVICES. {_USE_THE_CPU}",
            )
    if sum(needs.values()) > len(gpus) and list(needs) != list(ENGINE_ROLES):
        raise UsageError(
            f"The {len(needs)} engines need {sum(needs.values())} GPUs, and only {len(gpus)} can "
            "be used.",
            f"Only one prefill and one decode engine can share GPUs. {_USE_THE_CPU}",
        )
    assigned, start = {}, 0
    for name, need in needs.items():
        start = min(start, len(gpus) - need)
        assigned[name] = gpus[start : start + need]
        start += need
    return assigned


def _ask_driver() -> tuple[list[str], str]:
    """The GPUs' UUIDs, or why there are none. NVML creates no CUDA context."""
    import pynvml

    try:
        pynvml.nvmlInit()
        try:
            handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
            return [pynvml.nvmlDeviceGetUUID(h) for h in handles], "the driver lists no device"
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        return [], str(error)


def _has_nvidia_hardware() -> bool:
    return any(_DEV.glob("nvidia[0-9]*")) or any(
        (device / "vendor").read_text().strip() == _NVIDIA_VENDOR
        and (device / "class").read_text().startswith(_DISPLAY_CLASS)
        for device in _PCI_DEVICES.glob("*")
    )


def _visible(visible: str, uuids: list[str]) -> list[str]:
    entries = [entry.strip() for entry in visible.split(",") if entry.strip()]
    for entry in entries:
        is_index = entry.isdecimal() and int(entry) < len(uuids)
        if not (is_index or entry.startswith("MIG-") or any(u.startswith(entry) for u in uuids)):
            raise UsageError(
                f"CUDA_VISIBLE_DEVICES names {entry!r}, "
                f"which is none of this machine's {len(uuids)} GPUs."
            )
    if not entries or len(set(entries)) < len(entries):
        raise UsageError(f"CUDA_VISIBLE_DEVICES must name each GPU once, but is {visible!r}.")
    return entries
