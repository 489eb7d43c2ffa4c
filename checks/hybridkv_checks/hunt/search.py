"""Runs a hunt: a set-up at a time, scripts on it while they reach new paths, and each failure."""

import random
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from hybridkv.compat.known_bugs import KNOWN_BUGS
from hybridkv.connector_table import NO_OFFLOADER
from hybridkv.errors import HybridKVError, UsageError
from hybridkv.launch import keep_imports
from hybridkv_checks.hunt.case import Case, Scan, case_of, needs_trust
from hybridkv_checks.hunt.drawing import Drawer, combination
from hybridkv_checks.hunt.journal import (
    CASES,
    JOURNAL_FILE,
    Found,
    Journal,
    Terms,
    remove_case,
    way_of,
    write_case,
)
from hybridkv_checks.hunt.script import Script
from hybridkv_checks.hunt.setups import DEFAULT_CONNECTORS, DEFAULT_MODELS, Setup, Space
from hybridkv_checks.hunt.shrinking import shrink, smaller_scripts, smaller_setups
from hybridkv_checks.hunt.trial import Outcome, OutOfTime, Trial
from hybridkv_checks.report.records import Finding, load_report
from hybridkv_checks.wording import counted

# Stopping the engines and writing the report must fit in the budget too.
_CLOSING_SECONDS, _CLOSING_SHARE = 12.0, 0.25
_LEAST_SCRIPTS, _MOST_SCRIPTS = 6, 14
_SCAN_CHANCE, _SCAN_REQUESTS = 0.15, 40
_SHRINK_SECONDS, _KNOWN_SHRINK_SECONDS = 60.0, 8.0
_SUSPECT_SECONDS = 60.0
_MOST_SETBACKS = 3
_MOST_REFUSALS_IN_A_ROW = 40


