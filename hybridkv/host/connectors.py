"""What vLLM's Mooncake and offloading connectors ask of a GPU, given to them on a CPU."""

import importlib
from collections.abc import Mapping
from typing import Any

import torch

from hybridkv.connector_table import members


def patch_connectors(transfer: Any) -> None:
    """Call in a worker before its connector is made. Imports only what that connector needs."""
    if transfer is None:
        return
    # Mooncake binds its threads to the device that torch names.
    torch.accelerator.current_device_index = lambda: 0
    # An offloader may be nested in a MultiConnector's settings, or be a subclass by another name.
    classes = {name for member in members(vars(transfer)) for name in _class_names(member)}
    if "OffloadingConnector" in classes:
        from hybridkv.compat import offloading

        offloading.copy_on_the_host()
    if "SimpleCPUOffloadConnector" in classes:
        from hybridkv.compat import simple_offloading

        simple_offloading.copy_on_the_host()


def _class_names(member: Mapping[str, Any]) -> list[str]:
    name, module = member["kv_connector"], member.get("kv_connector_module_path")
    found = getattr(importlib.import_module(module), name, None) if module else None
    return [base.__name__ for base in found.__mro__] if found else [name]
