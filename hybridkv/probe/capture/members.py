"""Tells a MultiConnector's caches from the member that reaches P."""

from typing import Any

from hybridkv.compat.differences import member_loads
from hybridkv.connector_table import CONNECTORS, Connector, kind_of


def transferred_tokens(connector: Any, request_id: str, tokens: int) -> int:
    """How many of a load's `tokens`, counted from its end, come from P."""

    def of(member: Any, share: int) -> int:
        loads = member_loads(member, request_id, share)
        if not loads:
            return share if member is connector or not _is_cache(member, connector) else 0
        total = 0
        for index, part in reversed(loads):
            total += (from_prefill := of(member.sub_connectors[index], part))
            if from_prefill < part:
                break
        return total

    return of(connector, tokens)


def _is_cache(member: Any, outermost: Any) -> bool:
    """Beside a connector that is known to reach P, any other member counts as a cache."""
    if _reaches_prefill(member):
        return False
    is_known_cache = not _kind(type(member)).protocol or "Offload" in type(member).__name__
    return is_known_cache or _reaches_prefill(outermost)


def _reaches_prefill(connector: Any) -> bool:
    kinds = map(_kind, type(connector).__mro__)
    return any(kind.protocol and kind in CONNECTORS.values() for kind in kinds) or any(
        map(_reaches_prefill, getattr(connector, "sub_connectors", ()))
    )


def _kind(connector_class: type) -> Connector:
    return kind_of({"kv_connector": connector_class.__name__})
