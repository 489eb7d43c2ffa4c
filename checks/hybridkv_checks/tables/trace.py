"""Defines a trace's events, and writes and reads its file.

The file is a line with the format's name and version, and then frames: a length and a CRC-32, each
four bytes and little-endian, and one event in MessagePack. `Begin` is first and `End` is last.
"""

import os
import struct
import weakref
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from hybridkv.errors import HybridKVError, UsageError
from hybridkv.files import draft_of
from hybridkv.inputs import is_too_deep, open_regular
from hybridkv.probe.cache_plan.records import CachePlan
from hybridkv.probe.tables.records import Layout, StepRecord
from hybridkv_checks.report.records import Finding
from hybridkv_checks.tables.trace_limits import TraceLimits

VERSION = 1
MAX_FRAME_BYTES = 64 << 20
MAX_FILE_BYTES = 4 << 30

_NAME = b"hybridkv-table-trace "
_FRAME = struct.Struct("<II")


class Begin(msgspec.Struct, tag=True):
    environment: dict[str, Any]
    settings: dict[str, Any] = {}
    allowed: list[str] = []
    """These known bugs of vLLM are warnings."""


class TracedEngine(msgspec.Struct, tag="Engine"):
    role: str
    layout: Layout
    pool_blocks: int
    plan: CachePlan | None = None
    """This tells which known bugs the engine has. Without it, no fault is put under a name."""


class Steps(msgspec.Struct, tag=True):
    role: str
    records: list[StepRecord]


class Resumed(msgspec.Struct, tag=True, kw_only=True):
    """Compares a request's state after a prefix hit with that of its tokens computed afresh."""

    role: str
    request: str
    tokens: int
    bytes_compared: int
    where: dict[str, Any] | None = None
    """This is the first place that is wrong."""
    account: list[str] = []
    unjudged: str | None = None
    """This says why some or all of the state could not be judged."""


class End(msgspec.Struct, tag=True, kw_only=True):
    requests: int = 0
    outputs_digest: str | None = None
    gaps: list[Finding] = []
    """These say why the workload did not run as planned."""
    errors: list[Finding] = []
    """The trial of an offloader found these, before the steps were traced."""
    checksum: int = 0
    """This CRC-32 covers the earlier frames' lengths and CRCs, so that none can go missing."""


Event = Begin | TracedEngine | Steps | Resumed | End


class TraceWriter:
    """A trace that outgrows `limit`, or the disk, loses its later steps and says so.

    It has a hidden name until `close` has written its end.
    """

    def __init__(self, path: Path, limit: int = MAX_FILE_BYTES) -> None:
        self._path, self._draft, self._limit = path, draft_of(path), limit
        self.problem: str | None = None
        if os.path.lexists(path):
            raise UsageError(f"{path} exists already.", "Save the trace elsewhere.")
        self._remove_draft = weakref.finalize(self, self._draft.unlink, missing_ok=True)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._draft.write_bytes(name := b"%s%d\n" % (_NAME, VERSION))
            self._file = self._draft.open("r+b", buffering=0)
        except OSError as error:
            self._remove_draft()
            raise HybridKVError(f"Could not write {path}: {error.strerror}.") from None
        # This lists the file's size and `End.checksum` after each whole frame. An interrupt may
        # leave further bytes in the file.
        self._whole = [(len(name), 0)]

    def add(self, event: Event) -> None:
        if self.problem:
            return
        body = msgspec.msgpack.encode(event)
        if len(body) > MAX_FRAME_BYTES and isinstance(event, Steps) and len(event.records) > 1:
            half = len(event.records) // 2
            self.add(Steps(event.role, event.records[:half]))
            self.add(Steps(event.role, event.records[half:]))
        else:
            self._write(body)

    def close(self, end: End) -> None:
        """On a full disk, the last steps make room for the end. If none fits, no file is left."""
        try:
            # After the first try, the end has a gap to name, so the same frames get a second.
            has_ended = self._end(end) or self._end(end)
            while not has_ended and len(self._whole) > 2:
                self._whole.pop()
                has_ended = self._end(end)
            if has_ended:
                os.fsync(self._file.fileno())
                os.replace(self._draft, self._path)
            else:
                self.problem = f"{self.problem}, and none of it was kept"
        except OSError as error:
            self.problem = (
                f"writing {self._path} failed ({error.strerror}), and none of it was kept"
            )
        finally:
            self.discard()

    def discard(self) -> None:
        self._file.close()
        self._remove_draft()

    def _end(self, end: End) -> bool:
        gaps = list(end.gaps)
        if self.problem:
            message = f"The saved trace lacks its later steps: {self.problem}."
            gaps.append(Finding.of("trace-incomplete", message))
        end = msgspec.structs.replace(end, gaps=gaps, checksum=self._whole[-1][1])
        self._file.truncate(self._whole[-1][0])
        return len(self._whole) > 1 and self._write(msgspec.msgpack.encode(end))

    def _write(self, body: bytes) -> bool:
        head, (size, checksum) = _FRAME.pack(len(body), zlib.crc32(body)), self._whole[-1]
        frame = memoryview(head + body)
        if len(body) > MAX_FRAME_BYTES or size + len(frame) > self._limit:
            self.problem = "it reached the format's size limit"
            return False
        try:
            self._file.seek(size)
            while frame:
                frame = frame[self._file.write(frame) :]
        except OSError as error:
            self.problem = f"writing {self._path} failed ({error.strerror})"
            return False
        self._whole.append((self._file.tell(), zlib.crc32(head, checksum)))
        return True


