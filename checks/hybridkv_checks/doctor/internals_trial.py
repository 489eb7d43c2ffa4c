"""A process that loads every module of hybridkv that stands on vLLM, and says which do not fit."""

import gc
import importlib
import json
import os
import pkgutil
import re
import sys
from pathlib import Path
from typing import Any

import hybridkv

_IMPORTS_VLLM = re.compile(r"^(from|import) vllm\b", re.MULTILINE)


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


if __name__ == "__main__":
    # The process is short-lived, and looking for garbage among vLLM's imports takes seconds.
    gc.disable()
    Path(sys.argv[1]).write_text(json.dumps(survey(sys.argv[2])))
    os._exit(0)
