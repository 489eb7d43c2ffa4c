"""Turns rows into edits, so that a trace grows with what changes and not with what is held."""

from typing import Any

import numpy as np

from hybridkv.probe.tables.records import Edit

_STRIDE = 64
# Up to this length, a Python loop is quicker than calls to numpy.
_SHORT = 128


def edit_of_blocks(old: list[Any], new: list[Any]) -> Edit:
    """The edit between two lists of vLLM's blocks. Equal stretches are skipped at C speed."""
    columns = []
    for start in range(0, len(new), _STRIDE):
        before, after = old[start : start + _STRIDE], new[start : start + _STRIDE]
        if before != after:
            ids = [block.block_id for block in before] + [0] * (len(after) - len(before))
            columns += [start + at for at, block in enumerate(after) if block.block_id != ids[at]]
    return Edit(len(new), columns, [new[column].block_id for column in columns])


def edit_of_row(old: bytes, new: np.ndarray) -> Edit:
    """The edit from a row's bytes at an earlier step to the row as it is now."""
    before = np.frombuffer(old[: new.nbytes].ljust(new.nbytes, b"\0"), new.dtype)
    if len(new) <= _SHORT:
        was, now = before.tolist(), new.tolist()
        changed = [column for column, block in enumerate(now) if block != was[column]]
        return Edit(len(now), changed, [now[column] for column in changed])
    columns = (before != new).nonzero()[0]
    return Edit(len(new), columns.tolist(), new[columns].tolist())


def runs_of(slots: np.ndarray) -> list[int]:
    """Runs of consecutive values: first, length, first, length and so on."""
    if len(slots) > _SHORT:
        starts = np.concatenate(([0], (slots[1:] - slots[:-1] != 1).nonzero()[0] + 1))
        lengths = np.concatenate((starts[1:], [len(slots)])) - starts
        return list(np.stack((slots[starts], lengths), 1).ravel().tolist())
    runs: list[int] = []
    for slot in slots.tolist():
        if runs and runs[-2] + runs[-1] == slot:
            runs[-1] += 1
        else:
            runs += (slot, 1)
    return runs
