"""The one way in which a client calls the probe."""

from typing import Any

import msgspec

from hybridkv.client.engine import EngineClient
from hybridkv.probe.protocol import TOKEN_HEADER, read_answers


def call_probe(
    engine: EngineClient, token: str, route: str, call: msgspec.Struct, answer_type: Any
) -> list[Any]:
    """Returns the answer of each rank or replica. Raises `EngineError` if one of them refuses."""
    response = engine.post(route, msgspec.json.encode(call), {TOKEN_HEADER: token})
    return read_answers(response, answer_type, engine.name)
