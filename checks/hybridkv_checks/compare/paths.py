"""Names the ways in which state can come and go, and tells which ones a request really took."""

from collections.abc import Iterator, Sequence
from typing import Literal

from hybridkv.probe.capture.messages import RankInfo
from hybridkv_checks.compare.cache_settings import CacheSettings
from hybridkv_checks.compare.history import Leg
from hybridkv_checks.scenario.records import Edges, Request

Path = Literal[
    "transfer",
    "transfer back to P",
    "prefix hit on P",
    "prefix hit on D",
    "hit and transfer together",
    "hit on a generated answer",
    "several prefill chunks",
    "decoding across a block's end",
    "decoding past a window",
    "joining a decoding batch",
    "accepted draft",
    "rejected draft",
    "preemption",
    "abort",
    "another adapter",
    "image",
    "hit on an image",
    "transfer of a prompt that an image ends",
    # One engine alone takes these too.
    "prefix hit",
    "hit inside a block",
    "offloader's load",
    "hit and load together",
    "return after an eviction",
    "resumption by a load",
    "abort during a store",
    "abort during a load",
    "another salt",
]
OFFLOADER_PATHS: tuple[Path, ...] = (
    *("offloader's load", "hit and load together", "return after an eviction"),
    *("resumption by a load", "abort during a store", "abort during a load"),
)


def possible_paths(prefill: RankInfo, decode: RankInfo) -> list[Path]:
    """Returns the paths that a pair with these settings has."""
    d = decode.engine
    has: dict[Path, object] = {
        "transfer": True,
        "transfer back to P": "'bidirectional_kv_xfer': True" in str(d.transfer),
        "prefix hit on P": prefill.engine.prefix_caching,
        "prefix hit on D": d.prefix_caching,
        "hit and transfer together": d.prefix_caching,
        "hit on a generated answer": d.prefix_caching,
        "several prefill chunks": prefill.engine.max_batched_tokens < prefill.engine.max_model_len,
        "decoding across a block's end": block_sizes(decode),
        "decoding past a window": _windows(decode),
        "joining a decoding batch": True,
        "accepted draft": d.draft_tokens,
        "rejected draft": d.draft_tokens,
        "preemption": True,
        "abort": True,
    }
    return [path for path, is_possible in has.items() if is_possible]


def possible_input_paths(edges: Edges, *, prefix_caching: bool) -> list[Path]:
    """Returns the paths that need adapters or images."""
    has: dict[Path, object] = {
        "another adapter": edges.adapters,
        "image": edges.images,
        "hit on an image": edges.images and prefix_caching,
    }
    return [path for path, is_possible in has.items() if is_possible]


def possible_cache_paths(rank: RankInfo, caches: CacheSettings) -> list[Path]:
    """Returns the paths that one engine with these settings has."""
    is_on, offloader = caches.prefix_caching, caches.offloader
    has: dict[Path, object] = {
        "prefix hit": is_on,
        "hit inside a block": is_on and caches.rules.match_unit < caches.rules.block,
        "hit on a generated answer": is_on,
        "offloader's load": offloader,
        "hit and load together": is_on and offloader,
        "return after an eviction": is_on or offloader,
        "another salt": True,
        "preemption": True,
        "resumption by a load": offloader,
        "abort": True,
        "abort during a store": offloader,
        "abort during a load": offloader,
        "joining a decoding batch": True,
        "decoding across a block's end": block_sizes(rank),
        "decoding past a window": _windows(rank),
        "accepted draft": rank.engine.draft_tokens,
        "rejected draft": rank.engine.draft_tokens,
    }
    return [path for path, is_possible in has.items() if is_possible]


def block_sizes(rank: RankInfo) -> set[int]:
    """Without prefix caching, a state's "block" is the whole context, and is left out."""
    sizes = {part.placement.block_size for part in rank.parts if part.placement}
    return {size for size in sizes if size < rank.engine.max_model_len}


def paths_taken(prefill: Leg, decode: Leg, *, answer_began_at: int | None) -> Iterator[Path]:
    """`answer_began_at` is set if the prompt holds an earlier answer, from that token on."""
    for leg in (prefill, decode):
        if not leg.stints:
            continue
        first, load = leg.stints[0], leg.trace.load
        hit = first.steps[0].start
        if leg.source_of(first) == "load" and load:
            yield "transfer" if leg is decode else "transfer back to P"
            if (hit := load.local_hit) and leg is decode:
                yield "hit and transfer together"
        if hit:
            yield "prefix hit on D" if leg is decode else "prefix hit on P"
        if answer_began_at is not None and hit > answer_began_at and leg is decode:
            yield "hit on a generated answer"
        if first.admission.offloaded:
            yield "offloader's load"
        if len(leg.stints) > 1:
            yield "preemption"
    if len(prefill.trace.steps) > 1:
        yield "several prefill chunks"
    yield from _while_decoding(decode)


def cache_paths_taken(leg: Leg, request: Request, answer_began_at: int | None) -> Iterator[Path]:
    """Does what `paths_taken` does, for a request that one engine served alone."""
    if request.aborted_in_load and leg.trace.load and not leg.stints:
        yield "abort during a load"
    if not leg.stints:
        return
    first, *resumed = leg.stints
    start, offloaded = first.steps[0].start, first.admission.offloaded
    has: dict[Path, object] = {
        "prefix hit": start > offloaded,
        "hit inside a block": start % max(block_sizes(leg.model), default=1),
        "hit on a generated answer": answer_began_at is not None and start > answer_began_at,
        "offloader's load": offloaded,
        "hit and load together": start > offloaded > 0,
        "another salt": request.salt,
        "preemption": resumed,
        "resumption by a load": any(stint.admission.offloaded for stint in resumed),
        "abort": request.hangs_up,
        "abort during a store": request.aborted_in_store,
    }
    yield from (path for path, is_taken in has.items() if is_taken)
    yield from _while_decoding(leg)


def input_paths_taken(legs: Sequence[Leg], request: Request) -> Iterator[Path]:
    if request.adapter and legs[-1].stints:
        yield "another adapter"
    for image in request.images:
        for leg in (leg for leg in legs if leg.stints):
            yield "image"
            first, load = leg.stints[0], leg.trace.load
            hit = first.steps[0].start
            if leg.source_of(first) == "load" and load:
                if image.content.stop == len(request.prompt):
                    yield "transfer of a prompt that an image ends"
                hit = load.local_hit
            if hit > image.content.start:
                yield "hit on an image"


def _while_decoding(leg: Leg) -> Iterator[Path]:
    if leg.stints and leg.stints[0].steps[0].beside_decoding:
        yield "joining a decoding batch"
    sizes, windows = block_sizes(leg.model), _windows(leg.model)
    for step in (step for stint in leg.stints for step in stint.steps):
        if step.start < leg.trace.prompt_tokens:
            continue
        if any((step.start - 1) // size != (step.stop - 1) // size for size in sizes):
            yield "decoding across a block's end"
        if any(step.stop > window for window in windows):
            yield "decoding past a window"
        if step.drafts and step.stop > step.start + 1:
            yield "accepted draft"
        if step.drafts and step.stop < step.start + step.scheduled:
            yield "rejected draft"


def _windows(rank: RankInfo) -> set[int]:
    return {p.window for p in rank.parts if p.window and p.window < rank.engine.max_model_len}
