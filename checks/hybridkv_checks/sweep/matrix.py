"""Holds the rows of a sweep, and the choice among them."""

import fnmatch
import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from hybridkv.errors import UsageError
from hybridkv.launch import PairConfig
from hybridkv_checks.scenario.workload import check_allowed
from hybridkv_checks.wording import listed

DEFAULT_TASK = "gsm8k"
DEFAULT_BAND = 0.05
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._+-]{0,99}")


@dataclass(frozen=True, kw_only=True)
class Row:
    """`stand_in` is the toy that takes the model's place on a machine with no GPU."""

    name: str
    config: PairConfig
    expected: float | None = None
    band: float = DEFAULT_BAND
    stand_in: str | None = None
    allow: Sequence[str] = ()
    """These known bugs of vLLM are warnings, on the requests that meet their condition."""

    def __post_init__(self) -> None:
        check_allowed(self.allow, "allow")
        if not _NAME.fullmatch(self.name):
            raise UsageError(
                f"name must be up to 100 letters, digits and . _ + -, not {self.name!r}."
            )
        for key in ("expected", "band"):
            value = getattr(self, key)
            if value is not None and not (math.isfinite(value) and 0 <= value <= 1):
                raise UsageError(f"{key} must be from 0 to 1, such as 0.05, not {value!r}.")
        if self.stand_in is not None and not self.stand_in.startswith("toy:"):
            raise UsageError(f"stand_in must be toy:NAME, not {self.stand_in!r}.")


@dataclass(frozen=True, kw_only=True)
class Matrix:
    """The rows' expected scores belong to `task`, and to `shots` and `max_tokens` if given."""

    name: str
    rows: Sequence[Row]
    task: str = DEFAULT_TASK
    shots: int | None = None
    max_tokens: int | None = None

    def __post_init__(self) -> None:
        if not self.rows:
            raise UsageError(f"{self.name} has no rows.")
        # Rows name folders, and some file systems ignore letter case.
        [(name, count)] = Counter(row.name.lower() for row in self.rows).most_common(1)
        if count > 1:
            raise UsageError(f"{self.name} has {count} rows with the name {name}.")

    def only(self, patterns: Sequence[str]) -> "Matrix":
        """Returns the rows whose name or model holds one of the patterns, which may have * and
        ?.
        """
        chosen: set[str] = set()
        for pattern in patterns:
            if not (names := self._matching(pattern.strip().lower())):
                raise UsageError(
                    f"--only {pattern} matches no row.",
                    f"The rows are {listed((row.name for row in self.rows), most=30)}.",
                )
            chosen |= names
        return replace(self, rows=[row for row in self.rows if row.name in chosen])

    def _matching(self, pattern: str) -> set[str]:
        """A row's whole name means that row alone, even if it is part of another's."""
        return {row.name for row in self.rows if row.name.lower() == pattern} or {
            row.name
            for row in self.rows
            for text in (row.name, row.config.model)
            if pattern and fnmatch.fnmatchcase(text.lower(), f"*{pattern}*")
        }

    def on_model(self, model: str) -> "Matrix":
        """Returns this model's rows, or else each of the matrix's shapes with no expected score."""
        if own := [row for row in self.rows if row.config.model.lower() == model.lower()]:
            return replace(self, rows=own)
        # Flags for both engines belong to a model. Those of one role make up the shape.
        configs = dict.fromkeys(replace(row.config, model=model, vllm_args=()) for row in self.rows)
        return replace(self, rows=named_rows(list(configs)))


def default_name(config: PairConfig, taken: Sequence[str] = ()) -> str:
    model = config.model.rstrip("/").rpartition("/")[2].removeprefix("toy:")
    stem = re.sub(r"[^A-Za-z0-9._+]+", "-", model).strip("-._+")[:80] or "model"
    name = first = f"{stem}-{config.prefill_tp}-{config.decode_tp}"
    number = 1
    while name.lower() in map(str.lower, taken):
        number += 1
        name = f"{first}.{number}"
    return name


def named_rows(configs: Sequence[PairConfig]) -> list[Row]:
    rows: list[Row] = []
    for config in configs:
        rows.append(Row(name=default_name(config, [row.name for row in rows]), config=config))
    return rows
