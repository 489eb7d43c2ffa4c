"""Sends conversations to the engines, and keeps their answers."""

import secrets
from dataclasses import dataclass, replace
from typing import Any

import xxhash

from hybridkv.client.engine import EngineClient, RequestFailed
from hybridkv.client.handoff import hand_over
from hybridkv.client.probe import ProbeClient
from hybridkv.launch import Deployment
from hybridkv.probe.capture.watch import Watch
from hybridkv.roles import role_of
from hybridkv_checks.tables.workload import Conversation, Destination, Request

_MEMORY_BUDGET = 4 << 30
_MOST_WATCHED = 16


def replica_names(role: str, ranks: int) -> list[str]:
    """Each data-parallel rank has its own scheduler and pool, and counts as an engine."""
    return [role] if ranks == 1 else [f"{role}-dp{rank}" for rank in range(ranks)]


@dataclass(frozen=True)
class Watched:
    role: str
    request: str
    tag: str
    tokens: list[int]


def watch_resumption(probe: ProbeClient, tag: str, **plan: Any) -> dict[str, Any]:
    budget = _MEMORY_BUDGET // len(probe.ranks)
    return probe.arguments(Watch(tag=tag, stages=("resumed",), memory_budget=budget, **plan))


class Traffic:
    """`send` is safe to call from several threads."""

    def __init__(self, pair: Deployment, token: str) -> None:
        self.callers: dict[str, EngineClient] = {
            name: EngineClient(pair, name) for name in pair.names()
        }
        self._pair, self._token = pair, token
        self._names: dict[str, list[str]] = {}
        self.probes: dict[str, ProbeClient] = {}
        self.watched: list[Watched] = []
        self.failures: list[RequestFailed] = []
        self.answers: dict[str, list[int] | None] = {}
        self.mark = f"scan-{secrets.token_hex(6)}"
        """In the id of each of its requests, and of nobody else's."""
        self.abort_mark = f"{self.mark}-aborted-in-load"

    def connect(self, ranks: dict[str, int]) -> None:
        """`ranks` is each endpoint's number of data-parallel ranks. `probes` is then by rank."""
        for endpoint, count in ranks.items():
            for rank, name in enumerate(replica_names(endpoint, count)):
                self._names.setdefault(role_of(endpoint), []).append(name)
                if name != endpoint:
                    self.callers[name] = EngineClient(self._pair, endpoint, replica=rank)
                self.probes[name] = ProbeClient(self.callers[name], self._token)

    def close(self) -> None:
        for caller in self.callers.values():
            caller.close()

    def send(self, name: str, number: int, conversation: Conversation) -> None:
        salt, said = secrets.token_hex(8), list[int]()
        engines, place = {}, 0 if conversation.same_rank else number
        for role, names in self._names.items():
            place, rank = divmod(place, len(names))
            engines[role] = names[rank]
        for turn, ask in enumerate(conversation.asks):
            key = f"{name}{number}.{turn}"
            if ask.follows:
                ask = replace(ask, tokens=said + ask.tokens)
            request = f"{self.abort_mark if ask.abort_load else self.mark}-{key}"
            try:
                answer = self.answers[key] = self._ask(
                    engines, conversation.route, ask, request, salt
                )
                said = ask.tokens + answer
            except RequestFailed as failure:
                self.answers[key] = None
                self.failures.append(failure)

    def digest(self, keys: list[str]) -> str:
        return xxhash.xxh3_64_hexdigest(repr([self.answers[key] for key in sorted(keys)]).encode())

    def _ask(
        self, engines: dict[str, str], route: Destination, ask: Request, request: str, salt: str
    ) -> list[int]:
        role = engines["decode" if route == "both" else route]
        fields: dict[str, Any] = {"request_id": request, "cache_salt": salt}
        if route != "both":
            return self._answer(role, ask, fields)
        return hand_over(
            self.callers[engines["prefill"]],
            ask.tokens,
            fields,
            lambda ticket: self._answer(role, ask, fields | {"kv_transfer_params": ticket}),
        )

    def _answer(self, role: str, ask: Request, fields: dict[str, Any]) -> list[int]:
        if ask.abort_load:
            # Where a connector loads within the step, nothing aborts it and there is an answer.
            self.callers[role].complete(ask.tokens, ask.new_tokens, **fields)
            return []
        if ask.hang_up:
            self.callers[role].hang_up(ask.tokens, ask.new_tokens, **fields)
            return []
        if ask.compare and self._has_room(role):
            tag = secrets.token_hex(8)
            self.watched.append(Watched(role, fields["request_id"], tag, ask.tokens))
            fields |= watch_resumption(self.probes[role], tag)
        return self.callers[role].complete(ask.tokens, ask.new_tokens, **fields).token_ids

    def _has_room(self, role: str) -> bool:
        """Captures wait in the engine until the workload is over, and each costs a fresh run."""
        ranks = self.probes[role].ranks
        if not ranks[0].engine.prefix_caching or ranks[0].unchecked:
            return False
        waiting = [watched for watched in self.watched if watched.role == role]
        held = sum(
            ranks[0].bytes_per_token * len(watched.tokens) + ranks[0].recurrent_bytes
            for watched in waiting
        )
        return len(waiting) < _MOST_WATCHED and held * len(ranks) < _MEMORY_BUDGET // 8
