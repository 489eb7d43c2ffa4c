"""Judges one request's evidence. It needs no engine."""

from collections.abc import Iterator
from dataclasses import dataclass

from hybridkv.state.address import Part
from hybridkv.state.diff import Diff
from hybridkv_checks.compare.evidence import ALONE, Breach, Comparison, RequestEvidence, RuleCheck
from hybridkv_checks.report.catalogue import Code
from hybridkv_checks.report.records import Status

COMPARISONS = (
    *("moved", "transfer", "recompute", "continuation"),
    *("restored", "kept", "computed", "outputs"),
)
_MISMATCHES: dict[str, Code] = {
    "transfer": "transfer-mismatch",
    "recompute": "recompute-mismatch",
    "continuation": "continuation-mismatch",
    "computed": "final-state-mismatch",
}


@dataclass(frozen=True)
class RequestFault:
    code: Code
    evidence: RequestEvidence
    parts: list[Part]
    comparison: Comparison | None = None
    breach: Breach | None = None


def comparisons(evidence: RequestEvidence) -> dict[str, Comparison]:
    """Returns those of the comparisons of values that were made."""
    made = {name: getattr(evidence, name) for name in _MISMATCHES}
    return {name: comparison for name, comparison in made.items() if comparison is not None}


def rule_checks(evidence: RequestEvidence) -> dict[str, RuleCheck]:
    """Returns those of the comparisons of fingerprints that were made."""
    made = {"restored": evidence.restored, "kept": evidence.kept}
    return {name: check for name, check in made.items() if check is not None}


def statuses(evidence: RequestEvidence) -> dict[str, Status]:
    moved: Status = evidence.counted or "not-applicable"
    if evidence.load_failure or evidence.bypassed:
        moved = "fail"
    elif evidence.moved:
        moved = "pass"
    not_made: Status = "not-applicable" if moved == "not-applicable" else "not-checked"
    made: dict[str, Status] = dict.fromkeys(evidence.not_due, "not-applicable")
    made |= {name: _status(comparison) for name, comparison in comparisons(evidence).items()}
    for name, check in rule_checks(evidence).items():
        made[name] = "fail" if check.breaches else "not-checked" if check.blind else "pass"
    if evidence.outputs:
        made["outputs"] = evidence.outputs.status
    if evidence.moved and "transfer" in evidence.not_due:
        # The values would not have fitted the memory budget, so fingerprints stood in for them.
        made["transfer"] = made.get("restored", "not-checked")
    return {"moved": moved, **{name: made.get(name, not_made) for name in COMPARISONS[1:]}}


def first_fault(evidence: RequestEvidence) -> RequestFault | None:
    """Returns the earliest thing that went wrong.

    Whatever else differs after it is its consequence.
    """
    return next(_faults(evidence), None)


def transfer_fault(evidence: RequestEvidence) -> RequestFault | None:
    """Returns the difference between P's bytes and D's, even if something else came first."""
    compared = (fault for fault in _faults(evidence) if fault.comparison)
    return next((fault for fault in compared if fault.comparison is evidence.transfer), None)


def _faults(evidence: RequestEvidence) -> Iterator[RequestFault]:
    """Yields all that is wrong, in the order in which it can go wrong."""
    made, arrival = comparisons(evidence), evidence.arrival
    breaches = [breach for check in rule_checks(evidence).values() for breach in check.breaches]
    broken = [_broken(evidence, breach) for breach in sorted(breaches, key=lambda b: b.step)]
    engines_disagree = bool(evidence.disagreement or evidence.other_weights)

    def mismatch(name: str, code: Code | None = None) -> Iterator[RequestFault]:
        if name in made and (parts := [one.part for one in made[name].diff.differences]):
            yield RequestFault(code or _MISMATCHES[name], evidence, parts, made[name])

    def broken_on(role: str, *sources: str) -> Iterator[RequestFault]:
        for fault in broken:
            assert fault.breach is not None
            if fault.breach.role == role and (not sources or fault.breach.source in sources):
                yield fault

    if nulls := evidence.null_entries:
        yield RequestFault("live-entry-null", evidence, [null.part for null in nulls])
    yield from broken_on("prefill")
    yield from broken_on(ALONE)
    if evidence.transfer and evidence.transfer.diff.rescaled:
        yield RequestFault("kv-scales-differ", evidence, evidence.transfer.diff.rescaled)
    is_late = arrival and not arrival.diff.differences
    yield from mismatch("transfer", "overwritten-after-arrival" if is_late else None)
    miscounted: Code | None = "state-step-count" if evidence.holds_final_state else None
    yield from mismatch("recompute", miscounted)
    if miscounted:
        yield from mismatch("continuation", miscounted)
        if evidence.recompute is None:
            yield RequestFault(miscounted, evidence, [])
    yield from broken_on("decode", "load", "hit", "offloader")
    yield from mismatch("continuation", "engines-disagree" if engines_disagree else None)
    yield from broken_on("decode")
    if engines_disagree:
        yield RequestFault("engines-disagree", evidence, [])
    yield from mismatch("computed")
    # Other changes after arrival may be a connector putting bytes in order, but poison is not.
    late = arrival.diff.differences if arrival else []
    if late := [d for d in late if d.pattern and d.pattern.kind == "unwritten"]:
        unwritten = Comparison(rule="exact", diff=Diff(differences=late))
        yield RequestFault("reported-before-arrival", evidence, [d.part for d in late], unwritten)
    if evidence.load_failure:
        yield RequestFault("load-failed", evidence, [])
    if evidence.bypassed:
        yield RequestFault("transfer-bypassed", evidence, [])
    # NaN is equal to itself byte for byte, on P, on D and in every reference.
    if parts := [part for comparison in made.values() for part in comparison.diff.non_finite]:
        yield RequestFault("state-not-finite", evidence, parts)
    if evidence.outputs and evidence.outputs.status == "fail":
        yield RequestFault("output-mismatch", evidence, [])


def _broken(evidence: RequestEvidence, breach: Breach) -> RequestFault:
    code: Code = "restored-mismatch" if breach.source else "state-changed"
    return RequestFault(code, evidence, [place.part for place in breach.places], breach=breach)


def blind_spots(evidence: RequestEvidence) -> list[str]:
    """Says why a comparison that found nothing is still no pass."""
    reasons = []
    is_vouched_for = evidence.recompute or (evidence.restored and not evidence.restored.blind)
    if evidence.holds_final_state is False and not is_vouched_for:
        reasons.append("transfer: D resumed before P's last token, from another recurrent state")
    for name, comparison in comparisons(evidence).items():
        reasons += [f"{name}: {reason}" for reason in comparison.diff.uncovered]
        reasons += [
            f"{name}: healthy runs of {layer} differ too much to judge it"
            for layer in comparison.too_noisy
        ]
    for name, check in rule_checks(evidence).items():
        reasons += [f"{name}: {reason}" for reason in check.blind]
    return reasons


def _status(comparison: Comparison) -> Status:
    diff = comparison.diff
    if diff.differences or diff.non_finite or diff.rescaled:
        return "fail"
    is_whole = diff.bytes_compared and not diff.uncovered and not comparison.too_noisy
    return "pass" if is_whole else "not-checked"
