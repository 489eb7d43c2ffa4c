"""The pipelines that vLLM's NIXL connectors refuse, as an engine starts or at the handshake."""

from collections.abc import Iterator

from hybridkv.compat.releases import Release, resembled_releases
from hybridkv.probe.cache_plan.records import CachePlan

_FIRST_WITH_RECURRENT_STAGES = Release(0, 36)


def pipeline_refusals(prefill: CachePlan, decode: CachePlan, pushes: bool) -> Iterator[str]:
    if decode.pp > 1:
        yield "D is a pipeline, which vLLM's NIXL connectors support only on P."
    if prefill.pp == 1:
        return
    options = prefill.connector.options if prefill.connector else {}
    if options.get("kv_role") != "kv_producer":
        yield "P is a pipeline, so its kv_role must be kv_producer."
    if options.get("bidirectional_kv_xfer"):
        yield "P is a pipeline, which rules out bidirectional_kv_xfer."
    yield from _recurrent_refusals(prefill)
    yield from _push_refusals(prefill, decode) if pushes else _pull_refusals(prefill, decode)


def _recurrent_refusals(prefill: CachePlan) -> Iterator[str]:
    recurrent = {name for it in prefill.groups if it.kind == "recurrent" for name in it.layers}
    if recurrent and max(resembled_releases(prefill.vllm)) < _FIRST_WITH_RECURRENT_STAGES:
        yield f"A pipeline with recurrent state needs vLLM {_FIRST_WITH_RECURRENT_STAGES}."
        return
    for index, stage in enumerate(prefill.stages):
        if stage.layers and recurrent.issuperset(stage.layers):
            yield f"Stage {index} of P has only recurrent state, and each stage needs attention."


def _pull_refusals(prefill: CachePlan, decode: CachePlan) -> Iterator[str]:
    has_ring = any(group.manager == "CircularBufferManager" for group in prefill.groups)
    if _is_hybrid(prefill) and (_has_latents(prefill) or has_ring):
        yield "P is a pipeline, and its hybrid cache has MLA or a ring buffer."
    for side, plan in (("P", prefill), ("D", decode)):
        if _is_packed(plan):
            yield (
                f"P is a pipeline, and {side}'s memory order {plan.memory_order} packs all layers "
                "into each block."
            )
    if _group_by_layer(prefill) != _group_by_layer(decode):
        yield "P is a pipeline, and some layer is in another cache group on D."


def _push_refusals(prefill: CachePlan, decode: CachePlan) -> Iterator[str]:
    if _has_latents(prefill):
        return
    if (_is_hybrid(prefill) or _is_packed(prefill)) and decode.tp > prefill.tp:
        yield "P is a pipeline with a hybrid or packed cache, so D's TP may not be above P's."


def _is_hybrid(plan: CachePlan) -> bool:
    return any(group.transferred and group.kind != "full-attention" for group in plan.groups)


def _has_latents(plan: CachePlan) -> bool:
    return any(page.family == "MLA" for _, page in plan.pages)


def _is_packed(plan: CachePlan) -> bool:
    return plan.memory_order.startswith("B")


def _group_by_layer(plan: CachePlan) -> dict[str, int]:
    moved = (group for group in plan.groups if group.transferred)
    return {layer: index for index, group in enumerate(moved) for layer in group.layers}
