"""Holds the folder of one sweep: a journal for each arm of each row, and the engines' logs."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from hybridkv.errors import UsageError
from hybridkv.faults.firings import count_firings, firings_file
from hybridkv_checks.wording import listed


class SweepFolder:
    """Only the named rows are touched: an earlier sweep may have left others."""

    def __init__(self, path: Path, rows: Collection[str]) -> None:
        self.path, self._rows = path, rows
        self._set_aside: list[Path] = []

    def of_row(self, name: str) -> Path:
        return self.path / "rows" / name

    def journals(self) -> list[Path]:
        arms = ("pair.jsonl", "baseline.jsonl")
        paths = (self.of_row(name) / arm for name in self._rows for arm in arms)
        return [path for path in paths if path.exists()]

    @contextmanager
    def claimed(self, resume: bool) -> Iterator[None]:
        """Without `resume`, a finished row's answers make way, and an unfinished one's refuse.

        After a mistake in the settings, those that no new ones have replaced are put back.
        """
        lock = FileLock(self.path / "rows" / ".lock")
        try:
            lock.acquire(blocking=False)
        except Timeout:
            raise UsageError(f"Another sweep is writing to {self.path}.") from None
        except OSError as error:
            raise UsageError(f"Cannot write to {self.path}: {error.strerror}.") from None
        try:
            if not resume:
                self._clear()
            for name in self._rows:
                self._carry_firings_over(name, resume)
            yield
        except UsageError:
            self._put_back()
            raise
        finally:
            for journal in self._set_aside:
                _aside(journal).unlink(missing_ok=True)
            lock.release()

    def mark(self, name: str, *, finished: bool) -> None:
        if finished:
            self._marker(name).unlink(missing_ok=True)
        else:
            self.of_row(name).mkdir(exist_ok=True)
            self._marker(name).touch()

    def firings(self, name: str) -> int:
        """Counts the firings of a row's planted fault, with those of the runs that it resumes."""
        return count_firings(self.of_row(name)) + count_firings(self.of_row(name) / "pair")

    def _carry_firings_over(self, name: str, resume: bool) -> None:
        """A launch starts its count afresh, so the earlier one moves up into the row's folder."""
        kept = firings_file(self.of_row(name))
        if resume and (count := self.firings(name)):
            kept.write_bytes(b"." * count)
        else:
            kept.unlink(missing_ok=True)
        firings_file(self.of_row(name) / "pair").unlink(missing_ok=True)

    def _marker(self, name: str) -> Path:
        return self.of_row(name) / "unfinished"

    def _clear(self) -> None:
        begun = dict.fromkeys(journal.parent.name for journal in self.journals())
        if unfinished := [name for name in begun if self._marker(name).exists()]:
            raise UsageError(
                f"{self.path} holds the answers of rows that did not finish: {listed(unfinished)}.",
                "Add --resume to go on with them, or choose another --out.",
            )
        for journal in self.journals():
            journal.replace(_aside(journal))
            self._set_aside.append(journal)

    def _put_back(self) -> None:
        begun = {journal.parent for journal in self.journals()}
        for journal in self._set_aside:
            if journal.parent not in begun:
                _aside(journal).replace(journal)
                self.mark(journal.parent.name, finished=True)


def _aside(journal: Path) -> Path:
    return journal.with_name(f".{journal.name}.earlier")
