"""Makes the connector known to NVIDIA Dynamo, whose prefill worker refuses any name it lacks."""

import importlib
import sys

from hybridkv.connector.control.executor import logger

_PROTOCOLS = "dynamo.vllm.kv_connector_protocols"


def register(name: str) -> None:
    """Has Dynamo treat `name` as it does NixlConnector: P's reply goes to D unchanged.

    vLLM looks the connector's class up while it builds its config, which is in the process of
    Dynamo's handlers and before their first request. In any other program this does nothing.
    """
    if "dynamo.vllm" not in sys.modules:
        return
    try:
        protocols = importlib.import_module(_PROTOCOLS).KV_CONNECTOR_PROTOCOLS
        protocols.setdefault(name, protocols["NixlConnector"])
    except (ImportError, AttributeError, KeyError) as error:
        logger.warning("%s cannot add itself to Dynamo's table of connectors: %r", name, error)
