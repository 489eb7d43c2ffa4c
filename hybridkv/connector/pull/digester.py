"""Digest a load's layers as they land, on a second thread, while the next are being read."""

import functools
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
        self._added: list[Future[None]] = []

    def landed(self, layers: Ints) -> None:
        """Nothing more may be written to these layers."""
        self._added.append(Future())
        self._executor.submit("digest", functools.partial(self._add, layers, self._added[-1]))

    def _add(self, layers: Ints, added: Future[None]) -> None:
        try:
            self._digests = self._digests or HostDigests(self._memory, self._extent)
            self._digests.add(layers)
            added.set_result(None)
        except Exception as error:
            added.set_exception(error)

    def finish(self) -> Digests:
        for added in self._added:
            added.result()
        return self._digests.finish() if self._digests else digest(self._memory, self._extent)
