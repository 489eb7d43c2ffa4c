"""A process that loads every module of hybridkv that stands on vLLM, and says which do not fit."""

import gc
import importlib
import inspect
import json
import os
import pkgutil
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import hybridkv
from hybridkv.vllm_names import CHUNK_LIMITERS, spelling

_IMPORTS_VLLM = re.compile(r"^(from|import) vllm\b", re.MULTILINE)
# By owner. An inner tuple holds one attribute's names in different releases.
_Attributes = dict[str, tuple[str | tuple[str, ...], ...]]
# What the probe wraps or reads on live objects, where no import would notice its absence.
_ATTRIBUTES: _Attributes = {
    "vllm.v1.worker.gpu.model_runner:GPUModelRunner": (
        *("execute_model", "sample_tokens", "execute_model_state"),
        *("block_tables", "kv_caches_by_layer", "kv_connector"),
    ),
    "vllm.v1.core.sched.scheduler:Scheduler": (CHUNK_LIMITERS,),
    "vllm.distributed.kv_transfer.kv_connector.v1.base:KVConnectorBase_V1": (
        "get_transfer_results",
    ),
}
_COMMAND_ATTRIBUTES: dict[str, _Attributes] = {
    "layout": {"vllm.v1.core.kv_cache_planning": ("get_kv_cache_configs",)},
    "scan-tables": {
        "vllm.model_executor.layers.mamba.checkpoint:MambaPrefillCheckpointMetadata": (
            "request_rows",
        )
    },
}


def survey(device: str) -> dict[str, Any]:
    importlib.import_module("vllm.config")
    # The host platform's patches come before the modules that they change, and the faults' last.
    areas = [*["host"] * (device == "cpu"), "connector", "probe", "faults"]
    problems: dict[str, list[str]] = {area: [] for area in areas}
    count = 0
    for area in areas:
        for module in _modules_of(area):
            count += 1
            try:
                importlib.import_module(module)
            except Exception as error:
                problems[area].append(f"{type(error).__name__}: {error}")
    if not problems["probe"]:
        problems["probe"] += _missing_attributes(_ATTRIBUTES)
        for command, attributes in _COMMAND_ATTRIBUTES.items():
            problems[command] = list(_missing_attributes(attributes))
    if not problems["connector"]:
        connector = pkgutil.resolve_name("hybridkv.connector:HybridKVConnector")
        problems["connector"] += [
            f"vLLM wants a method {name}" for name in connector.__abstractmethods__
        ]
    found = {area: sorted(set(lines)) for area, lines in problems.items() if lines}
    return {"modules": count, "problems": found}


def _modules_of(area: str) -> list[str]:
    root = Path(hybridkv.__file__).parent
    paths = [p for p in (root / area).rglob("*.py") if _IMPORTS_VLLM.search(p.read_text("utf-8"))]
    names = (".".join(path.relative_to(root.parent).with_suffix("").parts) for path in paths)
    modules = [name.removesuffix(".__init__") for name in names]
    return sorted(modules, key=lambda name: (name != "hybridkv.host.worker", name))


def _missing_attributes(attributes: _Attributes) -> Iterator[str]:
    for target, names in attributes.items():
        try:
            owner = pkgutil.resolve_name(target)
        except (ImportError, AttributeError):
            yield f"There is no {target}"
            continue
        for entry in names:
            name = entry if isinstance(entry, str) else spelling(owner, entry)
            if not (hasattr(owner, name) or _assigns(owner, name)):
                yield f"{owner.__name__} has no {name}"


def _assigns(owner: object, name: str) -> bool:
    bases = getattr(owner, "__mro__", ())
    ours = (base for base in bases if base.__module__.startswith("vllm."))
    sources = (inspect.getsource(sys.modules[base.__module__]) for base in ours)
    return any(re.search(rf"\bself\.{name}\b *(:|=[^=])", source) for source in sources)


if __name__ == "__main__":
    # The process is short-lived, and looking for garbage among vLLM's imports takes seconds.
    gc.disable()
    Path(sys.argv[1]).write_text(json.dumps(survey(sys.argv[2])))
    os._exit(0)
