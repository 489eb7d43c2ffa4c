"""Chooses a question's way: through the router, over a route, or to D alone."""

import itertools
import secrets
from typing import Any

from hybridkv.client.completion import Completion
from hybridkv.client.engine import EngineClient, MalformedReply, RequestFailed
from hybridkv.launch import Deployment
from hybridkv_checks.compare.counters import for_counting
from hybridkv_checks.scenario.records import Request
from hybridkv_checks.scenario.runner import Way, send

_GPU_SECONDS, _CPU_SECONDS = 600.0, 1800.0
# The runner asks for a fixed number of tokens with their logprobs, and a question for neither.
_AS_LM_EVAL_ASKS: dict[str, Any] = {
    "ignore_eos": False,
    "logprobs": None,
    "return_token_ids": False,
}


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

    def send(self, question: dict[str, Any], fields: dict[str, Any], is_sample: bool) -> Completion:
        """`fields` go to both engines. Raises `RequestFailed` unless there is a completion."""
        sampling = _AS_LM_EVAL_ASKS | question
        prompt, new_tokens = sampling.pop("prompt"), sampling.pop("max_tokens")
        way = self._way(is_sample)
        try:
            if way.prefill:
                prompt = way.prefill.tokenize(prompt)
            request = Request("a question", prompt, new_tokens, sampling=sampling)
            sent = send(way, request, secrets.token_hex(8), self._fields | fields)
        except MalformedReply as error:
            raise RequestFailed(error.message) from None
        if sent.completion is None:
            raise sent.failure or AssertionError
        return sent.completion

    def _way(self, is_sample: bool) -> Way:
        if self.has_router:
            return Way(None, self.clients["router"])
        prefill, decode = next(self._routes[is_sample])
        if not self.moves:
            return Way(None, self.clients[decode])
        first = self.clients[prefill]
        return Way(first, self.clients[decode], lambda t, ids: for_counting(t, first, len(ids)))
