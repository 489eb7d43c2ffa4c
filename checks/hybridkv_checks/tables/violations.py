"""Gathers every violation of a rule, and makes one finding of each cause."""

from dataclasses import dataclass, field
from typing import Literal

from msgspec.structs import replace

from hybridkv_checks.report.catalogue import CATALOGUE, Code
from hybridkv_checks.report.records import Finding, Severity
from hybridkv_checks.report.where import EngineGroup, Where
from hybridkv_checks.wording import counted, listed

# Any other fault can lead to these.
_SYMPTOMS: tuple[Code, ...] = ("output-not-finite", "resumed-state-differs")
# NaN in the output leads to these, once it has been written to the cache.
_AFTERMATH: tuple[Code, ...] = ("leftover-not-finite", "null-block-not-finite")


@dataclass
class _ViolationGroup:
    first: Finding
    after_nan: bool
    violations: int = 0
    requests: set[int | str] = field(default_factory=set)
    places: dict[tuple[str, int | None], None] = field(default_factory=dict)
    """These are the engines and cache groups in which it was seen."""


class ViolationLog:
    def __init__(self) -> None:
        self._causes: dict[Code, _ViolationGroup] = {}

    def add(
        self,
        code: Code,
        message: str,
        where: Where,
        *details: str,
        level: Literal["error", "warning"] = "error",
    ) -> None:
        cause = self._causes.get(code)
        if cause is None or (level == "error" and cause.first.severity != "error"):
            hint = CATALOGUE[code].hint_in("scan-tables")
            lines = [_place(where), *details]
            first = Finding.of(code, message, hint, level=level, where=where, details=lines)
            cause = self._causes.setdefault(
                code, _ViolationGroup(first, _SYMPTOMS[0] in self._causes)
            )
            cause.first = first
        cause.violations += 1
        cause.places[where["engine"], where.get("group")] = None
        if "request" in where:
            cause.requests.add(where["request"])

    def severity(self, code: Code) -> Severity | None:
        return self._causes[code].first.severity if code in self._causes else None

    def findings(self) -> list[Finding]:
        """Returns the findings in order of first violation.

        Consequences are told under their fault.
        """

        def follows(code: Code) -> bool:
            return code in _SYMPTOMS or (code in _AFTERMATH and self._causes[code].after_nan)

        errors = [code for code in self._causes if self.severity(code) == "error"]
        root = min(errors, key=follows, default=None)
        effects = [code for code in errors if code != root and follows(code)]
        findings = []
        for code, cause in self._causes.items():
            if code in effects:
                continue
            first = cause.first
            details = [*first.details, f"It happened {_extent(cause)}."]
            places = [EngineGroup(engine=engine, group=group) for engine, group in cause.places]
            where = first.where | {"sightings": cause.violations, "places": places}
            if code == root and effects:
                where["effects"] = list(effects)
                details += [
                    f"With it came {effect}, {_extent(self._causes[effect])}." for effect in effects
                ]
            findings.append(replace(first, where=where, details=details))
        return findings


def _extent(cause: _ViolationGroup) -> str:
    requests = f" in {counted(len(cause.requests), 'request')}" if cause.requests else ""
    engines = dict.fromkeys(engine for engine, _ in cause.places)
    times = "once" if cause.violations == 1 else f"{cause.violations:,} times"
    return f"{times}{requests} on {listed(engines)}"


def _place(where: Where) -> str:
    names = ("step", "rank", "request", "group", "layer")
    parts = [f"{name} {where.get(name)}" for name in names if name in where]
    return f"First on {', '.join([where['engine'], *parts])}."
