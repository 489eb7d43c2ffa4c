"""Follows watched requests through one rank's steps, and captures their state at each stage."""

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import msgspec
import torch

from hybridkv.probe.caches.calls import Admission
from hybridkv.probe.capture.copies import PendingCapture, beside_the_model, host_bytes, to_device
from hybridkv.probe.capture.messages import OUTPUT_LAYER, CaptureInfo, Load, RankTrace, Step
from hybridkv.probe.capture.watch import Stage, Watch
from hybridkv.probe.history.fingerprinter import Fingerprinter, Position
from hybridkv.probe.history.follower import Follower
from hybridkv.state.address import NULL_BLOCK, Part, Span
from hybridkv.state.paged import PagedPart
from hybridkv.state.values import START_POISON_BYTE, dtype_name


class _OverBudget(Exception):
    pass


@dataclass
class Followed:
    watch: Watch
    trace: RankTrace
    captures: dict[Stage, PendingCapture] = field(default_factory=dict)
    output: torch.Tensor | None = None
    follower: Follower | None = None
    resumed_with: int = 0
    """The request had so many tokens when it last started or resumed."""
    ends_at: int = 0
    """The request has computed so many tokens when it has generated all that it may."""
    lacks_output: bool = False
    """The `finished` capture is of this step, and its hidden state has yet to be added."""
    used_at: float = field(default_factory=time.monotonic)

    @property
    def nbytes(self) -> int:
        captured = sum(capture.nbytes for capture in self.captures.values())
        return captured + (self.follower.nbytes if self.follower else 0)

    def wants(self, stage: Stage) -> bool:
        return stage in self.watch.stages and stage not in self.captures

    def read_trace(self) -> RankTrace:
        self.trace.captures = {
            stage: CaptureInfo(capture.tokens, list(capture.snapshot.shards))
            for stage, capture in self.captures.items()
        }
        if self.follower:
            self.trace.history = self.follower.history()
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


@dataclass(frozen=True)
class LifeRow:
    """The place in a forward pass of a request that is followed to its end."""

    request_id: str
    at: Position
    slot: int
    """Its index in the runner's tensors by request."""
    drafts: int
    beside_decoding: bool
    first_token_index: int = 0


