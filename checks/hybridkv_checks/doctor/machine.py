"""Checks what engines on this machine need of it: devices, variables, room and ports."""

import importlib.metadata
import os
import shutil
import socket
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from hybridkv.errors import HybridKVError
from hybridkv.faults.settings import PLANT_VARIABLE
from hybridkv.files import cache_folder
from hybridkv.host import platform_plugin
from hybridkv.launch.planning import devices
from hybridkv.launch.planning.network import own_address
from hybridkv.launch.planning.ports import Port, claim_ports
from hybridkv_checks.report.builder import CheckBuilder
from hybridkv_checks.wording import counted, listed

_HOST_PLUGIN = "hybridkv_host"
_SHARED_MEMORY = Path("/dev/shm")
# Docker's default is 64 MiB, less than one of the queues between an engine's workers.
_SHARED_MEMORY_BYTES = 1 << 30
# A pair takes two ports for each engine, and two for the router.
_PAIR_PORTS = 6


def check_devices(device: str) -> CheckBuilder:
    """`evidence["device"]` is where engines would run, and is missing if they could not."""
    outcome = CheckBuilder("devices")
    try:
        gpus = [devices.describe_gpu(gpu) for gpu in devices.find_gpus(device)]
    except HybridKVError as error:
        hint = error.hint or "Check nvidia-smi and CUDA_VISIBLE_DEVICES, or use --device cpu."
        outcome.add("gpu-unusable", error.message, hint)
        return outcome
    outcome.evidence = {
        "device": "cuda" if gpus else "cpu",
        "gpus": [gpu._asdict() for gpu in gpus],
    }
    models = dict.fromkeys(f"{gpu.name} ({gpu.memory_bytes / 2**30:.0f} GiB)" for gpu in gpus)
    outcome.summary = (
        f"{counted(len(gpus), 'GPU')}: {listed(models)}" if gpus else "engines run on the CPU"
    )
    return outcome


def check_environment(device: str | None) -> CheckBuilder:
    outcome = CheckBuilder(
        "environment", f"variables, {_SHARED_MEMORY} and {cache_folder()} are usable"
    )
    if device == "cpu":
        _check_host_plugin(outcome)
    elif device == "cuda" and platform_plugin():
        outcome.add(
            "variable-set",
            "HYBRIDKV_HOST is set, so every vLLM started from here runs on the CPU.",
            "Unset HYBRIDKV_HOST, or use --device cpu.",
        )
    if os.environ.get(PLANT_VARIABLE):
        outcome.add(
            "variable-set",
            f"{PLANT_VARIABLE} is set, so every vLLM started from here has a fault planted in it.",
            f"Unset {PLANT_VARIABLE}.",
        )
    free = shutil.disk_usage(_SHARED_MEMORY).free if _SHARED_MEMORY.is_dir() else 0
    if free < _SHARED_MEMORY_BYTES:
        outcome.add(
            "shared-memory-small",
            f"{_SHARED_MEMORY} has {free >> 20} MiB free, and engines at TP 2 or more may run out.",
        )
    try:
        cache_folder().mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=cache_folder()).close()
    except OSError as error:
        outcome.add(
            "cache-unwritable",
            f"Cannot write in {cache_folder()}, where toys and baselines go: {error.strerror}.",
        )
    return outcome


def _check_host_plugin(outcome: CheckBuilder) -> None:
    allowed = os.environ.get("VLLM_PLUGINS")
    if _HOST_PLUGIN not in importlib.metadata.entry_points(group="vllm.platform_plugins").names:
        cause, hint = "it is not registered", "Install hybridkv with pip: PYTHONPATH is not enough."
    elif allowed is not None and _HOST_PLUGIN not in allowed.split(","):
        cause, hint = "VLLM_PLUGINS leaves it out", f"Add {_HOST_PLUGIN} to VLLM_PLUGINS."
    else:
        return
    message = f"Engines on the CPU need the vLLM plugin {_HOST_PLUGIN}, and {cause}."
    outcome.add("plugin-off", message, hint)


def check_ports(host: str, numbers: Sequence[int]) -> CheckBuilder:
    """Checks that a pair finds free ports on `host`, and that each of `numbers` is free there."""
    named = f", and so {'is' if len(numbers) == 1 else 'are'} {listed(numbers)}" if numbers else ""
    outcome = CheckBuilder("ports", f"{_PAIR_PORTS} are free on {host}{named}")
    try:
        address = host if host in ("0.0.0.0", "::") else own_address(host)
    except HybridKVError as error:
        message = f"{host} is not an address of this machine."
        outcome.add("port-unusable", message, error.hint)
        return outcome
    wanted = [{str(index): Port(address) for index in range(_PAIR_PORTS)}]
    wanted += [{"server's": Port(address, number, fixed=True)} for number in numbers]
    for ports in wanted:
        port = next(iter(ports.values()))
        try:
            with ExitStack() as claims:
                port = next(iter(claim_ports(ports, claims).values()))
                family = socket.AF_INET6 if ":" in address else socket.AF_INET
                with socket.create_server((address, port.number), family=family):
                    socket.create_connection((port.address, port.number), 5).close()
        except HybridKVError as error:
            hint = "Free a port, or choose another."
            if port.fixed:
                hint = f"`ss -ltnp 'sport = :{port.number}'` names its holder. {hint}"
            outcome.add("port-unusable", error.message, hint)
        except OSError as error:
            outcome.add(
                "port-unusable",
                f"This machine cannot connect to its own port {port.number} on {host}: {error}.",
                "Bring the interface up (`ip link set lo up`), and check the firewall.",
            )
    return outcome
