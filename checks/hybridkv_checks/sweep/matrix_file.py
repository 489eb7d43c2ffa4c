"""Reads a matrix from TOML. Every complaint names the file and the line."""

import difflib
import os
import re
import shlex
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from hybridkv.errors import UsageError
from hybridkv.inputs import is_too_deep
from hybridkv.launch import PairConfig
from hybridkv.secrecy import masked
from hybridkv_checks.scenario.workload import check_allowed
from hybridkv_checks.sweep.matrix import DEFAULT_BAND, DEFAULT_TASK, Matrix, Row, default_name
from hybridkv_checks.sweep.options import SweepOptions
from hybridkv_checks.text_files import read_text
from hybridkv_checks.wording import listed

VERSION = 1
SUITES = ("hybrid-ssm", "sliding-window", "tp")
MAX_MATRIX_BYTES = 1 << 20
MAX_ROWS = 1000
# tomllib takes time and memory by the square of a dotted key's length.
MAX_DOTS_IN_A_LINE = 256


class _Kind(NamedTuple):
    type: Any
    description: str


_TEXT = _Kind(str, "text")
_WHOLE = _Kind(int, "a whole number")
_NUMBER = _Kind(int | float, "a number")
_FLAGS = _Kind(str | list[str | int | float], "flags, as one string or a list of text and numbers")
_NAMES = _Kind(str | list[str], "a name or a list of names")
_TABLE = _Kind(dict[str, str | int | float], "a table of variables, each text or a number")
_ROWS = _Kind(list[dict[str, Any]], "a list of [[row]] tables")
_SHARED_KEYS = {
    **dict.fromkeys(("model", "stand_in", "connector"), _TEXT),
    **dict.fromkeys(("prefill_tp", "decode_tp"), _WHOLE),
    **dict.fromkeys(("expected", "band"), _NUMBER),
    **dict.fromkeys(("args", "prefill_args", "decode_args"), _FLAGS),
    **dict.fromkeys(("env", "prefill_env", "decode_env"), _TABLE),
    "allow": _NAMES,
}
_ROW_KEYS = {"name": _TEXT, **_SHARED_KEYS}
_TOP_KEYS = {
    **dict.fromkeys(("version", "shots", "max_tokens"), _WHOLE),
    "task": _TEXT,
    "row": _ROWS,
    **_SHARED_KEYS,
}
_ROW_HEADER = re.compile(r"\s*\[\[\s*rows?\s*\]\]", re.IGNORECASE)


def load_suite(name: str) -> Matrix:
    """Loads a built-in matrix: "hybrid-ssm", "sliding-window" or "tp"."""
    if name not in SUITES:
        raise UsageError(f"There is no suite {name!r}.", f"The suites are {listed(SUITES)}.")
    return _MatrixFile(Path(__file__).with_name("suites") / f"{name}.toml").read(name)


def load_matrix(path: str | os.PathLike[str]) -> Matrix:
    """Keys above the first [[row]] hold for every row. A row's lists and tables add to them."""
    return _MatrixFile(Path(path)).read(Path(path).name)


