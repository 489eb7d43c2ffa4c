"""Gathers every violation of a rule, and makes one finding of each cause."""

from dataclasses import dataclass, field
from typing import Any

from hybridkv_checks.report.records import Finding, Severity
from hybridkv_checks.wording import counted, listed

HINTS = {
    "stale-window-entry": "Entries below the cutoff must be nulled in the forward-pass table: a "
    "tile that straddles the window's start loads them, and 0 x NaN is NaN.",
    "null-block-not-finite": "Find what writes to block 0: warm-up, padding or a connector.",
    "leftover-not-finite": "A block must be zeroed before attention uses it, and a connector must "
    "zero what its load leaves unwritten.",
    "kernel-table-mismatch": "Build attention metadata with the kernel's block size, from the "
    "table of kernel blocks.",
    "slot-mapping-mismatch": "A token's slot is block * block_size + offset, in logical blocks.",
    "state-column-wrong": "After n tokens, state lives in column (n - 1) // state_block_size. Look "
    "for a division by the attention block size.",
    "state-position-wrong": "Only a state that ends on a block's boundary may be cached for it. "
    "Look at where prefill chunks end.",
    "drafts-in-state": "A row with draft or placeholder tokens must run on the kernels that keep "
    "the state after each token. The prefill kernels cannot roll one back.",
    "accepted-drafts-lost": "The count of accepted tokens must reach the next step's kernels, or "
    "the copy to the next column.",
    "draft-slot-wrong": "The scheduler must allocate lookahead slots for the draft model, whose "
    "passes write beyond the step's tokens.",
    "resumed-state-differs": "The tables are right, so look for a write to a cached block.",
    "live-entry-null": "Look at the window's cutoff, and at which blocks the connector sends.",
    "live-entry-freed": "Look at when the cache manager releases blocks.",
    "live-entry-foreign": "Look at how the worker's tables are updated and put into batch order.",
    "live-entry-out-of-range": "Look for ids of another engine's pool, or in other units. The "
    "probe pointed the entry to the null block, so that the engine lived.",
    "block-two-owners": "Look for a block that was freed too early or twice, or for a part-filled "
    "block that is shared without a copy.",
    "block-leak": "Look at how aborted and preempted requests give up their blocks.",
    "lease-never-released": "The connector must report each transfer as finished, also one that "
    "was aborted or whose lease ran out.",
    "load-never-released": "The connector must report a load as finished even if its request was "
    "aborted meanwhile: vLLM holds the blocks until then.",
    "stale-table-row": "Rows that belong to no request must name the null block.",
    "output-not-finite": "No table explains it. Try --poison, a wider --dtype, or verify-transfer.",
}
# What any other fault can lead to.
_SYMPTOMS = ("output-not-finite", "resumed-state-differs")
# What NaN in the output leads to, once it has been written to the cache.
_AFTERMATH = ("leftover-not-finite", "null-block-not-finite")


@dataclass
class _Cause:
    first: Finding
    after_nan: bool
    violations: int = 0
    requests: set[str] = field(default_factory=set)
    places: dict[tuple[str, int | None], None] = field(default_factory=dict)
    """Engines and cache groups."""


class ViolationLog:
    def __init__(self) -> None:
        self._causes: dict[str, _Cause] = {}

    def add(
        self,
        code: str,
        message: str,
        where: dict[str, Any],
        *details: str,
        severity: Severity = "error",
    ) -> None:
        cause = self._causes.get(code)
        if cause is None or (severity == "error" and cause.first.severity != "error"):
            first = Finding(
                code=code,
                severity=severity,
                message=message,
                hint=HINTS[code],
                where=where,
                details=[_place(where), *details],
            )
            cause = self._causes.setdefault(code, _Cause(first, _SYMPTOMS[0] in self._causes))
            cause.first = first
        cause.violations += 1
        cause.places[where["engine"], where.get("group")] = None
        if "request" in where:
            cause.requests.add(where["request"])

    def severity(self, code: str) -> Severity | None:
        return self._causes[code].first.severity if code in self._causes else None

    def findings(self) -> list[Finding]:
        """Ordered by first violation. A fault's consequences are told under that fault."""

        def follows(code: str) -> bool:
            return code in _SYMPTOMS or (code in _AFTERMATH and self._causes[code].after_nan)

        errors = [code for code in self._causes if self.severity(code) == "error"]
        root = min(errors, key=follows, default=None)
        effects = [code for code in errors if code != root and follows(code)]
        findings = []
        for code, cause in self._causes.items():
            if code in effects:
                continue
            first = cause.first
            details = [*first.details, f"Seen {_extent(cause)}."]
            places = [{"engine": engine, "group": group} for engine, group in cause.places]
            where = first.where | {"sightings": cause.violations, "places": places}
            if code == root and effects:
                where["effects"] = effects
                details += [
                    f"With it came {effect}, {_extent(self._causes[effect])}." for effect in effects
                ]
            findings.append(
                Finding(
                    code=code,
                    severity=first.severity,
                    message=first.message,
                    hint=first.hint,
                    where=where,
                    details=details,
                )
            )
        return findings


def _extent(cause: _Cause) -> str:
    requests = f" in {counted(len(cause.requests), 'request')}" if cause.requests else ""
    engines = dict.fromkeys(engine for engine, _ in cause.places)
    return f"{counted(cause.violations, 'time')}{requests} on {listed(engines)}"


def _place(where: dict[str, Any]) -> str:
    names = ("step", "rank", "request", "group", "layer")
    parts = [f"{name} {where[name]}" for name in names if name in where]
    return f"First on {', '.join([where['engine'], *parts])}."