class Recorder:
    def __init__(
        self,
        parts: list[PagedPart],
        rank: int,
        *,
        prefix_caching: bool,
        draft_tokens: int = 0,
        has_output: bool = True,
    ) -> None:
        """Only the last stage of a pipeline has the model's output."""
        self._has_output = has_output
        self.parts = parts
        self._fingerprinter = Fingerprinter(
            parts, prefix_caching=prefix_caching, drafts=draft_tokens
        )
        self._rank = rank
        self._prefix_caching = prefix_caching
        self.by_tag: dict[str, Followed] = {}
        self.by_request: dict[str, Followed] = {}
        """The requests whose prompt is not yet done."""
        self.living: dict[str, Followed] = {}
        """Those that are followed to their end. While both are empty, the hooks cost nothing."""

    def follow(self, request_id: str, watch: Watch, prompt_tokens: int) -> None:
        """The first request under a tag keeps it, also when it resumes after a preemption."""
        known = self.by_tag.get(watch.tag)
        if known and known.trace.request_id != request_id:
            known.trace.repeated = True
        # P can be preempted during its last step. It then hands over what it computes next.
        elif known is None or "prefilled" in known.captures:
            repeated = known is not None and known.trace.repeated
            trace = RankTrace(request_id=request_id, prompt_tokens=prompt_tokens, repeated=repeated)
            followed = Followed(watch, trace, follower=known.follower if known else None)
            if known:
                trace.load, trace.load_failed = known.trace.load, known.trace.load_failed
            self.by_tag[watch.tag] = self.by_request[request_id] = followed

    def begin_stint(
        self,
        request_id: str,
        tag: str,
        tokens: list[int],
        max_tokens: int,
        admission: Admission | None = None,
    ) -> None:
        """Call after `follow`, when a request starts or resumes with these `tokens`."""
        followed = self.by_tag[tag]
        watch, trace = followed.watch, followed.trace
        if trace.request_id != request_id or not (watch.history or "finished" in watch.stages):
            return
        self.living[request_id], followed.resumed_with = followed, len(tokens)
        followed.ends_at = watch.step_to or trace.prompt_tokens + max_tokens - 1
        if watch.history:
            followed.follower = followed.follower or Follower(
                self._fingerprinter, private=watch.sampled
            )
            followed.follower.begin_stint(tokens, admission)

    def release(self, tags: list[str]) -> None:
        for tag in tags:
            self.by_tag.pop(tag, None)
        self.by_request, self.living = (
            {request_id: one for request_id, one in held.items() if one.watch.tag in self.by_tag}
            for held in (self.by_request, self.living)
        )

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
            self.living.pop(request_id, None)

    def before_load(self, request_id: str, watch: Watch, load: Load) -> None:
        self.follow(request_id, watch, load.prompt_tokens)
        if request_id not in self.by_request:
            return
        with self._within_budget(request_id) as followed:
            if followed.trace.steps:
                return
            followed.trace.load, followed.trace.load_failed = load, False
            followed.captures.pop("arrived", None)

    def poison_load(self, request_id: str) -> None:
        """Call after `before_load`, and before the connector can write."""
        if request_id not in self.by_request:
            return
        with self._within_budget(request_id) as followed:
            load = followed.trace.load
            if followed.trace.steps or not (load and load.is_async and self.parts):
                return
            shared = set(load.shared_blocks)
            with beside_the_model(self.parts[0].pages.device):
                for paged, span, blocks in self._loaded(load):
                    paged.poison([NULL_BLOCK if b in shared else b for b in blocks], span)

    def prepare_start(self, watch: Watch, blocks: Sequence[Sequence[int]]) -> None:
        """Takes the blocks, by group, of a request that is about to compute its first token.

        Its kernels must ignore the recurrent state in those. An unused block would hide that they
        do not, so a request on trial gets poison. A reference gets zeros, and is right either way.
        """
        # Of opaque state, nobody knows which bytes a first step must write.
        for paged in (one for one in self.parts if one.part.is_recurrent and not one.part.packing):
            for block in blocks[paged.placement.group]:
                paged.poison([block], (0, 1), START_POISON_BYTE if watch.history else 0)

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
            if followed.wants("stepped") and self._has_output:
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
                if self._has_output:
                    last = followed.output
                    assert last is not None
                    capture.add(self._output(last), (stop - 1, stop), last[None, None], None)
            if stop == followed.trace.prompt_tokens:
                del self.by_request[row.request_id]
                if followed.wants("prefilled"):
                    self._capture(followed, "prefilled", stop, self._live(row, stop))

    def life_before_forward(self, row: LifeRow) -> None:
        followed = self.living[row.request_id]
        if followed.follower:
            followed.follower.before_forward(
                row.at,
                drafts=row.drafts,
                beside_decoding=row.beside_decoding,
                may_be_last=_may_be_last(followed, row),
            )

    def life_after_forward(self, row: LifeRow) -> None:
        with self._within_budget(row.request_id) as followed:
            if followed.follower:
                followed.follower.after_forward()
                self._make_room(followed, 0)
            # Within the prompt positions are exact, so the step that reached the end was the one.
            is_done = "finished" in followed.captures and row.at.most_start < (
                followed.trace.prompt_tokens
            )
            if "finished" in followed.watch.stages and _may_be_last(followed, row) and not is_done:
                self._capture_the_end(followed, row.at)

    def life_output(self, row: LifeRow, hidden_states: torch.Tensor) -> None:
        """Call before sampling. No state holds what the last layer has computed, but this does."""
        followed = self.living[row.request_id]
        if followed.lacks_output and (capture := followed.captures.get("finished")):
            index = row.first_token_index + _surely_computed(followed, row.at) - 1
            last = hidden_states[index].clone()
            # Only the device knows the token's position, so it counts as the first.
            capture.add(self._output(last), (0, 1), last[None, None], None)
        followed.lacks_output = False

    def life_after_step(self, row: LifeRow, stop: torch.Tensor, token_ids: torch.Tensor) -> None:
        if follower := self.living[row.request_id].follower:
            follower.after_step(stop, token_ids)

    def _capture_the_end(self, followed: Followed, at: Position) -> None:
        """Draft layers have yet to run, and of an opaque block nobody knows what is live."""
        followed.captures.pop("finished", None)
        fingerprinter, first = self._fingerprinter, followed.watch.answer_from
        first = followed.trace.prompt_tokens - 1 if first is None else first
        query, most = max(at.most_start - fingerprinter.slack, 0), at.most_start + at.scheduled
        spans = [
            (paged, paged.span(query, most, first))
            for paged in self.parts
            if paged.part.is_recurrent or not (paged.part.lookahead or paged.part.packing)
        ]
        self._make_room(followed, _host_bytes(spans))
        capture = PendingCapture(at.start + _surely_computed(followed, at))
        for paged, span in spans:
            if paged.part.is_recurrent:
                block = fingerprinter.own_block(paged, at)
            else:
                block = at.tables[paged.placement.group][paged.columns(span, 0)]
            capture.add(paged.part, span, paged.read(block, span), block)
        followed.captures["finished"], followed.lacks_output = capture, self._has_output

    @contextmanager
    def _within_budget(self, request_id: str) -> Iterator[Followed]:
        """A request that goes over the budget keeps its steps, and loses all else."""
        followed = self.by_request.get(request_id) or self.living[request_id]
        followed.used_at = time.monotonic()
        try:
            yield followed
        except _OverBudget as error:
            followed.trace.problem, followed.trace.over_budget = str(error), True
            followed.watch = msgspec.structs.replace(followed.watch, stages=(), history=False)
            followed.captures.clear()
            followed.follower = None

    def _owned_by(self, owner: str) -> list[Followed]:
        return [one for one in self.by_tag.copy().values() if one.watch.owner == owner]

    def _state_column(self, paged: PagedPart, tokens: int) -> int:
        return (tokens - 1) // paged.placement.block_size if self._prefix_caching else 0

    def _loaded(self, load: Load) -> Iterator[tuple[PagedPart, Span, list[int]]]:
        """What the first step will need of a load. The last token of a prompt is always rerun."""
        query = min(load.stop, load.prompt_tokens - 1)
        for paged in self.parts:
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
        for paged in self.parts:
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
        self._make_room(followed, _host_bytes([(paged, span) for paged, span, _ in reads]))
        capture = followed.captures[stage] = PendingCapture(tokens)
        for paged, span, blocks in reads:
            capture.add(paged.part, span, paged.read(blocks, span), blocks)
        return capture

    def _make_room(self, followed: Followed, more: int) -> None:
        needed = more + sum(other.nbytes for other in self._owned_by(followed.watch.owner))
        if needed > followed.watch.memory_budget:
            raise _OverBudget(
                f"captures would take {needed:,} bytes on rank {self._rank}, "
                f"over its share of the memory budget, {followed.watch.memory_budget:,}"
            )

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


def _may_be_last(followed: Followed, row: LifeRow) -> bool:
    return row.at.most_start + row.at.scheduled >= followed.ends_at


def _surely_computed(followed: Followed, at: Position) -> int:
    """Returns how many of the step's tokens are no drafts."""
    return max(min(followed.resumed_with - at.most_start, at.scheduled), 1)


def _host_bytes(spans: Sequence[tuple[PagedPart, Span]]) -> int:
    return sum(host_bytes(paged.nbytes(span), paged.pages.device) for paged, span in spans)
