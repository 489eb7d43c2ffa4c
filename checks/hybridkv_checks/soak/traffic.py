"""Sends one round's requests, judges each answer as it comes, and tallies them."""

import math
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import CancelledError, Future
from contextlib import ExitStack, closing
from http import HTTPStatus
from typing import Any

from hybridkv.client.engine import ConnectionLost, EngineClient, Prompt, RequestFailed
from hybridkv.client.handoff import Ticket, hand_over
from hybridkv.errors import EngineError
from hybridkv.launch import Deployment
from hybridkv.roles import ENGINE_ROLES
from hybridkv_checks.compare.audit import AuditOutcome
from hybridkv_checks.scenario.records import Legs, Request
from hybridkv_checks.scenario.runner import Sent, Way, send
from hybridkv_checks.soak.endings import FAILURES, Reply, failed, reply_to
from hybridkv_checks.soak.records import Incident, Outcome, Round
from hybridkv_checks.soak.references import References, logprob_error
from hybridkv_checks.soak.states import StateSampler
from hybridkv_checks.soak.workload import STREAM_TOKENS, SoakRequest

_MOST_INCIDENTS = 4
_UNCACHED = ("fresh", "growing")
_LEGS: dict[str, Legs] = {"decode-only": "decode", "prefill-only": "prefill"}
# Senders back off as a client would. Otherwise an outage would use up the run in instant errors.
_BACK_OFF_SECONDS = 1.0


class Gate:
    """Holds requests between their legs, so that a fault is sure to find some there."""

    def __init__(self) -> None:
        self.arrived: list[int] = []
        self.opened = threading.Event()
        self.exposed: list[int] = []
        """These requests had arrived when the fault struck."""
        self.strikes_after = 0.0
        """An exposed request counts as struck if D fails it, or takes so many seconds over it."""


