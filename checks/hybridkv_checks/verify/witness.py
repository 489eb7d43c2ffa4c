"""Sends rounds with the probes watching, and makes the comparisons that need no reference run."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from hybridkv.errors import EngineError
from hybridkv.probe.caches.calls import CacheOrders
from hybridkv_checks.compare.audit import TransferAudit
from hybridkv_checks.compare.delivery import Save
from hybridkv_checks.compare.evidence import RequestEvidence
from hybridkv_checks.compare.history import ComputedState, Leg, judge_kept
from hybridkv_checks.compare.paths import cache_paths_taken, input_paths_taken, paths_taken
from hybridkv_checks.scenario.budget import fitting_values
from hybridkv_checks.scenario.records import Conversation, Request, Round
from hybridkv_checks.scenario.runner import Sent, Way, run_round


@dataclass(frozen=True)
class Witnessed:
    sent: Sent
    legs: tuple[Leg, Leg] | None
    """They are None if the probes did not see it on one prefill and one decode engine."""
    has_values: bool
    """Whether its state was captured whole, and not only by fingerprints."""


class Witness:
    def __init__(self, audit: TransferAudit, *, is_routed: bool, needs_values: bool) -> None:
        """With `needs_values`, state that does not fit the budget makes a gap."""
        self._audit, self._is_routed, self._needs_values = audit, is_routed, needs_values
        self._salt, self._computed = "", ComputedState()
        self.lists_blocks = False
        """Whether an engine alone is asked which of each request's blocks its caches held."""

    @contextmanager
    def watching(
        self,
        *rounds: Round,
        way_of: Callable[[Conversation], Way],
        around: AbstractContextManager[None] | None = None,
    ) -> Iterator[list[Witnessed]]:
        """Sends rounds with one salt, inside `around`. Their captures last until the block ends."""
        audit, has_values = self._audit, dict[str, bool]()
        # With no transfer there is nothing to compare values with, and fingerprints do.
        fitting = {
            request
            for round_ in (() if audit.is_alone else rounds)
            for request in fitting_values(round_, audit.ranks, audit.memory_budget)
        }

        def fields(request: Request, tag: str) -> Mapping[str, Any]:
            has_values[tag] = self._needs_values or id(request) in fitting
            return audit.watch(
                capture=has_values[tag],
                tag=tag,
                history=True,
                finished=not self._is_routed,
                preempt_at=request.preempt_at,
                arrival=request.arrival,
                cache=self._cache_orders(request) if audit.is_alone else None,
            ).fields

        if rounds[0].salt != self._salt:
            self._salt, self._computed = rounds[0].salt, ComputedState()
        try:
            with around or nullcontext():
                all_sent = [
                    sent
                    for number, round_ in enumerate(rounds)
                    for sent in run_round(round_, way_of, fields, number=number)
                ]
            seen = [Witnessed(sent, self._legs(sent), has_values[sent.tag]) for sent in all_sent]
            for one in seen:
                self._computed.is_whole &= one.legs is not None
                for leg in self._distinct(one):
                    self._computed.add(leg, one.sent.request.namespace, one.sent.request.images)
            yield seen
        finally:
            audit.release(list(has_values))

    def evidence(
        self, seen: Witnessed, number: int, save: Save = lambda *_: None
    ) -> RequestEvidence:
        assert seen.legs is not None
        (prefill, decode), sent = seen.legs, seen.sent
        request = sent.request
        evidence = self._audit.evidence(
            seen.legs, number, request.label, sent.failure, captured=seen.has_values, save=save
        )
        if not self._is_routed:
            evidence.prompt_tokens = len(sent.prompt)
        answer = sent.completion.token_ids if sent.completion else []
        ends_at = evidence.prompt_tokens + len(answer) - 1 if answer else 0
        evidence.kept = judge_kept(self._distinct(seen), ends_at)
        evidence.restored = self._computed.judge_restored(
            self._distinct(seen), request.namespace, request.images
        )
        evidence.not_due += ["restored", "kept"]
        if not seen.has_values:
            evidence.not_due.append("transfer")
        evidence.edited_history = bool(request.dropped)
        if self._audit.is_alone:
            evidence.paths = list(cache_paths_taken(decode, request, sent.earlier_answer_at))
        else:
            paths = paths_taken(prefill, decode, answer_began_at=sent.earlier_answer_at)
            evidence.paths = [*paths, *(["abort"] if request.hangs_up and decode.stints else [])]
        evidence.paths += dict.fromkeys(input_paths_taken(self._distinct(seen), request))
        if decode.stints:
            evidence.tokens = decode.stints[-1].tokens
            opening = decode.stints[0].tokens[: min(self._audit.edges.block_sizes)]
            evidence.prefix = hash((self._salt, *opening))
        return evidence

    def _distinct(self, seen: Witnessed) -> Sequence[Leg]:
        return (seen.legs or ())[1 if self._audit.is_alone else 0 :]

    def _cache_orders(self, request: Request) -> CacheOrders:
        orders = CacheOrders(keep=request.keep_cached, lists_blocks=self.lists_blocks)
        if request.aborted_in_load or request.aborted_in_store:
            return replace(orders, abort="load" if request.aborted_in_load else "store")
        return orders

    def _legs(self, sent: Sent) -> tuple[Leg, Leg] | None:
        if self._is_routed:
            return self._audit.find(sent.tag)
        prefill, decode = legs = self._audit.on_the_one_route(sent.tag)
        # HTTP 500 with no step is how vLLM ends a request whose load has failed.
        is_load_failure = sent.failure and (sent.failure.status or 500) >= 500
        has_ended_in_load = is_load_failure or sent.request.aborted_in_load
        if self._audit.is_alone and decode.trace.load and has_ended_in_load:
            return legs
        for leg in (prefill,) if is_load_failure else legs:
            if not leg.trace.steps:
                raise sent.failure or EngineError(f"The probe on {leg.engine} saw no step.")
        return prefill, decode