class Hunt:
    """Its journal is on disk after each scenario, so a hunt that is killed loses one at most."""

    def __init__(
        self,
        terms: Terms,
        shard: int,
        folder: Path,
        progress: Callable[[str], None],
        *,
        until_fail: bool = False,
    ) -> None:
        self._folder, self._progress, self._until_fail = folder, progress, until_fail
        self._space = space_of(terms)
        self.journal = Journal(terms=terms, shard=shard)
        if (folder / JOURNAL_FILE).exists() and not (earlier := Journal.read(folder)).is_finished:
            if (earlier.terms, earlier.shard) != (terms, shard):
                raise UsageError(
                    f"{folder} holds an interrupted hunt with other options, or another vLLM.",
                    "Give that hunt's options to resume it, or another --out.",
                )
            self.journal = earlier
            progress(f"resuming after {earlier.seconds:,.0f} s")

    def run(self, budget: float, began: float) -> None:
        """A resumed hunt has what is left of `budget`. The command started at `began`."""
        journal, refusals = self.journal, 0
        self._began = began - journal.seconds
        self._deadline = self._began + budget - min(_CLOSING_SECONDS, _CLOSING_SHARE * budget)
        try:
            with keep_imports():
                for found in [one for one in journal.found if not one.is_settled]:
                    with self._trial(found.case.setup) as trial:
                        self._settle(found, trial)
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
            self._save()

    @property
    def _has_its_failure(self) -> bool:
        return self._until_fail and any(not one.fails_in_base for one in self.journal.found)

    def _try_a_setup(self) -> bool:
        """Returns whether it started."""
        journal = self.journal
        journal.setups += 1
        rng = random.Random(f"{journal.terms.seed}, {journal.shard}, {journal.setups}")
        setup = self._space.choose(rng, journal.pairs_tried)
        journal.pairs_tried |= setup.pairs()
        self._progress(f"set-up {journal.setups}: {' '.join(setup.options())}")
        with self._trial(setup) as trial:
            try:
                trial.start()
            except HybridKVError as error:
                self._note_no_verdict(error.message)
                self._progress(f"it cannot run: {error.message}")
                return False
            try:
                self._explore(setup, trial, rng)
            except HybridKVError as error:
                self._note_no_verdict(error.message)
        self._progress(
            f"{counted(journal.requests, 'request')} so far, in "
            f"{counted(len(journal.combinations), 'combination')} of paths; "
            f"{counted(len(journal.found), 'case')}"
        )
        return True

    def _explore(self, setup: Setup, trial: Trial, rng: random.Random) -> None:
        has_offloader = setup.one_engine and setup.connector != NO_OFFLOADER
        drawer = Drawer(trial.edges, rng, setup.one_engine, has_offloader)
        seen: set[str] = set()
        setbacks = 0
        for number in range(1, _MOST_SCRIPTS + 1):
            script = drawer.next()
            outcome = self._send(setup, trial, script)
            reached = {combination(evidence, trial.edges) for evidence in outcome.requests}
            if not reached <= seen:
                drawer.kept.append(script)
            seen |= reached
            is_new = not reached <= self.journal.combinations
            self.journal.combinations |= reached
            if self._note_errors(setup, trial, script, outcome):
                return
            # A set-up that keeps failing in a way that is known hides all else.
            setbacks += outcome.report.verdict != "pass" or _is_mostly_excused(outcome)
            if setbacks == _MOST_SETBACKS:
                return
            if number >= _LEAST_SCRIPTS and not is_new:
                break
        if rng.random() < _SCAN_CHANCE:
            scan = Scan(seed=rng.randrange(1 << 16), requests=_SCAN_REQUESTS)
            self._note_errors(setup, trial, scan, self._send(setup, trial, scan))

    def _send(self, setup: Setup, trial: Trial, traffic: Script | Scan) -> Outcome:
        journal = self.journal
        outcome = trial.send(traffic, self._allowed())
        report = outcome.report
        if report.verdict == "inconclusive":
            journal.gaps += (one for one in report.findings if one.code == "workload-stalled")
            self._note_no_verdict(report.summary)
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
            self._save()
        return outcome

    def _allowed(self) -> list[str]:
        """A known bug that has its case would hide what else goes wrong in its scenarios."""
        bugs = (KNOWN_BUGS.get(found.case.known_bug) for found in self.journal.found)
        met = (bug.name for bug in bugs if bug and bug.effect == "wrong-state")
        return list(dict.fromkeys([*self.journal.terms.allow, *met]))

    def _note_errors(
        self, setup: Setup, trial: Trial, traffic: Script | Scan, outcome: Outcome
    ) -> bool:
        """Returns whether a new failure has ended this set-up's turn."""
        journal = self.journal
        # A scenario's later errors are mostly the consequences of its first.
        firsts = {tuple(e.where.get("known_bugs", ())): e for e in reversed(outcome.errors)}
        new = []
        for error in reversed(firsts.values()):
            case = case_of(setup, traffic, error, journal.terms.vllm)
            # What the base shows in one set-up says nothing of another.
            alike = (one for one in journal.found if one.case.explains(case))
            if known := next((one for one in alike if not one.fails_in_base), None):
                known.sightings += 1
            else:
                new.append(Found(case=case, finding=error, seconds=self._elapsed()))
                journal.found.append(new[-1])
                write_case(self._folder, new[-1])
                self._progress(f"found {case.known_bug or case.code}: {error.message}")
        self._save()
        for found in new:
            self._settle(found, trial)
        return bool(new)

    def _settle(self, found: Found, trial: Trial) -> None:
        """`trial` has the failure's set-up, and is stopped."""
        if base := self.journal.terms.base:
            trial.stop()
            found.fails_in_base = self._fails_in(base, found.case)
        if found.fails_in_base:
            self._excuse(found)
        else:
            self._shrink_and_confirm(found, trial)
            self._progress(f"its case is {self._folder / CASES / found.case.name}.json")
        found.is_settled = True
        self._save()

    def _excuse(self, found: Found) -> None:
        others = [one for one in self.journal.found if one is not found]
        alike = (one for one in others if one.fails_in_base and one.case.explains(found.case))
        if known := next(alike, None):
            known.sightings += 1
            self.journal.found = others
            remove_case(self._folder, found, keeping=known)

    def _shrink_and_confirm(self, found: Found, trial: Trial) -> None:
        first = found.case, found.finding
        with suppress(HybridKVError):
            self._shrink_script(found, trial)
        trial.stop()
        if not found.case.known_bug:
            self._shrink_setup(found)
        if not found.case.is_confirmed and not self._confirms(found, found.case):
            # A race may need the traffic that shrinking took away.
            is_other = found.case != first[0]
            self._keep(found, *first)
            if is_other:
                self._confirms(found, found.case)

    def _shrink_script(self, found: Found, trial: Trial) -> None:
        if (script := found.case.script) is None:
            return
        trial.start()
        until = time.monotonic() + (
            _KNOWN_SHRINK_SECONDS if found.case.known_bug else _SHRINK_SECONDS
        )

        def fails(candidate: Script) -> bool:
            if time.monotonic() > until:
                return False
            return self._shows(found, trial, replace(found.case, script=candidate), tries=1)

        smaller = partial(smaller_scripts, block=max(trial.edges.block_sizes))
        shrink(script, smaller, fails)

    def _shrink_setup(self, found: Found) -> None:
        def fails(setup: Setup) -> bool:
            return self._confirms(found, replace(found.case, setup=setup))

        shrink(found.case.setup, partial(smaller_setups, pinned=self._space.pinned), fails)

    def _confirms(self, found: Found, case: Case) -> bool:
        with suppress(HybridKVError), self._trial(case.setup) as trial:
            return self._shows(found, trial, replace(case, is_confirmed=True), case.tries)
        return False

    def _shows(self, found: Found, trial: Trial, case: Case, tries: int) -> bool:
        """If `case` goes wrong as the failure did, it becomes the failure's case."""
        allowed = [name for name in self._allowed() if name != case.known_bug]
        for _ in range(tries):
            for error in trial.send(case.traffic, allowed).errors:
                shown = case_of(case.setup, case.traffic, error, case.vllm)
                if case.explains(shown):
                    self._keep(found, replace(shown, is_confirmed=case.is_confirmed), error)
                    return True
        return False

    def _keep(self, found: Found, case: Case, finding: Finding) -> None:
        earlier = replace(found)
        found.case, found.finding = case, finding
        write_case(self._folder, found)
        remove_case(self._folder, earlier, keeping=found)
        self._save()

    def _fails_in(self, base: str, case: Case) -> bool | None:
        """Returns None if that environment gives no verdict, which leaves the error standing."""
        with tempfile.TemporaryDirectory() as scratch:
            (path := Path(scratch, "case.json")).write_text(case.to_json(), "utf-8")
            # The user has named all of these for this hunt.
            trusted = [f"--trust={name}" for name in needs_trust(case.setup)]
            words = ["replay", str(path), "--device", self.journal.terms.device, *trusted]
            words += [f"--allow={name}" for name in self._allowed() if name != case.known_bug]
            words += ["--out", str(out := self._new_log_folder())]
            try:
                code = run_in(base, words, self._deadline - time.monotonic())
            except subprocess.TimeoutExpired:
                raise OutOfTime from None
        if code not in (0, 1):
            self._note_no_verdict(f"The environment of --base could not check {case.name}.")
            return None
        errors = (
            one for one in load_report(out / "report.json").findings if one.severity == "error"
        )
        return any(case.explains(case_of(case.setup, case.traffic, one, "")) for one in errors)

    def _trial(self, setup: Setup) -> Trial:
        return Trial(setup.config(self.journal.terms.device), self._new_log_folder, self._deadline)

    def _new_log_folder(self) -> Path:
        self.journal.launches += 1
        return self._folder / "logs" / f"{self.journal.launches:04}"

    def _note_no_verdict(self, reason: str) -> None:
        reason = reason[:300]
        self.journal.not_judged[reason] = self.journal.not_judged.get(reason, 0) + 1
        self._save()

    def _elapsed(self) -> float:
        return time.monotonic() - self._began

    def _save(self) -> None:
        self.journal.seconds = self._elapsed()
        self.journal.write(self._folder)


def space_of(terms: Terms) -> Space:
    return Space(
        terms.models or DEFAULT_MODELS, terms.connectors or DEFAULT_CONNECTORS, terms.pinned
    )


def run_in(python: str, words: Sequence[str], timeout: float) -> int:
    """Runs hybridkv in another environment. Its engines end with it."""
    command = [python, "-P", "-m", "hybridkv_cli", *words]
    quiet = subprocess.DEVNULL
    return subprocess.run(
        command, stdin=quiet, stdout=quiet, stderr=quiet, timeout=timeout
    ).returncode


def _is_mostly_excused(outcome: Outcome) -> bool:
    rows = outcome.report.evidence.get("by_request", [])
    return 2 * sum(bool(row["finding"]) for row in rows) > len(rows)
