"""Runs rows side by side where GPUs are free, and one at a time on the CPU."""

import threading
import time
from collections.abc import Callable, Sequence
from typing import Protocol

from hybridkv_checks.wording import counted, duration

_POLL_SECONDS = 0.1


class RowJob(Protocol):
    gpus_wanted: int

    def run(self, gpus: Sequence[str]) -> None: ...


def run_jobs(
    jobs: Sequence[RowJob],
    gpus: Sequence[str],
    stop: threading.Event,
    deadline: float | None,
    progress: Callable[[str], None],
) -> None:
    """Sets `stop` at the deadline and on any exception, and always waits for the jobs to end."""
    waiting, free, started = list(jobs), list(gpus), time.monotonic()
    running: dict[threading.Thread, list[str]] = {}
    try:
        while waiting or running:
            if deadline is not None and time.monotonic() >= deadline:
                return
            for job in list(waiting):
                if job.gpus_wanted <= len(free) and (gpus or not running):
                    taken, free = free[: job.gpus_wanted], free[job.gpus_wanted :]
                    waiting.remove(job)
                    thread = threading.Thread(target=job.run, args=(taken,), daemon=True)
                    thread.start()
                    running[thread] = taken
            time.sleep(_POLL_SECONDS)
            for thread in [thread for thread in running if not thread.is_alive()]:
                free = sorted([*free, *running.pop(thread)], key=list(gpus).index)
                if left := len(waiting) + len(running):
                    estimate = (time.monotonic() - started) * left / (len(jobs) - left)
                    progress(f"{counted(left, 'row')} to go, about {duration(estimate)}")
    finally:
        if waiting or running:
            stop.set()
        for thread in running:
            thread.join()
