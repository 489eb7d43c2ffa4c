"""Gathers every violation of a rule, and makes one finding of each cause."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from msgspec.structs import replace

from hybridkv.compat.known_bugs import Match
from hybridkv_checks.report.catalogue import CATALOGUE, Code
from hybridkv_checks.report.known_bugs import under_known_bug
from hybridkv_checks.report.records import Finding, Severity
from hybridkv_checks.report.where import EngineGroup, Where
from hybridkv_checks.wording import counted, listed

# Any other fault can lead to these.
_SYMPTOMS: tuple[Code, ...] = ("output-not-finite", "resumed-state-differs")
# NaN in the output leads to these, once it has been written to the cache.
_AFTERMATH: tuple[Code, ...] = ("leftover-not-finite", "null-block-not-finite")


class _Cause(NamedTuple):
    code: Code
    bug: str | None
    """This names the known bug that explains it."""


@dataclass
class _ViolationGroup:
    first: Finding
    bug: Match | None
    after_nan: bool
    violations: int = 0
    requests: set[int | str] = field(default_factory=set)
    places: dict[tuple[str, int | None], None] = field(default_factory=dict)
    """These are the engines and cache groups in which it was seen."""


class ViolationLog:
    def __init__(self, explain: Callable[[Code, Where], Match | None] = lambda *_: None) -> None:
        """`explain` returns vLLM's known bug that a violation is, if any."""
        self.allowed: Collection[str] = ()
        self._explain = explain
        self._causes: dict[_Cause, _ViolationGroup] = {}

    def add(
        self,
        code: Code,
        message: str,
        where: Where,
        *details: str,
        level: Literal["error", "warning"] = "error",
    ) -> None:
        bug = self._explain(code, where)
        key = _Cause(code, bug.bug.name if bug else None)
        cause = self._causes.get(key)
        if cause is None or (level == "error" and cause.first.severity != "error"):
            hint = CATALOGUE[code].hint_in("scan-tables")
            lines = [_place(where), *details]
            first = Finding.of(code, message, hint, level=level, where=where, details=lines)
            after_nan = _Cause(_SYMPTOMS[0], None) in self._causes
            cause = self._causes.setdefault(key, _ViolationGroup(first, bug, after_nan))
            cause.first = first
        cause.violations += 1
        cause.places[where["engine"], where.get("group")] = None
        if "request" in where:
            cause.requests.add(where["request"])

    def severity(self, code: Code) -> Severity | None:
        """Violations that an allowed bug explains count for nothing."""
        found = [
            cause.first.severity
            for key, cause in self._causes.items()
            if key.code == code and key.bug not in self.allowed
        ]
        return "error" if "error" in found else next(iter(found), None)

    def findings(self) -> list[Finding]:
        """Returns the findings in order of first violation.

        Consequences are told under their fault, unless that is a known bug, which could hide them.
        """

        def follows(key: _Cause) -> bool:
            return key.code in _SYMPTOMS or (key.code in _AFTERMATH and self._causes[key].after_nan)

        errors = [
            key
            for key, cause in self._causes.items()
            if cause.first.severity == "error" and key.bug is None
        ]
        root = min(errors, key=follows, default=None)
        effects = [key for key in errors if key != root and follows(key)]
        findings = []
        for key, cause in self._causes.items():
            if key in effects:
                continue
            first = cause.first
            details = [*first.details, f"It happened {_extent(cause)}."]
            places = [EngineGroup(engine=engine, group=group) for engine, group in cause.places]
            where = first.where | {"sightings": cause.violations, "places": places}
            if key == root and effects:
                where["effects"] = [effect.code for effect in effects]
                details += [
                    f"With it came {effect.code}, {_extent(self._causes[effect])}."
                    for effect in effects
                ]
            finding = replace(first, where=where, details=details)
            findings.append(under_known_bug(finding, cause.bug, self.allowed))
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
