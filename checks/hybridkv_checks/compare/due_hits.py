"""Works out the least that each request of a scenario must hit. It needs no engine.

It follows what vLLM documents of its settings, and shares no code with vLLM's own lookup. Full
and chunked attention can resume at any block's end. Recurrent state and sliding windows can resume
only at a checkpoint that an earlier request has left.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from hybridkv.probe.caches.calls import Admission
from hybridkv_checks.compare.cache_settings import CacheSettings
from hybridkv_checks.compare.origins import shared_length


@dataclass(frozen=True, kw_only=True)
class Served:
    """Describes one request, and what the caches gave it."""

    number: int
    label: str
    namespace: str
    """Only requests with the same salt and adapter may share state."""
    prompt: Sequence[int]
    answer: Sequence[int] = ()
    """It is empty if the request was aborted or preempted, and so promises nothing to others."""
    turn: tuple[int, int, int]
    """These are its round, its conversation, and its place in that."""
    began_at: int
    step_ends: Sequence[int] = ()
    admission: Admission = field(default_factory=Admission)
    was_evicted: bool = False
    """The prefix cache was rid of its blocks on purpose, or the pool is too small to keep them."""

    @property
    def local_hit(self) -> int:
        return self.began_at - self.admission.offloaded

    def had_ended_before(self, other: "Served") -> bool:
        is_same_conversation = self.turn[:2] == other.turn[:2]
        return self.turn < other.turn and (is_same_conversation or self.turn[0] < other.turn[0])


def due_from_prefix_cache(request: Served, others: Sequence[Served], caches: CacheSettings) -> int:
    """Returns the hit that is due as long as nothing has been evicted."""
    if not caches.prefix_caching or "other" in caches.kinds:
        return 0
    return max(
        (
            point
            for source, reach in _sources(request, others, caches)
            for point in _checkpoints(source, others, caches)
            if point <= reach and _has_its_chunks(source, point, caches)
        ),
        default=0,
    )


def due_from_offloader(request: Served, others: Sequence[Served], caches: CacheSettings) -> int:
    """Returns where a request must begin if the offloader has stored every earlier prompt."""
    if not caches.offloader or caches.offloader.switched_off_by or "other" in caches.kinds:
        return 0
    is_inside_a_chunk = any(request.local_hit % size for size in _attention_chunks(caches))
    if is_inside_a_chunk and not caches.offloader.starts_inside_chunks:
        return 0
    due, chunk = 0, caches.chunk
    for source, reach in _sources(request, others, caches):
        last = _last_reusable(source, caches, caches.rules.match_unit)
        if caches.kinds == {"full-attention"}:
            due = max(due, min(last, reach) // chunk * chunk)
        elif last <= reach and last % chunk == 0:
            due = max(due, last)
    return due


def _sources(
    request: Served, others: Sequence[Served], caches: CacheSettings
) -> Iterator[tuple[Served, int]]:
    """Yields each request that this one can hit, and how far their tokens let it."""
    for source in others:
        is_open = source.answer and source.namespace == request.namespace
        if is_open and source.had_ended_before(request):
            # An answer's last token was never computed.
            computed = [*source.prompt, *source.answer[:-1]]
            shared = shared_length(np.array(computed), np.array(request.prompt))
            # A prompt's last token is always computed, for its logits.
            yield source, min(shared - caches.rules.lookahead, len(request.prompt) - 1)


def _has_its_chunks(source: Served, point: int, caches: CacheSettings) -> bool:
    """A request holds no block of the chunks that had ended before its first step."""
    return all(point >= source.began_at // size * size for size in _attention_chunks(caches))


def _attention_chunks(caches: CacheSettings) -> list[int]:
    return [one.window for one in caches.groups if one.kind == "chunked-attention" and one.window]


def _last_reusable(source: Served, caches: CacheSettings, unit: int) -> int:
    return max(len(source.prompt) - max(caches.rules.lookahead, 1), 0) // unit * unit


def _checkpoints(source: Served, others: Sequence[Served], caches: CacheSettings) -> Iterator[int]:
    """Yields the tokens at which every cache group can resume, once `source` has ended."""
    rules, kinds = caches.rules, caches.kinds
    block, interval = rules.block, rules.retention_interval
    computed = len(source.prompt) + len(source.answer) - 1 - rules.lookahead
    if kinds <= {"full-attention", "chunked-attention"} or (
        interval is None and "recurrent" not in kinds
    ):
        yield from range(block, computed + 1, block)
        return
    last = _last_reusable(source, caches, rules.match_unit)
    yield last
    keeps_answers = "sliding-window" not in kinds and not rules.lookahead
    if keeps_answers and computed // block * block > len(source.prompt):
        # The last state at a block's end in an answer is kept as its request ends.
        yield computed // block * block
    if interval:
        yield from range(interval, computed + 1, interval)
    if interval is None:
        yield from (end for end in source.step_ends if end % block == 0 and end <= last)
    if "full-attention" in kinds and not source.was_evicted:
        # Where attention hits further than the other groups, vLLM keeps their state for the next.
        reach = max((reach for _, reach in _sources(source, others, caches)), default=0)
        if source.began_at < (junction := reach // block * block) <= last:
            yield junction
