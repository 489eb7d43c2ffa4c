"""What a hunt has done so far. It is enough to resume the hunt, to merge it and to report it."""

from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from hybridkv.compat.known_bugs import KNOWN_BUGS
from hybridkv.errors import UsageError
from hybridkv.files import write_together
from hybridkv_checks.hunt.case import Case, Scan, case_of, read_versioned
from hybridkv_checks.hunt.drafts import files_of
from hybridkv_checks.hunt.script import Script
from hybridkv_checks.hunt.setups import Setup
from hybridkv_checks.report.builder import ReportBuilder
from hybridkv_checks.report.known_bugs import left_out
from hybridkv_checks.report.records import (
    Check,
    Finding,
    Report,
    base_environment,
    vllm_environment,
)
from hybridkv_checks.wording import counted, listed

VERSION = 1
JOURNAL_FILE, CASES = "hunt.json", "cases"
_MOST_BYTES = 64 << 20
_MOST_REASONS = 10
_WITH = " with "


class Terms(msgspec.Struct, frozen=True, kw_only=True):
    """Hunts on the same terms can be merged. Empty lists stand for the defaults."""

    models: tuple[str, ...] = ()
    connectors: tuple[str, ...] = ()
    pinned: tuple[str, ...] = ()
    allow: tuple[str, ...] = ()
    seed: int = 0
    shards: int = 1
    base: str | None = None
    known_bugs: bool = True
    """If false, a bug in the table is treated like any other."""
    device: str
    vllm: str


class Found(msgspec.Struct, kw_only=True):
    case: Case
    finding: Finding
    sightings: int = 1
    seconds: float
    """The hunt had run for so long when it first saw this."""
    is_settled: bool = False
    """Shrinking and confirming have ended."""
    fails_in_base: bool | None = None


class Journal(msgspec.Struct, kw_only=True):
    version: int = VERSION
    terms: Terms
    shard: int = 1
    is_finished: bool = False
    seconds: float = 0
    setups: int = 0
    launches: int = 0
    requests: int = 0
    bytes_compared: int = 0
    judged: dict[str, int] = {}
    """This counts the scenarios that got a pass or a fail, by "MODEL with CONNECTOR"."""
    not_judged: dict[str, int] = {}
    paths: dict[str, int] = {}
    combinations: set[str] = set()
    meetings: dict[str, float] = {}
    """This counts the set-ups in which some features have been together."""
    allowed_met: dict[str, Finding] = {}
    gaps: list[Finding] = []
    """Each is a sign of a hang that was too short to be a failure."""
    found: list[Found] = []

    @classmethod
    def read(cls, folder: Path) -> "Journal":
        path = folder / JOURNAL_FILE
        journal: Journal = read_versioned(path, cls, VERSION, "a hunt's journal", _MOST_BYTES)
        return journal

    def write(self, folder: Path) -> None:
        write_together(folder, {JOURNAL_FILE: msgspec.json.encode(self).decode()})

    def case_of(
        self, setup: Setup, traffic: Script | Scan, finding: Finding, paths: Collection[str] = ()
    ) -> Case:
        case = case_of(setup, traffic, finding, self.terms.vllm, paths)
        return case if self.terms.known_bugs else replace(case, known_bug="")

    def add(self, found: Found) -> tuple[Found, Found] | None:
        """Keeps one case for each cause. If two had the same, returns the kept and the dropped."""
        for at, known in enumerate(self.found):
            if known.fails_in_base != found.fails_in_base:
                continue
            # An earlier case is given up only for one of the same model and part.
            is_near = found.case.setup.model == known.case.setup.model
            is_near &= found.case.part == known.case.part
            choices = [(known, found), (found, known)] if is_near else [(known, found)]
            for kept, dropped in choices:
                is_as_sure = kept.case.is_confirmed or not dropped.case.is_confirmed
                if is_as_sure and kept.case.explains(dropped.case):
                    kept.sightings += dropped.sightings
                    kept.seconds = min(kept.seconds, dropped.seconds)
                    self.found[at] = kept
                    return kept, dropped
        self.found.append(found)
        return None

    def allowed(self) -> list[str]:
        """A known bug that has its case would hide what else goes wrong in its scenarios."""
        bugs = (KNOWN_BUGS.get(found.case.known_bug) for found in self.found)
        met = (bug.name for bug in bugs if bug and bug.effect == "wrong-state")
        return list(dict.fromkeys([*self.terms.allow, *met]))

    def report(self, gaps: Sequence[Finding] = ()) -> Report:
        terms, scenarios = self.terms, sum(self.judged.values())
        # What is new comes first, since the first error is the report's summary.
        found = sorted(self.found, key=lambda one: bool(one.case.known_bug))
        findings = [*map(_finding_of, found), *gaps, *self.gaps, *self._untried()]
        findings += self.allowed_met.values()
        if self.not_judged:
            reasons = Counter(self.not_judged).most_common(_MOST_REASONS)
            count = sum(self.not_judged.values())
            message = f"There was no verdict on {count:,} of the set-ups and scenarios."
            details = [f"{count:,}: {reason}" for reason, count in reasons]
            findings.append(Finding.of("scenarios-not-judged", message, details=details))
        failed = {way_of(one.case.setup) for one in found if not one.fails_in_base}
        checks = [
            Check(
                name=way, status="fail" if way in failed else "pass", summary=counted(n, "scenario")
            )
            for way, n in sorted(self.judged.items())
        ]
        builder = ReportBuilder(findings, checks)
        builder.evidence = {
            "seed": terms.seed,
            "seconds": round(self.seconds, 1),
            "launches": self.launches,
            "scenarios_judged": scenarios,
            "requests": self.requests,
            "bytes_compared": self.bytes_compared,
            "paths": self.paths,
            "path_combinations": len(self.combinations),
            "cases": [_path_of(one.case) for one in found],
        }
        passed = (
            f"No {'new ' if found else ''}fault was found in {counted(self.requests, 'request')} "
            f"of {counted(scenarios, 'scenario')}, which took "
            f"{counted(len(self.combinations), 'combination')} of paths.{left_out(findings)}"
        )
        return builder.conclude("hunt", self._environment(), passed=passed)

    def _ways(self) -> list[tuple[str, str]]:
        return [way.rpartition(_WITH)[::2] for way in sorted(self.judged)]

    def _environment(self) -> dict[str, Any]:
        return base_environment() | {
            "models": list(dict.fromkeys(model for model, _ in self._ways())),
            "connectors": list(dict.fromkeys(connector for _, connector in self._ways())),
            "device": self.terms.device,
            **vllm_environment(self.terms.vllm),
            **({"allowed": list(self.terms.allow)} if self.terms.allow else {}),
        }

    def _untried(self) -> list[Finding]:
        if not self.judged:
            return [Finding.of("not-hunted", "No scenario was judged.")]
        tried = {name for way in self._ways() for name in way}
        named = (*self.terms.models, *self.terms.connectors)
        if missing := [name for name in named if name not in tried]:
            return [Finding.of("not-hunted", f"No scenario was judged with {listed(missing)}.")]
        return []


