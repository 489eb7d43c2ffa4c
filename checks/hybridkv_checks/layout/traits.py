"""What the rules of several connectors ask of a layout."""

from collections.abc import Mapping

from hybridkv.probe.cache_plan import CachePlan


def differing(prefill: Mapping[str, str], decode: Mapping[str, str]) -> str:
    for field in {**prefill, **decode}:
        theirs, ours = prefill.get(field, "absent"), decode.get(field, "absent")
        if theirs != ours:
            return f"{field} is {theirs} on P and {ours} on D."
    return ""


def recurrent_families(plan: CachePlan) -> set[str]:
    return {page.family for group, page in plan.pages if group.kind == "recurrent"}


def attention_blocks(plan: CachePlan) -> tuple[int, int]:
    groups = [group for group in plan.groups if group.kind != "recurrent"] or plan.groups
    return min(((group.block_size, group.kernel_block_size) for group in groups), default=(1, 1))
