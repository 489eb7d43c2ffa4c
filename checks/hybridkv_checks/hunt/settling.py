"""Settles a failure that a hunt has met: holds it against the base, shrinks it, and confirms it."""

import subprocess
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from hybridkv.errors import HybridKVError
from hybridkv_checks.hunt.case import Case, needs_trust
from hybridkv_checks.hunt.journal import CASES, Found, remove_case, write_case
from hybridkv_checks.hunt.progress import Progress
from hybridkv_checks.hunt.script import Script
from hybridkv_checks.hunt.setups import Setup
from hybridkv_checks.hunt.shrinking import shrink, smaller_scripts, smaller_setups, up_to
from hybridkv_checks.hunt.trial import OutOfTime, Trial
from hybridkv_checks.report.records import Finding, load_report

_SHRINK_SECONDS, _KNOWN_SHRINK_SECONDS = 60.0, 8.0


class Settler:
    def __init__(self, progress: Progress, found: Found) -> None:
        self._progress, self._journal, self._found = progress, progress.journal, found

    def settle(self, trial: Trial) -> None:
        """`trial` has the failure's set-up, and is stopped."""
        found = self._found
        if base := self._journal.terms.base:
            trial.stop()
            found.fails_in_base = self._fails_in(base, found.case)
        if not found.fails_in_base:
            self._shrink_and_confirm(trial)
        found.is_settled = True
        kept = self._join_its_like()
        if not found.fails_in_base:
            path = self._progress.folder / CASES / f"{kept.case.name}.json"
            self._progress.tell(f"its case is {path}")
        self._progress.save()

    def _join_its_like(self) -> Found:
        """Two failures that began unlike each other may have shrunk to one cause."""
        found, journal = self._found, self._journal
        waiting = [one for one in journal.found if not one.is_settled]
        journal.found = [one for one in journal.found if one.is_settled and one is not found]
        joined = journal.add(found)
        journal.found += waiting
        if joined is None:
            return found
        kept, dropped = joined
        remove_case(self._progress.folder, dropped, keeping=kept)
        return kept

    def _shrink_and_confirm(self, trial: Trial) -> None:
        found = self._found
        first = found.case, found.finding
        with suppress(HybridKVError):
            self._shrink_script(trial)
        trial.stop()
        if not found.case.known_bug:
            self._shrink_setup()
        if not found.case.is_confirmed and not self._confirms(found.case):
            # It may need what earlier tries had left in the pool, or the traffic that is now gone.
            is_other = found.case != first[0]
            self._keep(*first)
            if is_other:
                self._confirms(found.case)

    def _shrink_script(self, trial: Trial) -> None:
        found = self._found
        if (script := found.case.script) is None:
            return
        trial.start()
        until = time.monotonic() + (
            _KNOWN_SHRINK_SECONDS if found.case.known_bug else _SHRINK_SECONDS
        )

        def fails(candidate: Script) -> bool:
            if time.monotonic() > until:
                return False
            return self._shows(trial, replace(found.case, script=candidate), tries=1)

        if isinstance(request := found.finding.where.get("request"), int):
            script = next(filter(fails, up_to(script, request)), script)
        shrink(script, partial(smaller_scripts, block=max(trial.edges.block_sizes)), fails)

    def _shrink_setup(self) -> None:
        def fails(setup: Setup) -> bool:
            return self._confirms(replace(self._found.case, setup=setup))

        smaller = partial(smaller_setups, pinned=self._journal.terms.pinned)
        shrink(self._found.case.setup, smaller, fails)

    def _confirms(self, case: Case) -> bool:
        with suppress(HybridKVError), self._progress.trial(case.setup) as trial:
            return self._shows(trial, replace(case, is_confirmed=True), case.tries)
        return False

    def _shows(self, trial: Trial, case: Case, tries: int) -> bool:
        """If `case` goes wrong as the failure did, it becomes the failure's case."""
        for _ in range(tries):
            outcome = trial.send(case.traffic, self._allowed_beside(case))
            for error in outcome.errors:
                paths = outcome.paths_to(error).intersection(case.paths)
                shown = self._journal.case_of(case.setup, case.traffic, error, paths)
                if case.is_shown_by(shown):
                    self._keep(replace(shown, is_confirmed=case.is_confirmed), error)
                    return True
        return False

    def _allowed_beside(self, case: Case) -> list[str]:
        return [name for name in self._journal.allowed() if name != case.known_bug]

    def _keep(self, case: Case, finding: Finding) -> None:
        found, folder = self._found, self._progress.folder
        earlier = replace(found)
        found.case, found.finding = case, finding
        write_case(folder, found)
        remove_case(folder, earlier, keeping=found)
        self._progress.save()

    def _fails_in(self, base: str, case: Case) -> bool | None:
        """Returns None if that environment gives no verdict, which leaves the error standing."""
        progress, journal = self._progress, self._journal
        with tempfile.TemporaryDirectory() as scratch:
            (path := Path(scratch, "case.json")).write_text(case.to_json(), "utf-8")
            # The user has named all of these for this hunt.
            trusted = [f"--trust={name}" for name in needs_trust(case.setup)]
            words = ["replay", str(path), "--device", journal.terms.device, *trusted]
            words += [f"--allow={name}" for name in self._allowed_beside(case)]
            words += ["--out", str(out := progress.new_log_folder())]
            try:
                code = run_in(base, words, progress.deadline - time.monotonic())
            except subprocess.TimeoutExpired:
                raise OutOfTime from None
        if code not in (0, 1):
            progress.note_no_verdict(f"The environment of --base could not check {case.name}.")
            return None
        findings = load_report(out / "report.json").findings
        errors = (one for one in findings if one.severity == "error")
        return any(case.is_shown_by(journal.case_of(case.setup, case.traffic, e)) for e in errors)


def run_in(python: str, words: Sequence[str], timeout: float) -> int:
    """Runs hybridkv in another environment. Its engines end with it."""
    command = [python, "-P", "-m", "hybridkv_cli", *words]
    quiet = subprocess.DEVNULL
    return subprocess.run(
        command, stdin=quiet, stdout=quiet, stderr=quiet, timeout=timeout
    ).returncode
