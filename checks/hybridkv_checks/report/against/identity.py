"""Decides whether a finding is one that an earlier report has, and no wider or larger."""

import math
from collections import Counter

from hybridkv_checks.report.against.growth import growth
from hybridkv_checks.report.against.records import requests_on_route, where_of
from hybridkv_checks.report.evidence import ComparedEvidence, RequestRow
from hybridkv_checks.report.records import Finding
from hybridkv_checks.report.where import ComparedWhere, ShardCounts
from hybridkv_checks.wording import listed

Kind = tuple[object, ...]

_SEVERITIES = ("note", "warning", "error")
_SIGNIFICANCE = 0.01


def kind_of(finding: Finding) -> Kind:
    where = where_of(finding)
    route = tuple(where.get("route", [])), where.get("via_router", False)
    check = where.get("row"), where.get("check"), where.get("fault"), where.get("setup")
    return finding.code, check, route


def novelty(
    finding: Finding, now: ComparedEvidence, earlier: Finding, before: ComparedEvidence
) -> str | None:
    """Says what `finding` has that `earlier`, of the same kind, had not. None means it is known."""
    if _SEVERITIES.index(finding.severity) > _SEVERITIES.index(earlier.severity):
        return f"It was only a {earlier.severity} before."
    ours, theirs = where_of(finding), where_of(earlier)
    rows, old_rows = requests_on_route(now, ours), requests_on_route(before, ours)
    if now.get("watch", False) != before.get("watch", False):
        return f"That run was {'' if before.get('watch') else 'not '}a watch of live traffic."
    if _scoring(now) != _scoring(before):
        return "It was found on {}, scored by {} and {}.".format(*_scoring(before))
    lacking = _unstated(ours, theirs)
    if rows and not old_rows:
        lacking.append("by_request")
    if lacking:
        return f"It does not state the {listed(lacking)} to compare with."
    for trait in ("cause", "side", "pattern", "tier"):
        if (new := ours.get(trait)) != (old := theirs.get(trait)):
            return f"Its {trait} was {old or 'none'} before, and is {new or 'none'} now."
    for reach in (_places, _parts, _heads):
        known = set(reach(theirs))
        if beyond := [place for place in reach(ours) if place not in known]:
            return f"It now also reaches {listed(beyond, 4)}."
    if codes := _other_codes(ours) - _other_codes(theirs):
        return f"It now comes with {listed(sorted(codes))}."
    return (
        _more_positions(ours, theirs)
        or _more_prompts(finding.code, ours, rows, theirs, old_rows)
        or _more_replicas(finding.code, rows, old_rows)
        or _more_often(finding.code, rows, old_rows)
        or _more_often_in_traffic(ours, now, theirs, before)
        or _more_misses(ours, theirs)
        or _worse(ours, theirs)
        or growth(finding, now, earlier, before)
    )


def _scoring(evidence: ComparedEvidence) -> tuple[str | None, ...]:
    return evidence.get("task"), evidence.get("metric"), evidence.get("filter")


def _other_codes(where: ComparedWhere) -> set[str]:
    return {*where.get("effects", []), *where.get("found", []), *where.get("known_bugs", [])}


def _unstated(ours: ComparedWhere, theirs: ComparedWhere) -> list[str]:
    """A comparison that lacks one side finds no growth, so a lost key would excuse anything."""
    keys = [key for key in ("map", "prompt_tokens") if ours.get(key) and not theirs.get(key)]
    keys += [key for key in ("largest_error", "values", "sightings") if key in ours.keys() - theirs]
    shards = theirs.get("map", [])
    if any(bool(shard.get("by_head")) != bool(shard.get("by_position")) for shard in shards):
        keys.append("by_position")
    return keys


def _places(where: ComparedWhere) -> list[str]:
    places = [(place["engine"], place.get("group")) for place in where.get("places", [])]
    if where.get("engine") and not places:
        places = [(where["engine"], where.get("group"))]
    named = [engine if group is None else f"group {group} on {engine}" for engine, group in places]
    return [*named, *where.get("roles", [])]


def _parts(where: ComparedWhere) -> list[str]:
    if where.get("affected"):
        return [
            f"{parts['part']} of {layer} on rank {parts['rank']}"
            for parts in where["affected"]
            for layer in parts["layers"]
        ]
    if where.get("places"):
        # The layer is then only that of the first violation, which timing chooses.
        return []
    if where.get("layers"):
        return where["layers"]
    if where.get("layer"):
        return [f"{where.get('part') or 'state'} of {where['layer']}"]
    return []


