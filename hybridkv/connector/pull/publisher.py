"""One rank of P: say when a lease's state is final, then publish its digests."""

import functools
import threading
from typing import Any

from hybridkv.connector.control import wire
from hybridkv.connector.control.channel import Client
from hybridkv.connector.control.executor import PerPeerExecutor
from hybridkv.connector.control.metadata import SealOrder
from hybridkv.connector.failures import Cause, LoadFailure
from hybridkv.connector.layout.addresses import Extent
from hybridkv.connector.layout.digest import digest, to_manifest
from hybridkv.connector.layout.memory import Memory
from hybridkv.connector.settings import Settings

_RETRY_SECONDS = 0.1


class StatePublisher:
    """Sealing and digesting run on separate threads, so D reads while P is still digesting."""

    def __init__(self, settings: Settings, memory: Memory, rank: int) -> None:
        self._settings = settings
        self._memory = memory
        self._rank = rank
        self._client = Client(settings.peer_timeout_seconds)
        self._executor = PerPeerExecutor("hybridkv-seal")
        self._closed = threading.Event()

    def start(self, order: SealOrder, fence: Any = None) -> None:
        """`fence` follows the step that wrote the last of the state."""
        self._executor.submit("final", functools.partial(self._announce, order, fence))

    def _announce(self, order: SealOrder, fence: Any) -> None:
        self._memory.wait(fence)
        self._send(order, None)
        if self._settings.digest:
            self._executor.submit("digest", functools.partial(self._publish, order))

    def _publish(self, order: SealOrder) -> None:
        # If the request is aborted meanwhile this reads freed blocks, for a lease that is gone.
        extent = Extent(self._memory.map.groups, order.blocks, 0, order.num_tokens)
        try:
            with self._memory.side_stream():
                manifest = to_manifest(digest(self._memory, extent))
        except Exception as error:
            # Told nothing, D would wait out its time-out and take P for a slow peer.
            self._send(order, None, repr(error))
            raise
        self._send(order, manifest)

    def _send(self, order: SealOrder, manifest: bytes | None, error: str | None = None) -> None:
        seal = wire.Seal(order.secret, order.lease, self._rank, manifest, error)
        while True:
            try:
                self._client.call(order.address, seal, wire.Done)
                return
            except LoadFailure as failure:
                # P may have been paused. A lost seal fails its load, and a second does no harm.
                if failure.cause is not Cause.TIMEOUT or self._closed.wait(_RETRY_SECONDS):
                    raise

    def close(self) -> None:
        self._closed.set()
        self._executor.close()
        self._client.close()
