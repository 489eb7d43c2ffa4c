"""Reads text as people and their editors save it."""

import io
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from charset_normalizer.utils import identify_sig_or_bom

from hybridkv.errors import UsageError
from hybridkv.inputs import MAX_DEPTH, is_too_deep, read_limited

_Record = TypeVar("_Record")

MAX_TEXT_BYTES = 256 << 20
MAX_LINES = 10_000_000
MAX_RECORDS = 1_000_000
_CHUNK_CHARACTERS = 1 << 20
_BETWEEN_VALUES = re.compile(r"[\s,]*")


def read_text(path: Path, max_bytes: int = MAX_TEXT_BYTES) -> str:
    """Reads UTF-8, or what a byte-order mark names, and makes each line ending a newline."""
    return "".join(read_chunks(path, max_bytes))


def read_chunks(path: Path, max_bytes: int = MAX_TEXT_BYTES) -> Iterator[str]:
    """Yields the text of `read_text` in runs of whole lines.

    One emoji makes a string take four bytes for each character, so a large file is best not joined.
    """
    content = read_limited(path, max_bytes)
    encoding = identify_sig_or_bom(content)[0] or "utf_8"
    file, lines = io.TextIOWrapper(io.BytesIO(content), encoding), 0
    try:
        while chunk := file.read(_CHUNK_CHARACTERS) + file.readline():
            if "\0" in chunk:
                message = f"{path} is not UTF-8 text: it holds zero bytes."
                raise UsageError(message, "Save it as UTF-8.")
            if (lines := lines + chunk.count("\n")) > MAX_LINES:
                raise UsageError(f"{path} has more than the limit of {MAX_LINES:,} lines.")
            # Files that were joined with `cat` have a mark at the start of later lines too.
            yield chunk.removeprefix("\ufeff").replace("\n\ufeff", "\n")
    except UnicodeDecodeError as error:
        # The error counts from the start of the bytes that were read last.
        offset = file.buffer.tell() - len(error.object) + error.start
        line = content[:offset].decode(encoding, "replace").count("\n") + 1
        raise UsageError(
            f"{path}, line {line}: not {encoding.upper().replace('_', '-')} text ({error.reason}).",
            "If the file is whole, save it again as UTF-8.",
        ) from None


def up_to_the_limit(path: Path, records: Iterable[_Record]) -> Iterator[_Record]:
    for count, record in enumerate(records, 1):
        if count > MAX_RECORDS:
            raise UsageError(f"{path} has more than the limit of {MAX_RECORDS:,} records.")
        yield record


def json_values(path: Path, chunks: Iterable[str], hint: str) -> Iterator[tuple[int, Any]]:
    """Yields each value with its first line, so that indented objects read like JSON Lines.

    Each chunk must end where a line does.
    """
    decoder, unread = json.JSONDecoder(), iter(chunks)
    text, position, line = "", 0, 1
    while blank := _BETWEEN_VALUES.match(text, position):
        start, line = blank.end(), line + blank[0].count("\n")
        try:
            value, position = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            needs_more = isinstance(error, json.JSONDecodeError) and error.pos == len(text)
            # The text at least doubles, so that a long value is parsed only a few times.
            if needs_more and (more := _take(unread, len(text) - start)):
                text, position = text[start:] + more, 0
                continue
            if start == len(text):
                return
            reason = getattr(error, "msg", "too deep or too long")
            raise UsageError(
                f"{path}, line {line}: cut off, or not JSON ({reason.removesuffix(' at')}).", hint
            ) from None
        if position - start > 2 * MAX_DEPTH and is_too_deep(value):
            raise UsageError(f"{path}, line {line}: nested more than {MAX_DEPTH} deep.", hint)
        yield line, value
        line += text.count("\n", start, position)


def _take(chunks: Iterator[str], characters: int) -> str:
    """Joins chunks until they hold more than so many characters, or none is left."""
    taken = []
    for chunk in chunks:
        taken.append(chunk)
        if (characters := characters - len(chunk)) < 0:
            break
    return "".join(taken)
