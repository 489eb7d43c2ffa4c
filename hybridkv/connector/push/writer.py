"""One rank of P in push mode: write each offer's state as it becomes final.

The model's thread only says how far it has come. An offer has a thread of its own. One attempt's
batches share no byte, so several may be in flight; all land before the next attempt's first.
"""

import functools
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from hybridkv.connector.control import wire
from hybridkv.connector.control.channel import Client
from hybridkv.connector.control.executor import PerPeerExecutor, logger
from hybridkv.connector.control.metadata import PushOrder
from hybridkv.connector.failures import Cause, LoadFailure
from hybridkv.connector.layout.addresses import Extent, check_table
from hybridkv.connector.layout.memory import Memory
from hybridkv.connector.layout.plan import Runs
from hybridkv.connector.push.flow import Flow, advanced, runs_between
from hybridkv.connector.push.receivers import Receiver, Receivers
from hybridkv.connector.settings import Settings
from hybridkv.connector.transport import Transfers, Transport

R = TypeVar("R", bound=wire.Message)
_MAX_OFFERS = 4096
_RETRY_SECONDS = 0.1
# A stop must wait for the batches in flight. On a link that lags further, batches grow instead.
_BATCHES_IN_FLIGHT = 8
# Each poll takes the interpreter's lock from the model's thread, so long writes are polled less.
_FIRST_POLL_SECONDS, _LAST_POLL_SECONDS = 0.0001, 0.002


@dataclass(eq=False)
class _Job:
    offer: wire.Offer
    writes: Transfers
    stop: bool = False


def _wait_for(writes: Transfers, leaving: int = 0) -> None:
    """There is no time limit here: D has one, and giving up would not stop the bytes."""
    pause = _FIRST_POLL_SECONDS
    while writes.running() > leaving:
        time.sleep(pause)
        pause = min(1.25 * pause, _LAST_POLL_SECONDS)


def _land(writes: Transfers, leaving: int = 0) -> None:
    _wait_for(writes, leaving)
    if writes.error is not None:
        raise LoadFailure(Cause.TRANSPORT, f"a write to D failed: {writes.error}")


