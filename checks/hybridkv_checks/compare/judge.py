"""Judges one request's evidence. It needs no engine."""

from dataclasses import dataclass

from hybridkv.state.address import Part
from hybridkv.state.diff import Diff
from hybridkv_checks.compare.evidence import Comparison, RequestEvidence
from hybridkv_checks.report.catalogue import Code
from hybridkv_checks.report.records import Status

COMPARISONS = ("moved", "transfer", "recompute", "continuation")
_MISMATCHES: dict[str, Code] = {
    "transfer": "transfer-mismatch",
    "recompute": "recompute-mismatch",
    "continuation": "continuation-mismatch",
}


@dataclass(frozen=True)
class RequestFault:
    code: Code
    evidence: RequestEvidence
    parts: list[Part]
    comparison: Comparison | None = None


def comparisons(evidence: RequestEvidence) -> dict[str, Comparison]:
    """Returns those of the three comparisons of bytes that were made."""
    made = {name: getattr(evidence, name) for name in COMPARISONS[1:]}
    return {name: comparison for name, comparison in made.items() if comparison is not None}


def statuses(evidence: RequestEvidence) -> dict[str, Status]:
    moved: Status = "not-applicable"
    if evidence.load_failure or evidence.bypassed:
        moved = "fail"
    elif evidence.moved:
        moved = "pass"
    not_made: Status = "not-applicable" if moved == "not-applicable" else "not-checked"
    made = {name: _status(comparison) for name, comparison in comparisons(evidence).items()}
    return {"moved": moved, **{name: made.get(name, not_made) for name in COMPARISONS[1:]}}


def first_fault(evidence: RequestEvidence) -> RequestFault | None:
    """Returns the earliest thing that went wrong.

    Whatever else differs after it is its consequence.
    """
    made, arrival = comparisons(evidence), evidence.arrival
    if evidence.null_entries:
        return RequestFault(
            "live-entry-null", evidence, [null.part for null in evidence.null_entries]
        )
    if evidence.transfer and evidence.transfer.diff.rescaled:
        return RequestFault("kv-scales-differ", evidence, evidence.transfer.diff.rescaled)
    for name, comparison in made.items():
        if parts := [difference.part for difference in comparison.diff.differences]:
            code = _MISMATCHES[name]
            if name == "transfer" and arrival and not arrival.diff.differences:
                code = "overwritten-after-arrival"
            elif name != "transfer" and evidence.holds_final_state:
                code = "state-step-count"
            elif name == "continuation" and evidence.disagreement:
                code = "engines-disagree"
            return RequestFault(code, evidence, parts, comparison)
    if evidence.holds_final_state and evidence.recompute is None:
        return RequestFault("state-step-count", evidence, [])
    if evidence.disagreement:
        return RequestFault("engines-disagree", evidence, [])
    # Other changes after arrival may be a connector putting bytes in order, but poison is not.
    late = arrival.diff.differences if arrival else []
    if late := [d for d in late if d.pattern and d.pattern.kind == "unwritten"]:
        unwritten = Comparison(rule="exact", diff=Diff(differences=late))
        return RequestFault("reported-before-arrival", evidence, [d.part for d in late], unwritten)
    if evidence.load_failure:
        return RequestFault("load-failed", evidence, [])
    if evidence.bypassed:
        return RequestFault("transfer-bypassed", evidence, [])
    # NaN is equal to itself byte for byte, on P, on D and in every reference.
    if parts := [part for comparison in made.values() for part in comparison.diff.non_finite]:
        return RequestFault("state-not-finite", evidence, parts)
    return None


def blind_spots(evidence: RequestEvidence) -> list[str]:
    """Says why a comparison that found nothing is still no pass."""
    reasons = []
    if evidence.holds_final_state is False and evidence.recompute is None:
        reasons.append("transfer: D resumed before P's last token, from another recurrent state")
    for name, comparison in comparisons(evidence).items():
        reasons += [f"{name}: {reason}" for reason in comparison.diff.uncovered]
        reasons += [
            f"{name}: healthy runs of {layer} differ too much to judge it"
            for layer in comparison.too_noisy
        ]
    return reasons


def _status(comparison: Comparison) -> Status:
    diff = comparison.diff
    if diff.differences or diff.non_finite or diff.rescaled:
        return "fail"
    is_whole = diff.bytes_compared and not diff.uncovered and not comparison.too_noisy
    return "pass" if is_whole else "not-checked"
