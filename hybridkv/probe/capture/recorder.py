"""Follows watched requests through one rank's steps, and captures their state at each stage."""

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import msgspec
import torch

from hybridkv.probe.capture.copies import PendingCapture, beside_the_model, host_bytes, to_device
from hybridkv.probe.capture.messages import OUTPUT_LAYER, CaptureInfo, Load, RankTrace, Step
from hybridkv.probe.capture.watch import Stage, Watch
from hybridkv.state.address import NULL_BLOCK, Part, Span
from hybridkv.state.paged import PagedPart
from hybridkv.state.values import dtype_name


class _OverBudget(Exception):
    pass


@dataclass
class Followed:
    watch: Watch
    trace: RankTrace
    captures: dict[Stage, PendingCapture] = field(default_factory=dict)
    output: torch.Tensor | None = None
    used_at: float = field(default_factory=time.monotonic)

    def wants(self, stage: Stage) -> bool:
        return stage in self.watch.stages and stage not in self.captures

    def read_trace(self) -> RankTrace:
        self.trace.captures = {
            stage: CaptureInfo(capture.tokens, list(capture.snapshot.shards))
            for stage, capture in self.captures.items()
        }
        return self.trace


@dataclass(frozen=True)
class BatchRow:
    """One request's place in a forward pass."""

    request_id: str
    start: int
    scheduled: int
    """The tokens scheduled in this step, drafts included, as when vLLM picks the state column."""
    first_token_index: int
    batch_tokens: int
    tables: Sequence[torch.Tensor]
    """A copy of the rows that the kernels read, one for each cache group."""


