"""Whether a finding is one that an earlier report has, and no wider."""

import math
from collections import Counter

from hybridkv_checks.report.against.records import Evidence, Where, where_of
from hybridkv_checks.report.records import Finding
from hybridkv_checks.wording import listed

Kind = tuple[object, ...]

_SEVERITIES = ("note", "warning", "error")
_SIGNIFICANCE = 0.01


def kind_of(finding: Finding) -> Kind:
    where = where_of(finding)
    route = where.route, where.via_router
    return finding.code, where.row, where.check, where.fault, where.setup, route


def novelty(finding: Finding, now: Evidence, earlier: Finding, before: Evidence) -> str | None:
    """What `finding` has that `earlier`, of the same kind, had not. None if it is known."""
    if _SEVERITIES.index(finding.severity) > _SEVERITIES.index(earlier.severity):
        return f"It was only a {earlier.severity} before."
    ours, theirs = where_of(finding), where_of(earlier)
    now, before = now.on_route(ours), before.on_route(ours)
    if now.watch != before.watch:
        return f"That run was {'' if before.watch else 'not '}a watch of live traffic."
    if (now.task, now.metric, now.filter) != (before.task, before.metric, before.filter):
        return f"It was found on {before.task}, scored by {before.metric} and {before.filter}."
    if lacking := _unstated(finding, now, earlier, before):
        return f"It does not state the {listed(lacking)} to compare with."
    for trait in ("cause", "side", "pattern"):
        if (new := getattr(ours, trait)) != (old := getattr(theirs, trait)):
            return f"Its {trait} was {old or 'none'} before, and is {new or 'none'} now."
    for reach in (_places, _parts, _heads):
        known = set(reach(theirs))
        if beyond := [place for place in reach(ours) if place not in known]:
            return f"It now also reaches {listed(beyond, 4)}."
    codes = {*ours.effects, *ours.found} - {*theirs.effects, *theirs.found}
    if codes:
        return f"It now comes with {listed(sorted(codes))}."
    return (
        _more_positions(ours, theirs)
        or _more_prompts(finding.code, ours, now, theirs, before)
        or _more_replicas(finding.code, now, before)
        or _more_often(finding.code, now, before)
        or _more_often_in_traffic(ours, now, theirs, before)
        or _worse(ours, theirs)
    )


def _unstated(finding: Finding, now: Evidence, earlier: Finding, before: Evidence) -> list[str]:
    """A comparison that lacks one side finds no growth, so a lost key would excuse anything."""
    ours, theirs = where_of(finding), where_of(earlier)
    keys = [k for k in ("map", "prompt_tokens") if getattr(ours, k) and not getattr(theirs, k)]
    if any(bool(shard.by_head) != bool(shard.by_position) for shard in theirs.map):
        keys.append("by_position")
    return keys + ["by_request"] * bool(now.by_request and not before.by_request)


def _places(where: Where) -> list[str]:
    places = [(place.engine, place.group) for place in where.places]
    if where.engine and not places:
        places = [(where.engine, where.group)]
    named = [engine if group is None else f"group {group} on {engine}" for engine, group in places]
    return [*named, *where.roles]


def _parts(where: Where) -> list[str]:
    if where.affected:
        return [
            f"{parts.part} of {layer} on rank {parts.rank}"
            for parts in where.affected
            for layer in parts.layers
        ]
    if where.places:
        # The layer is then only that of the first violation, which timing chooses.
        return []
    return where.layers or [f"{where.part or 'state'} of {where.layer}"] * bool(where.layer)


def _heads(where: Where) -> list[str]:
    """Over all requests where there are several, and else from the one map."""
    return [
        f"head {head} of {wrong.part} in {wrong.layer} on rank {wrong.rank} ({wrong.comparison})"
        for wrong in where.wrong_heads
        for head in wrong.heads
    ] or [
        f"head {head} of {shard.part} in {shard.layer} on rank {shard.rank}"
        for shard in where.map
        for head, count in enumerate(shard.by_head, shard.heads[0])
        if count
    ]


def _more_positions(ours: Where, theirs: Where) -> str | None:
    """Tokens and taps can be compared only between prompts of one length."""
    if ours.prompt_tokens != theirs.prompt_tokens:
        return None
    known = {(s.layer, s.part, s.rank, s.positions): s.by_position for s in theirs.map}
    for shard in ours.map:
        old = known.get((shard.layer, shard.part, shard.rank, shard.positions), [])
        if len(old) == len(shard.by_position) and any(
            new and not was for new, was in zip(shard.by_position, old, strict=True)
        ):
            return f"It now reaches positions in {shard.part} of {shard.layer} that were right."
    return None


def _more_prompts(
    code: str, ours: Where, now: Evidence, theirs: Where, before: Evidence
) -> str | None:
    """A prompt that the earlier run never sent cannot show that the fault has grown."""
    tried = {(row.prompt_tokens, row.label) for row in before.by_request}
    struck = {(row.prompt_tokens, row.label) for row in before.by_request if row.finding}
    lengths = {length for length, _ in tried} & set(ours.lengths) - set(theirs.lengths)
    lengths |= {
        row.prompt_tokens
        for row in now.by_request
        if row.finding == code and (row.prompt_tokens, row.label) in tried - struck
    }
    if lengths:
        return f"It now strikes prompts that it spared, of {listed(sorted(lengths))} tokens."
    return None


def _more_replicas(code: str, now: Evidence, before: Evidence) -> str | None:
    spared = {row.replicas for row in before.by_request if row.replicas}
    spared -= {row.replicas for row in before.by_request if row.finding}
    for row in now.by_request:
        if row.finding == code and row.replicas in spared:
            return f"It now strikes replicas that it spared: {' to '.join(map(str, row.replicas))}."
    return None


def _more_often(code: str, now: Evidence, before: Evidence) -> str | None:
    runs = (now.by_request, before.by_request)
    shared = set.intersection(*({row.prompt_tokens for row in rows} for rows in runs))
    new, old = (
        Counter(row.finding == code for row in rows if row.prompt_tokens in shared) for rows in runs
    )
    return _larger_share(new, old)


def _more_often_in_traffic(
    ours: Where, now: Evidence, theirs: Where, before: Evidence
) -> str | None:
    if not now.watch:
        return None
    tallies = []
    for where, evidence in ((ours, now), (theirs, before)):
        judged = sum(evidence.by_route.get(" to ".join(where.route), {}).values())
        if not where.count or not 0 < where.count <= judged < 1 << 40:
            return "The reports do not say how often it struck on this route."
        tallies.append(Counter({True: where.count, False: judged - where.count}))
    return _larger_share(*tallies)


def _larger_share(new: Counter[bool], old: Counter[bool]) -> str | None:
    if new[True] * old.total() <= old[True] * new.total():
        return None
    from scipy.stats import fisher_exact

    table = [[new[True], new[False]], [old[True], old[False]]]
    if fisher_exact(table, alternative="greater").pvalue >= _SIGNIFICANCE:
        return None
    return (
        f"It now strikes {new[True]:,} of {new.total():,} requests, "
        f"where it struck {old[True]:,} of {old.total():,}."
    )


def _worse(ours: Where, theirs: Where) -> str | None:
    """Lower by more than the two intervals allow together."""
    if ours.measure is None:
        return None
    if theirs.measure is None:
        return "The earlier report does not say how large it was."
    (new, _, high), (old, low, _) = ours.measure, theirs.measure
    if old - new <= math.hypot(high - new, old - low):
        return None
    return f"It is worse than before: {new:.3g}, where it was {old:.3g}."
