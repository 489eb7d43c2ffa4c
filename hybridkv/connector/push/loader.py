"""One rank of D in push mode: offer the blocks, wait for P's writes, then check as pull does."""

import time
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from hybridkv.connector.control import wire
from hybridkv.connector.control.executor import taking_turn
from hybridkv.connector.failures import Cause, LoadFailure, NobodyListens
from hybridkv.connector.layout.addresses import check_table
from hybridkv.connector.layout.memory import Memory
from hybridkv.connector.pull.loader import Load, Loader
from hybridkv.connector.pull.peers import Local, Peer
from hybridkv.connector.push.receive_agent import (
    ReceiveAgent,
    ReceiveAgents,
    can_bypass_receive_agent,
)
from hybridkv.connector.settings import Settings
from hybridkv.connector.transport import Transport


@dataclass
class _Exposure:
    """Blocks that P has been, or may have been, told to write to."""

    receive_agent: ReceiveAgent
    peer: Peer
    withdrawn_at: float | None = None
    # P cannot vouch for its writes, so only closing the receive agent can stop them.
    needs_closing: bool = False


class PushLoader(Loader):
    # A load waits out the prefill on its thread. Only requests that P has begun get this far.
    _width = 256

    def __init__(self, settings: Settings, local: Local, memory: Memory, transport: Transport):
        super().__init__(settings, local, memory, transport)
        self._rank = local.stage * local.tp + local.rank
        self._receive_agents = ReceiveAgents(memory, local.tp, settings.backend)
        self._exposures: dict[Load, _Exposure] = {}

    def _load(self, load: Load, fence: Any) -> None:
        ticket = load.order.ticket
        peer = load.peer = self._peers.acquire(ticket)
        check_table("D", load.extent, peer.route.target.num_blocks)
        # P hears of the blocks only now, when nothing queued here can land on its bytes.
        self._memory.wait(fence)
        receive_agent = self._receive_agents.acquire()
        try:
            self._exposures[load] = _Exposure(receive_agent, peer)
            written = self._receive(load, peer, receive_agent)
            del self._exposures[load]
        finally:
            self._receive_agents.release(receive_agent)
        load.report.num_bytes = written.num_bytes
        load.report.num_descriptors = written.num_descriptors
        load.report.sums = written.sums
        # Parts that would take many tiny writes are still here to read, by way of staging.
        links = [replace(it, direct=[], template=None) for it in peer.route.links if it.staged]
        lease = msgspec.structs.replace(
            ticket, remote_lease=written.lease, remote_block_ids=written.blocks
        )
        with taking_turn(peer.turns), self._minding_time_outs(peer):
            self._read_and_check(load, peer, peer.route.narrowed(links), lease, None)

    def _receive(self, load: Load, peer: Peer, receive_agent: ReceiveAgent) -> wire.Written:
        order, seconds = load.order, self._settings.read_timeout_seconds
        stream = peer.engine_id, order.ticket.remote_lease, self._rank
        offer = wire.Offer(
            *stream, peer.route.ranks, receive_agent.receiver, order.held, order.blocks
        )
        self._client.call(peer.address, offer, wire.Done)
        progress, deadline = None, time.monotonic() + seconds
        while not self._closed:
            reply = self._client.poll(peer.address, wire.Await(*stream), wire.Written)
            if isinstance(reply, wire.Written):
                return reply
            if reply.progress != progress:
                progress, deadline = reply.progress, time.monotonic() + seconds
            elif time.monotonic() > deadline:
                raise LoadFailure(
                    Cause.TIMEOUT, f"P neither computed more nor finished writing in {seconds:g} s"
                )
        raise LoadFailure(Cause.ABORTED, "D is shutting down")

    def _has_settled(self, load: Load) -> bool:
        return load not in self._exposures and super()._has_settled(load)

    def _try_to_settle(self, load: Load) -> bool:
        if load in self._exposures and self._withdraw(load, self._exposures[load]):
            del self._exposures[load]
        return self._has_settled(load)

    def _withdraw(self, load: Load, exposure: _Exposure) -> bool:
        """Whether no write of P's can land any more."""
        if not exposure.needs_closing:
            peer, is_gone = exposure.peer, False
            exposure.withdrawn_at = exposure.withdrawn_at or time.monotonic()
            withdraw = wire.Withdraw(peer.engine_id, load.order.ticket.remote_lease, self._rank)
            try:
                reply = self._client.poll(peer.address, withdraw, wire.Quiet)
            except LoadFailure as failure:
                reply = None
                is_gone = (
                    isinstance(failure, NobodyListens) or failure.cause is Cause.PEER_RESTARTED
                )
            if isinstance(reply, wire.Quiet):
                if reply.landed:
                    return True
            else:
                # P can answer while its writes are stuck, if they take another path.
                waited = time.monotonic() - exposure.withdrawn_at
                if reply and waited < self._settings.peer_timeout_seconds:
                    return False
                on_gpu = not self._memory.on_host
                if any(
                    can_bypass_receive_agent(it, on_gpu=on_gpu, is_gone=is_gone)
                    for it in peer.processes
                ):
                    return False
            exposure.needs_closing = True
        self._receive_agents.retire(exposure.receive_agent)
        return exposure.receive_agent.closed

    def close(self) -> bool:
        idle = super().close()
        self._receive_agents.close()
        return idle
