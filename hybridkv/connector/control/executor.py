"""Background work, queued by peer, so that a slow peer delays only its own requests."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

# The logger is a child of vLLM's, to share its handlers and level.
logger = logging.getLogger("vllm.hybridkv")
# A queue's last thread waits this long for more work, and the others of a burst only a moment.
_IDLE_SECONDS, _SPARE_SECONDS = 60.0, 0.5
_job = threading.local()


def was_queued_at(moment: float) -> bool:
    """Whether the job that this thread runs was still waiting for its turn at `moment`."""
    submitted, started = getattr(_job, "wait", (moment, moment))
    return submitted < moment <= started


@contextmanager
def taking_turn(turns: threading.Semaphore) -> Iterator[None]:
    """Holds one of `turns`. The wait for it counts as queueing time in `was_queued_at`."""
    submitted = time.monotonic()
    with turns:
        _job.wait = submitted, time.monotonic()
        yield


@dataclass
class _PeerQueue:
    wake: threading.Condition
    # Each job is queued with the time of its submission.
    jobs: deque[tuple[float, Callable[[], None]]] = field(default_factory=deque)
    threads: int = 0
    idle: int = 0


class PerPeerExecutor:
    """Up to `width` threads per key; at width 1, jobs run in order. Idle threads end.

    The threads are daemons, unlike ThreadPoolExecutor's, so a dead peer cannot hold up the engine's
    exit.
    """

    def __init__(self, name: str, width: int = 1, *, lingers: bool = True) -> None:
        self._name = name
        self._width = width
        self._idle_seconds = _IDLE_SECONDS if lingers else 0.0
        self._lock = threading.Lock()
        self._queues: dict[Hashable, _PeerQueue] = {}
        self._threads: set[threading.Thread] = set()
        self._closed = False

    def submit(self, key: Hashable, job: Callable[[], None]) -> None:
        with self._lock:
            if key not in self._queues:
                self._queues[key] = _PeerQueue(threading.Condition(self._lock))
            queue = self._queues[key]
            queue.jobs.append((time.monotonic(), job))
            queue.wake.notify()
            if len(queue.jobs) > queue.idle and queue.threads < self._width:
                thread = threading.Thread(
                    target=self._work, args=(key, queue), name=self._name, daemon=True
                )
                thread.start()
                queue.threads += 1
                self._threads.add(thread)

    def _work(self, key: Hashable, queue: _PeerQueue) -> None:
        while job := self._next(key, queue):
            try:
                job()
            except Exception:
                logger.exception("A job of %s failed", self._name)

    def _next(self, key: Hashable, queue: _PeerQueue) -> Callable[[], None] | None:
        def is_wanted() -> bool:
            return bool(queue.jobs) or self._closed

        with self._lock:
            queue.idle += 1
            if not queue.wake.wait_for(is_wanted, _SPARE_SECONDS) and queue.threads == 1:
                queue.wake.wait_for(is_wanted, self._idle_seconds)
            queue.idle -= 1
            if queue.jobs:
                submitted, job = queue.jobs.popleft()
                _job.wait = submitted, time.monotonic()
                return job
            queue.threads -= 1
            self._threads.discard(threading.current_thread())
            if not queue.threads:
                del self._queues[key]
            return None

    def close(self, seconds: float = 1.0) -> bool:
        """Give queued jobs a moment to finish, and say whether they did."""
        with self._lock:
            self._closed = True
            threads = list(self._threads)
            for queue in self._queues.values():
                queue.wake.notify_all()
        for thread in threads:
            thread.join(seconds / len(threads))
        return not any(thread.is_alive() for thread in threads)
