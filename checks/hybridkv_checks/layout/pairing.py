"""Decides whether a connector can move state between two layouts, and how."""

from collections.abc import Iterator, Mapping
from typing import Literal

import msgspec

from hybridkv.compat.known_bugs import Match, PairFacts, State, matches
from hybridkv.compat.known_bugs.conditions import crosses_window_edge, first_window_edge
from hybridkv.compat.known_bugs.facts import VLLMS_OWN, attention_blocks
from hybridkv.compat.nixl_pipelines import pipeline_refusals
from hybridkv.probe.cache_plan.records import CachePlan, ConnectorInfo
from hybridkv_checks.layout.hazards import replicated_groups
from hybridkv_checks.report.records import Finding
from hybridkv_checks.wording import listed


class TransferOutlook(msgspec.Struct, kw_only=True):
    connector: str
    outcome: Literal["possible", "unsafe", "impossible", "unknown"]
    """It is unsafe if the connector accepts the pair, and is known to deliver wrong state."""
    reasons: list[str] = []
    how: list[str] = []


def known_bugs(prefill: CachePlan, decode: CachePlan) -> list[Match]:
    return matches(PairFacts.of_plans(prefill, decode))


def misplaced_offloader(decode: CachePlan) -> str | None:
    """Says so if D would offload window blocks that a load has filled only in part."""
    offloader = decode.connector and decode.connector.options.get("offloader_ahead")
    if not offloader or not State.of_plan(decode).windows:
        return None
    return (
        f"{offloader} is listed before it, and would store blocks of a sliding window that a "
        "load has filled only in part."
    )


def pair_up(prefill: CachePlan, decode: CachePlan, bugs: list[Match]) -> TransferOutlook:
    """`bugs` are the pair's `known_bugs`."""
    connectors = (prefill.connector, decode.connector)
    name = " to ".join(dict.fromkeys(c.name if c else "none" for c in connectors))
    refused = [match for match in bugs if match.bug.effect == "refused"]
    wrong = [match.text for match in bugs if match.bug.effect == "wrong-state"]
    wrong += filter(None, [misplaced_offloader(decode)])
    reasons = list(dict.fromkeys(_refusals(prefill, decode)))
    reasons += [match.text for match in refused if match.is_certain]
    unsure = [match.text for match in refused if not match.is_certain]
    if not reasons and (difference := _differing(*map(_state_facts, (prefill, decode)))):
        reasons = [difference, *wrong]
    # A refusal that may have been lifted must not hide the wrong state that would then follow.
    if reasons or (unsure and not wrong):
        return TransferOutlook(connector=name, outcome="impossible", reasons=[*reasons, *unsure])

    pairing = TransferOutlook(
        connector=name, outcome="possible", how=list(_how(prefill, decode, name))
    )
    if wrong:
        pairing.outcome, pairing.reasons = "unsafe", [*wrong, *unsure]
    elif name not in ("bundled", "nixl"):
        pairing.outcome = "unknown"
        pairing.reasons = ["The state has the same shape, but the connector's limits are unknown."]
    return pairing


def pair_hazards(prefill: CachePlan, decode: CachePlan, bugs: list[Match]) -> Iterator[Finding]:
    yield from replicated_groups(prefill, decode)
    for match in bugs:
        if match.bug.condition is crosses_window_edge:
            group, tokens = first_window_edge(decode)
            yield Finding.of(
                "window-edge-not-sent",
                f"A prompt of {tokens:,} tokens is the shortest at which D lacks the block "
                f"in which the window of {group.layers[0]} starts ({match.label}).",
                f"See it with `hybridkv verify-transfer --lengths {tokens}` on this pair.",
                where={"layer": group.layers[0], "tokens": tokens},
            )


def _refusals(prefill: CachePlan, decode: CachePlan) -> Iterator[str]:
    """Yields the refusals that are not among vLLM's known bugs."""
    theirs, ours = prefill.connector, decode.connector
    if theirs is None or ours is None:
        yield "An engine has no connector."
    elif theirs.name == ours.name == "bundled":
        yield from _bundled_refusals(prefill, decode, theirs, ours)
    elif theirs.name == ours.name and ours.name in ("nixl", "NixlPushConnector"):
        yield from pipeline_refusals(prefill, decode, pushes=ours.name != "nixl")
    elif theirs.name != ours.name and {theirs.name, ours.name} <= {"bundled", *VLLMS_OWN}:
        yield "The two connectors do not speak to each other."


def _differing(prefill: Mapping[str, str], decode: Mapping[str, str]) -> str:
    for field in {**prefill, **decode}:
        theirs, ours = prefill.get(field, "absent"), decode.get(field, "absent")
        if theirs != ours:
            return f"{field} is {theirs} on P and {ours} on D."
    return ""


