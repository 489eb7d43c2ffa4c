"""Computes digests of everything that can change an engine's answers."""

import importlib.metadata
import importlib.util
import json
import os
import platform
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import xxhash

from hybridkv.launch import PairConfig, describe_gpu
from hybridkv.launch.planning.engine import user_flags
from hybridkv.launch.planning.flags import Flags
from hybridkv.launch.planning.models import TOY_PREFIX, twin_folder
from hybridkv.roles import ENGINE_ROLES
from hybridkv.toys import get_toy
from hybridkv.twins.records import TWIN_PREFIX
from hybridkv_checks.sweep.journal import Key

_READ_BY_ENGINES = re.compile(
    "(VLLM|HYBRIDKV|CUDA|CUBLAS|CUDNN|NVIDIA_TF32|NCCL|TRITON|(PY)?TORCH|FLASH|MAMBA|FLA|DG"
    "|OMP|MKL|ONEDNN|DNNL|ATEN|UCX|NIXL|MC_).*|LD_PRELOAD|PYTHONPATH"
)
_CHANGES_NO_ANSWER = re.compile(r"CUDA_VISIBLE_DEVICES|.*_(PORT|TOKEN|CACHE|CACHE_ROOT|CACHE_DIR)")


def fingerprint(config: PairConfig, settings: dict[str, Any]) -> Key:
    """`settings` are the sweep's own. The requests themselves are matched one by one."""
    roles = ["decode"] if config.one_engine else ENGINE_ROLES
    flags = [user_flags(config, role) for role in roles]
    words = [role.without("--port", "--hf-token").words() for role in flags]
    named = [name for role in words for word in role for name in _strings(word)]
    variables = [
        {
            name: value
            for name, value in (os.environ | own).items()
            if name in own or _READ_BY_ENGINES.fullmatch(name)
            if not _CHANGES_NO_ANSWER.fullmatch(name)
        }
        for own in (dict(getattr(config, f"{role}_env")) for role in roles)
    ]
    revision = flags[0].value("--revision")
    parts = {
        "the model": [config.model, _files_of(config.model, revision), *map(_files_of, named)],
        "the flags": words,
        "the environment": variables,
        "the connector": None if config.one_engine else _connector(config.connector),
        "the packages": _packages(),
        "vLLM's source": _source("vllm"),
        "hybridkv's source": [_source("hybridkv"), config.kernels],
        "the hardware": _gpus(config.gpus) if config.gpus else _processor(),
        **settings,
    }
    return {name: digest(value) for name, value in parts.items()}


def digest(value: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())


def _strings(word: str) -> Iterator[str]:
    """A flag's value may name a tokenizer, a template or a draft model, also from inside JSON."""
    yield word
    yield from re.findall(r':\s*"([^"]+)"', word)


def _files_of(name: str, revision: str | None = None) -> Any:
    """Weights are too large to read, so files count by size and time, and hub models by commit."""
    if name.startswith(TOY_PREFIX):
        return get_toy(name.removeprefix(TOY_PREFIX)).path.name
    if name.startswith(TWIN_PREFIX):
        flags = Flags.parse(["--revision", revision] if revision else [])
        return twin_folder(name, flags).name
    with suppress(OSError, ValueError, RuntimeError):
        if (path := Path(name).expanduser()).exists():
            files = sorted(path.iterdir()) if path.is_dir() else [path]
            return [str(path.resolve()), *(_stamp(file) for file in files if file.is_file())]
        if re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
            from huggingface_hub import try_to_load_from_cache

            for file in ("config.json", "params.json", "tokenizer_config.json"):
                if isinstance(cached := try_to_load_from_cache(name, file, revision=revision), str):
                    return Path(cached).parent.name
    return None


def _stamp(file: Path) -> tuple[str, int, int]:
    status = file.stat()
    return file.name, status.st_size, status.st_mtime_ns


def _connector(connector: str) -> list[str | None]:
    module, is_custom, _ = connector.partition(":")
    return [connector, _source(module.partition(".")[0]) if is_custom else None]


@cache
def _packages() -> list[str]:
    return sorted({f"{d.name} {d.version}" for d in importlib.metadata.distributions()})


@cache
def _source(package: str) -> str | None:
    """An editable install keeps its version while its code changes."""
    spec = importlib.util.find_spec(package)
    if spec is None:
        return None
    folders = [Path(folder) for folder in spec.submodule_search_locations or ()]
    files = [file for folder in folders for file in sorted(folder.rglob("*"))]
    hasher = xxhash.xxh3_128()
    for file in files if folders else [Path(spec.origin or "")]:
        with suppress(OSError):
            if file.suffix in (".py", ".json"):
                hasher.update(os.fsencode(file.name) + file.read_bytes())
            elif file.suffix == ".so":
                hasher.update(repr(_stamp(file)).encode())
    return hasher.hexdigest()


def _gpus(gpus: Sequence[str]) -> list[str]:
    models = sorted({describe_gpu(gpu).name for gpu in gpus})
    with suppress(OSError):
        models.append(Path("/proc/driver/nvidia/version").read_text())
    return models


@cache
def _processor() -> list[str]:
    """The processor's instructions choose torch's kernels."""
    with suppress(OSError):
        return re.findall(r"(?m)^(?:model name|flags).*", Path("/proc/cpuinfo").read_text())[:2]
    return [platform.machine()]
