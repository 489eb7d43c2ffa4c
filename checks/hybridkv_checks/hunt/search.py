"""Runs a hunt: a set-up at a time, and scripts on it while they reach new paths."""

import random
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from hybridkv.errors import HybridKVError, StartupCrash, UsageError
from hybridkv.launch import keep_imports
from hybridkv_checks.hunt.case import Scan
from hybridkv_checks.hunt.drawing import Drawer, combination
from hybridkv_checks.hunt.journal import JOURNAL_FILE, Found, Journal, Terms, way_of, write_case
from hybridkv_checks.hunt.progress import Progress
from hybridkv_checks.hunt.script import Piece, Script, Turn, Wave
from hybridkv_checks.hunt.settling import Settler
from hybridkv_checks.hunt.setups import DEFAULT_CONNECTORS, DEFAULT_MODELS, OF_STATE, Setup, Space
from hybridkv_checks.hunt.trial import Outcome, OutOfTime, Trial
from hybridkv_checks.report.records import Finding
from hybridkv_checks.wording import counted

# Stopping the engines and writing the report must fit in the budget too.
_CLOSING_SECONDS, _CLOSING_SHARE = 12.0, 0.25
_LEAST_SCRIPTS, _MOST_SCRIPTS = 7, 14
_SCAN_CHANCE, _SCAN_REQUESTS = 0.15, 40
_SUSPECT_SECONDS = 60.0
_MOST_REFUSALS_IN_A_ROW = 40
_ONE_REQUEST = Script(rounds=(Wave(conversations=((Turn(prompt=(Piece(seed=0, length=4),)),),)),))


