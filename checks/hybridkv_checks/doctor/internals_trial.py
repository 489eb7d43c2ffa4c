"""Runs a process that holds vLLM to the contract, and loads every module that stands on vLLM."""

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
from hybridkv.compat.contract import FEATURES
from hybridkv.compat.inspection import in_source_or_as_loaded, problems

_IMPORTS_VLLM = re.compile(r"^(from|import) vllm\b", re.MULTILINE)


def survey(device: str) -> dict[str, Any]:
    importlib.import_module("vllm.config")
    # The host platform's patches come before the modules that they change.
    areas = ["host", "connector", "probe"] if device == "cpu" else ["connector", "probe"]
    import_errors = {area: _import_errors(area) for area in areas}
    features = [name for name in FEATURES if device == "cpu" or not name.startswith("host")]
    found = {name: lines for name in features if (lines := problems(name, in_source_or_as_loaded))}
    # A piece that the contract names explains a failed import better, and blames fewer features.
    found = found or {area: errors for area, errors in import_errors.items() if errors}
    return {"features": len(features), "problems": found}


def _import_errors(area: str) -> list[str]:
    errors = set()
    for module in _modules_of(area):
        try:
            importlib.import_module(module)
        except Exception as error:
            errors.add(f"{type(error).__name__}: {error}")
    if area == "connector" and not errors:
        connector = pkgutil.resolve_name("hybridkv.connector:HybridKVConnector")
        errors = {f"vLLM wants a method {name}" for name in connector.__abstractmethods__}
    return sorted(errors)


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
