"""Digest a load's layers as they land, on a second thread, while the next are being read."""

from collections import deque
from concurrent.futures import Future

from hybridkv.connector.control.executor import PerPeerExecutor
from hybridkv.connector.layout.addresses import Extent, Ints
from hybridkv.connector.layout.digest import Digests, HostDigests, digest
from hybridkv.connector.layout.memory import Memory


class Digester:
    """One load's digests. A GPU makes them all at the end, far faster than any link delivers."""

    def __init__(self, memory: Memory, extent: Extent, executor: PerPeerExecutor) -> None:
        self._memory = memory
        self._extent = extent
        self._executor = executor
        self._digests: HostDigests | None = None
        self._waiting: deque[tuple[Ints, Future[None]]] = deque()
        self._added: list[Future[None]] = []

    def landed(self, layers: Ints) -> None:
        """Nothing more may be written to these layers."""
        self._digests = self._digests or HostDigests(self._memory, self._extent)
        self._added.append(Future())
        self._waiting.append((layers, self._added[-1]))
        self._executor.submit("digest", self._add_what_waits)

    def _add_what_waits(self) -> None:
        """Two threads may run this at once, and each piece goes to one of them."""
        while self._digests:
            try:
                layers, added = self._waiting.popleft()
            except IndexError:
                return
            try:
                self._digests.add(layers)
                added.set_result(None)
            except Exception as error:
                added.set_exception(error)

    def finish(self) -> Digests:
        """The reading thread has nothing else to do by now, so it shares the rest."""
        self._add_what_waits()
        for added in self._added:
            added.result()
        return self._digests.finish() if self._digests else digest(self._memory, self._extent)
