"""Sends one round's requests, judges each answer as it comes, and tallies them."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, closing
from typing import Any

from hybridkv.client.handoff import hand_over
from hybridkv.launch import Deployment
from hybridkv_checks.soak.answers import logprob_error
from hybridkv_checks.soak.caller import Caller, FirstLeg, LegFailed, Reply
from hybridkv_checks.soak.records import Incident, Outcome, Round
from hybridkv_checks.soak.references import References
from hybridkv_checks.soak.states import StateSample, StateSampler
from hybridkv_checks.soak.workload import STREAM_TOKENS, SoakRequest

_MOST_INCIDENTS = 4
_UNCACHED = ("fresh", "growing")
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
        self.prefill_is_down = False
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
                prefill = stack.enter_context(closing(self._prefill_client(self._timeout)))
                callers = {
                    role: stack.enter_context(closing(Caller(self._pair, role, self._timeout)))
                    for role in ("prefill", "decode")
                }
                while not stop.is_set():
                    with self._lock:
                        request = next(requests, None)
                    if request is None:
                        break
                    if self._serve(request, prefill, callers, gate) in ("error", "broken"):
                        stop.wait(_BACK_OFF_SECONDS)
        except BaseException as error:
            done.set_exception(error)
        else:
            done.set_result(None)

    def _prefill_client(self, timeout: float) -> FirstLeg:
        return FirstLeg(self._pair, "prefill", timeout)

    def _serve(
        self, request: SoakRequest, prefill: FirstLeg, callers: dict[str, Caller], gate: Gate | None
    ) -> Outcome:
        case, kind, states = request.case, request.kind, self.states
        tag = f"soak-request-{request.number:09}"
        fields: dict[str, Any] = {"request_id": tag, "cache_salt": request.salt}
        waited = 0.0

        def watch(role: str) -> dict[str, Any]:
            return states.watch(role, tag) if request.watched else {}

        def decode_leg(ticket: dict[str, Any] | None) -> Reply:
            nonlocal waited
            if gate:
                gate.arrived.append(request.number)
                gate.opened.wait()
            began = time.monotonic()
            reply = callers["decode"].ask(
                case.tokens,
                STREAM_TOKENS if kind == "abort-stream" else case.new_tokens,
                {**fields, **watch("decode"), "kv_transfer_params": ticket},
                leave_stream=kind == "abort-stream",
                hang_up_after=request.hang_up_after if kind == "abort-load" else None,
            )
            waited = time.monotonic() - began
            return reply

        if kind in ("decode-only", "prefill-only"):
            reply = callers[kind.removesuffix("-only")].ask(case.tokens, case.new_tokens, fields)
        elif kind in ("abort-prefill", "abandoned"):
            reply = self._first_leg_alone(request, fields)
        else:
            reply = self._both_legs(prefill, case.tokens, fields | watch("prefill"), decode_leg)
        sample = states.compare(tag) if request.watched else None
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

    def _first_leg_alone(self, request: SoakRequest, fields: dict[str, Any]) -> Reply:
        """Sends P's leg alone, as a router that dies would.

        P's blocks then wait for a reader in vain.
        """
        hangs_up = request.kind == "abort-prefill"
        timeout = request.hang_up_after if hangs_up else self._timeout
        with closing(self._prefill_client(timeout)) as prefill:
            try:
                prefill.prefill(request.case.tokens, **fields)
            except LegFailed as error:
                reply = self._prefill_failure(error)
                if not (hangs_up and reply.ending == "hung"):
                    return reply
        return Reply("left")

    def _both_legs(
        self,
        prefill: FirstLeg,
        tokens: list[int],
        fields: dict[str, Any],
        decode_leg: Callable[[dict[str, Any] | None], Reply],
    ) -> Reply:
        second: Future[Reply] = Future()

        def leg(ticket: dict[str, Any] | None) -> Reply:
            if not second.set_running_or_notify_cancel():
                return Reply("left")
            try:
                second.set_result(decode_leg(ticket))
            except BaseException as error:
                second.set_exception(error)
            return second.result()

        try:
            return hand_over(prefill, tokens, fields, leg)
        except LegFailed as error:
            first = self._prefill_failure(error)
            if second.cancel():
                return first
            # Where the legs go at once, D's must still end well after P's has failed.
            reply = second.result()
            return reply if first.ending == "error" else first

    def _prefill_failure(self, error: LegFailed) -> Reply:
        is_expected = self.prefill_is_down and error.reply.ending == "lost"
        return Reply("error", message=error.message) if is_expected else error.reply

    def _judge(self, request: SoakRequest, reply: Reply) -> tuple[Outcome, str]:
        if reply.ending == "lost":
            return "broken", reply.message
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
        if message and record.outcomes[outcome] <= _MOST_INCIDENTS:
            incident = Incident(request=request.number, kind=kind, outcome=outcome, message=message)
            record.incidents.append(incident)
        if reply.ending == "answered":
            record.decode_answers += kind != "prefill-only"
            if kind in _UNCACHED:
                record.tokens_due += len(request.case.tokens) - 1
        record.streams_left += reply.ending == "left" and kind == "abort-stream"
        return outcome

    def _tally_state(self, request: SoakRequest, reply: Reply, sample: StateSample) -> None:
        record = self._round
        record.states_compared += sample.bytes_compared > 0
        record.bytes_compared += sample.bytes_compared
        record.states_differing += bool(sample.damage)
        record.blind_spot = record.blind_spot or sample.blind_spot
        if sample.damage and not record.first_difference:
            record.first_difference = [
                f"Request {request.number} ({request.kind}).",
                *sample.damage,
            ]
        if reply.ending == "answered" and request.kind in _UNCACHED:
            record.states_due += 1
            record.states_bypassed += sample.bypassed
            record.states_missed += not (sample.bypassed or sample.bytes_compared)
