"""Gets one question to the engines: through the router, over a route, or to D alone."""

import itertools
import json
import secrets
from typing import Any

from hybridkv.client.engine import EngineClient
from hybridkv.client.handoff import hand_over
from hybridkv.launch import Deployment
from hybridkv_checks.compare.counters import for_counting

_GPU_SECONDS, _CPU_SECONDS = 600.0, 1800.0


class Sender:
    """With `moves`, each request has a transfer. Threads may share one sender."""

    def __init__(
        self, engines: Deployment, device: str, *, moves: bool, salt: str | None = None
    ) -> None:
        self.engines, self.device, self.moves = engines, device, moves
        self._fields = {"cache_salt": salt} if salt else {}
        timeout = _GPU_SECONDS if device == "cuda" else _CPU_SECONDS
        self.clients = {name: EngineClient(engines, name, timeout) for name in engines.endpoints}
        routes = engines.routes() if moves else [("", name) for name in engines.names("decode")]
        # Samples are evenly spaced, so on one round of the routes they could all meet the same.
        self._routes = {is_sample: itertools.cycle(routes) for is_sample in (False, True)}

    @property
    def has_router(self) -> bool:
        return self.moves and "router" in self.clients

    def close(self) -> None:
        for client in self.clients.values():
            client.close()

    def count_tokens(self, prompt: str) -> int:
        return len(self.clients["decode"].tokenize(prompt))

    def send(self, question: dict[str, Any], fields: dict[str, Any], is_sample: bool) -> bytes:
        """`fields` go to both engines."""
        fields = self._fields | fields

        def post(name: str, **more: Any) -> bytes:
            body = {"model": self.engines.served_model_name, **question, **fields, **more}
            return self.clients[name].post("/v1/completions", json.dumps(body).encode())

        if self.has_router:
            return post("router")
        prefill, decode = next(self._routes[is_sample])
        if not self.moves:
            return post(decode)
        fields["request_id"] = secrets.token_hex(8)
        first = self.clients[prefill]
        tokens = first.tokenize(question["prompt"])

        def decode_leg(ticket: dict[str, Any] | None) -> bytes:
            return post(decode, kv_transfer_params=for_counting(ticket, first, len(tokens)))

        return hand_over(first, tokens, fields, decode_leg)