class _MatrixFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._text = read_text(path, MAX_MATRIX_BYTES)
        self._lines = self._text.split("\n")
        self._headers = [n for n, line in enumerate(self._lines) if _ROW_HEADER.match(line)]

    def read(self, name: str) -> Matrix:
        top = self._checked(self._parsed(), None)
        if top.get("version", VERSION) != VERSION:
            with self._blaming(None, "version"):
                raise UsageError(f"version is {top['version']}; this release reads {VERSION}.")
        if not top.get("row"):
            raise UsageError(f"{self._path} has no rows.", "Start each row with a line [[row]].")
        if len(top["row"]) > MAX_ROWS:
            raise UsageError(f"{self._path} has more than the limit of {MAX_ROWS:,} rows.")
        rows: list[Row] = []
        for index, table in enumerate(top["row"]):
            rows.append(self._row(top, index, table, [row.name for row in rows]))
        shots, max_tokens = top.get("shots"), top.get("max_tokens")
        with self._blaming(None):
            SweepOptions(shots=shots, max_tokens=max_tokens)
        task = self._beside(top.get("task", DEFAULT_TASK))
        return Matrix(name=name, rows=rows, task=task, shots=shots, max_tokens=max_tokens)

    def _parsed(self) -> dict[str, Any]:
        # TOML would make [[row]] and [[Row]] two lists, and lose the order between them.
        lines = [_ROW_HEADER.sub("[[row]]", line, count=1) for line in self._lines]
        for index, written in enumerate(lines):
            if written.count(".") > MAX_DOTS_IN_A_LINE:
                raise UsageError(
                    f"{self._path}, line {index + 1}: more than {MAX_DOTS_IN_A_LINE} dots.",
                    "Split the line.",
                )
        too_deep = UsageError(f"{self._path} is nested too deeply to be a matrix.")
        try:
            if is_too_deep(table := tomllib.loads("\n".join(lines))):
                raise too_deep
            return table
        except RecursionError:
            raise too_deep from None
        except ValueError as error:
            reason, _, place = str(error).partition(" (at ")
            line = re.search(r"line (\d+)", place)
            number = line[1] if line else len(self._text.rstrip().split("\n"))
            raise UsageError(f"{self._path}, line {number}: not TOML ({reason}).") from None

    def _checked(self, table: dict[str, Any], index: int | None) -> dict[str, Any]:
        known = _TOP_KEYS if index is None else _ROW_KEYS
        checked: dict[str, Any] = {}
        for written, value in table.items():
            key = written.strip().lower().replace("-", "_")
            with self._blaming(index, written):
                if key not in known:
                    close = difflib.get_close_matches(key, known, n=1)
                    hint = f"Did you mean {close[0]}? " if close else ""
                    hint += f"The keys here are {listed(known, most=20)}."
                    raise UsageError(f"unknown key {written!r}.", hint)
                if key in checked:
                    raise UsageError(f"{key} is given twice.")
                checked[key] = _normal(key, known[key], value)
        return checked

    def _row(self, top: dict[str, Any], index: int, table: Any, taken: list[str]) -> Row:
        own = self._checked(table, index)
        given = top | own

        def words(key: str) -> list[str]:
            return [*top.get(key, ()), *own.get(key, ())]

        def variables(role: str) -> dict[str, str]:
            layers = [source.get(key, {}) for source in (top, own) for key in ("env", role)]
            return {name: value for layer in layers for name, value in layer.items()}

        with self._blaming(index):
            if "model" not in given:
                raise UsageError("the row has no model.")
            config = PairConfig(
                model=self._beside(given["model"]),
                vllm_args=words("args"),
                prefill_args=words("prefill_args"),
                decode_args=words("decode_args"),
                prefill_env=variables("prefill_env"),
                decode_env=variables("decode_env"),
                **{k: given[k] for k in ("connector", "prefill_tp", "decode_tp") if k in given},
            )
            name = own.get("name", default_name(config, taken))
            if name.lower() in map(str.lower, taken):
                raise UsageError(f"an earlier row has the name {name} too.")
            return Row(
                name=name,
                config=config,
                expected=given.get("expected"),
                band=given.get("band", DEFAULT_BAND),
                stand_in=given.get("stand_in"),
                allow=tuple(dict.fromkeys(words("allow"))),
            )

    def _beside(self, name: str) -> str:
        """A path that starts with a dot is relative to the matrix, wherever the sweep is run."""
        return str((self._path.parent / name).absolute()) if name.startswith(".") else name

    @contextmanager
    def _blaming(self, index: int | None, key: str | None = None) -> Iterator[None]:
        try:
            yield
        except UsageError as error:
            line = self._line(index, key or error.message.split()[0].removeprefix("--"))
            raise UsageError(f"{self._path}, line {line}: {error.message}", error.hint) from None

    def _line(self, index: int | None, key: str) -> int:
        """tomllib keeps no positions. This finds the key in its row, or above the rows."""
        edges = [*self._headers, len(self._lines)]
        sections = [range(edges[0])]
        if index is not None and index < len(self._headers):
            sections.insert(0, range(edges[index], edges[index + 1]))
        spelling = "[-_]".join(map(re.escape, re.split("[-_]", key)))
        pattern = re.compile(rf"""(^|[\s{{,\[."']){spelling}["']?\s*[=.\]]""", re.IGNORECASE)
        anywhere = [range(len(self._lines))] if index is None else []
        for section in [*sections, *anywhere]:
            for number in section:
                if pattern.search(self._lines[number].partition("#")[0]):
                    return number + 1
        return sections[0].start + 1


def _quoted(value: Any) -> str:
    try:
        return masked(repr(value)[:200])
    except ValueError:
        return "a number of thousands of digits"


def _normal(key: str, kind: _Kind, value: Any) -> Any:
    try:
        msgspec.convert(value, kind.type)
    except msgspec.ValidationError:
        raise UsageError(f"{key} must be {kind.description}, not {_quoted(value)}.") from None
    items = value.values() if isinstance(value, dict) else value if kind == _FLAGS else ()
    for item in (value, *items):
        if isinstance(item, str) and "\0" in item:
            raise UsageError(f"{key} holds a zero byte, which no command line can.")
        if isinstance(item, int) and abs(item) >= 1 << 63:
            raise UsageError(f"{key} holds a number that is too large for TOML.")
    if kind == _TEXT:
        return value.strip()
    if kind == _NAMES:
        names = [name.strip() for name in ([value] if isinstance(value, str) else value)]
        check_allowed(names, key)
        return names
    if kind == _FLAGS and isinstance(value, str):
        try:
            # Flags that are pasted from a web page come with no-break spaces.
            return shlex.split(value.replace("\xa0", " "))
        except ValueError as error:
            raise UsageError(f"cannot split {key} into words: {str(error).lower()}.") from None
    return value
