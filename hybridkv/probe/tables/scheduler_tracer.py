"""Records what the scheduler holds: each request's blocks, and the pool's reference counts.

Tables are read from the cache managers at each step, and never rebuilt from what the scheduler
tells the workers: that message is one of the things under test.
"""

import time
from collections.abc import Callable, Iterable
from typing import Any

from hybridkv.compat.differences import planned_checkpoints
from hybridkv.probe.guard import guard
from hybridkv.probe.pressure import withhold
from hybridkv.probe.tables.calls import GUEST_LEASE_SECONDS, Start, StepOrder
from hybridkv.probe.tables.deltas import edit_of_blocks
from hybridkv.probe.tables.records import Drain, Schedule

# Bounds the memory that a trace takes if its reader has gone.
_MOST_UNREAD_STEPS = 50_000


class SchedulerTracer:
    """Hooks a scheduler from construction until `close`."""

    def __init__(self, scheduler: Any, start: Start, abort: Callable[[Any], None]) -> None:
        self._scheduler, self._abort, self._abort_mark = scheduler, abort, start.abort_mark
        self._pool = pool = scheduler.kv_cache_manager.block_pool
        self._managers: list[tuple[int, Any, dict[str, list[Any]]]] = [
            (group, manager, {})
            for group, manager in enumerate(
                scheduler.kv_cache_manager.coordinator.single_type_managers
            )
            if manager.block_pool is pool
        ]
        self._poison = start.poison
        self._poisoned: set[int] = set()
        self._earlier_requests = set(scheduler.requests)
        self._held_all_along = {block.block_id for block in pool.blocks if block.ref_cnt}
        self.guest_mark = start.guest_mark
        self._withheld = withhold(pool, start.pool_blocks) if start.pool_blocks else []
        self.pool_blocks: int = pool.get_num_free_blocks()
        self._touched = {block.block_id for block in self._in_play()}
        self._next = Schedule(step=1)
        self._unread: list[Schedule] = []
        self._last_read = time.monotonic()
        self.problem: str | None = None
        self._planning_began = 0.0
        self._ending_loads: list[str] = []
        self._unhooks: list[Callable[[], None]] = []
        guard.run("its start of a scan", self._install_hooks)

    @property
    def is_guest(self) -> bool:
        return self.guest_mark is not None

    @property
    def has_lapsed(self) -> bool:
        return self.is_guest and time.monotonic() > self._last_read + GUEST_LEASE_SECONDS

    @property
    def busy(self) -> bool:
        if mark := self.guest_mark:
            return any(mark in request for request in self._scheduler.requests)
        return self._connector_is_busy() or not (
            self._scheduler.requests.keys() <= self._earlier_requests
        )

    def take(self) -> list[Schedule]:
        self._last_read = time.monotonic()
        unread, self._unread = self._unread, []
        return unread

    def drain(self) -> tuple[Schedule, Drain]:
        """The changes since the last step, and what is still held."""
        scheduler, last = self._scheduler, self._next
        self._note_changes(last)
        queued = {block.block_id for _, blocks in scheduler.deferred_frees for block in blocks}
        held = {block.block_id for block in self._in_play() if block.ref_cnt}
        others = {name for name in scheduler.requests if (self.guest_mark or "") not in name}
        for _, manager, _ in self._managers:
            for name in others:
                held.difference_update(b.block_id for b in manager.req_to_blocks.get(name, ()))
        return last, Drain(
            held=sorted(held - queued - self._held_all_along),
            finished=[
                name for name, request in scheduler.requests.items() if request.is_finished()
            ],
            at_rest=not (scheduler.running or others or self._connector_is_busy()),
        )

    def close(self) -> list[int]:
        """Gives the pool back. Returns the free blocks that were in play, now uncached."""
        for unhook in self._unhooks:
            unhook()
        if self.is_guest:
            return []
        used = [block.block_id for block in self._in_play() if not block.ref_cnt]
        self._pool.evict_blocks(set(used))
        self._pool.free_blocks(self._withheld)
        return used

    def _connector_is_busy(self) -> bool:
        connector = self._scheduler.connector
        return connector is not None and bool(connector.has_pending_push_work())

    def _is_loading(self, request_id: str) -> bool:
        request = self._scheduler.requests.get(request_id)
        return (
            request is not None
            and request.status.name == "WAITING_FOR_REMOTE_KVS"
            and request_id not in self._scheduler.finished_recving_kv_req_ids
        )

    def _in_play(self) -> list[Any]:
        withheld = {block.block_id for block in self._withheld}
        return [b for b in self._pool.blocks if not b.is_null and b.block_id not in withheld]

    def _install_hooks(self) -> None:
        def hook(owner: Any, name: str, **hooks: Any) -> None:
            self._unhooks.append(guard.wrap(owner, name, lists_iterators=True, **hooks))

        scheduler, pool = self._scheduler, self._pool
        hook(pool, "get_new_blocks", after=self._note_allocation)
        hook(pool, "free_blocks", before=self._note_release)
        hook(pool, "touch", before=self._note_references)
        hook(pool, "unpin_blocks", before=self._note_references)
        coordinator = scheduler.kv_cache_manager.coordinator
        hook(coordinator, "allocate_new_computed_blocks", before=self._note_admission)
        hook(scheduler, "finish_requests", before=self._note_loading, after=self._note_aborts)
        hook(scheduler, "schedule", before=self._note_planning, after=self._note_plan)

    def _note_allocation(self, blocks: list[Any], *_: Any, **__: Any) -> None:
        self._next.allocated += [block.block_id for block in blocks]

    def _note_release(self, ordered_blocks: Iterable[Any], *_: Any, **__: Any) -> None:
        self._note_references(ordered_blocks)

    def _note_references(self, blocks: Iterable[Any], *_: Any, **__: Any) -> None:
        self._touched.update(block.block_id for block in blocks)

    def _note_admission(
        self,
        request_id: str,
        new_computed_blocks: Any,
        num_local_computed_tokens: int,
        num_external_computed_tokens: int,
        *_: Any,
        **__: Any,
    ) -> None:
        tokens = num_local_computed_tokens, num_external_computed_tokens
        self._next.admitted.append((request_id, *tokens))

    def _note_loading(self, request_ids: Any, *_: Any, **__: Any) -> None:
        ids = [request_ids] if isinstance(request_ids, str) else request_ids or ()
        self._ending_loads = list(filter(self._is_loading, ids))

    def _note_aborts(
        self, finished: list[Any], request_ids: Any, finished_status: Any, *_: Any, **__: Any
    ) -> None:
        if finished_status.name == "FINISHED_ABORTED":
            self._next.aborted += len(finished)
            self._next.aborted_loads += self._ending_loads

    def _note_planning(self, *_: Any, **__: Any) -> None:
        self._planning_began = time.perf_counter()

    def _note_plan(self, output: Any, *_: Any, **__: Any) -> None:
        if self.problem is None and self.has_lapsed:
            self.problem, self._unread = f"nobody read it for {GUEST_LEASE_SECONDS:g} s", []
        if self.problem is None:
            self._note_step(output)
        else:
            self._next = Schedule(self._next.step)

    def _note_step(self, output: Any) -> None:
        began, record = time.perf_counter(), self._next
        record.tokens = output.total_num_scheduled_tokens
        record.preempted = len(output.preempted_req_ids or ())
        record.copies = [(source, target) for source, target in output.kv_cache_block_copies or ()]
        record.checkpoints = planned_checkpoints(output)
        self._note_changes(record)
        for request, _, _ in record.admitted:
            if self._is_loading(request):
                record.loads_begun += 1
                if self._abort_mark and self._abort_mark in request:
                    self._abort(self._scheduler.requests[request])
        # An engine that waits for its connector spins through steps in which nothing happens.
        if not (record.tokens or record.references or record.edits or record.released):
            return
        poison, clear = self._choose_poison(record) if self._poison else ([], [])
        output.hybridkv_step = StepOrder(record.step, poison, clear)
        record.poisoned = len(poison)
        self._unread.append(record)
        self._next = Schedule(record.step + 1)
        if len(self._unread) > _MOST_UNREAD_STEPS:
            self.problem = f"nobody read the last {_MOST_UNREAD_STEPS:,} steps"
        ended = time.perf_counter()
        record.seconds, record.probe_seconds = ended - self._planning_began, ended - began

    def _note_changes(self, record: Schedule) -> None:
        touched = self._touched
        for group, manager, seen in self._managers:
            tables = manager.req_to_blocks
            for request in seen.keys() - tables.keys():
                del seen[request]
                if any(request in other.req_to_blocks for _, other, _ in self._managers):
                    record.edits.append((request, group, edit_of_blocks([], [])))
                elif request not in record.released:
                    record.released.append(request)
            for request, blocks in tables.items():
                if blocks != (before := seen.get(request, [])):
                    edit = edit_of_blocks(before, blocks)
                    record.edits.append((request, group, edit))
                    touched.update(edit.blocks)
                    seen[request] = blocks.copy()
        touched.update(record.allocated, *record.copies)
        touched.discard(self._pool.null_block.block_id)
        if touched:
            blocks = self._pool.blocks
            record.references = {b: blocks[b].ref_cnt for b in touched if b < len(blocks)}
            self._held_all_along.difference_update(
                record.allocated, (b for b, count in record.references.items() if not count)
            )
            touched.clear()

    def _choose_poison(self, record: Schedule) -> tuple[list[int], list[int]]:
        """The blocks to poison before this step, and those to rid of poison."""
        blocks = self._pool.blocks
        still_read = {source for source, _ in record.copies}
        poison = [
            block
            for block, count in record.references.items()
            if not count and blocks[block].block_hash is None and block not in still_read
        ]
        if self._scheduler.needs_kv_cache_zeroing:
            # An engine that zeroes new blocks must cope with whatever they held.
            return [*poison, *record.allocated], []
        # An engine that does not zero new blocks may rightly count on finite K and V there.
        clear = list(self._poisoned.intersection(record.allocated).difference(poison))
        self._poisoned.difference_update(clear)
        self._poisoned.update(poison)
        return poison, clear
