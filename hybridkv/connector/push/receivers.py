"""The ranks of decode engines that one rank of P has been asked to write to."""

import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

from hybridkv.connector.control import wire
from hybridkv.connector.failures import Cause, LoadFailure
from hybridkv.connector.ipc_mappings import warn_of_lost_peer
from hybridkv.connector.layout.addresses import LAYER_COUNT, RankMap, check_map, state_facts
from hybridkv.connector.layout.plan import Route
from hybridkv.connector.pull.peers import IDLE_SECONDS, compare_with_ranks
from hybridkv.connector.transport import Remote, Transport


@dataclass(eq=False)
class Receiver:
    name: str
    route: Route
    remote: Remote
    last_used: float = 0.0
    users: int = 0
    # A stale receiver is dropped once its last writer has stopped. Sooner could crash the process.
    stale: bool = False


def read_offer(offer: wire.Offer, sources: Sequence[RankMap]) -> tuple[wire.Receiver, Route]:
    """Decodes and checks an offer. D has checked it too, but network input is never trusted."""
    try:
        receiver = msgspec.msgpack.decode(offer.receiver, type=wire.Receiver)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise LoadFailure(Cause.INCOMPATIBLE, f"unreadable offer: {error}") from None
    target = receiver.worker.map
    check_map(target)
    facts = state_facts(target)
    # A stage of D has only some of the layers.
    del facts[LAYER_COUNT]
    compare_with_ranks(sources, facts)
    return receiver, Route(sources, target, offer.rank % receiver.tp, receiver.tp)


class Receivers:
    """Thread-safe. Every call can block."""

    def __init__(self, transport: Transport, sources: Sequence[RankMap]) -> None:
        self._transport = transport
        self._sources = sources
        self._lock = threading.Lock()
        self._known: dict[bytes, Receiver] = {}

    def acquire(self, offer: wire.Offer) -> Receiver:
        now = time.monotonic()
        with self._lock:
            if (receiver := self._known.get(offer.receiver)) is None:
                described, route = read_offer(offer, self._sources)
                for other in self._known.values():
                    replaced = other.name == described.name
                    other.stale |= replaced or now - other.last_used > IDLE_SECONDS
                self._drop_stale()
                remote = self._transport.connect(described.worker)
                receiver = self._known[offer.receiver] = Receiver(described.name, route, remote)
            receiver.users += 1
            receiver.last_used = now
            return receiver

    def release(self, receiver: Receiver, *, broken: bool) -> None:
        with self._lock:
            receiver.users -= 1
            if broken and not receiver.stale:
                warn_of_lost_peer([receiver.remote])
            receiver.stale |= broken
            self._drop_stale()

    def _drop_stale(self) -> None:
        for key, receiver in list(self._known.items()):
            if receiver.stale and not receiver.users:
                self._transport.disconnect(self._known.pop(key).remote)

    def close(self) -> None:
        with self._lock:
            for receiver in self._known.values():
                receiver.stale = True
            self._drop_stale()