def read_trace(path: Path) -> Iterator[Event]:
    """Holds one frame at a time. Raises `UsageError` on reaching anything that is not whole."""
    with open_regular(path, MAX_FILE_BYTES) as file:
        _check_name(path, file.readline(64))
        yield from _events(path, file)


def _check_name(path: Path, line: bytes) -> None:
    version = line.removeprefix(_NAME).strip()
    if not line.startswith(_NAME) or not version.isdigit():
        raise UsageError(f"{path} is not a table trace.", "`scan-tables --save` writes one.")
    if int(version) != VERSION:
        raise UsageError(f"{path} has version {int(version)}, and this release reads {VERSION}.")


def _events(path: Path, file: BinaryIO) -> Iterator[Event]:
    decoder, limits = msgspec.msgpack.Decoder(Event), TraceLimits()
    frames = so_far = 0

    def read(count: int) -> bytes:
        if len(data := file.read(count)) < count:
            raise UsageError(f"{path} is cut off, after {frames:,} whole frames.")
        return data

    def damaged(reason: object) -> UsageError:
        return UsageError(f"{path} is damaged at frame {frames + 1:,}: {reason}.")

    while True:
        length, checksum = _FRAME.unpack(head := read(_FRAME.size))
        if length > MAX_FRAME_BYTES:
            raise damaged(f"it claims {length:,} bytes, and the limit is {MAX_FRAME_BYTES:,}")
        if zlib.crc32(body := read(length)) != checksum:
            raise damaged("its checksum is wrong")
        try:
            event: Event = decoder.decode(body)
            _check_size(event, limits)
        except (msgspec.DecodeError, ValueError, TypeError, OverflowError, RecursionError) as error:
            raise damaged(error) from None
        if isinstance(event, Begin) != (frames == 0):
            raise damaged("a trace begins once, with its first frame")
        if isinstance(event, End) and file.read(1):
            raise damaged("more follows the trace's end")
        if isinstance(event, End) and event.checksum != so_far:
            raise damaged("some frame before it is missing or out of place")
        yield event
        if isinstance(event, End):
            return
        frames, so_far = frames + 1, zlib.crc32(head, so_far)


def _check_size(event: Event, limits: TraceLimits) -> None:
    if isinstance(event, TracedEngine):
        limits.add_engine(event.layout)
    elif isinstance(event, Steps):
        for record in event.records:
            limits.add_record(event.role, record)
    # The other events have free fields, which go into the report and so must fit JSON.
    elif is_too_deep(msgspec.json.decode(msgspec.json.encode(event))):
        raise ValueError("it is nested too deeply")
