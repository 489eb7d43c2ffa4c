"""What the search and the settling of a failure share: the journal, its folder, and the clock."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from hybridkv_checks.hunt.journal import Journal
from hybridkv_checks.hunt.setups import Setup
from hybridkv_checks.hunt.trial import Trial

_LONGEST_REASON = 300


@dataclass(frozen=True)
class Progress:
    journal: Journal
    folder: Path
    tell: Callable[[str], None]
    began: float
    """A resumed hunt counts as having begun as much earlier as it has run."""
    deadline: float

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.began

    def save(self) -> None:
        self.journal.seconds = self.elapsed
        self.journal.write(self.folder)

    def trial(self, setup: Setup) -> Trial:
        terms = self.journal.terms
        config = setup.config(terms.device)
        return Trial(config, self.new_log_folder, self.deadline, skips_refusals=terms.known_bugs)

    def new_log_folder(self) -> Path:
        self.journal.launches += 1
        return self.folder / "logs" / f"{self.journal.launches:04}"

    def note_no_verdict(self, reason: str) -> None:
        reason, counts = reason[:_LONGEST_REASON], self.journal.not_judged
        counts[reason] = counts.get(reason, 0) + 1
        self.save()
