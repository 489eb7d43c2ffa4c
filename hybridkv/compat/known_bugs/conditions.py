"""When each known bug strikes. The rules of NIXL's handshake are in `nixl_handshake`."""

from hybridkv.compat.known_bugs.facts import PairFacts
from hybridkv.compat.known_bugs.records import Condition
from hybridkv.probe.cache_plan.records import CachePlan, Group

_DELTA_PRODUCT = "Gated DeltaProduct"


def has_recurrent_state(facts: PairFacts) -> bool:
    return facts.state.recurrent


def has_no_attention(facts: PairFacts) -> bool:
    return facts.state.without_attention


def has_other_recurrent_family(facts: PairFacts) -> bool:
    # vLLM takes Kimi's delta attention and Gated DeltaProduct for Gated DeltaNet.
    carried = {"Mamba2", "Gated DeltaNet", "Kimi delta attention", _DELTA_PRODUCT}
    return facts.state.short_conv or not carried.issuperset(facts.state.families)


def splits_a_delta_product(facts: PairFacts) -> bool:
    return splits_recurrent_state(facts) and _DELTA_PRODUCT in facts.state.families


def splits_recurrent_state(facts: PairFacts) -> bool:
    return facts.state.recurrent and len(set(facts.tps or ())) > 1


def splits_copied_groups(facts: PairFacts) -> bool:
    groups, widest = facts.state.conv_groups, max(facts.tps or (1,))
    return splits_recurrent_state(facts) and groups is not None and groups < widest


def crosses_window_edge(facts: PairFacts) -> bool | str:
    # With recurrent state P stops a token early, and so has not yet dropped the block.
    if facts.state.recurrent or not facts.state.windows:
        return False
    if facts.decode.plan is None:
        return True
    group, tokens = first_window_edge(facts.decode.plan)
    if facts.request and not any(
        (beyond := facts.request.prompt_tokens - (one.window - 1)) > 0
        and beyond % one.block_size == 0
        for plan in (facts.prefill.plan, facts.decode.plan)
        for one in (plan.groups if plan else ())
        if one.window
    ):
        return False
    return f"It does so at {tokens:,} tokens, and every {group.block_size:,} from there."


def first_window_edge(plan: CachePlan) -> tuple[Group, int]:
    """A plan's first windowed group, and the shortest prompt at which D lacks a block of it."""
    group = next(group for group in plan.groups if group.kind == "sliding-window")
    assert group.window is not None
    return group, group.window - 1 + group.block_size


def state_types_differ(facts: PairFacts) -> bool:
    if facts.plans is None:
        return False
    theirs, ours = map(_state_types, facts.plans)
    # Only types of one width are known to get through the handshake.
    return any(
        theirs[name][0] != dtype and theirs[name][1] == width
        for name, (dtype, width) in ours.items()
        if name in theirs
    )


def _state_types(plan: CachePlan) -> dict[str, tuple[str, int]]:
    pages = [page for group, page in plan.pages if group.kind == "recurrent"]
    return {part.name: (part.dtype, part.item_bytes) for page in pages for part in page.parts}


def conv_widths_differ(facts: PairFacts) -> str:
    """Each draft token adds a tap to the conv state."""
    if facts.plans is None:
        return ""
    prefill, decode = facts.plans
    has_conv = any(part.name.startswith("conv") for _, page in decode.pages for part in page.parts)
    if not has_conv or prefill.draft_tokens == decode.draft_tokens:
        return ""
    return f"P drafts {prefill.draft_tokens} and D {decode.draft_tokens}."


def drafts_after_one_token(facts: PairFacts) -> bool:
    return facts.state.recurrent and bool(facts.request and facts.request.padded)


def starts_with_one_token(family: str) -> Condition:
    def holds(facts: PairFacts) -> bool:
        return family in facts.state.families and bool(facts.request and facts.request.short_start)

    return holds


def takes_back_other_tokens(facts: PairFacts) -> bool:
    return facts.decode.bidirectional and (not facts.request or facts.request.edited_history)


def stops_inside_an_image(facts: PairFacts) -> bool:
    return facts.state.recurrent and bool(facts.request and facts.request.ends_in_image)


def prefill_is_on_ipv6(facts: PairFacts) -> bool:
    return ":" in (facts.prefill.host or "")


def is_behind_vllm_router(facts: PairFacts) -> bool:
    return facts.behind_vllm_router
