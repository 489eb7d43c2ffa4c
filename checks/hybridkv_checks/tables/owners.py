"""Rebuilds, from its changes, the scheduler's record of who owns each block."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from hybridkv.probe.tables.records import Edit, Schedule

NULL_BLOCK = 0


class TableCell(NamedTuple):
    request: str
    group: int
    column: int

    def text(self) -> str:
        return f"column {self.column} of request {self.request} in group {self.group}"


@dataclass
class Changes:
    places: list[TableCell] = field(default_factory=list)
    """These entries now name another block, or a block that has been freed."""
    clashes: list[tuple[int, TableCell, TableCell]] = field(default_factory=list)
    """Each is a block, its owner, and a further owner that cannot be sharing a prefix with it."""
    reuses: int = 0


class Owners:
    def __init__(self) -> None:
        self._tables: dict[str, dict[int, list[int]]] = {}
        # Most blocks have one owner, and a common prefix has thousands.
        self._first: dict[int, TableCell] = {}
        self._others: dict[int, dict[TableCell, None]] = {}
        self._newly_shared: set[int] = set()
        self.free: set[int] = set()
        self.allocated_at: dict[int, int] = {}
        self.reused: set[int] = set()

    def table(self, request: str, group: int) -> list[int]:
        return self._tables.get(request, {}).get(group, [])

    def entry(self, request: str, group: int, column: int) -> int:
        table = self.table(request, group)
        return table[column] if 0 <= column < len(table) else NULL_BLOCK

    def is_shared(self, block: int) -> bool:
        return block in self._others

    def may_finish(self, request: str, block: int, tokens: int) -> bool:
        """Says whether a request may write the last `tokens` slots of a shared block.

        A block is cached as the step that fills it is planned, so others may hit it in that step.
        A prompt's last token is also run again after a load, which writes the same values.
        """
        is_first = self._first[block].request == request
        return is_first and (block in self._newly_shared or tokens == 1)

    def of(self, block: int) -> Iterator[TableCell]:
        if block in self._first:
            yield self._first[block]
            yield from self._others.get(block, ())

    def text(self, block: int) -> str:
        """Says who has the block now, as the end of a sentence about it."""
        owner = self._first.get(block)
        return "belongs to no request" if owner is None else f"is in {owner.text()}"

    def apply(self, step: Schedule) -> Changes:
        changes = Changes()
        for request in step.released:
            for group, table in self._tables.pop(request, {}).items():
                for column, block in enumerate(table):
                    if block:
                        self._remove(block, TableCell(request, group, column))
        # A block may pass from one owner to the next within a step, so all removals come first.
        added = [pair for edit in step.edits for pair in self._edit(*edit, changes.places)]
        handed_out = Counter(step.allocated)
        taken = {block for block, times in handed_out.items() if times > 1 or block in self._first}
        self._newly_shared.clear()
        for block, place in added:
            owner = self._first.setdefault(block, place)
            if owner is not place:
                self._others.setdefault(block, {})[place] = None
                self._newly_shared.add(block)
                if block in taken or owner[1:] != place[1:]:
                    changes.clashes.append((block, owner, place))
        for block in step.allocated:
            if block in self.allocated_at:
                changes.reuses += 1
                self.reused.add(block)
            self.allocated_at[block] = step.step
        for block, count in step.references.items():
            if count > 0:
                self.free.discard(block)
            else:
                self.free.add(block)
                changes.places += self.of(block)
        return changes

    def _edit(
        self, request: str, group: int, edit: Edit, changed: list[TableCell]
    ) -> list[tuple[int, TableCell]]:
        table = self._tables.setdefault(request, {}).setdefault(group, [])
        cut = [(column, NULL_BLOCK) for column in range(edit.length, len(table))]
        table += [NULL_BLOCK] * (edit.length - len(table))
        added = []
        for column, block in (*cut, *zip(edit.columns, edit.blocks, strict=True)):
            place = TableCell(request, group, column)
            if table[column]:
                self._remove(table[column], place)
            table[column] = block
            changed.append(place)
            if block:
                added.append((block, place))
        del table[edit.length :]
        return added

    def _remove(self, block: int, place: TableCell) -> None:
        others = self._others.get(block)
        if others is None:
            del self._first[block]
            return
        if self._first[block] == place:
            self._first[block] = others.popitem()[0]
        else:
            del others[place]
        if not others:
            del self._others[block]
