"""HybridKVConnector: hybrid state over NIXL, checked end to end. See docs/connector.md.

Few modules here import vLLM, and the export below is lazy, so the plan, the digest and the lease
protocol load without it.
"""

from typing import TYPE_CHECKING, Any

from hybridkv.compat.releases import installed_vllm, refuse_if_too_old

if TYPE_CHECKING:
    from hybridkv.connector.connector import HybridKVConnector

__all__ = ["HybridKVConnector"]


def __getattr__(name: str) -> Any:
    if name == "HybridKVConnector":
        refuse_if_too_old(installed_vllm())
        from hybridkv.connector.connector import HybridKVConnector
        from hybridkv.connector.dynamo import register

        register(name)
        return HybridKVConnector
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
