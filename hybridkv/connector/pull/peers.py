"""The prefill engines that one rank of D has shaken hands with."""

import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from hybridkv.connector.control import wire
from hybridkv.connector.control.channel import Client
from hybridkv.connector.control.ticket import Ticket
from hybridkv.connector.failures import Cause, LoadFailure
from hybridkv.connector.ipc_mappings import warn_of_lost_peer
from hybridkv.connector.layout.addresses import LAYER_COUNT, RankMap, check_map, state_facts
from hybridkv.connector.layout.plan import Route
from hybridkv.connector.transport import Remote, Transport

IDLE_SECONDS = 3600.0
# Two loads run at once, so that one can be read while another is checked.
LOADS_PER_PEER = 2


@dataclass(frozen=True)
class Local:
    """What this rank of D compares with P at the handshake."""

    map: RankMap
    rank: int
    tp: int
    facts: dict[str, str]
    digest: bool
    layers_on_other_stages: int = 0
    stage: int = 0


@dataclass(eq=False)
class Peer:
    engine_id: str
    address: wire.Address
    route: Route
    remotes: dict[int, Remote]
    processes: list[str]
    turns: threading.Semaphore = field(default_factory=lambda: threading.Semaphore(LOADS_PER_PEER))
    last_used: float = 0.0
    # A load has timed out, and P has not answered since.
    is_in_doubt: bool = False
    # Counts the loads in flight, plus one while listed. NIXL forgets the peer only at 0, since
    # tearing a connection down under a live read can crash the process.
    users: int = 1


def compare(on_p: Mapping[str, str], on_d: Mapping[str, str]) -> None:
    for name, value in on_d.items():
        if (other := on_p.get(name, "absent")) != value:
            # An fp8 cache's scales are weights, and differ for a while in an update.
            cause = Cause.OTHER_WEIGHTS if " scale of head " in name else Cause.INCOMPATIBLE
            raise LoadFailure(cause, f"{name} is {other} on P and {value} on D")


def compare_with_ranks(on_p: Sequence[RankMap], on_d: Mapping[str, str]) -> None:
    count = len({layer.name for rank in on_p for layer in rank.layers})
    by_rank = [state_facts(rank) | {LAYER_COUNT: str(count)} for rank in on_p]
    # A rank answers for its own layers, and other stages for the rest.
    anywhere = {name: value for facts in by_rank for name, value in facts.items()}
    for facts in by_rank:
        compare(anywhere | facts, on_d)


def check_compatible(engine: wire.Engine, local: Local) -> None:
    compare(engine.facts, local.facts)
    if not engine.workers:
        raise LoadFailure(Cause.INCOMPATIBLE, "P has no workers")
    for worker in engine.workers:
        check_map(worker.map)
    ours = state_facts(local.map)
    ours[LAYER_COUNT] = str(len(local.map.layers) + local.layers_on_other_stages)
    compare_with_ranks([worker.map for worker in engine.workers], ours)
    if local.digest and not engine.digest:
        raise LoadFailure(Cause.INCOMPATIBLE, "digest is off on P and on on D")


class Peers:
    """Thread-safe. Every call can block, so none belongs on the model's thread."""

    def __init__(self, local: Local, transport: Transport, client: Client, patience: float) -> None:
        self._local = local
        self._patience = patience
        self._transport = transport
        self._client = client
        self._lock = threading.Lock()
        self._listed: dict[wire.Address, Peer] = {}

    def acquire(self, ticket: Ticket) -> Peer:
        now = time.monotonic()
        with self._lock:
            peer = self._listed.get(ticket.address)
            if peer is not None and peer.engine_id == ticket.remote_engine_id:
                peer.users += 1
                peer.last_used = now
                return peer
        peer = self._shake_hands(ticket)
        with self._lock:
            gone = [
                self._listed.pop(address)
                for address, other in list(self._listed.items())
                if address == peer.address or now - other.last_used > IDLE_SECONDS
            ]
            self._listed[peer.address] = peer
            peer.users += 1
            peer.last_used = now
        for other in gone:
            if other.address == peer.address and other.engine_id != peer.engine_id:
                warn_of_lost_peer(other.remotes.values())
            self.release(other)
        return peer

    def _shake_hands(self, ticket: Ticket) -> Peer:
        local = self._local
        engine = self._client.call(ticket.address, wire.Hello(ticket.remote_engine_id), wire.Engine)
        check_compatible(engine, local)
        route = Route([worker.map for worker in engine.workers], local.map, local.rank, local.tp)
        processes = [engine.workers[rank].process for rank in route.ranks]
        peer = Peer(ticket.remote_engine_id, ticket.address, route, {}, processes)
        try:
            for rank in route.ranks:
                peer.remotes[rank] = self._transport.connect(engine.workers[rank], self._patience)
        except LoadFailure:
            self.release(peer)
            raise
        return peer

    def forget(self, peer: Peer, *, broken: bool = False) -> None:
        """Have the next load shake hands again. If `broken`, it also connects again."""
        for remote in peer.remotes.values() if broken else ():
            self._transport.mark_broken(remote)
        if self._unlist(peer):
            warn_of_lost_peer(peer.remotes.values())

    def _unlist(self, peer: Peer) -> bool:
        with self._lock:
            if self._listed.get(peer.address) is not peer:
                return False
            del self._listed[peer.address]
        self.release(peer)
        return True

    def release(self, peer: Peer) -> None:
        with self._lock:
            peer.users -= 1
            if peer.users:
                return
        for remote in peer.remotes.values():
            self._transport.disconnect(remote)

    def close(self) -> None:
        for peer in list(self._listed.values()):
            self._unlist(peer)
