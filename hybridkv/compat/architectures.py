"""Which architectures this vLLM has, read from its registry's source."""

import ast
import functools
from typing import Any

from hybridkv.compat.inspection import installed_source

_REGISTRY = "vllm.model_executor.models.registry"
_DROPPED, _MOVED = "_PREVIOUSLY_SUPPORTED_MODELS", "_OOT_SUPPORTED_MODELS"


def dropped(architectures: Any) -> str | None:
    """Says so if vLLM once had a config's `architectures`, and has none of them now."""
    last = _tables().get(_DROPPED, {})
    name = next((name for name in _unregistered(architectures) if name in last), None)
    return name and f"this vLLM has dropped {name}. The last release with it is {last[name]}."


def absence(architectures: Any) -> str | None:
    """Says so if vLLM has none of them. A plugin, or `transformers`, may still run the model."""
    if not (names := _unregistered(architectures)):
        return None
    if names[0] in _tables().get(_MOVED, {}):
        return f"this vLLM has dropped {names[0]}, which now needs a plugin."
    return dropped(names) or f"this vLLM has never had {names[0]}."


def _unregistered(architectures: Any) -> list[str]:
    tables = [table for name, table in _tables().items() if name not in (_DROPPED, _MOVED)]
    names = list(map(str, architectures)) if tables and isinstance(architectures, list) else []
    return [] if any(name in table for table in tables for name in names) else names


@functools.cache
def _tables() -> dict[str, dict[str, Any]]:
    module = installed_source().module(_REGISTRY)
    return {
        target.id: {
            str(key.value): getattr(value, "value", None)
            for key, value in zip(node.value.keys, node.value.values, strict=True)
            if isinstance(key, ast.Constant)
        }
        for node in (module.body if module else ())
        if isinstance(node, ast.Assign) and isinstance(node.value, ast.Dict)
        for target in node.targets
        if isinstance(target, ast.Name) and target.id.endswith("_MODELS")
    }
