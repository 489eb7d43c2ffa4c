"""Declares what the catalogue says of one code."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

Level = Literal["error", "gap", "warning", "note"]
"""An error fails the run. A gap is stored as a warning with `gap` set, and withholds the pass."""
Variant = Literal["watch", "no-probe", "scan-tables"]
"""These ways of checking see less or more than `verify-transfer`, and so word a code otherwise."""


@dataclass(frozen=True, kw_only=True)
class Wording:
    message: str = ""
    hint: str


@dataclass(frozen=True, kw_only=True)
class Entry:
    levels: tuple[Level, ...]
    """The first level is the default. Where there are several, each finding names its own."""
    meaning: str
    """This sentence goes into the manual and into share.md, so it has no links."""
    causes: str = ""
    """The manual gives these usual causes, with what to try."""
    hint: str = ""
    """A finding has this hint unless it is given one that fits its own case."""
    variants: Mapping[Variant, Wording] = field(default_factory=dict)

    def hint_in(self, variant: Variant) -> str:
        return self.variants[variant].hint if variant in self.variants else self.hint
