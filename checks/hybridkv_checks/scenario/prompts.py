"""Reads the prompts that the user brings."""

import io
import json
import os
import re
import tempfile
import weakref
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, overload

from hybridkv.errors import HybridKVError, UsageError
from hybridkv_checks.text_files import (
    array_items,
    json_values,
    line_chunks,
    parsed_items,
    read_utf8,
    up_to_the_limit,
)

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_KEYS = ("prompt", "messages", "token_ids", "prompt_token_ids")
_FORMS = 'Each line needs one of "prompt" (text or token ids), "messages" or "token_ids".'
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")
_MOST_BYTES_IN_MEMORY = 32 << 20
_FIRST_LINE_BYTES = 16 << 20
# A bracket alone starts indented JSON, as jq writes it.
_JSON_START = re.compile(r'\s*(\{\s*"|\[\s*\{|(\[[\d\s,]+\]|[{[])\s*$)')


@dataclass(frozen=True)
class Prompt:
    """The content is text, chat messages or token ids. Reports show only the label."""

    label: str
    content: str | list[dict[str, Any]] | list[int]

    @property
    def token_ids(self) -> list[int] | None:
        if isinstance(self.content, str):
            return None
        ids = [token for token in self.content if isinstance(token, int)]
        return ids or None


class PromptFile(Sequence[Prompt]):
    """Checks a whole file, and builds each prompt only when it is asked for, by one thread.

    As Python's objects, prompts take several times the file's size. So they wait as JSON, which
    moves to a nameless temporary file once it is large. The user's file may be a pipe, or change.
    """

    def __init__(self, path: Path) -> None:
        self._file = tempfile.SpooledTemporaryFile(_MOST_BYTES_IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._offsets = array("Q")
        try:
            for prompt in _prompts(path):
                self._offsets.append(self._file.tell())
                self._file.write(json.dumps([prompt.label, prompt.content]).encode() + b"\n")
            self._file.flush()
        except OSError as error:
            with suppress(OSError):
                self._file.close()
            raise HybridKVError(
                f"Could not keep the prompts of {path} in a temporary file: {error.strerror}.",
                "Set TMPDIR to a folder with more room.",
            ) from None

    def __len__(self) -> int:
        return len(self._offsets)

    @overload
    def __getitem__(self, index: int) -> Prompt: ...

    @overload
    def __getitem__(self, index: slice) -> list[Prompt]: ...

    def __getitem__(self, index: int | slice) -> Prompt | list[Prompt]:
        if isinstance(index, slice):
            return [self[number] for number in range(len(self))[index]]
        self._file.seek(self._offsets[index])
        return Prompt(*json.loads(self._file.readline()))


def load_prompts(path: str | os.PathLike[str]) -> list[Prompt]:
    """Reads one prompt from each line that is not blank: plain text, or JSON Lines.

    The name decides for .txt, .jsonl, .ndjson and .json, and otherwise the first line does.
    """
    return list(_prompts(Path(path)))


def _prompts(path: Path) -> Iterator[Prompt]:
    place = None
    for place, value in up_to_the_limit(path, _records(path)):
        yield Prompt(f"{path.name}, {place}", _content(value, f"{path}, {place}"))
    # With no prompts, the run would fall back on random ones, and pass without the user's.
    if place is None:
        raise UsageError(f"{path} holds no prompts.")


def _records(path: Path) -> Iterator[tuple[str, Any]]:
    """Yields each record, unchecked, with its place in the file."""
    utf8, suffix = read_utf8(path), path.suffix.lower()
    if suffix in _JSON_SUFFIXES or (suffix != ".txt" and _JSON_START.match(_first_line(utf8))):
        return _json_records(path, utf8)
    lines = (line for chunk in line_chunks(utf8) for line in chunk.removesuffix("\n").split("\n"))
    return ((f"line {number}", line) for number, line in enumerate(lines, 1) if line.strip())


def _first_line(utf8: bytes) -> str:
    """Skips blank lines. A long line is cut, since it may be a whole array."""
    file = io.BytesIO(utf8)
    while line := file.readline(_FIRST_LINE_BYTES).decode(errors="ignore"):
        if line.strip():
            break
    return line


def _json_records(path: Path, utf8: bytes) -> Iterator[tuple[str, Any]]:
    """An array of records reads as its items do. One that fills the file is parsed item by item."""
    items = array_items(utf8)
    if not all(map(_is_message, parsed_items(path, items, _FORMS))):
        yield from _numbered(parsed_items(path, items, _FORMS))
        return
    for line, value in json_values(path, line_chunks(utf8), _FORMS):
        if isinstance(value, list) and value and not _are_ids(value) and not _are_messages(value):
            yield from _numbered(value)
        else:
            yield f"line {line}", value


def _numbered(items: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    return ((f"item {number}", item) for number, item in enumerate(items, 1))


def _content(value: Any, place: str) -> Any:
    key = None
    if isinstance(value, dict):
        fields = {name.strip().lower(): item for name, item in value.items() if item is not None}
        keys = [key for key in _KEYS if key in fields]
        if len(keys) != 1:
            problem = f"has both {keys[0]} and {keys[1]}" if keys else "has no prompt"
            raise UsageError(f"{place} {problem}; its keys are {list(fields)[:20]}.", _FORMS)
        key, value = keys[0], fields[keys[0]]
    if isinstance(value, str | list) and not value:
        raise UsageError(f"{place} has an empty prompt.")
    if _LONE_SURROGATE.search(json.dumps(value, ensure_ascii=False)):
        raise UsageError(f"{place} holds half of a character: a \\u escape has lost its partner.")
    if isinstance(value, str) and key in (None, "prompt"):
        return value
    if _are_ids(value) and key != "messages":
        return value
    if _are_messages(value) and key in (None, "messages"):
        return value
    wanted = {
        None: "text, chat messages or token ids",
        "prompt": "text or a list of token ids",
        "messages": 'a list of objects, each with a "role"',
    }.get(key, "a list of whole numbers from 0 up")
    raise UsageError(f"{place}: {key or 'a prompt'} must be {wanted}.", _FORMS)


def _are_ids(value: Any) -> bool:
    return isinstance(value, list) and all(type(item) is int and item >= 0 for item in value)


def _are_messages(value: Any) -> bool:
    return isinstance(value, list) and all(map(_is_message, value))


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and "role" in value
