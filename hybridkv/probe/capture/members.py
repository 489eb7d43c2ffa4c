"""Tells a MultiConnector's caches from the member that reaches P."""

from typing import Any

from hybridkv.connector_table import CONNECTORS, Connector, kind_of


def loads_from_a_cache(connector: Any, request_id: str) -> bool:
    """Beside a connector that is known to reach P, any other member counts as a cache."""
    chosen = connector
    while (index := getattr(chosen, "_requests_to_connector", {}).get(request_id)) is not None:
        chosen = chosen.sub_connectors[index]
    if chosen is connector or _reaches_prefill(chosen):
        return False
    is_known_cache = not _kind(type(chosen)).protocol or "Offload" in type(chosen).__name__
    return is_known_cache or _reaches_prefill(connector)


def _reaches_prefill(connector: Any) -> bool:
    kinds = map(_kind, type(connector).__mro__)
    return any(kind.protocol and kind in CONNECTORS.values() for kind in kinds) or any(
        map(_reaches_prefill, getattr(connector, "sub_connectors", ()))
    )


def _kind(connector_class: type) -> Connector:
    return kind_of({"kv_connector": connector_class.__name__})
