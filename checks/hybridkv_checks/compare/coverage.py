"""Says what the probe can read of a pair's state, and what it cannot, as findings."""

from collections.abc import Sequence
from dataclasses import dataclass

from hybridkv.probe.capture.messages import RankInfo
from hybridkv.state.diff import Diff
from hybridkv_checks.report.catalogue import Code, Level
from hybridkv_checks.report.records import Finding
from hybridkv_checks.report.where import Where
from hybridkv_checks.wording import counted


@dataclass(frozen=True)
class Coverage:
    kinds: dict[str, str]
    """This says, by layer, how its state is read."""
    unchecked: dict[str, str]
    """This gives, by layer, why its state cannot be read. `opaque` gives its reasons likewise."""
    opaque: dict[str, str]
    opaque_blocks: bool
    drafts: list[str]

    @classmethod
    def of(cls, ranks: Sequence[RankInfo]) -> "Coverage":
        parts = [part for rank in ranks for part in rank.parts]
        return cls(
            kinds={layer: kind for rank in ranks for layer, kind in rank.kinds.items()},
            unchecked={layer: why for rank in ranks for layer, why in rank.unchecked.items()},
            opaque={layer: why for rank in ranks for layer, why in rank.opaque.items()},
            opaque_blocks=any(part.packing and not part.is_recurrent for part in parts),
            drafts=list(dict.fromkeys(part.layer for part in parts if part.lookahead)),
        )

    def gaps(self) -> list[Finding]:
        """Returns the findings that withhold a pass."""
        if not self.unchecked:
            return []
        message = f"The probe cannot read the state of {counted(len(self.unchecked), 'layer')}."
        return [_about("state-not-checked", "gap", message, self.unchecked)]

    def warnings(self) -> list[Finding]:
        """Returns the findings that qualify a pass of any comparison."""
        if not self.opaque:
            return []
        count = counted(len(self.opaque), "layer")
        message = f"The state of {count} is compared as opaque bytes, which needs equal TP."
        finding = _about("state-opaque", "warning", message, self.opaque)
        if self.opaque_blocks:
            finding.details.append(
                "Of opaque attention, only wholly live blocks are compared, and never by "
                "tolerance or at later steps. The answer's logprobs vouch for the rest."
            )
        return [finding]

    def unreached(self, diff: Diff) -> set[str]:
        """Returns the opaque layers of which a comparison held nothing: they had no whole block."""
        return self.opaque.keys() - {part.layer for part in diff.compared}

    def recompute_notes(self) -> list[Finding]:
        if not self.drafts:
            return []
        message = (
            "A draft layer's last slot depends on the token that P sampled, so only the transfer "
            "comparison covers it. The continuation leaves draft layers out."
        )
        where: Where = {"layer": self.drafts[0], "layers": self.drafts}
        return [Finding.of("draft-slot-not-recomputed", message, where=where)]


def _about(code: Code, level: Level, message: str, reasons: dict[str, str]) -> Finding:
    (layer, reason), *_ = reasons.items()
    return Finding.of(
        code,
        f"{message} The first is {layer}: {reason}.",
        level=level,
        where={"layer": layer, "layers": list(reasons)},
    )
