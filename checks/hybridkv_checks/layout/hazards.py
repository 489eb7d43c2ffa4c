"""Finds what in a layout is sound, and yet has led to silently wrong answers."""

from collections.abc import Collection, Iterator, Mapping, Sequence

from hybridkv.compat.known_bugs import Match, PairFacts, RequestFacts, Side, State, matches
from hybridkv.probe.cache_plan.records import CachePlan
from hybridkv_checks.report.catalogue import Code
from hybridkv_checks.report.records import Finding
from hybridkv_checks.wording import counted, listed


def engine_hazards(plans: Mapping[str, CachePlan]) -> list[Finding]:
    """Returns one finding for what the engines have in common, with the roles that it concerns."""
    merged: dict[tuple[str, str], Finding] = {}
    for role, plan in plans.items():
        for check in (_wide_state, _two_block_sizes, _opaque):
            for finding in check(plan):
                first = merged.setdefault((finding.code, finding.message), finding)
                first.where.setdefault("roles", []).append(role)
    for finding in merged.values():
        if len(finding.where["roles"]) < len(plans):
            finding.message = f"On {finding.where['roles'][0]}: {finding.message}"
    return list(merged.values())


def allowed_bug(match: Match, code: Code) -> Finding:
    """Makes the warning that stands in place of a finding with this `code`."""
    return Finding.of(
        "known-bug-allowed",
        f"vLLM's known bug {match.label} applies, and is allowed: {match.message}",
        where={"known_bugs": [match.bug.name], "found": [code]},
    )


def padded_prompts(
    plan: CachePlan, lengths: Sequence[int], allowed: Collection[str] = ()
) -> Iterator[Finding]:
    """This bug needs no connector and only one length, so it is an error if that was asked for."""
    side = Side.of_plan(plan)
    request = RequestFacts(prompt_tokens=1, padded=plan.draft_tokens > 0)
    facts = PairFacts(prefill=side, decode=side, state=State.of_plan(plan), request=request)
    for match in matches(facts):
        if match.bug.name in allowed:
            yield allowed_bug(match, "one-token-prompt-unsafe")
            continue
        yield Finding.of(
            "one-token-prompt-unsafe",
            match.text,
            level="error" if 1 in lengths and match.is_certain else "warning",
            where={"known_bugs": [match.bug.name]},
        )


def _wide_state(plan: CachePlan) -> Iterator[Finding]:
    parts = [
        (layer, group.kind == "recurrent", part)
        for group, page in plan.pages
        for layer in page.layers
        for part in page.parts
    ]
    for overlay in plan.overlays:
        here = [(layer, recurrent, part) for layer, recurrent, part in parts if layer in overlay]
        wide = [(layer, p) for layer, recurrent, p in here if recurrent and p.dtype == "float32"]
        narrow = [(layer, p) for layer, recurrent, p in here if not recurrent and p.item_bytes < 4]
        if wide and narrow:
            (layer, state), (under, kv) = wide[-1], narrow[0]
            yield Finding.of(
                "fp32-state-over-narrow-kv",
                f"float32 {state.name} state shares its bytes with {kv.dtype} K/V.",
                details=[
                    "When a block passes from state to attention, what is left in it can read as "
                    "NaN, and a kernel that masks by multiplying keeps the NaN."
                ],
                where={"layer": layer, "part": state.name, "overlaid_layer": under},
            )
            return


def _two_block_sizes(plan: CachePlan) -> Iterator[Finding]:
    state = sorted({group.block_size for group in plan.groups if group.kind == "recurrent"})
    attention = sorted({group.block_size for group in plan.groups if group.kind != "recurrent"})
    if state and attention and state != attention:
        reason = (
            "An index that is computed with the other size selects an unrelated block."
            if plan.prefix_caching
            else "Prefix caching is off, so one state block covers the whole context. Code that "
            "indexes the state's table by the attention block size reads past that entry."
        )
        yield Finding.of(
            "block-sizes-differ",
            f"State blocks cover {listed(f'{size:,}' for size in state)} tokens, "
            f"and attention blocks {listed(f'{size:,}' for size in attention)}.",
            details=[reason],
            where={"state_block_sizes": state, "attention_block_sizes": attention},
        )


def _opaque(plan: CachePlan) -> Iterator[Finding]:
    reasons: dict[str, list[str]] = {}
    for _, page in plan.pages:
        if page.opaque:
            reasons.setdefault(page.opaque, []).extend(page.layers)
    for reason, layers in reasons.items():
        yield Finding.of(
            "state-opaque",
            f"The state of {counted(len(layers), 'layer')} is shown as opaque: {reason}.",
            level="note",
            where={"layer": layers[0], "layers": layers},
        )


def replicated_groups(prefill: CachePlan, decode: CachePlan) -> Iterator[Finding]:
    if prefill.tp == decode.tp:
        return
    wider = max(prefill, decode, key=lambda plan: plan.tp)
    for _, page in wider.pages:
        for part in page.parts:
            if part.name == "conv.B" and part.total_heads and part.total_heads < wider.tp:
                yield Finding.of(
                    "replicated-groups",
                    f"With {counted(part.total_heads, 'B/C group')}, ranks at TP "
                    f"{wider.tp} hold copies of conv.B and conv.C, and P and D differ in TP.",
                    details=[
                        "A connector that splits conv state evenly gives ranks the wrong channels. "
                        "The bundled connector copies them."
                    ],
                    where={"layer": page.layers[0], "part": "conv.B"},
                )
                return
