"""Answers the table probe's calls in the engine core."""

from functools import partial
from typing import Any

from msgspec.structs import replace

from hybridkv.probe.guard import Refusal, guard
from hybridkv.probe.pressure import abort
from hybridkv.probe.protocol import unpack
from hybridkv.probe.tables.calls import (
    GUEST_LEASE_SECONDS,
    TABLES_METHOD,
    GetLayout,
    Read,
    Start,
    Stop,
    TableCall,
    TraceUpdate,
)
from hybridkv.probe.tables.records import Forward, Layout, Schedule, StepRecord
from hybridkv.probe.tables.scheduler_tracer import SchedulerTracer


class Session:
    def __init__(self, core: Any) -> None:
        self._core = core
        self._tracer: SchedulerTracer | None = None

    def answer(self, call: TableCall) -> object:
        if guard.problem:
            self._close()
            guard.refuse_if_off()
        if isinstance(call, GetLayout):
            return self._layout()
        if isinstance(call, Start):
            is_guest = call.guest_mark is not None
            if is_guest and (call.poison or call.pool_blocks or not call.guest_mark):
                raise Refusal("a guest needs a mark, and may neither poison nor shrink the pool")
            if self._tracer and self._tracer.guest_mark and not self._tracer.has_lapsed:
                raise Refusal(
                    "another scan is under way. One that was killed gives way "
                    f"{GUEST_LEASE_SECONDS:g} s after its last call"
                )
            self._close()
            self._ask_workers("start", None, call.poison, is_guest)
            self._tracer = SchedulerTracer(self._core.scheduler, call, partial(abort, self._core))
            return self._tracer.pool_blocks
        if (tracer := self._tracer) is None:
            raise Refusal("no trace is under way")
        if call.guest_mark not in (None, tracer.guest_mark):
            raise Refusal("this scan was silent for too long, and another has taken its place")
        try:
            return self._news(tracer, call)
        finally:
            if isinstance(call, Stop):
                self._close()

    def _layout(self) -> Layout:
        ranks: list[Layout] = self._ask_workers("layout", Layout)
        firsts = ranks[:: len(ranks) // ranks[0].stages]
        return replace(ranks[0], tables=[table for stage in firsts for table in stage.tables])

    def _news(self, tracer: SchedulerTracer, call: Read | Stop) -> TraceUpdate:
        if tracer.problem:
            raise Refusal(f"the trace broke off: {tracer.problem}")
        # Workers take calls in order, so they answer after every step that has been planned.
        by_rank = []
        idle_batch = isinstance(call, Read) and call.idle_batch
        if idle_batch and self._core.vllm_config.parallel_config.pipeline_parallel_size > 1:
            # An idle batch reuses a stage's buffers, so the later stages must be done with them.
            by_rank += self._ask_workers("take", list[Forward], False)
        by_rank += self._ask_workers("take", list[Forward], idle_batch)
        steps: list[Schedule | Forward] = [*tracer.take(), *(f for rank in by_rank for f in rank)]
        records: list[StepRecord] = [*sorted(steps, key=lambda record: record.step)]
        if isinstance(call, Stop):
            records += tracer.drain()
        return TraceUpdate(records, tracer.busy)

    def _close(self) -> None:
        tracer, self._tracer = self._tracer, None
        if tracer is not None:
            self._ask_workers("stop", None, tracer.close())

    def _ask_workers(self, action: str, answer_type: Any, *args: Any) -> list[Any]:
        answers = self._core.collective_rpc(TABLES_METHOD, args=(action, *args))
        return [unpack(answer, answer_type) for answer in answers]
