"""Computes the bytes of live state that a prompt moves."""

import msgspec

from hybridkv.probe.cache_plan.records import CachePlan, Group


class Moved(msgspec.Struct, frozen=True, kw_only=True):
    """Counts bytes over all of D's ranks and copies, with nothing in D's prefix cache."""

    tokens: int
    bytes: int | None
    """This is None if a group keeps its blocks by rules that are not known here."""
    attention_bytes: int
    window_bytes: int
    state_bytes: int


def moved_by(tokens: int, prefill: CachePlan, decode: CachePlan) -> Moved:
    """Returns what D's first query reads: the tokens before it that are in reach, and the last
    state.
    """
    query = max(tokens - max(prefill.recomputed_tokens, decode.recomputed_tokens), 0)
    totals = {"full-attention": 0, "sliding-window": 0, "chunked-attention": 0, "recurrent": 0}
    known = True
    for group, page in decode.pages:
        if not group.transferred:
            continue
        if group.kind == "other":
            known = False
            continue
        live = sum(part.live_bytes for part in page.parts)
        if group.kind != "recurrent":
            live = live * _tokens_in_reach(group, query) // group.block_size
        totals[group.kind] += live * len(page.layers) * decode.tp if query else 0
    return Moved(
        tokens=tokens,
        bytes=sum(totals.values()) if known else None,
        attention_bytes=totals["full-attention"],
        window_bytes=totals["sliding-window"] + totals["chunked-attention"],
        state_bytes=totals["recurrent"],
    )


def _tokens_in_reach(group: Group, query: int) -> int:
    if group.window is None:
        return query
    return (
        query % group.window if group.kind == "chunked-attention" else min(query, group.window - 1)
    )


def default_lengths(plan: CachePlan, longest: int) -> list[int]:
    """Returns lengths from one block, in steps of eight times, up to the longest prompt."""
    length = min((group.block_size for group in plan.groups), default=longest)
    lengths = [size for size in (length, 8 * length, 64 * length) if size < longest]
    return [*lengths, longest] if longest > 0 else []
