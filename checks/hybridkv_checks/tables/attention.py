"""Holds the rules for an attention table.

An entry is judged when a step first needs it, and again whenever it, the scheduler's entry or its
block's count changes. So every entry stands judged at every step, at the cost of the changes.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

from hybridkv.probe.tables.records import TILE_KEYS, Edit, Forward, NotFinite, Table, TableRead
from hybridkv_checks.report.where import Where
from hybridkv_checks.tables.context import ScanContext
from hybridkv_checks.tables.owners import NULL_BLOCK


@dataclass(slots=True)
class KernelRow:
    """Holds one request's row, as one rank's kernels have it."""

    entries: list[int] = field(default_factory=list)
    kernel_entries: list[int] = field(default_factory=list)
    changed: set[int] = field(default_factory=set)
    live: range | None = None
    """Its last step needed these columns."""
    step: int = 0
    wrong: set[int] = field(default_factory=set)
    stale: dict[int, int] = field(default_factory=dict)
    """This has, by column, each stale entry that has done no harm yet, and the last step to need
    it.
    """


class AttentionRules:
    """Judges one table on one rank."""

    def __init__(self, context: ScanContext, table: Table) -> None:
        self._context, self._table = context, table
        self._rows: dict[str, KernelRow] = {}

    def forget(self, request: str) -> None:
        self._rows.pop(request, None)

    def note_change(self, request: str, column: int) -> None:
        if row := self._rows.get(request):
            row.changed.add(column)

    def judge(self, forward: Forward, read: TableRead) -> None:
        context, table = self._context, self._table
        context.kernel_row = self._entries
        for index in forward.fresh:
            self._rows[forward.requests[index]] = KernelRow(step=forward.step)
        rows = [self._rows[request] for request in forward.requests]
        for index, edit in read.edits:
            _apply(rows[index].entries, edit)
            rows[index].changed.update(edit.columns)
        for index, edit in read.kernel_edits:
            _apply(rows[index].kernel_entries, edit)
            rows[index].changed.update(column // table.split for column in edit.columns)

        entries, size = 0, table.block_size
        for index, row in enumerate(rows):
            live = range(table.cutoff(forward.starts[index]), -(-forward.stops[index] // size))
            if row.changed or live != row.live:
                self._judge_changes(forward, index, row, live)
            if row.stale:
                self._judge_stale(forward, index, row, read.stale_not_finite)
            row.step = forward.step
            entries += len(live)
        context.counts["entries"] += entries
        self._judge_writes(forward, rows, read.slots)
        if "values" not in table.unchecked:
            self._judge_values(forward, rows, read)
        for index, drafted in enumerate(read.drafted):
            self._judge_draft(forward, index, *drafted)

    def _entries(self, request: str) -> list[int]:
        return self._rows[request].entries

    def _judge_draft(self, forward: Forward, index: int, token: int, slot: int, entry: int) -> None:
        """A draft model writes beyond the step's tokens, to blocks that are allocated ahead."""
        context, table = self._context, self._table
        column, offset = divmod(token, table.block_size)
        block = context.owners.entry(forward.requests[index], table.group, column)
        context.counts["draft_slots"] += 1
        if block and slot == block * table.block_size + offset:
            is_its_own = context.check_live(forward, table, index, column, entry)
            if is_its_own and context.owners.is_shared(block):
                context.note_second_owner(forward, table, index, column)
            return
        written = slot // table.block_size
        due = f"its slot is {block * table.block_size + offset}"
        context.violations.add(
            "draft-slot-wrong",
            f"The draft model writes token {token:,} to slot {slot}, but "
            f"{due if block else 'the request has no block for it'}.",
            context.where(forward, table, index, column=column, block=written),
            f"That is in block {written}, which {context.owners.text(written)}.",
        )

    def _judge_changes(self, forward: Forward, index: int, row: KernelRow, live: range) -> None:
        context, table, entries = self._context, self._table, row.entries
        if len(entries) != live.stop:
            raise ValueError(f"a row has {len(entries)} entries where {live.stop} are due")
        columns, before = row.changed, row.live
        if before is None:
            columns.update(live)
        else:
            columns.update(range(before.stop, live.stop), range(live.start, before.start))
            columns.update(crossed := range(before.start, live.start))
            if context.layout.is_first_of_stage(forward.rank):
                context.counts["window_crossings"] += len(crossed)
        ordered = sorted(column for column in columns if column < live.stop)
        for column in ordered:
            if column >= live.start:
                if context.check_live(forward, table, index, column, entries[column]):
                    row.wrong.discard(column)
                else:
                    row.wrong.add(column)
            elif entries[column] == NULL_BLOCK:
                row.stale.pop(column, None)
            elif column not in row.stale:
                row.stale[column] = row.step
                self._note_stale(forward, index, column, entries[column], None)
        if table.split > 1 and "kernel" not in table.unchecked:
            self._judge_kernel_entries(forward, index, row, ordered)
        row.live = live
        columns.clear()

    def _judge_stale(
        self, forward: Forward, index: int, row: KernelRow, not_finite: list[int]
    ) -> None:
        table, owners = self._table, self._context.owners
        reach = table.tile_start(forward.starts[index])
        for column, last_needed in list(row.stale.items()):
            block = row.entries[column]
            if column < reach:
                del row.stale[column]
                continue
            # Another request may hold it as part of the same prefix, which leaves it as it was.
            has_new_owner = owners.allocated_at.get(block, 0) > last_needed or any(
                (owner.group, owner.column) != (table.group, column) for owner in owners.of(block)
            )
            harms = []
            if block in not_finite:
                harms.append("holds NaN or infinity")
            if has_new_owner:
                harms.append(f"has been given out again, and {owners.text(block)}")
            if not 0 < block < self._context.layout.num_blocks:
                harms.append("lies outside the pool")
            if harms:
                del row.stale[column]
                self._note_stale(forward, index, column, block, " and ".join(harms))

    def _note_stale(
        self, forward: Forward, index: int, column: int, block: int, harm: str | None
    ) -> None:
        table, start = self._table, forward.starts[index]
        cutoff = table.cutoff(start)
        reach = f", in reach of a {TILE_KEYS}-key tile" if harm else ""
        self._context.violations.add(
            "stale-window-entry",
            f"The forward-pass table names block {block} in column {column}, below the "
            f"window{reach}.",
            self._context.where(forward, table, index, column=column, block=block, cutoff=cutoff),
            f"The first query is at {start:,} and the window is {table.window:,}, so at "
            f"{table.block_size} tokens a block the columns below {cutoff} should be null.",
            f"Block {block} {harm}." if harm else "No such block was seen to do harm.",
            level="error" if harm else "warning",
        )

    def _judge_kernel_entries(
        self, forward: Forward, index: int, row: KernelRow, columns: Iterable[int]
    ) -> None:
        table, split = self._table, self._table.split
        for column in columns:
            self._context.counts["kernel_entries"] += split
            first = row.entries[column] * table.kernel_stride
            due = list(range(first, first + split))
            given = row.kernel_entries[column * split : (column + 1) * split]
            if given == due:
                continue
            details = [
                f"Blocks of {table.block_size} tokens are split into kernel blocks of "
                f"{table.kernel_block_size}."
            ]
            if row.kernel_entries[: len(row.entries)] == row.entries:
                details.append("The kernel was given the logical table itself.")
            self._context.violations.add(
                "kernel-table-mismatch",
                f"Block {row.entries[column]} is kernel blocks {due[0]} to {due[-1]}, but the "
                f"kernel was given {', '.join(map(str, given[:8])) or 'none'} for it.",
                self._context.where(
                    forward, table, index, column=column, block=row.entries[column]
                ),
                *details,
            )
            return

    def _judge_writes(
        self, forward: Forward, rows: list[KernelRow], mappings: list[list[int]]
    ) -> None:
        context, table, size = self._context, self._table, self._table.block_size
        due: list[int] = []
        for index, row in enumerate(rows):
            token, stop = forward.starts[index], forward.stops[index]
            while token < stop:
                column, offset = divmod(token, size)
                count, block = min(stop - token, size - offset), row.entries[column]
                slot = block * size + offset
                if due and due[-2] + due[-1] == slot:
                    due[-1] += count
                else:
                    due += (slot, count)
                if context.owners.is_shared(block) and column not in row.wrong:
                    request, fills_it = forward.requests[index], offset + count == size
                    if not (fills_it and context.owners.may_finish(request, block, count)):
                        context.note_second_owner(forward, table, index, column)
                token += count
        for runs in mappings:
            context.counts["slots"] += sum(runs[1::2])
            if runs != due:
                self._explain_slots(forward, rows, runs)

    def _explain_slots(self, forward: Forward, rows: list[KernelRow], runs: list[int]) -> None:
        size = self._table.block_size
        slots = (s for at, n in zip(runs[::2], runs[1::2], strict=True) for s in range(at, at + n))
        for index, row in enumerate(rows):
            for token in range(forward.starts[index], forward.stops[index]):
                column, offset = divmod(token, size)
                block, slot = row.entries[column], next(slots, None)
                # A wrong entry has its own finding, and says nothing of where the slot should be.
                if slot != block * size + offset and column not in row.wrong:
                    self._context.violations.add(
                        "slot-mapping-mismatch",
                        f"Token {token:,} is written to slot {slot}, but its block, {block}, has "
                        f"it at slot {block * size + offset}.",
                        self._context.where(
                            forward, self._table, index, column=column, block=block
                        ),
                    )
                    return

    def _judge_values(self, forward: Forward, rows: list[KernelRow], read: TableRead) -> None:
        context, table = self._context, self._table
        context.counts["null_block_reads"] += 1
        if found := read.null_block:
            context.violations.add(
                "null-block-not-finite",
                f"The null block holds NaN or infinity, from slot {found.slot} on.",
                context.where(forward, table, block=NULL_BLOCK) | self._locate(found),
                "Kernels load it for every entry that has been nulled.",
            )
        for index, column, found in read.unwritten:
            block = rows[index].entries[column]
            context.counts["part_filled_pages"] += 1
            context.counts["reused_part_filled_pages"] += block in context.owners.reused
            if found and column not in rows[index].wrong:
                context.violations.add(
                    "leftover-not-finite",
                    f"Block {block} holds NaN or infinity at slot {found.slot}, which the request "
                    "has not written.",
                    context.where(forward, table, index, column=column, block=block)
                    | self._locate(found),
                    "A kernel that loads the whole page and masks by multiplying keeps the NaN.",
                )

    def _locate(self, found: NotFinite) -> Where:
        return {"layer": self._table.layers[found.layer], "slot": found.slot}


def _apply(entries: list[int], edit: Edit) -> None:
    entries += [NULL_BLOCK] * (edit.length - len(entries))
    del entries[edit.length :]
    for column, block in zip(edit.columns, edit.blocks, strict=True):
        entries[column] = block
