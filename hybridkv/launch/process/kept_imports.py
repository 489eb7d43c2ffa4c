"""Process trees whose fork servers wait, with vLLM imported, for this process's next launch."""

import os
import threading
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager

from hybridkv.launch.process.processes import ProcessTree

# Each holds the memory of a whole import.
_MOST_IDLE_TREES = 3


class _IdleTrees:
    """A tree serves one launch at a time, so launches side by side share nothing."""

    def __init__(self) -> None:
        self.forget()
        # A fork of this process must neither use nor end its parent's trees.
        os.register_at_fork(after_in_child=self.forget)

    def forget(self) -> None:
        self._lock = threading.Lock()
        self._trees: list[tuple[Hashable, ProcessTree]] = []
        self.keepers = 0

    def take(self, key: Hashable) -> ProcessTree | None:
        with self._lock:
            if (found := next((it for it in self._trees if it[0] == key), None)) is None:
                return None
            self._trees.remove(found)
        _, tree = found
        if tree.exits():
            tree.close()
            return None
        return tree

    def put(self, key: Hashable, tree: ProcessTree) -> None:
        if tree.exits():
            tree.close()
            return
        with self._lock:
            self._trees.append((key, tree))
        self._close_surplus()

    def count_keepers(self, change: int) -> None:
        with self._lock:
            self.keepers += change
        self._close_surplus()

    def _close_surplus(self) -> None:
        with ExitStack() as closing, self._lock:
            while len(self._trees) > (_MOST_IDLE_TREES if self.keepers else 0):
                closing.callback(self._trees.pop(0)[1].close)


idle_trees = _IdleTrees()


@contextmanager
def keep_imports() -> Iterator[None]:
    """Within this block, a launch on the CPU reuses the import of vLLM that an earlier one made.

    That holds for launches in any thread, if their variables and working directory are the same.
    Code that was imported is not read again. The outermost block ends the processes that wait.
    """
    owner = os.getpid()
    idle_trees.count_keepers(+1)
    try:
        yield
    finally:
        if os.getpid() == owner:
            idle_trees.count_keepers(-1)