class Recorder:
    def __init__(self, parts: list[PagedPart], rank: int, *, prefix_caching: bool) -> None:
        self._parts = parts
        self._rank = rank
        self._prefix_caching = prefix_caching
        self.by_tag: dict[str, Followed] = {}
        self.by_request: dict[str, Followed] = {}
        """The requests whose prompt is not yet done. While it is empty, the hooks cost nothing."""

    def follow(self, request_id: str, watch: Watch, prompt_tokens: int) -> None:
        """The first request under a tag keeps it, also when it resumes after a preemption."""
        known = self.by_tag.get(watch.tag)
        if known and known.trace.request_id != request_id:
            known.trace.repeated = True
        # P can be preempted during its last step. It then hands over what it computes next.
        elif known is None or "prefilled" in known.captures:
            repeated = known is not None and known.trace.repeated
            trace = RankTrace(request_id=request_id, prompt_tokens=prompt_tokens, repeated=repeated)
            self.by_tag[watch.tag] = self.by_request[request_id] = Followed(watch, trace)

    def release(self, tags: list[str]) -> None:
        for tag in tags:
            self.by_tag.pop(tag, None)
        self.by_request = {
            request_id: followed
            for request_id, followed in self.by_request.items()
            if followed.watch.tag in self.by_tag
        }

    def renew(self, owner: str) -> list[Followed]:
        """Restarts the expiry of all that is held for a client, and returns those requests."""
        owned = self._owned_by(owner)
        for followed in owned:
            followed.used_at = time.monotonic()
        return owned

    def expire(self, now: float) -> None:
        """Drops expired requests. Safe from another thread, as it leaves `by_request` alone."""
        for tag, followed in self.by_tag.copy().items():
            if now - followed.used_at > followed.watch.keep_seconds:
                self.by_tag.pop(tag, None)

    def finished(self, request_ids: Iterable[str]) -> None:
        """Stops following these requests, since an aborted one never ends its prompt."""
        for request_id in request_ids:
            self.by_request.pop(request_id, None)

    def before_load(self, request_id: str, watch: Watch, load: Load) -> None:
        self.follow(request_id, watch, load.prompt_tokens)
        if request_id not in self.by_request:
            return
        with self._within_budget(request_id) as followed:
            if followed.trace.steps:
                return
            followed.trace.load, followed.trace.load_failed = load, False
            followed.captures.pop("arrived", None)
            if not load.is_async or not self._parts or not watch.poisons:
                return
            shared = set(load.shared_blocks)
            with beside_the_model(self._parts[0].pages.device):
                for paged, span, blocks in self._loaded(load):
                    paged.poison([NULL_BLOCK if b in shared else b for b in blocks], span)

    def after_load(self, request_id: str, *, failed: bool) -> None:
        with self._within_budget(request_id) as followed:
            load = followed.trace.load
            followed.trace.load_failed = failed
            if load is not None and not failed and followed.wants("arrived"):
                reads = [
                    (paged, span, to_device(blocks, paged.pages.device))
                    for paged, span, blocks in self._loaded(load)
                ]
                self._capture(followed, "arrived", load.stop, reads)

    def before_forward(self, row: BatchRow) -> None:
        with self._within_budget(row.request_id) as followed:
            steps = followed.trace.steps
            if steps and steps[-1].stop != row.start:
                steps.clear()  # Preempted: the earlier steps left nothing behind.
            if followed.trace.first_query is None:
                followed.trace.first_query = row.start
            stop = min(row.start + row.scheduled, followed.trace.prompt_tokens)
            steps.append(Step(row.start, stop, row.batch_tokens))
            if not followed.wants("resumed") or row.start < followed.watch.resume_at:
                return
            if not followed.watch.sampled:
                self._capture(followed, "resumed", row.start, self._live(row, row.start))
            elif (load := followed.trace.load) and (
                load.local_hit < row.start == followed.trace.first_query
            ):
                # Of a user's request, no more is copied than was loaded.
                reads = self._live(row, row.start, first_token=load.local_hit)
                self._capture(followed, "resumed", row.start, reads)

    def after_forward(self, row: BatchRow, hidden_states: torch.Tensor) -> None:
        """Call before sampling: a drafter's CUDA graph may reuse the memory of `hidden_states`."""
        with self._within_budget(row.request_id) as followed:
            if followed.wants("stepped"):
                last = row.first_token_index + followed.trace.steps[-1].stop - row.start - 1
                followed.output = hidden_states[last].clone()

    def after_step(self, row: BatchRow) -> None:
        """Call after sampling, when the drafter has written its layers too.

        Placeholder drafts are never accepted, so the live state is that of the prompt's last token.
        """
        with self._within_budget(row.request_id) as followed:
            stop = followed.trace.steps[-1].stop
            resumed = followed.captures.get("resumed")
            if resumed and followed.wants("stepped") and stop >= followed.watch.step_to:
                reads = self._live(row, stop, first_token=resumed.tokens)
                capture = self._capture(followed, "stepped", stop, reads)
                last = followed.output
                assert last is not None
                capture.add(self._output(last), (stop - 1, stop), last[None, None], None)
            if stop == followed.trace.prompt_tokens:
                del self.by_request[row.request_id]
                if followed.wants("prefilled"):
                    self._capture(followed, "prefilled", stop, self._live(row, stop))

    @contextmanager
    def _within_budget(self, request_id: str) -> Iterator[Followed]:
        """A request that goes over the budget is still followed, with no captures."""
        followed = self.by_request[request_id]
        followed.used_at = time.monotonic()
        try:
            yield followed
        except _OverBudget as error:
            followed.trace.problem, followed.trace.over_budget = str(error), True
            followed.watch = msgspec.structs.replace(followed.watch, stages=())
            followed.captures.clear()

    def _owned_by(self, owner: str) -> list[Followed]:
        return [one for one in self.by_tag.copy().values() if one.watch.owner == owner]

    def _state_column(self, paged: PagedPart, tokens: int) -> int:
        return (tokens - 1) // paged.placement.block_size if self._prefix_caching else 0

    def _loaded(self, load: Load) -> Iterator[tuple[PagedPart, Span, list[int]]]:
        """What the first step will need of a load. The last token of a prompt is always rerun."""
        query = min(load.stop, load.prompt_tokens - 1)
        for paged in self._parts:
            span = paged.span(query, query, load.local_hit)
            if span[0] < span[1]:
                columns = paged.columns(span, self._state_column(paged, load.stop))
                yield paged, span, load.blocks[paged.placement.group][columns]

    def _live(
        self, row: BatchRow, tokens: int, first_token: int = 0
    ) -> list[tuple[PagedPart, Span, torch.Tensor]]:
        """What is live for this step, up to `tokens`.

        vLLM has moved recurrent state to the column of the step's last token before the forward.
        """
        reads = []
        for paged in self._parts:
            span = paged.span(row.start, tokens, first_token)
            if span[0] < span[1]:
                columns = paged.columns(span, self._state_column(paged, row.start + row.scheduled))
                reads.append((paged, span, row.tables[paged.placement.group][columns]))
        return reads

    def _capture(
        self,
        followed: Followed,
        stage: Stage,
        tokens: int,
        reads: list[tuple[PagedPart, Span, torch.Tensor]],
    ) -> PendingCapture:
        owned = self._owned_by(followed.watch.owner)
        held = sum(capture.nbytes for other in owned for capture in other.captures.values())
        needed = held + sum(host_bytes(p.nbytes(span), p.pages.device) for p, span, _ in reads)
        if needed > followed.watch.memory_budget:
            raise _OverBudget(
                f"captures would take {needed:,} bytes on rank {self._rank}, "
                f"over its share of the memory budget, {followed.watch.memory_budget:,}"
            )
        capture = followed.captures[stage] = PendingCapture(tokens)
        for paged, span, blocks in reads:
            capture.add(paged.part, span, paged.read(blocks, span), blocks)
        return capture

    def _output(self, hidden_state: torch.Tensor) -> Part:
        return Part(
            layer=OUTPUT_LAYER,
            name="hidden",
            axis="token",
            dtype=dtype_name(hidden_state.dtype),
            rank=self._rank,
            first_head=0,
            heads=1,
            lanes=len(hidden_state),
        )
