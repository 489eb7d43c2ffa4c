"""Bounds what a trace may declare. A few bytes of it can ask the judge for gigabytes."""

from collections.abc import Iterator

from hybridkv.probe.tables.records import Edit, Forward, Layout, Schedule, StepRecord

MAX_ENGINES = 1024
MAX_TABLES = 1 << 16
"""This counts the tables of one engine, over all its ranks."""
MAX_KERNEL_BLOCKS = 1 << 16
"""This counts the kernel blocks in one block."""
MAX_ROW_ENTRIES = 1 << 20
MAX_HELD_ENTRIES = 1 << 25
"""This counts the entries in the tables of all requests that hold blocks at one time."""


class TraceLimits:
    """Each method raises `ValueError` past a limit."""

    def __init__(self) -> None:
        self._engines = self._held = 0
        self._longest: dict[tuple[str, str], dict[tuple[int, ...], int]] = {}

    def add_engine(self, layout: Layout) -> None:
        self._engines += 1
        _check("engines", self._engines, MAX_ENGINES)
        _check("tables in an engine", len(layout.tables) * layout.ranks, MAX_TABLES)
        for table in layout.tables:
            _check("kernel blocks in a block", table.split, MAX_KERNEL_BLOCKS)

    def add_record(self, role: str, record: StepRecord) -> None:
        for request in record.released if isinstance(record, Schedule) else ():
            self._held -= sum(self._longest.pop((role, request), {}).values())
        for request, row, edit in _edits(record):
            rows = self._longest.setdefault((role, request), {})
            if (growth := edit.length - rows.get(row, 0)) > 0:
                _check("entries in a row", edit.length, MAX_ROW_ENTRIES)
                rows[row] = edit.length
                self._held += growth
        _check("table entries at one time", self._held, MAX_HELD_ENTRIES)


def _edits(record: StepRecord) -> Iterator[tuple[str, tuple[int, ...], Edit]]:
    if isinstance(record, Schedule):
        yield from ((request, (group,), edit) for request, group, edit in record.edits)
    elif isinstance(record, Forward):
        for table, read in enumerate(record.tables):
            for kind, edits in enumerate((read.edits, read.kernel_edits)):
                for index, edit in edits:
                    if index >= len(record.requests):
                        raise ValueError("it edits the row of no request")
                    yield record.requests[index], (record.rank, table, kind), edit


def _check(what: str, count: int, limit: int) -> None:
    if count > limit:
        raise ValueError(f"it has {count:,} {what}, and the limit is {limit:,}")
