"""Lets a group of requests into the scheduler at chosen steps, so that their race can be repeated.

A request that is not yet due leaves its queue only while a step is planned. So it keeps the engine
awake, and can be aborted like any other.
"""

import time
from dataclasses import dataclass, field
from typing import Any

from hybridkv.probe.capture.watch import Arrival, watch_of
from hybridkv.probe.guard import guard

# A request of the group may have failed on its way here.
_PATIENCE_SECONDS = 30.0


def install(scheduler: Any) -> None:
    gate = _Gate(scheduler)
    guard.wrap(scheduler, "add_request", after=gate.note_arrival)
    guard.wrap(scheduler, "schedule", before=gate.hold_early_requests)
    guard.wrap(scheduler, "schedule", after=gate.return_held_requests, even_when_off=True)


@dataclass
class _Group:
    missing: int
    gives_up_at: float
    steps: int = 0
    early: list[tuple[Arrival, Any]] = field(default_factory=list)
    admitted: list[Any] = field(default_factory=list)

    def admit(self) -> list[Any]:
        """Returns the requests whose step has come, in the order of their places."""
        self.early = sorted(
            (one for one in self.early if not one[1].is_finished()),
            key=lambda one: (one[0].step, one[0].place),
        )
        if self.missing > 0 and time.monotonic() < self.gives_up_at:
            return []
        if self.early and all(request.is_finished() for request in self.admitted):
            # No step would pass.
            self.steps = max(self.steps, self.early[0][0].step)
        due = [request for arrival, request in self.early if arrival.step <= self.steps]
        self.early = self.early[len(due) :]
        self.admitted += due
        self.missing = 0
        return due


class _Gate:
    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._groups: dict[str, _Group] = {}
        self._held: list[Any] = []

    def note_arrival(self, _result: None, request: Any, *_: Any, **__: Any) -> None:
        if (watch := watch_of(request.sampling_params)) and (arrival := watch.arrival):
            new = _Group(arrival.size, time.monotonic() + _PATIENCE_SECONDS)
            group = self._groups.setdefault(arrival.group, new)
            group.early.append((arrival, request))
            group.missing -= 1

    def hold_early_requests(self, *_: Any, **__: Any) -> None:
        scheduler = self._scheduler
        for name, group in list(self._groups.items()):
            due = group.admit()
            self._held += (early := [request for _, request in group.early])
            for queue in (scheduler.waiting, scheduler.async_kv_waiting):
                queue.remove_requests([one for one in queue if one in (*due, *early)])
            for request in due:
                scheduler._enqueue_waiting_request(request)
            if not (early or group.missing):
                del self._groups[name]

    def return_held_requests(self, output: Any, *_: Any, **__: Any) -> None:
        while self._held:
            self._scheduler._enqueue_waiting_request(self._held.pop())
        for group in self._groups.values():
            group.steps += any(r.request_id in output.num_scheduled_tokens for r in group.admitted)
