"""vLLM makes a connector only after it has loaded the weights, so watching starts in a plugin."""

import functools
from typing import Any

from vllm.v1.worker.worker_base import WorkerWrapperBase


@functools.cache
def register() -> None:
    init_device = WorkerWrapperBase.init_device

    @functools.wraps(init_device)
    def init_and_watch(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
        result = init_device(wrapper, *args, **kwargs)
        if uses_connector(wrapper.vllm_config.kv_transfer_config):
            from hybridkv.connector.weights.watcher import watch

            watch(wrapper.worker).watch_load()
        return result

    WorkerWrapperBase.init_device = init_and_watch


def uses_connector(transfer: Any) -> bool:
    """Whether the engine has the bundled connector or a subclass, alone or in a MultiConnector."""
    if transfer is None or transfer.kv_connector is None:
        return False
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    if transfer.kv_connector == "MultiConnector":
        members = transfer.kv_connector_extra_config.get("connectors", ())
        return any(uses_connector(type(transfer)(**member)) for member in members)
    return getattr(KVConnectorFactory.get_connector_class(transfer), "watches_weights", False)
