"""A journal holds one arm's answers, a line each, written as they come.

Each entry has a `crc` of its content and of all before it. Without one, a changed letter in a key
would turn a finding into an absent field, and a resumed row into a pass.
"""

import os
import threading
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import msgspec

from hybridkv.errors import HybridKVError, UsageError
from hybridkv.files import replace_when_done
from hybridkv.inputs import is_too_deep, open_regular
from hybridkv_checks.report.records import Finding, Status
from hybridkv_checks.report.sweep_results import ScenarioResult
from hybridkv_checks.wording import listed

FORMAT = "hybridkv-answers"
VERSION = 2
MAX_JOURNAL_BYTES = 1 << 30
SHARED_PREFIX = -1
"""This question number marks the request that brings the start of every prompt."""
Key = dict[str, str]
"""A key has a digest of each thing that affects the answers, under that thing's name."""


class Answer(msgspec.Struct, tag="answer", kw_only=True, omit_defaults=True):
    """`text` is None if the request failed. `request` is a digest of what was asked."""

    question: int
    request: str
    text: str | None = None
    error: str | None = None
    drafts: tuple[int, int] | None = None
    """The first number counts the accepted draft tokens, and the second all that were drafted."""
    cached: bool = False
    moved: Status = "not-checked"
    state: Status = "not-checked"
    bytes_compared: int = 0
    blind: list[str] = []
    finding: Finding | None = None
    route: tuple[str, str] | None = None
    """The probe saw the request on this prefill and this decode engine."""


class Remark(msgspec.Struct, tag="remark", kw_only=True):
    """Keeps what a launch showed of the engines, which a resumed row must still report."""

    finding: Finding


class ScenarioRun(msgspec.Struct, tag="scenario", kw_only=True):
    """Keeps what the default scenario found. A resumed row repeats one that is not whole."""

    is_whole: bool
    result: ScenarioResult
    findings: list[Finding]


Entry = Answer | Remark | ScenarioRun


class _Header(msgspec.Struct):
    format: str
    version: int
    key: Key = {}


class Journal:
    """Several threads may add to it at once. The file appears with the first entry."""

    def __init__(self, path: Path, key: Key) -> None:
        self.path, self._key = path, key
        self._lock = threading.Lock()
        self._is_open = False
        self._crc = 0
        self._entries: list[Entry] = []
        if path.exists():
            self._read()

    def entries(self) -> list[Entry]:
        with self._lock:
            return list(self._entries)

    def add(self, entries: Sequence[Entry]) -> None:
        with self._lock:
            if self._is_open:
                self._append(entries)
            else:
                # The file is written anew, which drops a last line that a crash tore.
                self._crc = write_journal(self.path, self._key, [*self._entries, *entries])
                self._is_open = True
            self._entries += entries

    def _append(self, entries: Sequence[Entry]) -> None:
        lines, self._crc = _lines(entries, self._crc)
        try:
            with self.path.open("ab") as file:
                file.write(lines)
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            self._is_open = False
            raise HybridKVError(f"Could not write {self.path}: {error.strerror}.") from None

    def _read(self) -> None:
        header, crc = None, 0
        with open_regular(self.path, MAX_JOURNAL_BYTES) as file:
            for number, line in enumerate(file, 1):
                if not (text := line.removeprefix(b"\xef\xbb\xbf").strip()):
                    continue
                try:
                    fields = msgspec.json.decode(text, type=dict[str, Any])
                except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
                    is_torn = not line.endswith(b"\n") and b"\r" not in text
                    if not is_torn or isinstance(error, msgspec.ValidationError):
                        raise self._damaged(number, error) from None
                    break
                try:
                    if header is None:
                        self._check(header := msgspec.convert(fields, _Header))
                    else:
                        crc = _checked(fields, crc)
                        self._entries.append(msgspec.convert(fields, Entry))
                except (msgspec.ValidationError, ValueError) as error:
                    raise self._damaged(number, error) from None
        if header and self._entries and header.key != self._key:
            changed = [k for k in header.key | self._key if header.key.get(k) != self._key.get(k)]
            raise UsageError(
                f"The answers in {self.path} are of another set-up: {listed(changed)} changed.",
                "Resume with the same command and software, or choose another --out.",
            )

    def _damaged(self, line: int, error: Exception) -> UsageError:
        return UsageError(
            f"{self.path}, line {line}: damaged ({error}).",
            "Delete the file, and its questions are asked again.",
        )

    def _check(self, header: _Header) -> None:
        if header.format != FORMAT or header.version != VERSION:
            raise UsageError(
                f"{self.path} is {header.format} version {header.version}, and this release reads "
                f"{FORMAT} version {VERSION}."
            )


def write_journal(path: Path, key: Key, entries: Iterable[Entry]) -> int:
    """Returns the last entry's `crc`."""
    lines, crc = _lines(entries, 0)
    with replace_when_done(path) as draft:
        draft.write_bytes(msgspec.json.encode(_Header(FORMAT, VERSION, key)) + b"\n" + lines)
    return crc


def _lines(entries: Iterable[Entry], crc: int) -> tuple[bytes, int]:
    lines = []
    for entry in entries:
        fields = msgspec.json.decode(msgspec.json.encode(entry))
        crc = _crc(fields, crc)
        lines.append(msgspec.json.encode(fields | {"crc": crc}) + b"\n")
    return b"".join(lines), crc


def _checked(fields: dict[str, Any], previous: int) -> int:
    if is_too_deep(fields):
        raise ValueError("it is nested too deeply")
    stated = fields.pop("crc", None)
    if stated != (crc := _crc(fields, previous)):
        raise ValueError("it is not as it was written, or a line before it is gone")
    return crc


def _crc(fields: dict[str, Any], previous: int) -> int:
    """Covers the values and not their spelling, so that an editor or jq may save the file again."""
    return zlib.crc32(msgspec.json.encode(fields, order="sorted"), previous)
