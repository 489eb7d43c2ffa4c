"""Decides whether a fault has become larger within the places that it was known in.

The same fault gives other figures on other prompts, so each figure must grow by a factor.
"""

import math
from typing import NamedTuple

from hybridkv_checks.report.against.records import (
    COMPARISON_OF,
    requests_on_route,
    status_of,
    where_of,
)
from hybridkv_checks.report.evidence import ComparedEvidence
from hybridkv_checks.report.records import Finding
from hybridkv_checks.report.where import ComparedWhere

_ERROR_ON_THE_SAME_PROMPTS = 3
_ERROR_ON_OTHER_PROMPTS = 10
# The largest of a few errors follows the one value that was hit, which may have been close to 0.
_ERROR_OF_FEW_VALUES, _FEW_VALUES = 100, 8
_LOGPROB_NOISE = 1e-3
_EXACT_EXTENT = 1.5
# Under a tolerance, noise decides how many values get past the limit.
_TOLERATED_EXTENT = 10
# One mistake in a table is seen at every step for as long as its request runs.
_SIGHTINGS = 4
_SIGNIFICANCE = 0.01


class _Error(NamedTuple):
    largest: float
    values: int


class _Extent(NamedTuple):
    """A fault of fixed size keeps the first figure as prompts change, and any other the second."""

    per_request: float
    share: float
    """This is per value that was compared, or per token."""


def growth(
    finding: Finding, now: ComparedEvidence, earlier: Finding, before: ComparedEvidence
) -> str | None:
    """Compares each figure that both reports state."""
    ours, theirs = where_of(finding), where_of(earlier)
    same_prompts = "seed" in now and now["seed"] == before.get("seed")
    same_prompts = same_prompts and "lengths" in ours and ours["lengths"] == theirs.get("lengths")

    known_errors = _errors(finding.code, theirs, before)
    for place, error in _errors(finding.code, ours, now).items():
        old = known_errors.get(place)
        if old and error.largest > _error_factor(old, same_prompts) * old.largest:
            size = f"{error.largest:.3g}" if math.isfinite(error.largest) else "not finite"
            return f"Its largest error in {place} is now {size}, where it was {old.largest:.3g}."

    factor = _EXACT_EXTENT if ours.get("rule") == "exact" else _TOLERATED_EXTENT
    known_extents = _extents(finding.code, theirs, before)
    for place, extent in _extents(finding.code, ours, now).items():
        if was := known_extents.get(place):
            times = min(extent.per_request / was.per_request, extent.share / was.share)
            if times > factor:
                return f"It now spoils {times:.3g} times as much of {place}."
    return _more_sightings(finding.code, ours, now, theirs, before)


def _error_factor(old: _Error, same_prompts: bool) -> int:
    if same_prompts:
        return _ERROR_ON_THE_SAME_PROMPTS
    return _ERROR_OF_FEW_VALUES if old.values < _FEW_VALUES else _ERROR_ON_OTHER_PROMPTS


def _errors(code: str, where: ComparedWhere, evidence: ComparedEvidence) -> dict[str, _Error]:
    def error(largest: float | None, values: int) -> _Error:
        return _Error(math.inf if largest is None else largest, values)

    errors = {
        f"{size['part']} of {size['layer']} on rank {size['rank']}": error(
            size["largest_error"], size["values"]
        )
        for size in where.get("sizes", [])
    }
    if "largest_error" in where:
        first = f"{where.get('part')} of {where.get('layer')}"
        errors[first] = error(where["largest_error"], where.get("values", 1))
    rows = requests_on_route(evidence, where)
    # A fingerprint says nothing of how far a value is off, but the answer's logprobs do.
    judged = [row for row in rows if row.get("outputs") in ("pass", "fail")]
    struck = [row.get("logprob_error") or 0 for row in judged if row["finding"] == code]
    if logprobs := [max(found, _LOGPROB_NOISE) for found in struck]:
        errors["the logprobs"] = error(max(logprobs), len(logprobs))
    return errors


def _extents(code: str, where: ComparedWhere, evidence: ComparedEvidence) -> dict[str, _Extent]:
    extents = {
        f"{size['part']} of {size['layer']} on rank {size['rank']}": _Extent(
            size["values"] / size["requests"], size["values"] / size["values_compared"]
        )
        for size in where.get("sizes", [])
        if size["values"] and size["requests"] and size["values_compared"]
    }
    if values := where.get("values"):
        # The shard's shape is in the name, so that only equally large shards are compared.
        for shard in where.get("map", []):
            if all(shard.get(key) == where.get(key) for key in ("layer", "part", "rank")):
                start, stop = shard["positions"]
                place = f"{shard['part']} of {shard['layer']}, at positions {start} to {stop - 1}"
                extents[place] = _Extent(values, values)
    comparison = COMPARISON_OF.get(code, "")
    counts = evidence.get("comparisons", {}).get(comparison, {})
    wrong, failed = counts.get("differing_bytes", 0), counts.get("fail", 0)
    rows = [row for row in evidence.get("by_request", []) if status_of(row, comparison) == "fail"]
    tokens = sum(row.get("prefilled", 0) for row in rows)
    if all(0 < count < 1 << 62 for count in (wrong, failed, tokens)):
        extents["the state"] = _Extent(wrong / failed, wrong / failed * len(rows) / tokens)
    return extents


def _more_sightings(
    code: str,
    ours: ComparedWhere,
    now: ComparedEvidence,
    theirs: ComparedWhere,
    before: ComparedEvidence,
) -> str | None:
    """Compares how often two scans saw the fault in a step."""

    def seen(where: ComparedWhere, evidence: ComparedEvidence) -> int:
        # A leak is seen once, at the end, however many blocks it holds.
        leaked = evidence.get("leaked_blocks", 0) if code == "block-leak" else 0
        return max(where.get("sightings", 0), leaked)

    new, old = seen(ours, now), seen(theirs, before)
    steps, old_steps = now.get("steps", 0), before.get("steps", 0)
    if not all(0 < count < 1 << 40 for count in (new, old, steps, old_steps)):
        return None
    from scipy.stats import binomtest

    allowed = _SIGHTINGS * steps / (_SIGHTINGS * steps + old_steps)
    if binomtest(new, new + old, allowed, alternative="greater").pvalue >= _SIGNIFICANCE:
        return None
    return (
        f"It is now seen {new:,} times in {steps:,} steps, "
        f"where it was seen {old:,} times in {old_steps:,}."
    )
