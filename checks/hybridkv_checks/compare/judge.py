"""Judges one request's evidence. Pure: it needs no engine."""

from dataclasses import dataclass

from hybridkv.state.address import Part
from hybridkv.state.diff import Diff
from hybridkv_checks.compare.evidence import Comparison, RequestEvidence
from hybridkv_checks.report.records import Status

COMPARISONS = ("moved", "transfer", "recompute", "continuation")


@dataclass(frozen=True)
class Fault:
    code: str
    evidence: RequestEvidence
    parts: list[Part]
    comparison: Comparison | None = None


def comparisons(evidence: RequestEvidence) -> dict[str, Comparison]:
    """Those of the three that compare bytes which were made."""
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


def first_fault(evidence: RequestEvidence) -> Fault | None:
    """The earliest thing that went wrong. Whatever else differs after it is its consequence."""
    made, arrival = comparisons(evidence), evidence.arrival
    if evidence.null_entries:
        return Fault("live-entry-null", evidence, [null.part for null in evidence.null_entries])
    if evidence.transfer and evidence.transfer.diff.rescaled:
        return Fault("kv-scales-differ", evidence, evidence.transfer.diff.rescaled)
    for name, comparison in made.items():
        if parts := [difference.part for difference in comparison.diff.differences]:
            code = f"{name}-mismatch"
            if name == "transfer" and arrival and not arrival.diff.differences:
                code = "overwritten-after-arrival"
            elif name != "transfer" and evidence.holds_final_state:
                code = "state-step-count"
            elif name == "continuation" and evidence.disagreement:
                code = "engines-disagree"
            return Fault(code, evidence, parts, comparison)
    if evidence.holds_final_state and evidence.recompute is None:
        return Fault("state-step-count", evidence, [])
    if evidence.disagreement:
        return Fault("engines-disagree", evidence, [])
    # Other changes after arrival may be a connector putting bytes in order, but poison is not.
    late = arrival.diff.differences if arrival else []
    if late := [d for d in late if d.pattern and d.pattern.kind == "unwritten"]:
        unwritten = Comparison(rule="exact", diff=Diff(differences=late))
        return Fault("reported-before-arrival", evidence, [d.part for d in late], unwritten)
    if evidence.load_failure:
        return Fault("load-failed", evidence, [])
    if evidence.bypassed:
        return Fault("transfer-bypassed", evidence, [])
    # NaN is equal to itself byte for byte, on P, on D and in every reference.
    if parts := [part for comparison in made.values() for part in comparison.diff.non_finite]:
        return Fault("state-not-finite", evidence, parts)
    return None


def blind_spots(evidence: RequestEvidence) -> list[str]:
    """Why a comparison that found nothing is still no pass."""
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
