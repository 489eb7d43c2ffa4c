"""Records each forward pass of one rank, while the scheduler marks its steps as traced."""

import time
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from vllm.forward_context import get_forward_context, is_forward_context_available

from hybridkv.probe.guard import Refusal, guard
from hybridkv.probe.tables.calls import GUEST_LEASE_SECONDS, StepOrder
from hybridkv.probe.tables.layout import find_tables, kernel_table
from hybridkv.probe.tables.pages import NAN_BYTE, Blocks, to_host
from hybridkv.probe.tables.readers import AttentionReader, Batch, Finish, RecordedRows
from hybridkv.probe.tables.records import Forward, Layout, TableRead
from hybridkv.probe.tables.state_reader import StateReader


class WorkerTracer:
    """Its public methods are the actions that the engine core asks for."""

    def __init__(self, worker: Any) -> None:
        self._worker, self._runner = worker, worker.model_runner
        self._layout, self._pages = find_tables(self._runner)
        self._records: list[Forward] = []
        self._probe_seconds = 0.0
        self._blocks: Blocks | None = None
        if all(table.kind != "other" for table in self._layout.tables):
            caches = self._runner.kv_caches_by_layer.values()
            self._blocks = Blocks(caches, self._layout.num_blocks)
        self._reset(active=False)
        self._is_traced, self._began = False, 0.0
        guard.run("its start of a scan", self._install_hooks)

    def layout(self) -> Layout:
        return self._layout

    def start(self, poison: bool, is_guest: bool) -> None:
        if poison and self._blocks is None:
            raise Refusal("it cannot poison a pool in which some blocks follow other rules")
        # A read-only scan replaces no bad id: that would turn a crash into a user's wrong answer.
        self._reset(active=True, disarms=not is_guest)
        self._is_guest = is_guest

    def take(self, idle_batch: bool) -> list[Forward]:
        # Data-parallel ranks run idle batches together, and an extra one would hang them all.
        is_alone = self._runner.parallel_config.data_parallel_size == 1
        if idle_batch and is_alone and self._runner.execute_model_state is None:
            self._worker.execute_dummy_batch()
            # Only a pipeline's last stage clears this, and the others would seem to be mid-step.
            self._runner.execute_model_state = None
        self._record(self._settle, True)
        if self._problem:
            raise Refusal(f"the trace broke off: {self._problem}")
        self._last_read = time.monotonic()
        records, self._records = self._records, []
        return records

    def stop(self, used: list[int]) -> None:
        self._reset(active=False)
        if self._blocks is not None and used:
            with torch.inference_mode():
                self._blocks.fill(used, 0)

    def _reset(self, *, active: bool, disarms: bool = True) -> None:
        layout = self._layout
        self._active = active
        self._is_guest, self._last_read = False, time.monotonic()
        self._problem: str | None = None
        self._step = 0
        self._is_idle_batch = False
        self._current: tuple[Forward, Batch] | None = None
        self._records = []
        self._memories: dict[str, RecordedRows] = {}
        self._pending: deque[tuple[torch.cuda.Event, Callable[[], None]]] = deque()
        self._readers = [
            StateReader(layout, disarms)
            if table.kind == "state"
            else AttentionReader(index, layout, pages, disarms)
            for index, (table, pages) in enumerate(zip(layout.tables, self._pages, strict=True))
        ]

    def _install_hooks(self) -> None:
        """All of these hooks lie outside CUDA graphs."""
        runner = self._runner
        guard.wrap(runner, "execute_model", before=self._before_step, after=self._after_forward)
        guard.wrap(runner.kv_connector, "pre_forward", after=self._before_forward)
        guard.wrap(runner, "sample_tokens", before=self._start_clock, after=self._after_sampling)
        if runner.speculator is not None:
            guard.wrap(runner.speculator, "propose", after=self._after_drafting)

    def _before_step(
        self, scheduler_output: Any, *_: Any, dummy_run: bool = False, **__: Any
    ) -> None:
        order = getattr(scheduler_output, "hybridkv_step", None)
        self._is_idle_batch = dummy_run
        # The scheduler's lease cannot stop idle batches, which do not come from it.
        if self._is_guest and time.monotonic() > self._last_read + GUEST_LEASE_SECONDS:
            self._reset(active=False)
            self._problem = f"nobody read it for {GUEST_LEASE_SECONDS:g} s"
        self._is_traced = self._active and (order is not None or dummy_run)
        if self._is_traced:
            self._began, self._probe_seconds, self._current = time.perf_counter(), 0.0, None
            if order is not None:
                self._record(self._begin, order, scheduler_output)

    def _before_forward(
        self,
        _result: None,
        scheduler_output: Any,
        input_batch: Any = None,
        *_: Any,
        attn_metadata: dict[str, Any] | None = None,
        **__: Any,
    ) -> None:
        if self._is_traced and input_batch is not None:
            self._record(self._read_tables, input_batch, attn_metadata)

    def _after_forward(self, *_: Any, **__: Any) -> None:
        if self._is_traced and self._current is not None:
            self._record(self._read_output, *self._current)
            self._stop_clock(self._current[0])

    def _after_drafting(
        self,
        _drafts: Any,
        input_batch: Any,
        *_: Any,
        num_speculative_tokens: int | None = None,
        **__: Any,
    ) -> None:
        if self._is_traced and self._current is not None:
            self._record(self._read_drafts, input_batch, num_speculative_tokens)

    def _after_sampling(self, *_: Any, **__: Any) -> None:
        if self._is_traced and self._current is not None:
            self._stop_clock(self._current[0])

    def _start_clock(self, *_: Any, **__: Any) -> None:
        self._began = time.perf_counter()

    def _stop_clock(self, forward: Forward) -> None:
        forward.seconds += time.perf_counter() - self._began
        forward.probe_seconds = self._probe_seconds

    def _record(self, action: Callable[..., None], *args: Any) -> None:
        """A step that the probe knows it cannot read ends the trace, and leaves the probe on."""
        if self._problem:
            return
        began = time.perf_counter()
        try:
            action(*args)
        except Refusal as refusal:
            self._problem = str(refusal)
        self._probe_seconds += time.perf_counter() - began

    def _begin(self, order: StepOrder, output: Any) -> None:
        self._step = order.step
        for request in output.scheduled_new_reqs:
            self._memories.pop(request.req_id, None)
        # A request may finish in a step that changes nothing, and so is not traced.
        if len(self._memories) > 2 * self._runner.max_num_reqs:
            known = self._runner.req_states.req_id_to_index
            self._memories = {name: m for name, m in self._memories.items() if name in known}
        if self._blocks is not None and (order.poison or order.clear):
            with torch.inference_mode():
                self._blocks.fill(order.poison, NAN_BYTE)
                self._blocks.fill(order.clear, 0)

    def _read_tables(self, inputs: Any, metadata: dict[str, Any] | None) -> None:
        if metadata is None:
            raise Refusal("the step has no attention metadata, as under dual batch overlap")
        requests = [] if self._is_idle_batch else list(inputs.req_ids)
        rows, memories = len(requests), self._memories
        fresh = [row for row, request in enumerate(requests) if request not in memories]
        memories.update((requests[row], RecordedRows()) for row in fresh)
        batch = self._batch(inputs, [memories[request] for request in requests])
        # Positions as the kernels have them.
        lengths, offsets = to_host(inputs.seq_lens), to_host(inputs.query_start_loc)
        finishes = [self._read_table(i, inputs, batch, metadata) for i in range(len(self._readers))]
        forward = Forward(
            self._step, self._worker.rank % self._layout.ranks, requests, [], [], fresh, []
        )

        def finish() -> None:
            forward.stops, edges = lengths[:rows].tolist(), offsets[: rows + 1].tolist()
            forward.starts = [
                stop - edges[row + 1] + edges[row] for row, stop in enumerate(forward.stops)
            ]
            forward.tables = [finish_table(forward) for finish_table in finishes]
            self._records.append(forward)

        self._current = forward, batch
        self._when_copied(finish)

    def _batch(self, inputs: Any, memories: list[RecordedRows]) -> Batch:
        rows, state = len(memories), self._runner.model_state
        counts = inputs.num_scheduled_tokens[:rows].tolist()
        computed = inputs.num_computed_tokens_np[:rows].tolist()
        columns = shifts = None
        if self._layout.prefix_caching and any(t.kind == "state" for t in self._layout.tables):
            columns = to_host(state._mamba_src_col_gpu), to_host(state._mamba_state_idx_gpu)
            shifts = to_host(state._mamba_src_off_gpu) if self._layout.draft_tokens else None
        return Batch(
            memories=memories,
            tokens=inputs.num_tokens if rows else 0,
            stops=[start + count for start, count in zip(computed, counts, strict=True)],
            counts=counts,
            request_slots=inputs.idx_mapping_np[:rows].tolist(),
            columns=columns,
            shifts=shifts,
        )

    def _read_table(
        self, index: int, inputs: Any, batch: Batch, by_layer: dict[str, Any]
    ) -> Finish:
        table, reader = self._layout.tables[index], self._readers[index]
        if table.kind == "other":
            return lambda forward: TableRead()
        tables, layer = self._runner.block_tables, table.layers[0]
        metadata = by_layer[layer]
        if isinstance(reader, StateReader):
            return reader.read(batch, metadata, tables.block_tables[table.group].gpu)
        # The cache write takes its slots from the forward context, where there is one.
        mappings = [getattr(metadata, "slot_mapping", None)]
        if is_forward_context_available():
            mappings.append(get_forward_context().slot_mapping[layer])
        slots = {mapping.data_ptr(): mapping for mapping in mappings if mapping is not None}
        logical = tables.input_block_tables[table.group]
        kernel = None if "kernel" in table.unchecked else kernel_table(metadata)
        if table.chunk:
            # This waits for the device, as vLLM has just done to cut the rows into chunks.
            stops = inputs.seq_lens[: len(batch.counts)].tolist()
            steps = [(stop - count, stop) for stop, count in zip(stops, batch.counts, strict=True)]
            return reader.read_chunks(batch, steps, logical, kernel, list(slots.values()))
        kernel = logical if kernel is None else kernel
        logical = kernel if table.split == 1 else logical
        return reader.read(batch, logical, kernel, list(slots.values()))

    def _read_drafts(self, inputs: Any, drafts: int | None) -> None:
        """The first draft pass reads the step's own tables, which have been recorded."""
        assert self._current is not None
        (forward, batch), runner, layout = self._current, self._runner, self._layout
        computed = to_host(runner.req_states.num_computed_tokens.gpu)
        passes = (layout.draft_tokens if drafts is None else drafts) - 1
        tables, rows = runner.block_tables, inputs.num_reqs
        finishes = [
            reader.read_drafts(
                tables.input_block_tables[table.group][:rows],
                tables.slot_mappings[table.group, :rows],
                passes,
                layout.max_model_len - 1,
            )
            for table, reader in zip(layout.tables, self._readers, strict=True)
            if passes > 0 and table.drafts and isinstance(reader, AttentionReader)
        ]

        def finish() -> None:
            forward.kept = computed[batch.request_slots].tolist()
            for finish_table in finishes:
                finish_table(forward)

        self._when_copied(finish)

    def _read_output(self, forward: Forward, batch: Batch) -> None:
        hidden = self._runner.execute_model_state.hidden_states if forward.requests else None
        # Only the last stage of a pipeline has the output, which an earlier stage's NaN reaches.
        if hidden is None:
            return
        is_native = hidden.dtype == torch.float32 and not hidden.is_cuda
        sums = (
            to_host(hidden).sum(-1) if is_native else to_host(hidden.sum(-1, dtype=torch.float32))
        )

        def finish() -> None:
            if abs(sum(values := sums[: batch.tokens].tolist())) < torch.inf:
                return
            stop = 0
            for row, (first, last) in enumerate(zip(forward.starts, forward.stops, strict=True)):
                start, stop = stop, stop + last - first
                if not abs(sum(values[start:stop])) < torch.inf:
                    forward.not_finite.append(row)

        self._when_copied(finish)

    def _when_copied(self, finish: Callable[[], None]) -> None:
        if self._runner.device.type != "cuda":
            finish()
            return
        self._pending.append((torch.cuda.current_stream().record_event(), finish))
        # What a stale entry points to must be read in its own step, which takes a wait.
        self._settle(any(reader.saw_stale for reader in self._readers))

    def _settle(self, wait: bool) -> None:
        while self._pending and (wait or self._pending[0][0].query()):
            copied, finish = self._pending.popleft()
            copied.synchronize()
            finish()
