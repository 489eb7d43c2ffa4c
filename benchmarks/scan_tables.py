"""What scan-tables costs.

    python benchmarks/scan_tables.py steps     recording and judging, as shares of step time
    python benchmarks/scan_tables.py scale     judging synthetic traces of up to 1,024 x 128k tokens

Every figure is a ratio within one run.
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from hybridkv.launch import PairConfig, launch_pair, plan_pair
from hybridkv.probe.tables.records import (
    Drain,
    Edit,
    Forward,
    Layout,
    Schedule,
    StateRead,
    StepRecord,
    Table,
    TableRead,
)
from hybridkv_checks import scan_tables, scan_trace
from hybridkv_checks.tables.trace import Begin, End, Steps, TracedEngine, TraceWriter

BLOCK, WINDOW, CHUNK, DECODE_STEPS = 128, 1024, 8192, 16
FULL_TABLE, WINDOW_TABLE, STATE_TABLE = TABLES = [
    Table(group=0, layers=["full"], kind="full", block_size=BLOCK, kernel_block_size=BLOCK),
    Table(
        group=1,
        layers=["window"],
        kind="window",
        block_size=BLOCK,
        kernel_block_size=BLOCK,
        window=WINDOW,
    ),
    Table(group=2, layers=["state"], kind="state", block_size=CHUNK, kernel_block_size=CHUNK),
]


def measure_steps(model: str, requests: int) -> None:
    config = PairConfig(model=model, probe=True, router=False)
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, "tables.trace")
        with launch_pair(plan_pair(config), folder) as pair:
            scan_tables(pair, requests=16)  # First calls are slow, in the engine and the probe.
            evidence = scan_tables(pair, requests=requests, save_to=trace).evidence
        began = time.process_time()
        report = scan_trace(trace)
        judging = time.process_time() - began
    engines = evidence["engines"].values()
    recording = sum(engine["probe_seconds"] for engine in engines)
    stepping = sum(engine["step_seconds"] for engine in engines) - recording
    print(
        f"{model}: {report.verdict}, {evidence['steps']:,} steps of "
        f"{1e3 * stepping / evidence['steps']:.1f} ms; recording {recording / stepping:.1%}, "
        f"judging {judging / stepping:.1%}"
    )


class SyntheticEngine:
    """Prefills each request in turn and then decodes them together, so all are held at once."""

    def __init__(self) -> None:
        self.blocks = 1
        self._free: list[int] = []
        self._rows: dict[str, list[list[int]]] = {}
        self._computed: dict[str, int] = {}
        self._step = 0

    def run(self, requests: int, tokens: int) -> Iterator[list[StepRecord]]:
        names = [f"request-{number}" for number in range(requests)]
        for name in names:
            self._rows[name], self._computed[name] = [[], [], []], 0
            for _ in range(tokens // CHUNK):
                yield self._forward([name], CHUNK)
        for _ in range(DECODE_STEPS):
            yield self._forward(names, 1)
        for name in names:
            self._step += 1
            held = {block: 0 for row in self._rows.pop(name) for block in row if block}
            yield [Schedule(self._step, released=[name], references=held)]
        yield [Drain([])]

    def _forward(self, names: list[str], count: int) -> list[StepRecord]:
        self._step += 1
        schedule = Schedule(self._step, count * len(names))
        starts = [self._computed[name] for name in names]
        state = StateRead([], [], [], [], [])
        reads = [TableRead(slots=[[]]), TableRead(slots=[[]]), TableRead(state=state)]
        for index, (name, start) in enumerate(zip(names, starts, strict=True)):
            stop = self._computed[name] = start + count
            for table, row, read in zip(TABLES, self._rows[name], reads, strict=True):
                if edit := self._advance(schedule, table, row, start, stop):
                    schedule.edits.append((name, table.group, edit))
                    read.edits += [] if table is STATE_TABLE else [(index, edit)]
                if table is not STATE_TABLE:
                    _add_slots(read.slots[0], row, start, stop)
            row, source = self._rows[name][2], (start - 1) // CHUNK
            state.source_columns.append(source)
            state.source_blocks.append(row[source])
            state.target_columns.append(len(row) - 1)
            state.target_blocks.append(row[-1])
            state.blocks.append(row[-1])
        stops, fresh = [start + count for start in starts], ([0] if starts == [0] else [])
        return [schedule, Forward(self._step, 0, names, starts, stops, fresh, reads)]

    def _advance(
        self, schedule: Schedule, table: Table, row: list[int], start: int, stop: int
    ) -> Edit | None:
        columns = []
        dead = (start - 1) // CHUNK if table is STATE_TABLE else table.cutoff(start)
        while (dead := dead - 1) >= 0 and row[dead]:
            self._free.append(row[dead])
            schedule.references[row[dead]] = row[dead] = 0
            columns.append(dead)
        while len(row) * table.block_size < stop:
            if not self._free:
                self._free.append(self.blocks)
                self.blocks += 1
            columns.append(len(row))
            row.append(self._free.pop())
            schedule.allocated.append(row[-1])
            schedule.references[row[-1]] = 1
        return Edit(len(row), columns, [row[column] for column in columns]) if columns else None


def _add_slots(runs: list[int], row: list[int], start: int, stop: int) -> None:
    for token in range(start, stop, BLOCK):
        slot, count = row[token // BLOCK] * BLOCK + token % BLOCK, min(stop - token, BLOCK)
        if runs and runs[-2] + runs[-1] == slot:
            runs[-1] += count
        else:
            runs += (slot, count)


def write_synthetic(path: Path, requests: int, tokens: int) -> None:
    writer = TraceWriter(path)
    writer.add(Begin({}))
    layout = Layout(tables=TABLES, num_blocks=1 << 24, max_model_len=tokens + DECODE_STEPS)
    writer.add(TracedEngine("decode", layout, layout.num_blocks))
    for records in SyntheticEngine().run(requests, tokens):
        writer.add(Steps("decode", records))
    writer.close(End(requests=requests))


def judge_alone(path: Path) -> tuple[float, int, int]:
    """In a process of its own: seconds, the growth of its peak memory in bytes, and steps."""
    import hybridkv_checks.tables.summary  # noqa: F401

    def peak() -> int:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

    before, began = peak(), time.process_time()
    report = scan_trace(path)
    if report.verdict == "fail":
        raise RuntimeError(report.summary)
    return time.process_time() - began, peak() - before, report.evidence["steps"]


def measure_scale() -> None:
    print("requests   tokens   steps  trace MB  judging s  memory MB  ns/token  bytes/token")
    sizes = [(128, 128), (256, 128), (512, 128), (1024, 32), (1024, 64), (1024, 128)]
    for requests, tokens in ((requests, thousands << 10) for requests, thousands in sizes):
        with (
            tempfile.TemporaryDirectory() as folder,
            multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool,
        ):
            path = Path(folder, "tables.trace")
            pool.apply(write_synthetic, (path, requests, tokens))
            seconds, memory, steps = pool.apply(judge_alone, (path,))
            total = requests * tokens
            print(
                f"{requests:8,} {tokens:8,} {steps:7,} {path.stat().st_size / 1e6:9.1f} "
                f"{seconds:10.1f} {memory / 1e6:10.0f} {1e9 * seconds / total:9.0f} "
                f"{memory / total:12.2f}",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", choices=["steps", "scale"])
    parser.add_argument("--model", default="toy:nemotron-h")
    parser.add_argument("--requests", type=int, default=120)
    given = parser.parse_args()
    if given.what == "steps":
        measure_steps(given.model, given.requests)
    else:
        measure_scale()