class Hunt:
    """Its journal is on disk after each scenario, so a hunt that is killed loses one at most."""

    def __init__(
        self,
        terms: Terms,
        shard: int,
        folder: Path,
        tell: Callable[[str], None],
        *,
        until_fail: bool = False,
    ) -> None:
        self._folder, self._tell, self._until_fail = folder, tell, until_fail
        self._space = space_of(terms)
        self.journal = Journal(terms=terms, shard=shard)
        if (folder / JOURNAL_FILE).exists() and not (earlier := Journal.read(folder)).is_finished:
            if (earlier.terms, earlier.shard) != (terms, shard):
                raise UsageError(
                    f"{folder} holds an interrupted hunt with other options, or another vLLM.",
                    "Give that hunt's options to resume it, or another --out.",
                )
            self.journal = earlier
            tell(f"resuming after {earlier.seconds:,.0f} s")

    def run(self, budget: float, began: float) -> None:
        """A resumed hunt has what is left of `budget`. The command started at `began`."""
        journal, refusals = self.journal, 0
        began -= journal.seconds
        deadline = began + budget - min(_CLOSING_SECONDS, _CLOSING_SHARE * budget)
        self._progress = progress = Progress(journal, self._folder, self._tell, began, deadline)
        try:
            with keep_imports():
                for found in [one for one in journal.found if not one.is_settled]:
                    with progress.trial(found.case.setup) as trial:
                        Settler(progress, found).settle(trial)
                while not self._has_its_failure and refusals < _MOST_REFUSALS_IN_A_ROW:
                    refusals = 0 if self._try_a_setup() else refusals + 1
            journal.is_finished = True
        except OutOfTime as end:
            if end.waited > _SUSPECT_SECONDS:
                message = (
                    f"The budget ended after the engines had been silent for {end.waited:.0f} s."
                )
                journal.gaps.append(Finding.of("hunt-unfinished", message))
            journal.is_finished = True
        finally:
            progress.save()

    @property
    def _has_its_failure(self) -> bool:
        return self._until_fail and any(not one.fails_in_base for one in self.journal.found)

    def _try_a_setup(self) -> bool:
        """Returns whether it started."""
        journal, progress = self.journal, self._progress
        journal.setups += 1
        rng = random.Random(f"{journal.terms.seed}, {journal.shard}, {journal.setups}")
        setup = self._space.choose(rng, journal.meetings)
        self._tell(f"set-up {journal.setups}: {' '.join(setup.options())}")
        with progress.trial(setup) as trial:
            try:
                trial.start()
            except HybridKVError as error:
                self._note_meetings(setup, has_run=False)
                self._tell(f"it cannot run: {error.message}")
                if isinstance(error, StartupCrash):
                    self._note_errors(setup, trial, _ONE_REQUEST, trial.crashed(error))
                else:
                    progress.note_no_verdict(error.message)
                return False
            try:
                self._note_meetings(setup, has_run=self._explore(setup, trial, rng))
            except HybridKVError as error:
                self._note_meetings(setup, has_run=False)
                progress.note_no_verdict(error.message)
        self._tell(
            f"{counted(journal.requests, 'request')} so far, in "
            f"{counted(len(journal.combinations), 'combination')} of paths; "
            f"{counted(len(journal.found), 'case')}"
        )
        return True

    def _note_meetings(self, setup: Setup, *, has_run: bool) -> None:
        meetings = self.journal.meetings
        for meeting, credit in self._space.credits(setup, has_run=has_run).items():
            meetings[meeting] = meetings.get(meeting, 0) + credit

    def _explore(self, setup: Setup, trial: Trial, rng: random.Random) -> bool:
        """Returns whether the set-up had its whole turn."""
        meetings = self._space.meetings(setup)
        settings = [name for name, weight in meetings.items() if weight >= OF_STATE]
        drawer = Drawer(trial.edges, rng, trial.caches, settings, self.journal.meetings)
        seen: set[str] = set()
        setbacks = 0
        for number in range(1, _MOST_SCRIPTS + 1):
            script = drawer.next()
            outcome = self._send(setup, trial, script)
            reached = {combination(evidence, trial.edges) for evidence in outcome.requests}
            # The first script is one plain request, and little comes of changing that.
            if number > 1 and not reached <= seen:
                drawer.kept.append(script)
            seen |= reached
            is_new = not reached <= self.journal.combinations
            self.journal.combinations |= reached
            if self._note_errors(setup, trial, script, outcome):
                return False
            # A set-up that keeps failing in a way that is known hides all else.
            setbacks += outcome.report.verdict != "pass" or _is_mostly_excused(outcome)
            if 2 * setbacks > number:
                return False
            if number >= _LEAST_SCRIPTS and not is_new:
                break
        # A bidirectional D holds ended requests' blocks for minutes, which fills a scan's pool.
        holds_blocks = any("bidirectional_kv_xfer" in word for word in setup.flags)
        if rng.random() < _SCAN_CHANCE and not holds_blocks:
            scan = Scan(seed=rng.randrange(1 << 16), requests=_SCAN_REQUESTS)
            self._note_errors(setup, trial, scan, self._send(setup, trial, scan))
        return True

    def _send(self, setup: Setup, trial: Trial, traffic: Script | Scan) -> Outcome:
        journal = self.journal
        outcome = trial.send(traffic, journal.allowed())
        report = outcome.report
        if report.verdict == "inconclusive":
            journal.gaps += (one for one in report.findings if one.code == "workload-stalled")
            self._progress.note_no_verdict(report.summary)
            return outcome
        journal.judged[way_of(setup)] = journal.judged.get(way_of(setup), 0) + 1
        journal.requests += report.evidence.get("requests", 0)
        journal.bytes_compared += report.evidence.get("bytes_compared", 0)
        journal.paths = dict(Counter(journal.paths) + Counter(report.evidence.get("paths")))
        for finding in (one for one in report.findings if one.code == "known-bug-allowed"):
            (name,) = finding.where["known_bugs"]
            if name in journal.terms.allow:
                journal.allowed_met.setdefault(name, finding)
            for found in (one for one in journal.found if one.case.known_bug == name):
                found.sightings += 1
        if not outcome.errors:
            self._progress.save()
        return outcome

    def _note_errors(
        self, setup: Setup, trial: Trial, traffic: Script | Scan, outcome: Outcome
    ) -> bool:
        """Returns whether a new failure has ended this set-up's turn."""
        journal, progress = self.journal, self._progress
        # A scenario's later errors are mostly the consequences of its first.
        cases = [
            (journal.case_of(setup, traffic, error, outcome.paths_to(error)), error)
            for error in outcome.errors
        ]
        firsts = {case.known_bug: (case, error) for case, error in reversed(cases)}
        new = []
        for case, error in reversed(firsts.values()):
            # What the base shows in one set-up says nothing of another.
            alike = (one for one in journal.found if one.case.explains(case))
            if known := next((one for one in alike if not one.fails_in_base), None):
                known.sightings += 1
            else:
                new.append(Found(case=case, finding=error, seconds=progress.elapsed))
                journal.found.append(new[-1])
                write_case(self._folder, new[-1])
                self._tell(f"found {case.known_bug or case.code}: {error.message}")
        progress.save()
        for found in new:
            Settler(progress, found).settle(trial)
        return bool(new)


def space_of(terms: Terms) -> Space:
    return Space(
        terms.models or DEFAULT_MODELS, terms.connectors or DEFAULT_CONNECTORS, terms.pinned
    )


def _is_mostly_excused(outcome: Outcome) -> bool:
    rows = outcome.report.evidence.get("by_request", [])
    return 2 * sum(bool(row["finding"]) for row in rows) > len(rows)
