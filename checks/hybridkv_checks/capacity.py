"""Decides whether this machine can hold a pair.

In doubt it can: a wrong guess would refuse a check, or hide a row of a sweep.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from hybridkv.errors import UsageError
from hybridkv.launch import PairConfig, PairPlan, describe_gpu, gpu_needs
from hybridkv.launch.planning.engine import user_flags
from hybridkv.launch.planning.flags import Flags
from hybridkv.launch.planning.model_files import read_json_object
from hybridkv.launch.planning.models import SEEDED_PREFIXES
from hybridkv.launch.planning.plan import MEMORY_FLAG
from hybridkv_checks.wording import counted

_INDEX = "model.safetensors.index.json"
# With these, an engine may hold less than the files do.
_SHRINKING_FLAGS = (
    "--quantization",
    "--cpu-offload-gb",
    "--hf-overrides",
    "--enable-expert-parallel",
)
_SPLITTING_FLAGS = ("--tensor-parallel-size", "--pipeline-parallel-size")
_LEAST_WORKING_MEMORY = 2 << 30


def gpus_to_take(config: PairConfig, there: int) -> int:
    """The engines share GPUs only where the machine has too few to keep them apart."""
    return min(gpu_needs(config).apart, there)


def too_few_gpus(config: PairConfig, gpus: Sequence[str]) -> str | None:
    least = gpu_needs(config).least
    if gpus and least > len(gpus):
        return f"It needs {counted(least, 'GPU')}, and this machine has {len(gpus)}."
    return None


def check_gpu_memory(plan: PairPlan) -> None:
    """Refuses before the long load. The size is an estimate, so a user's own share is trusted."""
    config = plan.config
    if plan.device == "cpu" or any(MEMORY_FLAG in user_flags(config, n) for n in config.engines):
        return
    if reason := too_little_memory(plan):
        raise UsageError(
            f"{config.model} does not fit. {reason}",
            f"Use more GPUs, or put {MEMORY_FLAG} after the -- to try with a share of your own.",
        )


def too_little_memory(plan: PairPlan) -> str | None:
    commands = [command for command in plan.commands if command.role in plan.config.engines]
    engines = [Flags.parse(command.argv[3:]) for command in commands]
    if any(name in flags for flags in engines for name in _SHRINKING_FLAGS):
        return None
    weights = weight_bytes(plan.config.model, engines[0].value("--revision"))
    if weights is None:
        return None
    if plan.device == "cpu":
        return _shortage(2 * weights, psutil.virtual_memory().total, "this machine has")
    gpus = {gpu for command in commands for gpu in command.env["CUDA_VISIBLE_DEVICES"].split(",")}
    memory = max(describe_gpu(gpu).memory_bytes for gpu in gpus)
    for flags in engines:
        ranks = math.prod(flags.count(name) or 1 for name in _SPLITTING_FLAGS)
        with suppress(ValueError):  # vLLM will name a share that is no number.
            share = float(flags.value(MEMORY_FLAG) or 1)
            room = share * memory - _LEAST_WORKING_MEMORY
            if reason := _shortage(weights / ranks, room, "its share of a GPU has room for"):
                return reason
    return None


def _shortage(needed: float, there: float, holder: str) -> str | None:
    if needed <= there:
        return None
    return f"Its weights need {needed / 2**30:.1f} GiB, and {holder} {there / 2**30:.1f}."


def weight_bytes(model: str, revision: str | None) -> int | None:
    if model.startswith(SEEDED_PREFIXES):
        return None
    with suppress(Exception):  # Whatever the hub's trouble is, the launch will name it.
        if (folder := Path(model).expanduser()).is_dir():
            index = folder / _INDEX
            if not index.exists():
                return (folder / "model.safetensors").stat().st_size
        else:
            import huggingface_hub as hub

            if not isinstance(hub.try_to_load_from_cache(model, _INDEX, revision=revision), str):
                # This asks once, where a download would retry. A model in one file is small.
                hub.get_hf_file_metadata(hub.hf_hub_url(model, _INDEX, revision=revision))
            index = Path(hub.hf_hub_download(model, _INDEX, revision=revision))
        return int(read_json_object(index)["metadata"]["total_size"])
    return None
