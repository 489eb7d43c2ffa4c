"""One rank of D: read the state, then check it. All that can block runs off the model's thread."""

import contextlib
import functools
import threading
import time
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from hybridkv.connector.control import wire
from hybridkv.connector.control.channel import Client
from hybridkv.connector.control.executor import PerPeerExecutor, logger
from hybridkv.connector.control.lease_client import claim
from hybridkv.connector.control.metadata import LoadOrder, LoadReport
from hybridkv.connector.control.ticket import Ticket
from hybridkv.connector.failures import Cause, LoadFailure
from hybridkv.connector.layout.addresses import Extent, check_table
from hybridkv.connector.layout.digest import verify
from hybridkv.connector.layout.memory import Memory
from hybridkv.connector.layout.plan import (
    MIN_PIECE_BYTES,
    STAGING_BYTES,
    Plan,
    Route,
    Runs,
    StagedRead,
)
from hybridkv.connector.pull.digester import Digester
from hybridkv.connector.pull.peers import LOADS_PER_PEER, Local, Peer, Peers
from hybridkv.connector.settings import Settings
from hybridkv.connector.transport import Transfers, Transport

_STAGING_ALIGNMENT = 256
_SETTLE_POLL_SECONDS = 0.05
_SHORT_LOAD_SECONDS = 0.003
_PEER_IS_GONE = (Cause.UNREACHABLE, Cause.PEER_RESTARTED)


@dataclass(eq=False)
class Load:
    """What a load holds until its reads have settled."""

    order: LoadOrder
    extent: Extent
    report: LoadReport
    reads: Transfers
    peer: Peer | None = None
    staging: torch.Tensor | None = None
    digester: Digester | None = None
    is_granted: bool = True


