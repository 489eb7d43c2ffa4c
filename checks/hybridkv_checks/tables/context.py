"""Holds what the rules share while they judge one engine."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Unpack

from hybridkv.probe.tables.records import Forward, Layout, Table
from hybridkv_checks.report.catalogue import Code
from hybridkv_checks.report.where import TableExcerpt, Where
from hybridkv_checks.tables.owners import NULL_BLOCK, Owners, TableCell
from hybridkv_checks.tables.violations import ViolationLog

_SHOWN_COLUMNS = 32


@dataclass
class ScanContext:
    role: str
    layout: Layout
    violations: ViolationLog
    owners: Owners = field(default_factory=Owners)
    counts: Counter[str] = field(default_factory=Counter)
    kernel_row: Callable[[str], list[int]] | None = None
    """This returns a request's row of the attention table being judged, as its kernels have it."""

    def where(
        self,
        forward: Forward,
        table: Table | None,
        row: int | None = None,
        /,
        **more: Unpack[Where],
    ) -> Where:
        where: Where = {"engine": self.role, "step": forward.step, "rank": forward.rank}
        if row is not None:
            where["request"] = forward.requests[row]
            where["queries"] = [forward.starts[row], forward.stops[row]]
        if table is not None:
            where |= {"group": table.group, "layer": table.layers[0]}
            if row is not None and "column" in more:
                where["table_row"] = self._table_row(forward, table, row, more)
        return where | more

    def _table_row(self, forward: Forward, table: Table, row: int, place: Where) -> TableExcerpt:
        """Returns the scheduler's row and the kernels', around the column of a finding."""
        request, column = forward.requests[row], place["column"]
        owned = self.owners.table(request, table.group)
        given: dict[int, int | None] = {}
        live = None
        if table.kind != "state" and self.kernel_row:
            given = dict(enumerate(self.kernel_row(request)))
            live = [table.cutoff(forward.starts[row]), -(-forward.stops[row] // table.block_size)]
        given.setdefault(column, place.get("block"))
        width = max(len(owned), max(given) + 1)
        first = max(min(column - _SHOWN_COLUMNS // 2, width - _SHOWN_COLUMNS), 0)
        columns = range(first, min(first + _SHOWN_COLUMNS, width))
        return {
            "first_column": first,
            "scheduler": [self.owners.entry(request, table.group, at) for at in columns],
            "kernel": [given.get(at) for at in columns],
            "live": live,
        }

    def check_live(self, forward: Forward, table: Table, row: int, column: int, block: int) -> bool:
        """Says whether an entry that the step needs names the block that the request owns there."""
        owners = self.owners
        owned = owners.entry(forward.requests[row], table.group, column)
        if 0 < block == owned < self.layout.num_blocks and block not in owners.free:
            return True
        code: Code
        if not 0 <= block < self.layout.num_blocks:
            code = "live-entry-out-of-range"
            fault = f"names block {block}, in a pool of {self._pool()}"
        elif block == NULL_BLOCK:
            code = "live-entry-null"
            fault = "is the null block"
        elif block == owned or owned == NULL_BLOCK or not any(owners.of(block)):
            code = "live-entry-freed"
            fault = f"names block {block}, which the request no longer holds"
        else:
            code = "live-entry-foreign"
            fault = f"names block {block}, and the request's is {owned}"
        first = column * table.block_size
        tokens = f"the entry for tokens {first:,} to {first + table.block_size - 1:,}"
        entry = "the entry for its recurrent state" if table.kind == "state" else tokens
        has = "the null block" if owned == NULL_BLOCK else f"block {owned}"
        details = [f"The scheduler has {has} there, in column {column}."]
        if code in ("live-entry-freed", "live-entry-foreign"):
            is_free = block in owners.free
            details.append(f"Block {block} {'is free' if is_free else owners.text(block)}.")
        self.violations.add(
            code,
            f"A step from token {forward.starts[row]:,} needs {entry}, and it {fault}.",
            self.where(forward, table, row, column=column, block=block),
            *details,
        )
        return False

    def note_second_owner(self, forward: Forward, table: Table, row: int, column: int) -> None:
        """The row writes to its block in this column, which it does not have to itself."""
        ours = TableCell(forward.requests[row], table.group, column)
        block = self.owners.entry(*ours)
        other = next(place for place in self.owners.of(block) if place != ours)
        self.violations.add(
            "block-two-owners",
            f"Block {block} is written to while it has two owners.",
            self.where(forward, table, row, column=column, block=block, other=other.request),
            f"It is in {ours.text()}, and in {other.text()}.",
        )

    def _pool(self) -> str:
        return f"{self.layout.num_blocks:,}"
