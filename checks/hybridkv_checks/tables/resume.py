"""Judges prefix hits: exactly by the rule `restored`, and their first step by a fresh run."""

import secrets
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from hybridkv.client.engine import EngineClient
from hybridkv.probe.capture.watch import Stage, Watch
from hybridkv_checks.compare.differences import difference_lines, difference_where
from hybridkv_checks.compare.evidence import RequestEvidence
from hybridkv_checks.compare.findings import breach_lines, breach_where
from hybridkv_checks.compare.history import ComputedState, Leg
from hybridkv_checks.compare.judge import blind_spots
from hybridkv_checks.scenario.budget import capture_bytes
from hybridkv_checks.scenario.engines import Engines, Probes
from hybridkv_checks.scenario.records import Conversation, Request, longest_of
from hybridkv_checks.scenario.runner import Sent, Way
from hybridkv_checks.scenario.workload import DEFAULT_MEMORY_BUDGET
from hybridkv_checks.tables.trace import Resumed
from hybridkv_checks.verify.examine import Examiner
from hybridkv_checks.verify.witness import Witnessed

_MOST_HITS = 16
# Each hit is captured twice, and the references need the rest of the budget.
_BYTES_FOR_HITS = DEFAULT_MEMORY_BUDGET // 8


def traced_name(name: str, replica: int | None) -> str:
    """Each data-parallel replica has its own scheduler and pool, and counts as an engine."""
    return name if replica is None else f"{name}-dp{replica}"


@dataclass
class _Followed:
    """Holds a conversation whose later requests may hit what the earlier ones computed."""

    engine: EngineClient
    conversation: Conversation
    sent: list[Sent] = field(default_factory=list)
    salt: str = field(default_factory=lambda: secrets.token_hex(8))
    """It can hit no other conversation's state, which the probe has not followed."""


class HitComparer:
    """Captures wait in the engines until the workload is over, when references can run alone."""

    def __init__(self, probes: Probes) -> None:
        self._probes = probes
        self._followed: list[_Followed] = []
        self._by_request: dict[int, _Followed] = {}
        self._hits: Counter[str] = Counter()
        self._held: Counter[str] = Counter()
        self._examiners: dict[str, Examiner] = {}

    def consider(self, conversation: Conversation, way: Way) -> None:
        """Follows the conversation, if it stays on one engine and that has room for it."""
        engine = {"prefill": way.prefill, "decode": way.decode}.get(conversation[0].legs)
        if engine is None or len(conversation) < 2:
            return
        ranks, name = self._probes[engine.name].ranks, traced_name(engine.name, engine.replica)
        if not ranks[0].engine.prefix_caching or ranks[0].unchecked:
            return
        if self._hits[name] >= _MOST_HITS or self._held[name] >= _BYTES_FOR_HITS:
            return
        self._hits[name] += len(conversation) - 1
        self._held[name] += sum(capture_bytes([ranks], n) for n in longest_of(conversation)[1:])
        self._followed.append(followed := _Followed(engine, conversation))
        self._by_request |= {id(request): followed for request in conversation}

    def fields(self, request: Request, tag: str) -> Mapping[str, Any]:
        """Returns what has the probe follow the request, if it is to."""
        if (followed := self._by_request.get(id(request))) is None:
            return {}
        probe = self._probes[followed.engine.name]
        is_first = request is followed.conversation[0]
        stages: tuple[Stage, ...] = () if is_first else ("resumed", "stepped")
        budget = DEFAULT_MEMORY_BUDGET // len(probe.ranks)
        watch = Watch(tag=tag, stages=stages, history=True, memory_budget=budget)
        return {"cache_salt": followed.salt, **probe.arguments(watch)}

    def note(self, all_sent: Sequence[Sent]) -> None:
        for sent in all_sent:
            if followed := self._by_request.get(id(sent.request)):
                followed.sent.append(sent)

    def compare(self) -> Iterator[Resumed]:
        """Yields one event for each request that hit a cache, and releases its captures."""
        for followed in self._followed:
            engine, computed = followed.engine, ComputedState()
            probe, name = self._probes[engine.name], traced_name(engine.name, engine.replica)
            try:
                for sent in followed.sent:
                    trace = probe.trace(sent.tag, partial=True)
                    computed.add(leg := Leg(name, engine.endpoint.role, probe.ranks, trace))
                    if trace.first_query:
                        yield judge_hit(sent, leg, computed, self._examiner(engine.name))
            finally:
                probe.release([sent.tag for sent in followed.sent])

    def _examiner(self, name: str) -> Examiner:
        if name not in self._examiners:
            # With no transfer, one engine has both roles.
            engines = Engines(self._probes, DEFAULT_MEMORY_BUDGET, (name, name))
            self._examiners[name] = Examiner(engines)
        return self._examiners[name]


def judge_hit(sent: Sent, leg: Leg, computed: ComputedState, examiner: Examiner) -> Resumed:
    """`restored` cannot tell that a cached state was computed wrongly, so a fresh run follows."""
    tokens = leg.trace.first_query or 0
    result = Resumed(role=leg.engine, request=leg.trace.request_id, tokens=tokens, bytes_compared=0)
    evidence = RequestEvidence(
        number=0,
        label=sent.request.label,
        prompt_tokens=len(sent.prompt),
        prefilled=0,
        first_query=tokens,
        local_hit=tokens,
        restored=computed.judge_restored([leg]),
    )
    if restored := evidence.restored:
        result.bytes_compared = restored.bytes_compared
        for breach in restored.breaches:
            place = breach_where(breach)
            # A scan counts the engine's steps and not the request's, and names the engine itself.
            del place["step"], place["side"]
            result.where = dict(place)
            result.account = [*breach_lines(breach), "No request had computed that state."]
            return result
    if not restored or not {"resumed", "stepped"} <= leg.trace.snapshots.keys():
        result.unjudged = "the probe kept no state of it"
        return result

    # Without its answer, only the request's first step is held to a reference.
    first_step = Sent(replace(sent.request, first_step=True), sent.prompt, sent.tag)
    examiner.examine(evidence, Witnessed(first_step, (leg, leg), has_values=True), lambda *_: None)
    assert evidence.continuation is not None
    diff = evidence.continuation.diff
    result.bytes_compared += diff.bytes_compared
    if blind := blind_spots(evidence):
        result.unjudged = blind[0].partition(": ")[2]
    if diff.differences and not evidence.continuation.too_noisy:
        result.where, result.unjudged = dict(difference_where(diff.differences[0])), None
        result.account = difference_lines(diff.differences[0], "the fresh run", "the hit")
    elif opaque := leg.ranks[0].opaque:
        result.unjudged = f"{min(opaque)} is opaque, and no tolerance applies to bytes"
    return result