def way_of(setup: Setup) -> str:
    return f"{setup.model}{_WITH}{setup.connector}"


def write_case(folder: Path, found: Found) -> None:
    write_together(folder / CASES, files_of(found.case, found.finding))


def remove_case(folder: Path, found: Found, *, keeping: Found) -> None:
    kept = files_of(keeping.case, keeping.finding)
    for name in files_of(found.case, found.finding).keys() - kept:
        (folder / CASES / name).unlink(missing_ok=True)


def merge(folders: Sequence[Path], out: Path) -> Report:
    """Writes one case for each cause into `out`."""
    journals = {folder: Journal.read(folder) for folder in dict.fromkeys(folders)}
    (first_folder, first), *_ = journals.items()
    whole, shards = Journal(terms=first.terms), dict[int, Path]()
    for folder, journal in journals.items():
        theirs, ours = map(msgspec.structs.asdict, (journal.terms, first.terms))
        if differing := [name for name in ours if theirs[name] != ours[name] and name != "base"]:
            raise UsageError(f"{first_folder} and {folder} differ in {listed(differing)}.")
        if shards.setdefault(journal.shard, folder) != folder:
            raise UsageError(
                f"{shards[journal.shard]} and {folder} are both shard {journal.shard}."
            )
        _add(whole, journal)
    for found in whole.found:
        write_case(out, found)
    gaps = [
        Finding.of("hunt-unfinished", f"The hunt in {folder} was interrupted.")
        for folder, journal in journals.items()
        if not journal.is_finished
    ]
    if absent := first.terms.shards - len(shards):
        message = (
            f"{absent:,} of {counted(first.terms.shards, 'shard')} did not come with the rest."
        )
        gaps.append(Finding.of("hunt-unfinished", message))
    return whole.report(gaps)


def _add(whole: Journal, part: Journal) -> None:
    for name in ("seconds", "setups", "launches", "requests", "bytes_compared"):
        setattr(whole, name, getattr(whole, name) + getattr(part, name))
    for name in ("judged", "not_judged", "paths"):
        setattr(whole, name, dict(Counter(getattr(whole, name)) + Counter(getattr(part, name))))
    whole.combinations |= part.combinations
    whole.gaps += part.gaps
    whole.allowed_met |= part.allowed_met
    for found in part.found:
        whole.add(found)


def _path_of(case: Case) -> str:
    return f"{CASES}/{case.name}.json"


def _finding_of(found: Found) -> Finding:
    case, finding = found.case, found.finding
    if case.is_confirmed or found.fails_in_base:
        state = "It failed again on fresh engines."
    elif found.is_settled:
        state = "It was not seen again on fresh engines."
    else:
        state = "The hunt ended before it was confirmed on fresh engines."
    details = [
        f"Set-up: {' '.join(case.setup.options())}",
        f"First seen after {found.seconds:,.0f} s, and {counted(found.sightings, 'time')} in all. "
        + state,
        f"To see it again, in the report's folder: hybridkv replay {_path_of(case)}",
        *finding.details,
    ]
    where = finding.where | {"case": _path_of(case), "check": way_of(case.setup)}
    if found.fails_in_base:
        where["found"] = [finding.code]
        message = f"This fails without the patch too: {finding.message}"
        return Finding.of("in-base-too", message, where=where, details=details)
    return replace(finding, where=where, details=details)
