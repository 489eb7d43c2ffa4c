"""A row of the table of known bugs, and a row that applies to a pair."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from hybridkv.compat.known_bugs.facts import PairFacts
from hybridkv.compat.releases import NEWEST, OLDEST, Release, resembled_releases

Condition = Callable[[PairFacts], bool | str]
"""False or empty where a row does not apply, or its facts are not known. Text gives particulars."""


@dataclass(frozen=True, kw_only=True)
class KnownBug:
    name: str
    connectors: tuple[str, ...]
    """Empty where the connector plays no part."""
    first: Release = OLDEST
    last: Release | None = None
    """None while the newest release has it."""
    effect: Literal["wrong-state", "bypassed", "fatal", "refused"]
    condition: Condition
    strikes: Literal["prefill", "decode"] = "decode"
    """The engine whose load a connector's bug spoils."""
    message: str
    """{connector} stands for the connector's class."""
    advice: str
    command: str
    """A shell line that shows it. It names module:Class where the launcher would refuse."""
    server: str = ""
    """Another, which must be serving meanwhile."""
    finding: str | None = None
    """The code of the command's first finding. `serve` makes none."""
    other_findings: tuple[str, ...] = ()
    """The other codes that a request which it strikes may show it under."""
    error: str = ""
    """A pattern for vLLM's own words in what the command says."""
    otherwise: str = ""
    """The same for a release without the bug, where the command still cannot pass."""

    @property
    def is_silent(self) -> bool:
        """Its requests get HTTP 200."""
        return self.effect in ("wrong-state", "bypassed")

    def shows_as(self, code: str) -> bool:
        """Says whether a request that it strikes may have a finding with this code."""
        return self.is_silent and code in (self.finding, *self.other_findings)

    def is_in(self, release: Release) -> bool:
        return self.first <= release <= (self.last or NEWEST)

    def may_be_in(self, version: str | None) -> bool:
        return any(map(self.is_in, resembled_releases(version)))


@dataclass(frozen=True, kw_only=True)
class Match:
    bug: KnownBug
    message: str
    is_certain: bool
    """False on a release that is not supported, where the bug may have been fixed."""

    @property
    def label(self) -> str:
        if self.is_certain:
            return self.bug.name
        return f"{self.bug.name}, last seen in {self.bug.last or NEWEST}"

    @property
    def text(self) -> str:
        return f"{self.message.removesuffix('.')} ({self.label})."

    @property
    def hint(self) -> str:
        beside = f" beside `{self.bug.server}`" if self.bug.server else ""
        return f"{self.bug.advice} To see the bug, run `{self.bug.command}`{beside}."
