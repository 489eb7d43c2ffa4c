"""The pairs that vLLM's NIXL connectors refuse. The side that moves the bytes checks the other."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

from hybridkv.compat.known_bugs.facts import PairFacts, Side, attention_blocks
from hybridkv.probe.cache_plan.records import CachePlan

_HASHED_SETTINGS = ("MODEL", "--dtype", "--kv-cache-dtype", "--speculative-config")
_HEAD_MAJOR = ("LBHNC", "BLHNC")
_MOST_PIECES_OF_A_BLOCK = 128


def _on_plans(
    rule: Callable[[CachePlan, CachePlan, bool], Iterator[str]],
) -> Callable[[PairFacts], str]:
    """A condition from a rule that takes P's plan, D's plan and whether P pushes."""

    @functools.wraps(rule)
    def condition(facts: PairFacts) -> str:
        return " ".join(rule(*facts.plans, _pushes(facts))) if facts.plans else ""

    return condition


def settings_differ(facts: PairFacts) -> str:
    return " ".join(filter(None, [_hash_difference(facts), _arrangement_difference(facts)]))


def _hash_difference(facts: PairFacts) -> str:
    checking = (facts.prefill, facts.decode) if _pushes(facts) else (facts.decode,)
    if not any(side.checks_hash for side in checking):
        return ""
    theirs, ours = _hashed(facts.prefill), _hashed(facts.decode)
    # A plan has every hashed value, so there one that is absent counts as different.
    names = [name for name in theirs | ours if facts.plans or (name in theirs and name in ours)]
    for name in names:
        values = [hashed.get(name, "absent") for hashed in (theirs, ours)]
        if values[0] != values[1]:
            return "{} is {} on P and {} on D.".format(name, *values)
    return ""


def _hashed(side: Side) -> dict[str, str]:
    hashed = {"vLLM": side.vllm} if side.vllm else {}
    hashed |= {name: value for name, value in side.settings.items() if name in _HASHED_SETTINGS}
    if side.plan and side.plan.connector:
        hashed["The attention backend"] = next(iter(side.plan.attention_backends), "absent")
        hashed |= side.plan.connector.must_match
    return hashed


@_on_plans
def _arrangement_difference(prefill: CachePlan, decode: CachePlan, pushes: bool) -> Iterator[str]:
    layers = [[group.layers for group in plan.groups] for plan in (prefill, decode)]
    if (pushes or _is_recurrent(decode)) and layers[0] != layers[1]:
        yield "P and D put their layers into different groups."
    # A block of one head is the same in any order, which only a D that pulls makes use of.
    if pushes or _has_several_heads(decode):
        yield from _unequal_orders(prefill, decode, pushes)


def neither_tp_divides(facts: PairFacts) -> str:
    if facts.tps is None or max(facts.tps) % min(facts.tps) == 0:
        return ""
    return "Neither TP divides the other: {} on P and {} on D.".format(*facts.tps)


@_on_plans
def blocks_do_not_nest(prefill: CachePlan, decode: CachePlan, pushes: bool) -> Iterator[str]:
    (p_block, p_kernel), (d_block, d_kernel) = map(attention_blocks, (prefill, decode))
    sizes = f"{p_kernel:,} tokens on P and {d_kernel:,} on D"
    # Under MLA beside recurrent state, D cuts both sides' blocks into equal pieces.
    pieces = max(p_kernel, d_kernel) // math.gcd(p_kernel, d_kernel)
    cuts = _is_recurrent(decode) and _is_mla(decode) and pieces <= _MOST_PIECES_OF_A_BLOCK
    if d_kernel % p_kernel and not cuts:
        yield f"D's kernel block must be a multiple of P's, and they are {sizes}."
    elif d_kernel != p_kernel and _option(decode, "host_buffer"):
        yield f"With kv_buffer_device=cpu, kernel blocks must be equal, and they are {sizes}."
    p_split, d_split = p_block // p_kernel, d_block // d_kernel
    if _is_recurrent(decode) and decode.prefix_caching and p_split != d_split:
        yield (
            f"A block is {p_split} kernel blocks on P and {d_split} on D, "
            "which needs --no-enable-prefix-caching on D."
        )


@_on_plans
def blocks_differ(prefill: CachePlan, decode: CachePlan, pushes: bool) -> Iterator[str]:
    blocks = attention_blocks(prefill), attention_blocks(decode)
    if blocks[0] != blocks[1]:
        sizes = (f"{block:,} tokens in kernel blocks of {kernel:,}" for block, kernel in blocks)
        yield "Blocks must be equal, and they are {} on P and {} on D.".format(*sizes)


@_on_plans
def heads_do_not_pair(prefill: CachePlan, decode: CachePlan, pushes: bool) -> Iterator[str]:
    if _is_mla(decode):
        return
    mover, peer = (prefill, decode) if pushes else (decode, prefill)
    if peer.tp > max(mover.tp, peer.kv_heads) and not _is_recurrent(decode):
        sides = "D's TP exceeds both P's" if pushes else "P's TP exceeds both D's"
        yield f"{sides} and the number of KV heads, {peer.kv_heads}."
    p_kernel, d_kernel = attention_blocks(prefill)[1], attention_blocks(decode)[1]
    if not pushes and d_kernel > p_kernel and min(prefill.tp, prefill.kv_heads) > decode.tp:
        yield (
            "With P's TP above D's, kernel blocks must be equal, and they are "
            f"{p_kernel:,} tokens on P and {d_kernel:,} on D."
        )


@_on_plans
def order_is_not_supported(prefill: CachePlan, decode: CachePlan, pushes: bool) -> Iterator[str]:
    if _is_recurrent(decode) and {prefill.conv_order, decode.conv_order} != {"DS"}:
        yield "Conv state needs VLLM_SSM_CONV_STATE_LAYOUT=DS."
    if not pushes and not _has_several_heads(decode):
        yield from _unequal_orders(prefill, decode, pushes)
    peer, order = decode if pushes else prefill, decode.memory_order
    cuts_heads = prefill.tp != decode.tp and peer.tp <= peer.kv_heads
    is_token_major = order == prefill.memory_order and order not in _HEAD_MAJOR
    if cuts_heads and is_token_major and _order_matters(prefill, decode, pushes):
        yield f"Unequal TP needs head-major pages (LBHNC), and these are {order}."


def _unequal_orders(prefill: CachePlan, decode: CachePlan, pushes: bool) -> Iterator[str]:
    if prefill.memory_order != decode.memory_order and _order_matters(prefill, decode, pushes):
        yield f"The memory order is {prefill.memory_order} on P and {decode.memory_order} on D."


def _order_matters(prefill: CachePlan, decode: CachePlan, pushes: bool) -> bool:
    if _is_mla(decode) or _option(decode, "host_buffer"):
        return False
    if pushes:
        # enable_permute_local_kv excuses nothing: it is a step of D's that only P would switch on.
        return not _option(prefill, "host_buffer")
    return not (
        _option(decode, "enable_permute_local_kv")
        and (prefill.memory_order, decode.memory_order) == ("LBHNC", "LBNHC")
        and all(group.kind == "full-attention" for group in decode.groups)
    )


def _pushes(facts: PairFacts) -> bool:
    return "nixl-push" in facts.connectors


def _option(plan: CachePlan, name: str) -> Any:
    assert plan.connector is not None
    return plan.connector.options[name]


def _is_recurrent(plan: CachePlan) -> bool:
    return any(group.kind == "recurrent" for group in plan.groups)


def _is_mla(plan: CachePlan) -> bool:
    return any(page.family == "MLA" for _, page in plan.pages)


def _has_several_heads(plan: CachePlan) -> bool:
    """Whether a rank holds more than one KV head of some layer."""
    pages = [page for group, page in plan.pages if group.kind != "recurrent"]
    heads = (part.heads or plan.kv_heads // plan.tp for page in pages for part in page.parts)
    return any(count > 1 for count in heads)
