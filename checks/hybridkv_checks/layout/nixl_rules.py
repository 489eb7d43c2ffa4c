"""The pairs that vLLM 0.35's NIXL connectors refuse, at start-up or in their handshake."""

from collections.abc import Iterator

from hybridkv.probe.cache_plan import CachePlan, Connector
from hybridkv_checks.layout.traits import attention_blocks, differing, recurrent_families
from hybridkv_checks.wording import listed

_NIXL_FAMILIES = ("Mamba2", "Gated DeltaNet")
_HEAD_MAJOR = ("LBHNC", "BLHNC")


def _state_refusals(prefill: CachePlan, decode: CachePlan) -> Iterator[str]:
    """At start-up, whether it pulls or pushes."""
    families = recurrent_families(decode)
    if others := sorted(families.difference(_NIXL_FAMILIES)):
        yield f"NixlConnector moves {listed(_NIXL_FAMILIES)} state, and not {others[0]}."
    if families and {prefill.conv_order, decode.conv_order} != {"DS"}:
        yield "NixlConnector needs VLLM_SSM_CONV_STATE_LAYOUT=DS."


def _hash_refusals(
    prefill: CachePlan, decode: CachePlan, theirs: Connector, ours: Connector
) -> Iterator[str]:
    hashed = (
        {"vLLM": plan.vllm, "The attention backend": listed(plan.attention_backends[:1])}
        | connector.must_match
        for plan, connector in ((prefill, theirs), (decode, ours))
    )
    if difference := differing(*hashed):
        yield difference


def _tp_refusals(prefill: CachePlan, decode: CachePlan) -> Iterator[str]:
    if max(prefill.tp, decode.tp) % min(prefill.tp, decode.tp):
        yield f"Neither TP divides the other: {prefill.tp} on P and {decode.tp} on D."


def _group_refusals(prefill: CachePlan, decode: CachePlan) -> Iterator[str]:
    if [group.layers for group in prefill.groups] != [group.layers for group in decode.groups]:
        yield "P and D put their layers into different groups."


def _is_mla(plan: CachePlan) -> bool:
    return any(page.family == "MLA" for _, page in plan.pages)


def pull_refusals(
    prefill: CachePlan, decode: CachePlan, theirs: Connector, ours: Connector
) -> Iterator[str]:
    """D checks P."""
    yield from _state_refusals(prefill, decode)
    families = recurrent_families(decode)
    is_mla = _is_mla(decode)
    if ours.options["enforce_handshake_compat"]:
        yield from _hash_refusals(prefill, decode, theirs, ours)
    yield from _tp_refusals(prefill, decode)
    p_has_copies = prefill.tp > prefill.kv_heads
    if prefill.tp > decode.tp and p_has_copies and not families and not is_mla:
        yield f"P's TP exceeds both D's and the number of KV heads, {prefill.kv_heads}."

    (p_block, p_kernel), (d_block, d_kernel) = map(attention_blocks, (prefill, decode))
    sizes = f"{p_kernel:,} tokens on P and {d_kernel:,} on D"
    # Under MLA beside recurrent state, D splits a larger block of P's by itself.
    if d_kernel % p_kernel and not (families and is_mla and p_kernel % d_kernel == 0):
        yield f"D's kernel block must be a multiple of P's, and they are {sizes}."
    elif d_kernel != p_kernel:
        if ours.options["host_buffer"]:
            yield f"With kv_buffer_device=cpu, kernel blocks must be equal, and they are {sizes}."
        if not is_mla and min(prefill.tp, prefill.kv_heads) > decode.tp:
            yield f"With P's TP above D's, kernel blocks must be equal, and they are {sizes}."
    if families and decode.prefix_caching and p_block // p_kernel != d_block // d_kernel:
        yield (
            f"A block is {p_block // p_kernel} kernel blocks on P and {d_block // d_kernel} on D, "
            "which needs --no-enable-prefix-caching on D."
        )
    if families:
        yield from _group_refusals(prefill, decode)

    orders = (prefill.memory_order, decode.memory_order)
    permutes = ours.options["enable_permute_local_kv"] and orders == ("LBHNC", "LBNHC")
    permutes = permutes and all(group.kind == "full-attention" for group in decode.groups)
    if is_mla or permutes or ours.options["host_buffer"]:
        return
    if orders[0] != orders[1]:
        yield "The memory order is {} on P and {} on D.".format(*orders)
    elif prefill.tp != decode.tp and not p_has_copies and orders[1] not in _HEAD_MAJOR:
        yield f"Unequal TP needs head-major pages (LBHNC), and these are {orders[1]}."


def push_refusals(
    prefill: CachePlan, decode: CachePlan, theirs: Connector, ours: Connector
) -> Iterator[str]:
    """Each side checks the other's hash and blocks, and P checks the rest."""
    yield from _state_refusals(prefill, decode)
    # The probe of an earlier release tells no options, and nothing that is hashed.
    is_told = bool(theirs.options and ours.options)
    if is_told and any(it.options["enforce_handshake_compat"] for it in (theirs, ours)):
        yield from _hash_refusals(prefill, decode, theirs, ours)
    yield from _tp_refusals(prefill, decode)
    blocks = [attention_blocks(plan) for plan in (prefill, decode)]
    if blocks[0] != blocks[1]:
        sizes = (f"{block:,} tokens in kernel blocks of {kernel:,}" for block, kernel in blocks)
        yield "Blocks must be equal, and they are {} on P and {} on D.".format(*sizes)
    yield from _group_refusals(prefill, decode)
    if _is_mla(decode):
        return
    d_has_copies = decode.tp > decode.kv_heads
    if decode.tp > prefill.tp and d_has_copies and not recurrent_families(decode):
        yield f"D's TP exceeds both P's and the number of KV heads, {decode.kv_heads}."
    # enable_permute_local_kv excuses nothing: it is a step of D's, and only P's handshake sets it.
    if not is_told or any(it.options["host_buffer"] for it in (theirs, ours)):
        return
    orders = (prefill.memory_order, decode.memory_order)
    if orders[0] != orders[1]:
        yield "The memory order is {} on P and {} on D.".format(*orders)
    elif prefill.tp != decode.tp and not d_has_copies and orders[0] not in _HEAD_MAJOR:
        yield f"Unequal TP needs head-major pages (LBHNC), and these are {orders[0]}."
