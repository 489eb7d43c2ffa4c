"""What vLLM's Mooncake and offloading connectors ask of a GPU, given to them on a CPU."""

from typing import Any

import torch


def patch_connectors(transfer: Any) -> None:
    """Call in a worker before its connector is made. Imports only what that connector needs."""
    if transfer is None:
        return
    # Mooncake binds its threads to the device that torch names.
    torch.accelerator.current_device_index = lambda: 0
    # The offloader may be nested in a MultiConnector's settings.
    if "OffloadingConnector" in f"{transfer.kv_connector} {transfer.kv_connector_extra_config}":
        from hybridkv.compat.offloading import copy_on_the_host

        copy_on_the_host()
