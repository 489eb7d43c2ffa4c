"""Holds each step's fingerprints to those of the steps before. It needs numpy, and no engine."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from hybridkv.probe.history.records import Change, Forward, Rows, Stint
from hybridkv.state.address import Part


class Bundle(NamedTuple):
    indices: list[int]
    """These are the places of `parts` among the rank's."""
    parts: list[Part]
    row_bytes: int


class Read(NamedTuple):
    """Fingerprints as (token, head). Some may be of tokens that turned out not to be live."""

    bundle: int
    tokens: np.ndarray
    values: np.ndarray


@dataclass
class StepReading:
    forward: Forward
    next_tokens: list[int]
    """The ids of the tokens that the step computed."""
    held: list[Read] = field(default_factory=list)
    """State from before the step, as the step found it."""
    written: list[Read] = field(default_factory=list)


class _Expected:
    """The rows that a bundle should hold, and the step that last saw each."""

    def __init__(self, heads: int) -> None:
        self.values = np.zeros((0, heads), np.int64)
        self.seen_at = np.zeros(0, np.int64)
        self._rows = 0

    @property
    def nbytes(self) -> int:
        """The next doubling is counted ahead, so that no one step overshoots a budget by it."""
        return 2 * self.values[: self._rows].nbytes

    def put(self, slots: np.ndarray, values: np.ndarray, step: int) -> None:
        self._rows = max(self._rows, int(slots.max()) + 1)
        if (lacking := self._rows - len(self.values)) > 0:
            # Doubling keeps the copying linear in the request's length.
            more = max(lacking, len(self.values))
            self.values = np.pad(self.values, ((0, more), (0, 0)))
            self.seen_at = np.pad(self.seen_at, (0, more))
        self.values[slots], self.seen_at[slots] = values, step


class StintLog:
    def __init__(
        self, bundles: Sequence[Bundle], tokens: list[int], first_step: int, *, keeps_rows: bool
    ) -> None:
        """Without `keeps_rows` the stint records no rows, and later steps are still checked."""
        self._keeps_rows = keeps_rows
        self.stint = Stint(tokens=list(tokens), first_step=first_step)
        self._recorded_bytes = 0
        self._bundles = bundles
        self._expected = [_Expected(sum(part.heads for part in b.parts)) for b in bundles]
        self._absorbed: dict[int, int] = {}
        """By recurrent bundle, how many tokens its state had absorbed after the last step."""

    @property
    def nbytes(self) -> int:
        return self._recorded_bytes + sum(expected.nbytes for expected in self._expected)

    def add(self, reading: StepReading) -> None:
        stint, forward = self.stint, reading.forward
        step = stint.first_step + len(stint.steps)
        changes = []
        for read in reading.held:
            part = self._bundles[read.bundle].parts[0]
            read = _within(read, part.first_live_token(forward.start), forward.start)
            if not len(read.tokens):
                continue
            if stint.steps:
                changes += self._recheck(read, forward, step)
            else:
                self._keep(read, stint.restored, step)
        for read in reading.written:
            part = self._bundles[read.bundle].parts[0]
            computed = _within(read, max(forward.start - part.lookahead, 0), forward.stop)
            if len(computed.tokens):
                self._keep(computed, stint.written, step)
            if part.is_recurrent:
                last = computed if len(computed.tokens) else read
                self._absorbed[read.bundle] = int(last.tokens[-1]) + 1
        stint.changes = stint.changes or sorted(changes, key=lambda change: change.part)
        stint.tokens[forward.start : forward.stop] = reading.next_tokens
        stint.steps.append(forward)

    def _keep(self, read: Read, record: list[Rows], step: int) -> None:
        bundle, start = self._bundles[read.bundle], int(read.tokens[0])
        if self._keeps_rows:
            data, stop = read.values.astype("<i8").tobytes(), start + len(read.tokens)
            record.append(Rows(read.bundle, start, stop, bundle.row_bytes, data))
            self._recorded_bytes += len(data)
        if bundle.parts[0].is_recurrent:
            self._expected[read.bundle].put(np.zeros(1, np.int64), read.values[-1:], step)
        else:
            self._expected[read.bundle].put(read.tokens, read.values, step)

    def _recheck(self, read: Read, forward: Forward, step: int) -> list[Change]:
        bundle, expected = self._bundles[read.bundle], self._expected[read.bundle]
        absorbed = None
        if bundle.parts[0].is_recurrent:
            if self._absorbed[read.bundle] != forward.start:
                absorbed = self._absorbed[read.bundle]
            slots = np.zeros(1, np.int64)
        else:
            # The drafter may write a slot again until the tokens after it are known.
            read = _within(read, 0, forward.start - bundle.parts[0].lookahead)
            slots = read.tokens
        if absorbed is None:
            wrong, seen_at = read.values != expected.values[slots], expected.seen_at[slots]
            expected.seen_at[slots] = step
        else:
            wrong, seen_at = np.ones(read.values.shape, bool), np.array([step - 1])
        self.stint.bytes_rechecked += len(slots) * bundle.row_bytes
        if not wrong.any():
            return []
        changes = []
        for index, part, columns in zip(
            bundle.indices, bundle.parts, by_part(bundle.parts, wrong), strict=True
        ):
            if (rows := np.flatnonzero(columns.any(1))).size:
                change = Change(
                    part=index,
                    heads=(np.flatnonzero(columns.any(0)) + part.first_head).tolist(),
                    tokens=(int(read.tokens[rows].min()), int(read.tokens[rows].max()) + 1),
                    step=step,
                    right_at=int(seen_at[rows].min()),
                    absorbed=absorbed,
                )
                changes.append(change)
        return changes


def by_part(parts: Sequence[Part], rows: np.ndarray) -> list[np.ndarray]:
    """Splits a bundle's rows into the columns of each part."""
    return np.split(rows, np.cumsum([part.heads for part in parts])[:-1], axis=1)


def _within(read: Read, start: int, stop: int) -> Read:
    chosen = (start <= read.tokens) & (read.tokens < stop)
    return Read(read.bundle, read.tokens[chosen], read.values[chosen])