class RoundTraffic:
    """`lock` guards the round, and the iterators that the senders draw from."""

    def __init__(
        self,
        pair: Deployment,
        references: References,
        states: StateSampler,
        record: Round,
        lock: threading.Lock,
        timeout: float,
    ) -> None:
        self.states = states
        self.down: str | None = None
        """This names the engine that the soak has killed, while requests may still miss it."""
        self.errors_in_a_row = 0
        self._pair, self._references, self._round = pair, references, record
        self._lock, self._timeout = lock, timeout
        self._switches: list[threading.Event] = []
        self._senders: list[tuple[threading.Thread, Future[None]]] = []

    def send(
        self, requests: Iterator[SoakRequest], senders: int, gate: Gate | None = None
    ) -> threading.Event:
        """Starts senders, which go on until `requests` ends or the returned event is set."""
        stop = threading.Event()
        self._switches += [stop, gate.opened] if gate else [stop]
        for _ in range(senders):
            done: Future[None] = Future()
            # They are daemons, so that Ctrl-C need not wait for an engine that hangs.
            thread = threading.Thread(
                target=self._keep_sending, args=(requests, stop, gate, done), daemon=True
            )
            self._senders.append((thread, done))
            thread.start()
        return stop

    def close(self) -> None:
        """Each sender ends with the request that it has."""
        for switch in self._switches:
            switch.set()

    @property
    def is_idle(self) -> bool:
        """Raises what ended a sender, if anything did."""
        ended = [done.result() for _, done in self._senders if done.done()]
        return len(ended) == len(self._senders)

    def _keep_sending(
        self,
        requests: Iterator[SoakRequest],
        stop: threading.Event,
        gate: Gate | None,
        done: Future,
    ) -> None:
        try:
            with ExitStack() as stack:
                prefill, decode = (
                    stack.enter_context(closing(EngineClient(self._pair, role, self._timeout)))
                    for role in ENGINE_ROLES
                )
                while not stop.is_set():
                    with self._lock:
                        request = next(requests, None)
                    if request is None:
                        break
                    if self._serve(request, prefill, decode, gate) in ("error", "broken"):
                        stop.wait(_BACK_OFF_SECONDS)
        except BaseException as error:
            done.set_exception(error)
        else:
            done.set_result(None)

    def _serve(
        self, request: SoakRequest, prefill: EngineClient, decode: EngineClient, gate: Gate | None
    ) -> Outcome:
        kind, states = request.kind, self.states
        tag = f"soak-request-{request.number:09}"
        audited = states.audit.watch(capture=True, tag=tag) if request.watched else None
        fields = {"cache_salt": request.salt, **(audited.fields if audited else {})}
        released_at = math.inf

        def wait_at_gate(ticket: Ticket | None, _: Prompt) -> Ticket | None:
            nonlocal released_at
            if gate:
                gate.arrived.append(request.number)
                gate.opened.wait()
            released_at = time.monotonic()
            return ticket

        if kind in ("abort-prefill", "abandoned"):
            reply = self._first_leg_alone(request, {**fields, "request_id": tag})
        else:
            way = Way(prefill, decode, wait_at_gate, self._both_legs)
            reply = self._ask(request, way, tag, fields)
        waited = time.monotonic() - released_at
        sample = states.judge(audited, request.number, kind) if audited else None
        with self._lock:
            outcome = self._tally(request, reply)
            if sample:
                self._tally_state(request, reply, sample)
            if blow := self._round.blow:
                blow.refilled += kind == "prefill-only" and outcome == "right"
                if gate and request.number in gate.exposed:
                    blow.struck += outcome != "right" or waited >= gate.strikes_after
                    blow.failed += outcome == "error"
            return outcome

    def _ask(self, request: SoakRequest, way: Way, tag: str, fields: dict[str, Any]) -> Reply:
        case, kind = request.case, request.kind
        hangs_up = kind == "abort-stream"
        new_tokens = STREAM_TOKENS if hangs_up else case.new_tokens
        asked = Request(kind, case.tokens, new_tokens, _LEGS.get(kind, "both"), hangs_up=hangs_up)
        if kind != "abort-load":
            return reply_to(lambda: send(way, asked, tag, fields))
        # A client that stops waiting closes its connection, and vLLM then aborts the request.
        with closing(EngineClient(self._pair, "decode", request.hang_up_after)) as hasty:
            try:
                sent = send(way._replace(decode=hasty), asked, tag, fields)
            except FAILURES as error:
                return failed(error)
        reply = reply_to(lambda: sent)
        return Reply("left") if reply.ending == "hung" else reply

    def _first_leg_alone(self, request: SoakRequest, fields: dict[str, Any]) -> Reply:
        """Sends P's leg alone, as a router that dies would.

        P's blocks then wait for a reader in vain.
        """
        hangs_up = request.kind == "abort-prefill"
        timeout = request.hang_up_after if hangs_up else self._timeout
        with closing(EngineClient(self._pair, "prefill", timeout)) as prefill:
            try:
                prefill.prefill(request.case.tokens, **fields)
            except FAILURES as error:
                reply = failed(self._excused(error))
                if not (hangs_up and reply.ending == "hung"):
                    return reply
        return Reply("left")

    def _both_legs(
        self,
        prefill: EngineClient,
        tokens: Prompt,
        fields: Mapping[str, Any],
        decode_leg: Callable[[Ticket | None], Sent],
    ) -> Sent:
        """Does what `hand_over` does, but sees D's leg to its end when P's has failed."""
        second: Future[Sent] = Future()

        def leg(ticket: Ticket | None) -> Sent:
            if not second.set_running_or_notify_cancel():
                raise CancelledError
            try:
                second.set_result(decode_leg(ticket))
            except BaseException as error:
                second.set_exception(error)
            return second.result()

        try:
            return hand_over(prefill, tokens, fields, leg)
        except FAILURES as error:
            first = self._excused(error)
            if second.cancel():
                raise first from None
            # Where the legs go at once, D's must still end well. If it was D's that failed, this
            # raises that failure again, unexcused.
            sent = second.result()
            if failed(first).ending != "error":
                raise
            return sent

    def _excused(self, error: EngineError) -> EngineError:
        """A lost connection to an engine that the soak has killed is a clean error."""
        if isinstance(error, ConnectionLost) and error.engine == self.down:
            return RequestFailed(error.message, HTTPStatus.SERVICE_UNAVAILABLE)
        return error

    def _judge(self, request: SoakRequest, reply: Reply) -> tuple[Outcome, str]:
        if reply.ending == "lost":
            return "error" if reply.lost_engine == self.down else "broken", reply.message
        if reply.ending != "answered" and reply.ending != "left":
            return reply.ending, reply.message
        error = logprob_error(self._references.answers[request.case], reply.tokens)
        if not error <= self._references.witness.tolerance:
            size = f"are off by {error:.2g}" if math.isfinite(error) else "are not numbers"
            return (
                "wrong",
                f"Its prompt has {len(request.case.tokens)} tokens, and its logprobs {size}.",
            )
        self._round.largest_error = max(self._round.largest_error, error)
        return "right" if reply.ending == "answered" else "aborted", ""

    def _tally(self, request: SoakRequest, reply: Reply) -> Outcome:
        record, kind = self._round, request.kind
        outcome, message = self._judge(request, reply)
        record.kinds[kind] = record.kinds.get(kind, 0) + 1
        record.outcomes[outcome] = record.outcomes.get(outcome, 0) + 1
        self.errors_in_a_row = self.errors_in_a_row + 1 if outcome == "error" else 0
        record.errors_while_up += outcome == "error" and self.down is None
        if message and record.outcomes[outcome] <= _MOST_INCIDENTS:
            incident = Incident(request=request.number, kind=kind, outcome=outcome, message=message)
            record.incidents.append(incident)
        if reply.ending == "answered":
            record.decode_answers += kind != "prefill-only"
            if kind in _UNCACHED:
                record.tokens_due += len(request.case.tokens) - 1
        record.streams_left += reply.ending == "left" and kind == "abort-stream"
        return outcome

    def _tally_state(self, request: SoakRequest, reply: Reply, sample: AuditOutcome) -> None:
        record = self._round
        record.states_compared += sample.bytes_compared > 0
        record.bytes_compared += sample.bytes_compared
        record.blind_spot = record.blind_spot or next(iter(sample.blind), "")
        if sample.state == "fail" and (finding := sample.finding):
            account = [finding.message, *finding.details]
            if finding.code == "engines-disagree":
                record.other_weights = finding.message
            elif finding.code == "state-changed":
                record.states_changed += 1
                record.first_change = record.first_change or account
            else:
                record.states_differing += 1
                record.first_difference = record.first_difference or account
        if reply.ending == "answered" and request.kind in _UNCACHED:
            is_bypassed = sample.moved == "fail" and not sample.load_failure
            record.states_due += 1
            record.states_bypassed += is_bypassed
            record.states_missed += not (is_bypassed or sample.bytes_compared)
