"""The hooks through which the recorder follows vLLM's model runner. All lie outside CUDA graphs."""

from collections.abc import Callable
from typing import Any

from hybridkv.probe.capture.recorder import BatchRow, LifeRow, Recorder
from hybridkv.probe.capture.watch import Watch, watch_of
from hybridkv.probe.guard import guard
from hybridkv.probe.history.fingerprinter import Position, StateUse
from hybridkv.probe.recurrent_metadata import checkpoints, state_indices


def install_barrier(runner: Any, connector: Any, wait_for_ranks: Callable[[], None]) -> None:
    """The ranks meet after each has poisoned its blocks, and before any load begins.

    A P that pushes may write to every rank as soon as one of them has asked. A rank whose probe is
    off still comes, or the others would wait for it for ever.
    """
    is_due = False

    def note_step(scheduler_output: Any, *_: Any, **__: Any) -> None:
        nonlocal is_due
        loads = getattr(scheduler_output, "hybridkv_loads", ())
        is_due = any(watch.poisons for _, watch, _ in loads)

    def wait_after_poison(*_: Any, **__: Any) -> None:
        nonlocal is_due
        if is_due:
            is_due = False
            wait_for_ranks()

    guard.wrap(runner, "execute_model", before=note_step, even_when_off=True)
    guard.wrap(connector, "bind_connector_metadata", before=wait_after_poison, even_when_off=True)


def install_hooks(runner: Any, recorder: Recorder, connector: Any) -> None:
    """Call after warm-up, which replaces the runner's connector and its cache views."""
    hooks = _RunnerHooks(runner, recorder)
    guard.wrap(runner, "execute_model", before=hooks.note_requests)
    guard.wrap(runner.kv_connector, "pre_forward", after=hooks.capture_before_forward)
    guard.wrap(runner.kv_connector, "finish_forward", before=hooks.read_after_forward)
    guard.wrap(runner, "sample_tokens", before=hooks.keep_output, after=hooks.capture_after_step)
    if connector is not None:
        guard.wrap(connector, "handle_preemptions", after=hooks.poison_loads)
        guard.wrap(connector, "get_transfer_results", after=hooks.capture_on_arrival)