def _state_facts(plan: CachePlan) -> dict[str, str]:
    """Says what the state is, whatever stores it. No connector converts between two of these."""
    facts = {"The draft model's cache": listed(plan.draft_layers) or "absent"}
    for group, page in plan.pages:
        for layer in page.layers:
            facts[f"The state of {layer}"] = page.family
            facts[f"The window of {layer}"] = str(group.window)
            for part in page.parts:
                facts[f"{layer} {part.name}"] = part.dtype
                if part.heads and part.total_heads:
                    tokens = 1 if group.kind == "recurrent" else group.block_size
                    size = part.live_bytes // part.heads // tokens
                    facts[f"The size of {layer} {part.name}"] = f"{part.total_heads} x {size} bytes"
    return facts


def _bundled_refusals(
    prefill: CachePlan, decode: CachePlan, theirs: ConnectorInfo, ours: ConnectorInfo
) -> Iterator[str]:
    if refusal := theirs.refusal or ours.refusal:
        yield f"{refusal.removesuffix('.')}."
        return
    if difference := _differing(theirs.must_match, ours.must_match):
        yield difference
    modes = [connector.options["transfer_mode"] for connector in (theirs, ours)]
    if modes[0] != modes[1]:
        yield "transfer_mode is {} on P and {} on D.".format(*modes)
    if ours.options["digest"] and not theirs.options["digest"]:
        yield "digest is off on P and on on D."
    if _has_own_scales(decode) and prefill.attention_backends != decode.attention_backends:
        yield "P and D have other attention backends, and each places K/V's scales in its own way."


def _has_own_scales(plan: CachePlan) -> bool:
    return any(part.name == "k.scale" for _, page in plan.pages for part in page.parts)


def _between_stages(prefill: CachePlan, decode: CachePlan) -> Iterator[str]:
    def layers_by_name(plan: CachePlan, side: str) -> dict[str, set[str]]:
        stages = {f"stage {at} of {side}": set(it.layers) for at, it in enumerate(plan.stages)}
        return stages or {side: {layer for group in plan.groups for layer in group.layers}}

    sources = layers_by_name(prefill, "P")
    for name, layers in layers_by_name(decode, "D").items():
        if holders := [source for source, held in sources.items() if held & layers]:
            yield f"The layers of {name} come from {listed(holders)}."
    yield "Ranks are counted within a stage."


def _how(prefill: CachePlan, decode: CachePlan, connector: str) -> Iterator[str]:
    if prefill.stages or decode.stages:
        yield from _between_stages(prefill, decode)
    if prefill.tp == decode.tp:
        yield "Each rank of D reads the same rank of P."
    elif all(page.family in ("MLA", "index") for _, page in decode.pages):
        yield "Every rank holds the whole latent, so each rank of D reads one rank of P."
    elif decode.tp % prefill.tp == 0:
        share = decode.tp // prefill.tp
        yield f"Each rank of P is read by {share} ranks of D, which take their own heads from it."
    elif prefill.tp % decode.tp == 0:
        share = prefill.tp // decode.tp
        yield f"Each rank of D gathers its heads from {share} ranks of P."
    else:
        yield "Each rank of D reads its heads from whichever ranks of P hold them."
    copied = dict.fromkeys(
        part.name
        for _, page in decode.pages
        for part in page.parts
        if part.total_heads and part.total_heads < decode.tp
    )
    if copied:
        yield f"Several ranks of D each need a copy of the same {listed(copied)}."
    p_block, d_block = (attention_blocks(plan)[0] for plan in (prefill, decode))
    if p_block != d_block:
        yield f"Tokens go from P's blocks of {p_block:,} into D's blocks of {d_block:,}."
    has_state = any(group.kind == "recurrent" for group in decode.groups)
    if prefill.memory_order != decode.memory_order:
        yield f"K/V is reordered from {prefill.memory_order} to {decode.memory_order}."
    if has_state and prefill.conv_order != decode.conv_order:
        yield f"Conv state is transposed from {prefill.conv_order} to {decode.conv_order}."
    if decode.draft_layers:
        yield f"The K/V of the draft model moves too: {listed(decode.draft_layers)}."
    if any(group.scratch_blocks for group in (*prefill.groups, *decode.groups)):
        yield "Scratch blocks, and the conv taps of draft tokens, hold nothing that D needs."
    if _has_own_scales(decode):
        yield "Each token's scales move with its K/V."
    elif any(
        part.item_bytes == 1 and part.heads and part.name != "index"
        for _, page in decode.pages
        for part in page.parts
    ):
        yield "The K/V's scales do not move: P and D must load the same ones with their weights."
    if connector == "bundled":
        is_split = not any(page.opaque for _, page in decode.pages)
        yield "Only live bytes move." if is_split else "Opaque state moves in whole pages."
    elif connector == "nixl":
        yield "Attention moves in whole kernel blocks, so more than the live bytes travel."