class Loader:
    _width = LOADS_PER_PEER

    def __init__(self, settings: Settings, local: Local, memory: Memory, transport: Transport):
        self._settings = settings
        self._memory = memory
        self._transport = transport
        self._client = Client(settings.peer_timeout_seconds)
        self._peers = Peers(local, transport, self._client, settings.peer_timeout_seconds)
        self._executor = PerPeerExecutor("hybridkv-load", self._width)
        self._watchers = PerPeerExecutor("hybridkv-settle", lingers=False)
        self._digesting = PerPeerExecutor("hybridkv-digest")
        self._spare_staging: deque[torch.Tensor] = deque()
        self._closed = self._abandoned = False
        # The executor's threads fill these queues, and the model's thread drains them.
        self.reports: deque[LoadReport] = deque()
        self.settled: deque[str] = deque()
        self._reported = threading.Condition()

    def start(self, order: LoadOrder, fence: Any = None) -> None:
        """Call on the model's thread. Nothing is read until the work before `fence` is done."""
        end = order.ticket.remote_num_tokens
        extent = Extent(self._memory.map.groups, order.blocks, order.held, end)
        load = Load(order, extent, LoadReport(order.request_id), Transfers(self._transport))
        self._executor.submit(order.ticket.address, functools.partial(self._run, load, fence))
        self._memory.zero_unwritten(extent)

    def wait_briefly(self) -> None:
        """For a step that runs no request. A short load is then reported a step sooner."""
        with self._reported:
            self._reported.wait_for(lambda: self.reports, _SHORT_LOAD_SECONDS)

    def _run(self, load: Load, fence: Any) -> None:
        report = load.report
        started = time.perf_counter()
        try:
            with self._memory.side_stream():
                self._load(load, fence)
        except LoadFailure as failure:
            report.failure = failure.with_traceback(None)
            report.is_taken_back = failure.befalls_healthy_requests(was_granted=load.is_granted)
        except Exception as error:
            logger.exception("Loading request %s failed", report.request_id)
            report.failure = LoadFailure(Cause.INTERNAL, repr(error))
        report.seconds = time.perf_counter() - started
        report.unsettled = not self._has_settled(load)
        self._forget_if_broken(load)
        with self._reported:
            self.reports.append(report)
            self._reported.notify()
        if report.unsettled:
            self._watchers.submit(load.peer, functools.partial(self._watch, load))
        else:
            self._let_go(load)

    def _load(self, load: Load, fence: Any) -> None:
        if reader := load.order.unanswered_reader:
            load.is_granted = False
            claim(self._client, load.order.ticket, reader)
            load.is_granted = True
        peer = load.peer = self._peers.acquire(load.order.ticket)
        with self._minding_time_outs(peer):
            self._read_and_check(load, peer, peer.route, load.order.ticket, fence)

    @contextlib.contextmanager
    def _minding_time_outs(self, peer: Peer) -> Iterator[None]:
        try:
            if peer.is_in_doubt:
                # Check that P answers first: a read cannot be cancelled, and each would time out.
                self._client.call(peer.address, wire.Hello(peer.engine_id), wire.Engine)
                peer.is_in_doubt = False
            yield
        except LoadFailure as failure:
            peer.is_in_doubt |= failure.cause is Cause.TIMEOUT
            raise

    def _forget_if_broken(self, load: Load) -> None:
        """A mere time-out keeps the peer: UCX keeps each socket for as long as its peer lives."""
        failure = load.report.failure
        if load.peer and failure and (load.reads.error or failure.cause in _PEER_IS_GONE):
            self._peers.forget(load.peer, broken=load.reads.error is not None)

    def _has_settled(self, load: Load) -> bool:
        """Whether nothing can still write to the load's blocks."""
        return load.reads.settled()

    def _try_to_settle(self, load: Load) -> bool:
        """Like `_has_settled`, but it may block while it tries to make the load settle."""
        return self._has_settled(load)

    def _read_and_check(
        self, load: Load, peer: Peer, unread: Route, ticket: Ticket, fence: Any
    ) -> None:
        """Read what `unread` covers, and check all of the state."""
        route, ours = peer.route, load.extent
        theirs = Extent(route.sources[0].groups, ticket.remote_block_ids, ours.held, ours.end)
        check_table("P", theirs, route.sources[0].num_blocks)
        check_table("D", ours, route.target.num_blocks)
        plan = unread.plan(theirs, ours)
        load.report.num_bytes += plan.num_bytes
        load.report.num_descriptors += plan.num_descriptors
        if self._settings.digest:
            load.digester = Digester(self._memory, ours, self._digesting)
        self._memory.wait(fence)
        self.read(load, peer, plan)

        started = time.perf_counter()
        found = load.digester.finish() if load.digester else None
        load.report.digest_seconds = time.perf_counter() - started
        # Confirm after the read, even with no digest: a lease that stands now stood throughout.
        ranks = [] if found is None else route.ranks
        confirm = wire.Confirm(ticket.remote_engine_id, ticket.remote_lease, ranks)
        manifests = self._client.call(ticket.address, confirm, wire.Manifests)
        if found is not None:
            verify(route, ours, found, manifests.by_rank)

    def read(self, load: Load, peer: Peer, plan: Plan) -> None:
        timeout = self._settings.read_timeout_seconds
        self._read_direct(load, peer, plan)
        if not plan.staged_reads:
            return
        staging = load.staging = self._take_staging(
            max(staged_read.size for staged_read in plan.staged_reads)
        )
        for batch in _batches(plan.staged_reads, len(staging)):
            by_rank = defaultdict(list)
            for offset, staged_read in batch:
                by_rank[staged_read.rank].append(
                    staged_read.runs.shifted(0, staging.data_ptr() + offset)
                )
            load.reads.start([(peer.remotes[r], Runs.join(runs)) for r, runs in by_rank.items()])
            load.reads.finish(timeout)
            for offset, staged_read in batch:
                self._memory.unpack(staged_read, staging[offset:], load.extent)
            # NIXL does not know of our stream, and the next batch overwrites this one.
            self._memory.wait(self._memory.fence())

    def _read_direct(self, load: Load, peer: Peer, plan: Plan) -> None:
        timeout, digester = self._settings.read_timeout_seconds, load.digester
        if not digester or not self._memory.on_host or plan.num_bytes <= MIN_PIECE_BYTES:
            load.reads.start([(peer.remotes[rank], runs) for rank, runs in plan.direct.items()])
            load.reads.finish(timeout)
            return
        pieces = plan.in_pieces(len(self._memory.map.layers))
        reads = [[(peer.remotes[rank], runs) for rank, runs in it.direct.items()] for it in pieces]
        for index in load.reads.run(reads, timeout):
            digester.landed(pieces[index].layers)

    def _take_staging(self, size: int) -> torch.Tensor:
        try:
            spare = self._spare_staging.pop()
            if len(spare) >= size:
                return spare
            self._spare_staging.appendleft(spare)
        except IndexError:
            pass
        size = max(size, STAGING_BYTES)
        staging = torch.empty(size, dtype=torch.uint8, device=self._memory.device)
        self._transport.register(staging)
        return staging

    def _watch(self, load: Load) -> None:
        """Checks once whether the load has settled, then requeues, so it holds up no other load."""
        try:
            with self._memory.side_stream():
                settled = self._try_to_settle(load)
        except Exception:
            logger.exception("Cannot tell whether request %s has settled", load.order.request_id)
            settled = False
            time.sleep(1)
        self._forget_if_broken(load)
        if settled:
            self.settled.append(load.order.request_id)
            self._let_go(load)
        elif not self._closed:
            time.sleep(_SETTLE_POLL_SECONDS)
            self._watchers.submit(load.peer, functools.partial(self._watch, load))
        else:
            self._abandoned = True

    def _let_go(self, load: Load) -> None:
        if load.staging is not None:
            self._spare_staging.append(load.staging)
        if load.peer is not None:
            self._peers.release(load.peer)

    def close(self) -> bool:
        """False if a load is still running, and memory must therefore stay registered."""
        self._closed = True
        idle = all([self._executor.close(), self._watchers.close(), self._digesting.close()])
        self._peers.close()
        self._client.close()
        return idle and not self._abandoned


def _batches(
    staged_reads: Sequence[StagedRead], capacity: int
) -> Iterator[list[tuple[int, StagedRead]]]:
    """Gives as many staged reads at a time as the buffer holds, each with its offset."""
    batch: list[tuple[int, StagedRead]] = []
    used = 0
    for staged_read in staged_reads:
        if used + staged_read.size > capacity:
            yield batch
            batch, used = [], 0
        batch.append((used, staged_read))
        used += staged_read.size + -staged_read.size % _STAGING_ALIGNMENT
    yield batch