def _heads(where: ComparedWhere) -> list[str]:
    """Names the wrong heads of all requests where there are several, and else of the one map."""
    return [
        f"head {head} of {wrong['part']} in {wrong['layer']} on rank {wrong['rank']} "
        f"({wrong['comparison']})"
        for wrong in where.get("wrong_heads", [])
        for head in wrong["heads"]
    ] or [
        f"head {head} of {shard['part']} in {shard['layer']} on rank {shard['rank']}"
        for shard in where.get("map", [])
        for head, count in enumerate(shard.get("by_head", []), shard["heads"][0])
        if count
    ]


def _more_positions(ours: ComparedWhere, theirs: ComparedWhere) -> str | None:
    """Tokens and taps can be compared only between prompts of one length."""

    def key(shard: ShardCounts) -> tuple[object, ...]:
        return shard["layer"], shard["part"], shard["rank"], *shard["positions"]

    if ours.get("prompt_tokens") != theirs.get("prompt_tokens"):
        return None
    known = {key(shard): shard.get("by_position", []) for shard in theirs.get("map", [])}
    for shard in ours.get("map", []):
        counts, old = shard.get("by_position", []), known.get(key(shard), [])
        if len(old) == len(counts) and any(
            new and not was for new, was in zip(counts, old, strict=True)
        ):
            place = f"{shard['part']} of {shard['layer']}"
            return f"It now reaches positions in {place} that were right."
    return None


def _more_prompts(
    code: str,
    ours: ComparedWhere,
    rows: list[RequestRow],
    theirs: ComparedWhere,
    old_rows: list[RequestRow],
) -> str | None:
    """A prompt that the earlier run never sent cannot show that the fault has grown."""
    tried = {(row["prompt_tokens"], row["label"]) for row in old_rows}
    struck = {(row["prompt_tokens"], row["label"]) for row in old_rows if row["finding"]}
    added = set(ours.get("lengths", [])) - set(theirs.get("lengths", []))
    lengths = {length for length, _ in tried} & added
    lengths |= {
        row["prompt_tokens"]
        for row in rows
        if row["finding"] == code and (row["prompt_tokens"], row["label"]) in tried - struck
    }
    if lengths:
        return f"It now strikes prompts that it spared, of {listed(sorted(lengths))} tokens."
    return None


def _more_replicas(code: str, rows: list[RequestRow], old_rows: list[RequestRow]) -> str | None:
    def replicas(row: RequestRow) -> str:
        return " to ".join(map(str, row.get("replicas", [])))

    spared = {replicas(row) for row in old_rows if replicas(row)}
    spared -= {replicas(row) for row in old_rows if row["finding"]}
    for row in rows:
        if row["finding"] == code and replicas(row) in spared:
            return f"It now strikes replicas that it spared: {replicas(row)}."
    return None


def _more_often(code: str, rows: list[RequestRow], old_rows: list[RequestRow]) -> str | None:
    shared = {row["prompt_tokens"] for row in rows} & {row["prompt_tokens"] for row in old_rows}
    new, old = (
        Counter(row["finding"] == code for row in run if row["prompt_tokens"] in shared)
        for run in (rows, old_rows)
    )
    return _larger_share(new, old)


def _more_often_in_traffic(
    ours: ComparedWhere, now: ComparedEvidence, theirs: ComparedWhere, before: ComparedEvidence
) -> str | None:
    if not now.get("watch"):
        return None
    tallies = []
    for where, evidence in ((ours, now), (theirs, before)):
        route, count = " to ".join(where.get("route", [])), where.get("count", 0)
        judged = sum(evidence.get("by_route", {}).get(route, {}).values())
        if not 0 < count <= judged < 1 << 40:
            return "The reports do not say how often it struck on this route."
        tallies.append(Counter({True: count, False: judged - count}))
    return _larger_share(*tallies)


def _more_misses(ours: ComparedWhere, theirs: ComparedWhere) -> str | None:
    if "tier" in ours and (new := ours.get("count", 0)) > (old := theirs.get("count", 0)):
        return f"It now misses {new:,} hits, where it missed {old:,}."
    return None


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


def _worse(ours: ComparedWhere, theirs: ComparedWhere) -> str | None:
    """A measure is worse if it is lower by more than the two intervals allow together."""
    if "measure" not in ours:
        return None
    if "measure" not in theirs:
        return "The earlier report does not say how large it was."
    (new, _, high), (old, low, _) = ours["measure"], theirs["measure"]
    if old - new <= math.hypot(high - new, old - low):
        return None
    return f"It is worse than before: {new:.3g}, where it was {old:.3g}."
