"""Turns the sampled requests that share a fault and a route into one finding."""

from dataclasses import dataclass, field

from hybridkv.state.address import Part
from hybridkv_checks.compare.differences import affected, part_where, parts_by_rank, spans_where
from hybridkv_checks.live.judge import SampleOutcome
from hybridkv_checks.report.catalogue import CATALOGUE
from hybridkv_checks.report.records import Finding
from hybridkv_checks.report.where import Where
from hybridkv_checks.wording import counted, listed, spanned

_MOST_LENGTHS = 20


@dataclass
class SampledFindingGroup:
    first: SampleOutcome
    route: str
    first_time: str
    count: int = 0
    parts: dict[Part, None] = field(default_factory=dict)
    lengths: set[int] = field(default_factory=set)

    def add(self, outcome: SampleOutcome) -> None:
        self.count += 1
        self.parts |= dict.fromkeys(outcome.parts)
        if outcome.evidence and len(self.lengths) < _MOST_LENGTHS:
            self.lengths.add(outcome.evidence.prompt_tokens)

    def finding(self, judged: int) -> Finding:
        """`judged` counts the requests of this route."""
        first, evidence = self.first, self.first.evidence
        assert evidence is not None and first.code is not None
        wording = CATALOGUE[first.code].variants["watch"]
        what = wording.message.format(parts=parts_by_rank(self.parts))
        message = (
            f"{what}, on the route {self.route}: "
            f"{self.count:,} of {counted(judged, 'sampled request')}."
        )
        where: Where = {
            "count": self.count,
            "time": self.first_time,
            "prompt_tokens": evidence.prompt_tokens,
            "lengths": sorted(self.lengths),
        }
        if prefill := first.match.prefill:
            (p, p_replica), (d, d_replica) = prefill.place, first.match.decode.place
            where |= {"route": [p, d], "prefill_replica": p_replica, "decode_replica": d_replica}
        else:
            where["engine"] = first.match.decode.place[0]
        began = f"D had {evidence.local_hit:,} and began at token {evidence.first_query}."
        details = [
            f"The first, judged at {self.first_time}, had "
            f"{counted(evidence.prompt_tokens, 'token')}. {evidence.load_failure or began}"
        ]
        if first.parts:
            where |= part_where(first.parts[0]) | {"affected": affected(self.parts)}
        if first.null:
            where |= first.null.where()
            details.append(f"In {first.null.side}, {first.null.text()}.")
        elif first.code == "transfer-mismatch":
            pairing = first.unequal[0]
            part, heads = pairing.shard.part, sorted(pairing.unequal)
            where |= spans_where({"head": (heads[0], heads[-1] + 1), part.axis: pairing.span})
            details.append(
                f"First in {part.layer}, {part.name}, rank {part.rank}: "
                f"{'heads' if len(heads) > 1 else 'head'} {listed(heads)}, somewhere in "
                f"{spanned(part.axis, pairing.span)}."
            )
        if first.match.prefill and first.match.prefill.sample.declined:
            details.append("P computed the prompt, but replied that there was nothing to load.")
        if first.match.basis == "prompt":
            details.append("Its legs shared no id, and were matched by their prompt alone.")
        return Finding.of(
            first.code, message, wording.hint, level="error", where=where, details=details
        )
