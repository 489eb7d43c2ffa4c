"""A small healthy engine, on paper: it writes the records that the probe would."""

from dataclasses import dataclass, field

from hybridkv.probe.tables.records import (
    Drain,
    Edit,
    Forward,
    Layout,
    Schedule,
    StateRead,
    Table,
    TableRead,
)
from hybridkv_checks.tables.summary import TraceJudge
from hybridkv_checks.tables.trace import Begin, End, Resumed, Steps, TracedEngine

FULL, WINDOW, STATE = range(3)


def table(group, kind, block_size=16, kernel_block_size=None, **fields):
    kernel_block_size = kernel_block_size or block_size
    return Table(
        group=group,
        layers=[f"{kind}.0", f"{kind}.1"],
        kind=kind,
        block_size=block_size,
        kernel_block_size=kernel_block_size,
        kernel_stride=block_size // kernel_block_size,
        **fields,
    )


def hybrid(**fields):
    tables = [
        table(FULL, "full", 32, 16),
        table(WINDOW, "window", window=64),
        table(STATE, "state", 32),
    ]
    return Layout(**{"tables": tables, "num_blocks": 200, "max_model_len": 1024} | fields)


def edit(old, new):
    columns = [c for c, block in enumerate(new) if block != (old[c] if c < len(old) else 0)]
    return Edit(len(new), columns, [new[c] for c in columns])


@dataclass
class Request:
    computed: int
    owned: list[list[int]]
    booked: list[list[int]]
    read: list[list[int]] | None = None
    kernel: list[list[int]] = field(default_factory=list)


class PaperEngine:
    """`step` returns its records, for a test to spoil before it asks for the `report`."""

    def __init__(self, layout=None):
        self.layout = layout or hybrid()
        self.records, self.events = [], []
        self.requests = {}
        self.masks_window = True
        self._free = list(range(self.layout.num_blocks - 1, 0, -1))
        self._counts = {}
        self._next = Schedule(1)

    def admit(self, name, like=None, tokens=0):
        """With `like`, it shares that request's first `tokens` as a prefix hit."""
        owned = [[] for _ in self.layout.tables]
        if like:
            for row, spec, source in zip(
                owned, self.layout.tables, self.requests[like].owned, strict=True
            ):
                row += source[: tokens // spec.block_size]
                for block in filter(None, row):
                    self._count(block, 1)
            self._next.admitted.append((name, tokens, 0))
        self.requests[name] = Request(tokens, owned, [[] for _ in owned])

    def release(self, name):
        for row in self.requests.pop(name).owned:
            for block in filter(None, row):
                self._count(block, -1)
        self._next.released.append(name)

    def step(self, **counts):
        schedule = self._next
        schedule.tokens = sum(counts.values())
        for name, count in counts.items():
            self._plan(name, count)
        requests = [self.requests[name] for name in counts]
        starts = [request.computed for request in requests]
        stops = [start + count for start, count in zip(starts, counts.values(), strict=True)]
        fresh = [row for row, request in enumerate(requests) if request.read is None]
        for row in fresh:
            requests[row].read = [[] for _ in self.layout.tables]
            requests[row].kernel = [[] for _ in self.layout.tables]
        reads = [self._read(spec, requests, stops) for spec in self.layout.tables]
        forward = Forward(schedule.step, 0, list(counts), starts, stops, fresh, reads)
        for request, stop in zip(requests, stops, strict=True):
            request.computed = stop
        self.records += [schedule, forward]
        self._next = Schedule(schedule.step + 1)
        return schedule, forward

    def idle(self):
        reads = [TableRead() for _ in self.layout.tables]
        self.records.append(Forward(self._next.step - 1, 0, [], [], [], [], reads))
        return self.records[-1]

    def exercise(self):
        """Everything that a pass needs."""
        self.admit("a")
        self.step(a=64)
        self.admit("b", like="a", tokens=64)
        self.step(a=70, b=5)
        for _ in range(20):
            self.step(a=1, b=1)
        self.idle()
        self.release("a")
        self._next.preempted = self._next.aborted = 1
        self.admit("c")
        self.step(b=1, c=40)
        self.release("b")
        self.release("c")
        self.events.append(Resumed(role="decode", request="b", tokens=64, bytes_compared=4096))
        return self

    def trace(self, drain=None):
        records = [*self.records, self._next, drain or Drain(held=sorted(self._counts))]
        return [
            Begin({}),
            TracedEngine("decode", self.layout, self.layout.num_blocks),
            Steps("decode", records),
            *self.events,
            End(requests=3),
        ]

    def report(self, drain=None):
        judge = TraceJudge()
        for event in self.trace(drain):
            judge.add(event)
        return judge.report()

    def _count(self, block, change):
        count = self._next.references[block] = self._counts.pop(block, 0) + change
        if count:
            self._counts[block] = count
        else:
            self._free.append(block)

    def _plan(self, name, count):
        request = self.requests[name]
        for spec, row, booked in zip(
            self.layout.tables, request.owned, request.booked, strict=True
        ):
            size, is_state = spec.block_size, spec.kind == "state"
            dead = (request.computed - 1) // size if is_state else spec.cutoff(request.computed)
            for column in range(dead):
                if row[column]:
                    self._count(row[column], -1)
                    row[column] = 0
            width = -(-(request.computed + count) // size)
            row += [0] * (width - 1 - len(row)) * is_state
            while len(row) < width:
                row.append(self._free.pop())
                self._next.allocated.append(row[-1])
                self._count(row[-1], 1)
            if row != booked:
                self._next.edits.append((name, spec.group, edit(booked, row)))
                booked[:] = row

    def _read(self, spec, requests, stops):
        group, size = spec.group, spec.block_size
        if spec.kind == "state":
            sources = [(request.computed - 1) // size for request in requests]
            targets = [(stop - 1) // size for stop in stops]

            def blocks(columns):
                pairs = zip(requests, columns, strict=True)
                return [r.owned[group][c] if c >= 0 else -1 for r, c in pairs]

            state = StateRead(blocks(targets), sources, blocks(sources), targets, blocks(targets))
            return TableRead(state=state)
        read, runs = TableRead(), []
        for row, (request, stop) in enumerate(zip(requests, stops, strict=True)):
            before, now = request.read[group], list(request.owned[group])
            if not self.masks_window:
                now[: len(before)] = before
            kernel = [block * spec.split + part for block in now for part in range(spec.split)]
            if now != before:
                read.edits.append((row, edit(before, now)))
                if spec.split > 1:
                    read.kernel_edits.append((row, edit(request.kernel[group], kernel)))
            if len(now) > len(before) and stop % size:
                read.unwritten.append((row, stop // size, None))
            request.read[group], request.kernel[group] = now, kernel
            for token in range(request.computed, stop):
                slot = now[token // size] * size + token % size
                if runs and runs[-2] + runs[-1] == slot:
                    runs[-1] += 1
                else:
                    runs += (slot, 1)
        read.slots = [runs]
        return read
