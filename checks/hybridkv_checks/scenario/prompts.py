"""Prompts that the user brings."""

import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hybridkv.errors import UsageError
from hybridkv_checks.text_files import json_values, read_text, up_to_the_limit

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_KEYS = ("prompt", "messages", "token_ids", "prompt_token_ids")
_FORMS = 'Each line needs one of "prompt" (text or token ids), "messages" or "token_ids".'
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")
# A bracket alone starts indented JSON, as jq writes it.
_JSON_START = re.compile(r'\s*(\{\s*"|\[\s*\{|(\[[\d\s,]+\]|[{[])\s*$)')


@dataclass(frozen=True)
class Prompt:
    """Text, chat messages or token ids. Reports show the label, and never the content."""

    label: str
    content: str | list[dict[str, Any]] | list[int]

    @property
    def token_ids(self) -> list[int] | None:
        ids = [token for token in self.content if isinstance(token, int)]
        return ids or None


def load_prompts(path: str | os.PathLike[str]) -> list[Prompt]:
    """One prompt for each line that is not blank: plain text, or JSON Lines.

    The name decides for .txt, .jsonl, .ndjson and .json, and otherwise the first line does.
    """
    path = Path(path)
    text = read_text(path)
    if not text.strip():
        raise UsageError(f"{path} holds no prompts.")
    suffix = path.suffix.lower()
    first_line = text.lstrip().partition("\n")[0]
    if suffix in _JSON_SUFFIXES or (suffix != ".txt" and _JSON_START.match(first_line)):
        # With none, the run would fall back on random prompts, and pass without the user's.
        if not (records := up_to_the_limit(path, _records(path, text))):
            raise UsageError(f"{path} holds no prompts.")
        return [
            Prompt(f"{path.name}, {place}", _content(value, f"{path}, {place}"))
            for place, value in records
        ]
    lines = (pair for pair in enumerate(text.split("\n"), 1) if pair[1].strip())
    return [Prompt(f"{path.name}, line {n}", line) for n, line in up_to_the_limit(path, lines)]


def _records(path: Path, text: str) -> Iterator[tuple[str, Any]]:
    """An array of records reads as its items do."""
    for line, value in json_values(path, text, _FORMS):
        if isinstance(value, list) and value and not _are_ids(value) and not _are_messages(value):
            yield from ((f"item {number}", item) for number, item in enumerate(value, 1))
        else:
            yield f"line {line}", value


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
    return isinstance(value, list) and all(isinstance(m, dict) and "role" in m for m in value)