class Writer:
    def __init__(self, settings: Settings, memory: Memory, transport: Transport, rank: int) -> None:
        self._memory = memory
        self._transport = transport
        self._rank = rank
        self._client = Client(settings.peer_timeout_seconds)
        self._fences = PerPeerExecutor("hybridkv-final")
        self._executor = PerPeerExecutor("hybridkv-write", _MAX_OFFERS)
        self._changed = threading.Condition()
        self._flows: dict[str, Flow] = {}
        self._jobs: set[_Job] = set()
        self._closed = False
        # The first order says where the scheduler listens.
        self._push_server: wire.Address | None = None
        self._secret = ""
        self._receivers: Receivers | None = None

    # On the model's thread.

    def advance(self, orders: Sequence[PushOrder], fence: Any, layer: int | None = None) -> None:
        """Marks `layer`, or all layers, final for these orders once `fence` has been reached."""
        if orders and self._push_server is None:
            self._push_server, self._secret = orders[0].address, orders[0].secret
            threading.Thread(
                target=self._run_commands, name="hybridkv-commands", daemon=True
            ).start()
        if orders:
            self._fences.submit(None, functools.partial(self._advance, orders, fence, layer))

    def forget(self, streams: Sequence[str]) -> None:
        if streams:
            self._fences.submit(None, functools.partial(self._forget, streams))

    # On other threads.

    def _advance(self, orders: Sequence[PushOrder], fence: Any, layer: int | None) -> None:
        self._memory.wait(fence)
        with self._changed:
            for order in orders:
                before = self._flows.get(order.stream)
                if (flow := advanced(before, order, self._memory.map, layer)) is not before:
                    self._flows[order.stream] = flow
                    self._changed.notify_all()

    def _forget(self, streams: Sequence[str]) -> None:
        with self._changed:
            for stream in streams:
                self._flows.pop(stream, None)

    def _tell_server(self, message: wire.Message, expected: type[R]) -> R | None:
        """Retries until shutdown, then returns None: D cannot reuse its blocks until P reports."""
        while self._push_server and not self._closed:
            try:
                return self._client.call(self._push_server, message, expected)
            except LoadFailure as failure:
                logger.debug("P's worker cannot reach its scheduler: %s", failure)
                time.sleep(_RETRY_SECONDS)
        return None

    def _run_commands(self) -> None:
        taken = 0
        while reply := self._tell_server(
            wire.Poll(self._secret, self._rank, taken), wire.WorkerCommands
        ):
            taken += len(reply.commands)
            for command in reply.commands:
                if isinstance(command, wire.Stop):
                    self._stop(command.stream)
                elif receivers := self._receivers or self._meet_the_other_ranks(command.engine):
                    job = _Job(command, Transfers(self._transport, write=True))
                    with self._changed:
                        self._jobs.add(job)
                    self._executor.submit(None, functools.partial(self._run, job, receivers))

    def _meet_the_other_ranks(self, engine_id: str) -> Receivers | None:
        """Fetches the maps of all of P's ranks, which decide who writes a replicated head."""
        if engine := self._tell_server(wire.Hello(engine_id), wire.Engine):
            self._receivers = Receivers(self._transport, [it.map for it in engine.workers])
        return self._receivers

    def _stop(self, stream: str) -> None:
        with self._changed:
            for job in self._jobs:
                job.stop |= job.offer.stream == stream
            self._changed.notify_all()

    def _run(self, job: _Job, receivers: Receivers) -> None:
        offer, failure = job.offer, None
        try:
            self._memory.wait(None)
            receiver = receivers.acquire(offer)
            try:
                self._serve(job, receiver)
            finally:
                _wait_for(job.writes)
                receivers.release(receiver, broken=job.writes.error is not None)
        except LoadFailure as error:
            failure = wire.refusal(error)
        except Exception as error:
            logger.exception("Writing to a decode engine failed")
            failure = wire.refusal(LoadFailure(Cause.INTERNAL, repr(error)))
        with self._changed:
            self._jobs.discard(job)
        sender = self._secret, offer.stream, self._rank, offer.rank
        self._tell_server(wire.Stopped(*sender, job.writes.error is None, failure), wire.Done)

    def _serve(self, job: _Job, receiver: Receiver) -> None:
        offer, route = job.offer, receiver.route
        done: Flow | None = None
        num_bytes = num_descriptors = 0
        while flow := self._next_flow(job, done):
            if done is None:
                target = Extent(
                    route.target.groups, offer.blocks, offer.held, flow.order.num_tokens
                )
                check_table("D", target, route.target.num_blocks)
            resumes = done and done.order.attempt == flow.order.attempt
            _land(job.writes, leaving=_BATCHES_IN_FLIGHT - 1 if resumes else 0)
            sent = done.final if done and resumes else np.zeros_like(flow.final)
            if (runs := runs_between(route, self._rank, sent, flow, target)) is not None:
                self.write(job, receiver, runs)
                num_bytes += int(runs.size.sum())
                num_descriptors += len(runs.size)
            if flow.is_complete or job.writes.error is not None:
                _land(job.writes)
                sender = self._secret, offer.stream, self._rank, offer.rank
                report = wire.Wrote(*sender, flow.order.attempt, num_bytes, num_descriptors)
                self._tell_server(report, wire.Done)
            done = flow

    def _next_flow(self, job: _Job, done: Flow | None) -> Flow | None:
        """Waits for more final state, or returns None to stop.

        A complete flow is not the end, since P may yet be preempted.
        """
        with self._changed:
            while not job.stop and not self._closed:
                if (flow := self._flows.get(job.offer.stream, done)) is not done:
                    return flow
                self._changed.wait()
        return None

    def write(self, job: _Job, receiver: Receiver, runs: Runs) -> None:
        job.writes.start([(receiver.remote, runs)])

    def close(self) -> bool:
        """False if a write is still running, and memory must therefore stay registered."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        idle = all([self._fences.close(), self._executor.close()])
        if self._receivers:
            self._receivers.close()
        self._client.close()
        return idle
