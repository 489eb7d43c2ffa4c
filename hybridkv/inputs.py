"""Limits the files that users name, which may be endless, silent or built to explode."""

import io
import os
import select
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from hybridkv.errors import UsageError

MAX_DEPTH = 64
PIPE_SECONDS = 10.0
_CHUNK_BYTES = 1 << 20


def read_limited(path: Path, limit: int) -> bytes:
    """Reads a file or a pipe. Raises `UsageError` past `limit` bytes, or if a pipe goes silent."""
    content = io.BytesIO()
    with _opened(path, limit) as file:
        poller = select.poll()
        poller.register(file, select.POLLIN)
        while poller.poll(PIPE_SECONDS * 1000):
            if not (chunk := os.read(file.fileno(), _CHUNK_BYTES)):
                return content.getvalue()
            content.write(chunk)
            if content.tell() > limit:
                raise too_large(path, limit)
    raise UsageError(
        f"Nothing came from {path} for {PIPE_SECONDS:g} s.", "Save its content to a file first."
    )


@contextmanager
def open_regular(path: Path, limit: int) -> Iterator[BinaryIO]:
    """Refuses a pipe or a device, since neither can be read out of order or more than once."""
    with _opened(path, limit) as file:
        if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            raise UsageError(f"{path} is a pipe or a device.", "Save its content to a file first.")
        yield file


@contextmanager
def _opened(path: Path, limit: int) -> Iterator[BinaryIO]:
    def without_waiting(name: str, flags: int) -> int:
        # A plain open of a named pipe waits for a writer, for ever.
        return os.open(name, flags | os.O_NONBLOCK)

    try:
        with open(path, "rb", opener=without_waiting) as file:
            if os.fstat(file.fileno()).st_size > limit:
                raise too_large(path, limit)
            yield file
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror or error}.") from None


def too_large(what: object, limit: int) -> UsageError:
    shift, unit = next(
        u for u in ((30, "GiB"), (20, "MiB"), (10, "KiB"), (0, "B")) if limit >> u[0]
    )
    return UsageError(f"{what} is larger than the limit of {limit >> shift:,} {unit}.")


def is_too_deep(value: Any) -> bool:
    """A parser may take what later overflows the stack, so its own refusal is not enough."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        nests = [node for node in level if isinstance(node, dict | list)]
        level = [item for n in nests for item in (n.values() if isinstance(n, dict) else n)]
        if not level:
            return False
    return True
