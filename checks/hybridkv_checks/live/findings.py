"""Words the sampled requests that share a fault and a route, of which only digests are known."""

from dataclasses import dataclass, field
from datetime import UTC, datetime

from hybridkv_checks.compare.differences import affected, part_where, parts_by_rank, spans_where
from hybridkv_checks.compare.findings import FindingGroup, breach_lines, breach_where
from hybridkv_checks.live.matching import Leg, MatchedLegs
from hybridkv_checks.report.catalogue import CATALOGUE
from hybridkv_checks.report.records import Finding
from hybridkv_checks.report.where import Where
from hybridkv_checks.wording import counted, listed, spanned

_MOST_LENGTHS = 20


@dataclass
class RouteFault:
    group: FindingGroup
    route: str
    legs: MatchedLegs | Leg
    """These are the first request's. One leg alone is P's, where no D came for it."""
    time: str = field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds"))

    def finding(self, judged: int) -> Finding:
        """`judged` counts the requests of this route."""
        group, fault = self.group, self.group.first
        evidence = fault.evidence
        if wording := CATALOGUE[fault.code].variants.get("watch"):
            what, hint = wording.message.format(parts=parts_by_rank(group.parts)), wording.hint
        else:
            usual = group.finding(all_requests=None, failed_loads=0, compared_all=False)
            what, hint = usual.message.removesuffix("."), usual.hint
        message = (
            f"{what}, on the route {self.route}: "
            f"{group.requests:,} of {counted(judged, 'sampled request')}."
        )
        where: Where = {
            "count": group.requests,
            "time": self.time,
            "prompt_tokens": evidence.prompt_tokens,
            "lengths": sorted(group.lengths)[:_MOST_LENGTHS],
        }
        details = [
            f"The first, judged at {self.time}, had {counted(evidence.prompt_tokens, 'token')}."
        ]
        if evidence.load_failure:
            details[0] += f" {evidence.load_failure}"
        elif evidence.first_query is not None:
            details[0] += (
                f" D had {evidence.local_hit:,} and began at token {evidence.first_query}."
            )
        if fault.parts:
            where |= part_where(fault.parts[0]) | {"affected": affected(group.parts)}
        if fault.breach:
            where |= breach_where(fault.breach)
            details += breach_lines(fault.breach)
        elif fault.code == "live-entry-null":
            null = evidence.null_entries[0]
            where |= null.where()
            details.append(f"In {null.side}, {null.text()}.")
        elif fault.comparison:
            first = fault.comparison.diff.differences[0]
            part, heads = first.part, [h for h, n in enumerate(first.by_head, first.heads[0]) if n]
            where |= spans_where({"head": first.heads, part.axis: first.positions})
            details.append(
                f"First in {part.layer}, {part.name}, rank {part.rank}: "
                f"{'heads' if len(heads) > 1 else 'head'} {listed(heads)}, somewhere in "
                f"{spanned(part.axis, first.positions)}."
            )
        where, details = where | _engines(self.legs), details + _remarks(self.legs)
        return Finding.of(fault.code, message, hint, level="error", where=where, details=details)


def _engines(legs: MatchedLegs | Leg) -> Where:
    if isinstance(legs, Leg):
        return {"engine": legs.place[0]}
    if legs.prefill is None:
        return {"engine": legs.decode.place[0]}
    (p, p_replica), (d, d_replica) = legs.prefill.place, legs.decode.place
    return {"route": [p, d], "prefill_replica": p_replica, "decode_replica": d_replica}


def _remarks(legs: MatchedLegs | Leg) -> list[str]:
    if isinstance(legs, Leg):
        return []
    remarks = []
    if legs.prefill and legs.prefill.sample.declined:
        remarks.append("P computed the prompt, but replied that there was nothing to load.")
    if legs.basis == "prompt":
        remarks.append("Its legs shared no id, and were matched by their prompt alone.")
    return remarks
