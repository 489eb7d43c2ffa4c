"""Reads text as people and their editors save it."""

import io
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from charset_normalizer.utils import identify_sig_or_bom

from hybridkv.errors import UsageError
from hybridkv.inputs import MAX_DEPTH, is_too_deep, read_limited

_Record = TypeVar("_Record")

MAX_TEXT_BYTES = 256 << 20
MAX_LINES = 10_000_000
MAX_RECORDS = 1_000_000
_CHUNK_SIZE = 1 << 20
_BETWEEN_VALUES = re.compile(r"[\s,]*")
_ARRAY_OF_RECORDS = re.compile(rb'\s*\[\s*[{["]')


def read_text(path: Path, max_bytes: int = MAX_TEXT_BYTES) -> str:
    """Reads UTF-8, or what a byte-order mark names, and makes each line ending a newline."""
    return read_utf8(path, max_bytes).decode()


def read_utf8(path: Path, max_bytes: int = MAX_TEXT_BYTES) -> bytes:
    """Returns the text of `read_text` as UTF-8.

    One emoji makes a string take four bytes for each character, so a large file is best not one.
    """
    content = read_limited(path, max_bytes)
    encoding = identify_sig_or_bom(content)[0] or "utf_8"
    file, utf8 = io.TextIOWrapper(io.BytesIO(content), encoding), io.BytesIO()
    lines, starts_line = 0, True
    try:
        while chunk := file.read(_CHUNK_SIZE):
            if "\0" in chunk:
                message = f"{path} is not UTF-8 text: it holds zero bytes."
                raise UsageError(message, "Save it as UTF-8.")
            if (lines := lines + chunk.count("\n")) > MAX_LINES:
                raise UsageError(f"{path} has more than the limit of {MAX_LINES:,} lines.")
            # Files that were joined with `cat` have a mark at the start of later lines too.
            unmarked = chunk.removeprefix("\ufeff") if starts_line else chunk
            utf8.write(unmarked.replace("\n\ufeff", "\n").encode())
            starts_line = chunk.endswith("\n")
    except UnicodeDecodeError as error:
        # The error counts from the start of the bytes that were read last.
        offset = file.buffer.tell() - len(error.object) + error.start
        line = content[:offset].decode(encoding, "replace").count("\n") + 1
        raise UsageError(
            f"{path}, line {line}: not {encoding.upper().replace('_', '-')} text ({error.reason}).",
            "If the file is whole, save it again as UTF-8.",
        ) from None
    return utf8.getvalue()


def line_chunks(utf8: bytes) -> Iterator[str]:
    """Yields the text in runs of whole lines."""
    file = io.BytesIO(utf8)
    while chunk := file.read(_CHUNK_SIZE) + file.readline():
        yield chunk.decode()


def array_items(utf8: bytes) -> list[msgspec.Raw]:
    """Returns the items, unparsed and not copied, if the text is one array of strict JSON.

    It returns none for any other text, which `json_values` then reads or explains.
    """
    if _ARRAY_OF_RECORDS.match(utf8):
        with suppress(msgspec.DecodeError, RecursionError):
            return msgspec.json.decode(utf8, type=list[msgspec.Raw])
    return []


def parsed_items(path: Path, items: Iterable[msgspec.Raw], hint: str) -> Iterator[Any]:
    for number, item in enumerate(items, 1):
        try:
            value = json.loads(bytes(item))
        except (ValueError, RecursionError):
            raise UsageError(f"{path}, item {number}: too deep or too long.", hint) from None
        if len(item) > MAX_DEPTH and is_too_deep([value]):
            raise UsageError(f"{path}, item {number}: nested more than {MAX_DEPTH} deep.", hint)
        yield value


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
