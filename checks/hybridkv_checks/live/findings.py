"""Turns the sampled requests that share a fault and a route into one finding."""

from dataclasses import dataclass, field
from typing import Any

from hybridkv.state.address import Part
from hybridkv_checks.compare.differences import affected, part_where, parts_by_rank
from hybridkv_checks.live.judge import SampleOutcome
from hybridkv_checks.report.records import Finding
from hybridkv_checks.wording import counted, listed, spanned

_MOST_LENGTHS = 20
_LOOK_CLOSER = (
    "Digests cannot say which values differ. Run verify-transfer on this route without --watch, "
    "with these --lengths, --concurrency and --until-fail."
)
_WORDS = {
    "transfer-mismatch": ("D's state differs from P's in {parts}", _LOOK_CLOSER),
    "live-entry-null": (
        "A block table has the null block for live state in {parts}",
        "A block was freed too early, or never sent. Try these --lengths without --watch.",
    ),
    "kv-scales-differ": (
        "P and D have other scales for {parts}",
        "Give both engines the same weights and quantization flags.",
    ),
    "state-step-count": (
        "D resumed from P's last recurrent state, but at another token",
        "P must stop at the token where D resumes.",
    ),
    "state-not-finite": (
        "P's state holds NaN or infinity in {parts}",
        "The fault is not in the transfer. Try a wider --dtype or --mamba-ssm-cache-dtype.",
    ),
    "load-failed": ("D's load failed", "D's log has the connector's own account."),
    "transfer-bypassed": (
        "D computed a prompt itself, though P had prefilled it",
        "Check that the router passes kv_transfer_params on, and that D's connector acts on them.",
    ),
}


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
        assert evidence is not None
        what, hint = _WORDS[first.reason]
        message = (
            f"{what.format(parts=parts_by_rank(self.parts))}, on the route {self.route}: "
            f"{self.count:,} of {counted(judged, 'sampled request')}."
        )
        where: dict[str, Any] = {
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
        elif first.reason == "transfer-mismatch":
            pairing = first.unequal[0]
            part, heads = pairing.shard.part, sorted(pairing.unequal)
            where |= {"heads": [heads[0], heads[-1] + 1], f"{part.axis}s": list(pairing.span)}
            details.append(
                f"First in {part.layer}, {part.name}, rank {part.rank}: "
                f"head{'s' * (len(heads) > 1)} {listed(heads)}, somewhere in "
                f"{spanned(part.axis, pairing.span)}."
            )
        if first.match.prefill and first.match.prefill.sample.declined:
            details.append("P computed the prompt, but replied that there was nothing to load.")
        if first.match.basis == "prompt":
            details.append("Its legs shared no id, and were matched by their prompt alone.")
        return Finding(
            code=first.reason,
            severity="error",
            message=message,
            hint=hint,
            where=where,
            details=details,
        )
