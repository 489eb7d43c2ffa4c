"""Whether a connector can move state between two layouts, and how."""

from collections.abc import Iterator
from typing import Literal

import msgspec

from hybridkv.probe.cache_plan import CachePlan, Connector
from hybridkv_checks.layout.hazards import replicated_groups
from hybridkv_checks.layout.nixl_rules import pull_refusals, push_refusals
from hybridkv_checks.layout.traits import attention_blocks, differing, recurrent_families
from hybridkv_checks.report import Finding
from hybridkv_checks.wording import listed

_NIXL_PUSH, _MOONCAKE = "NixlPushConnector", "MooncakeConnector"
_VLLMS_OWN = {"nixl": "NixlConnector", _NIXL_PUSH: _NIXL_PUSH, _MOONCAKE: _MOONCAKE}


class Pairing(msgspec.Struct, kw_only=True):
    connector: str
    outcome: Literal["possible", "unsafe", "impossible", "unknown"]
    """Unsafe: the connector accepts the pair, and is known to deliver wrong state."""
    reasons: list[str] = []
    how: list[str] = []


def pair_up(prefill: CachePlan, decode: CachePlan) -> tuple[Pairing, list[Finding]]:
    """The pairing, and its hazards."""
    ours, theirs = decode.connector, prefill.connector
    name = " to ".join(dict.fromkeys(c.name if c else "none" for c in (theirs, ours)))
    hazards = list(replicated_groups(prefill, decode))
    # A class of that name in another module may have mended vLLM's faults.
    known = "" if any(c and c.options.get("module") for c in (theirs, ours)) else name
    if ours is None or theirs is None:
        reasons = ["An engine has no connector."]
    else:
        rules = {"bundled": _bundled_refusals, "nixl": pull_refusals}.get(name)
        reasons = list(dict.fromkeys(rules(prefill, decode, theirs, ours))) if rules else []
        if known == _NIXL_PUSH:
            reasons = list(push_refusals(prefill, decode, theirs, ours))
        if theirs.name != ours.name and {theirs.name, ours.name} <= {"bundled", *_VLLMS_OWN}:
            reasons = ["The two connectors do not speak to each other."]
    if not reasons and (difference := differing(*map(_state_facts, (prefill, decode)))):
        reasons = [difference]
        if name == "nixl":
            reasons.append("NixlConnector does not check this, and would deliver wrong state.")
    if reasons:
        return Pairing(connector=name, outcome="impossible", reasons=reasons), hazards

    pairing = Pairing(connector=name, outcome="possible", how=list(_how(prefill, decode, name)))
    if known in _VLLMS_OWN:
        hazards += _window_edge(decode, _VLLMS_OWN[name])
        pairing.reasons = [hazard.message for hazard in hazards]
    splits_state = prefill.tp != decode.tp and recurrent_families(decode)
    if known == _MOONCAKE and splits_state and _has_known_faults(decode):
        pairing.reasons.append(
            "It cuts recurrent state between unequal TP sizes as if it were K/V."
        )
    if pairing.reasons:
        pairing.outcome = "unsafe"
    elif name not in ("bundled", "nixl"):
        pairing.outcome = "unknown"
        pairing.reasons = ["The state has the same shape, but the connector's limits are unknown."]
    return pairing, hazards


def _state_facts(plan: CachePlan) -> dict[str, str]:
    """What the state is, whatever stores it. No connector converts between two of these."""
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
    prefill: CachePlan, decode: CachePlan, theirs: Connector, ours: Connector
) -> Iterator[str]:
    if refusal := theirs.refusal or ours.refusal:
        yield f"{refusal.removesuffix('.')}."
        return
    if difference := differing(theirs.must_match, ours.must_match):
        yield difference
    # The probe of an earlier release does not tell the mode.
    modes = [connector.options.get("transfer_mode") for connector in (theirs, ours)]
    if all(modes) and modes[0] != modes[1]:
        yield "transfer_mode is {} on P and {} on D.".format(*modes)
    if ours.options["digest"] and not theirs.options["digest"]:
        yield "digest is off on P and on on D."
    if _has_own_scales(decode) and prefill.attention_backends != decode.attention_backends:
        yield "P and D have other attention backends, and each places K/V's scales in its own way."


def _has_own_scales(plan: CachePlan) -> bool:
    return any(part.name == "k.scale" for _, page in plan.pages for part in page.parts)


def _has_known_faults(plan: CachePlan) -> bool:
    return plan.vllm.startswith("0.35.")


def _window_edge(decode: CachePlan, connector: str) -> Iterator[Finding]:
    # With recurrent state P stops a token early, and so has not yet dropped the block.
    if any(group.kind == "recurrent" for group in decode.groups):
        return
    for group in decode.groups:
        if group.window and group.kind == "sliding-window" and _has_known_faults(decode):
            first = group.window - 1 + group.block_size
            yield Finding(
                code="window-edge-not-sent",
                severity="warning",
                message=f"At prompts of {first:,} tokens, and every {group.block_size:,} from "
                f"there, {connector} leaves out the block in which D's window starts.",
                hint="Use --connector bundled, or see it with `hybridkv verify-transfer`.",
                where={"layer": group.layers[0], "tokens": first},
            )
            return


def _how(prefill: CachePlan, decode: CachePlan, connector: str) -> Iterator[str]:
    if prefill.tp == decode.tp:
        yield "Each rank of D reads the same rank of P."
    elif all(page.family == "MLA" for _, page in decode.pages):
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
    elif any(part.item_bytes == 1 and part.heads for _, p in decode.pages for part in p.parts):
        yield "The K/V's scales do not move: P and D must load the same ones with their weights."
    if connector == "bundled":
        is_split = not any(page.opaque for _, page in decode.pages)
        yield "Only live bytes move." if is_split else "Opaque state moves in whole pages."
    elif connector == "nixl":
        yield "Attention moves in whole kernel blocks, so more than the live bytes travel."