class _RunnerHooks:
    def __init__(self, runner: Any, recorder: Recorder) -> None:
        self._runner, self._recorder = runner, recorder
        self._rows: list[BatchRow] = []
        self._lives: list[LifeRow] = []
        self._has_run = False
        self._loading: list[str] = []
        self._starting: list[tuple[Watch, list[list[int]]]] = []
        recurrent = (paged for paged in recorder.parts if paged.part.is_recurrent)
        self._state_layers = {paged.placement.group: paged.part.layer for paged in recurrent}

    def note_requests(self, scheduler_output: Any, *_: Any, **__: Any) -> None:
        recorder = self._recorder
        if recorder.by_request or recorder.living:
            recorder.finished(scheduler_output.finished_req_ids)
        # The connector has not yet seen this step's metadata, so no load of it has begun.
        for request_id, watch, load in getattr(scheduler_output, "hybridkv_loads", ()):
            recorder.before_load(request_id, watch, load)
            self._loading += [request_id] if watch.poisons else []
        # A scheduler whose probe is off names no hits, and then no request is followed.
        hits = getattr(scheduler_output, "hybridkv_hits", None)
        for request in scheduler_output.scheduled_new_reqs if hits else ():
            sampled = getattr(scheduler_output, "hybridkv_samples", {}).get(request.req_id)
            if watch := sampled or watch_of(request.sampling_params):
                recorder.follow(request.req_id, watch, request.prompt_len)
                followed = recorder.by_request.get(request.req_id)
                if followed and followed.trace.first_query is None:
                    followed.trace.reported_hit = scheduler_output.hybridkv_hits[request.req_id]
                tokens, most = request.prefill_token_ids, request.sampling_params.max_tokens
                admissions = getattr(scheduler_output, "hybridkv_admissions", {})
                admission = admissions.get(request.req_id)
                recorder.begin_stint(request.req_id, watch.tag, tokens, most, admission)
                if watch.poisons and not request.num_computed_tokens:
                    zeroed = set(scheduler_output.new_block_ids_to_zero or ())
                    stale = [[b for b in group if b not in zeroed] for group in request.block_ids]
                    self._starting.append((watch, stale))

    def poison_loads(self, *_: Any, **__: Any) -> None:
        """Until now an offloader may still have had to store what these blocks last held."""
        while self._loading:
            self._recorder.poison_load(self._loading.pop())

    def capture_before_forward(
        self,
        _result: None,
        scheduler_output: Any,
        input_batch: Any = None,
        *_: Any,
        attn_metadata: Any = None,
        **__: Any,
    ) -> None:
        """Zeroing, block copies and the move of recurrent state are all queued by now."""
        self._rows, self._lives = [], []
        while self._starting:
            self._recorder.prepare_start(*self._starting.pop())
        if input_batch is not None and self._recorder.living:
            self._lives = self._living_rows(input_batch, attn_metadata)
            for life in self._lives:
                self._recorder.life_before_forward(life)
        if input_batch is not None and self._recorder.by_request:
            self._rows = self._watched_rows(input_batch)
            for row in self._rows:
                self._recorder.before_forward(row)

    def read_after_forward(self, *_: Any, **__: Any) -> None:
        """A connector's loads and saves begin only later, so what they change is no step's work."""
        for life in self._lives:
            if life.request_id in self._recorder.living:
                self._recorder.life_after_forward(life)

    def keep_output(self, *_: Any, **__: Any) -> None:
        is_watched = bool(self._rows or self._lives)
        self._has_run = is_watched and self._runner.execute_model_state is not None
        for row in self._followed_rows():
            self._recorder.after_forward(row, self._runner.execute_model_state.hidden_states)
        for life in self._followed_lives():
            self._recorder.life_output(life, self._runner.execute_model_state.hidden_states)

    def capture_after_step(self, *_: Any, **__: Any) -> None:
        for row in self._followed_rows():
            self._recorder.after_step(row)
        for life in self._followed_lives():
            requests = self._runner.req_states
            stop = requests.num_computed_tokens.gpu[life.slot : life.slot + 1]
            self._recorder.life_after_step(life, stop, requests.all_token_ids.gpu[life.slot])
        if self._has_run:
            self._rows, self._lives = [], []

    def capture_on_arrival(self, results: Any, *_: Any, **__: Any) -> None:
        for request_id in results.finished_recving or ():
            if request_id in self._recorder.by_request:
                self._recorder.after_load(request_id, failed=request_id in results.failed_recving)

    def _followed_rows(self) -> list[BatchRow]:
        """A watch may be released between a forward pass and its sampling."""
        rows = self._rows if self._has_run else []
        return [row for row in rows if row.request_id in self._recorder.by_request]

    def _followed_lives(self) -> list[LifeRow]:
        lives = self._lives if self._has_run else []
        return [life for life in lives if life.request_id in self._recorder.living]

    def _living_rows(self, batch: Any, metadata: Any) -> list[LifeRow]:
        runner, rows = self._runner, []
        decoding = sum(not is_prefilling for is_prefilling in batch.is_prefilling_np)
        for index, request_id in enumerate(batch.req_ids):
            if request_id not in self._recorder.living:
                continue
            slot, drafts = int(batch.idx_mapping_np[index]), batch.num_draft_tokens_per_req
            at = Position(
                start=runner.req_states.num_computed_tokens.gpu[slot : slot + 1].long(),
                length=batch.seq_lens[index : index + 1].long(),
                most_start=int(batch.num_computed_tokens_np[index]),
                scheduled=int(batch.num_scheduled_tokens[index]),
                tables=[table[index].clone() for table in runner.block_tables.input_block_tables],
                state_uses={
                    group: self._state_use(metadata[layer], index)
                    for group, layer in self._state_layers.items()
                },
            )
            others_decode = decoding > (0 if batch.is_prefilling_np[index] else 1)
            drafted = 0 if drafts is None else int(drafts[index])
            first_token = int(batch.query_start_loc_np[index])
            rows.append(LifeRow(request_id, at, slot, drafted, others_decode, first_token))
        return rows

    def _state_use(self, metadata: Any, row: int) -> StateUse:
        """It follows the kernels' own inputs, so that state which they misread shows as changed."""
        accepted, saved = getattr(metadata, "num_accepted_tokens", None), checkpoints(metadata)
        if accepted is None and saved is None:
            return StateUse()
        decode_rows, other_rows = state_indices(metadata).rows()
        if row in decode_rows:
            at = decode_rows.index(row)
            return StateUse(accepted=None if accepted is None else accepted[at : at + 1].long())
        at = other_rows.index(row)
        return StateUse(checkpoint=saved and (saved[0][at : at + 1], saved[1][at : at + 1]))

    def _watched_rows(self, batch: Any) -> list[BatchRow]:
        tables = self._runner.block_tables.input_block_tables
        return [
            BatchRow(
                request_id=request_id,
                # Under async scheduling this count is an upper bound, but exact within the prompt.
                start=int(batch.num_computed_tokens_np[index]),
                scheduled=int(batch.num_scheduled_tokens[index]),
                first_token_index=int(batch.query_start_loc_np[index]),
                batch_tokens=batch.num_tokens,
                tables=[table[index].clone() for table in tables],
            )
            for index, request_id in enumerate(batch.req_ids)
            if request_id in self._recorder.by_request
        ]
