"""Judges what the engines still hold at rest: blocks, memory, threads and file descriptors."""

from collections import defaultdict
from typing import NamedTuple

from hybridkv.roles import ENGINE_ROLES
from hybridkv_checks.report.builder import ReportBuilder
from hybridkv_checks.soak.records import IdleSnapshot, SoakRecord
from hybridkv_checks.wording import counted, listed


class _Resource(NamedTuple):
    name: str
    field: str
    allowance: int
    """Allocators and pools of threads keep what their busiest moment needed."""
    scale: int = 1
    unit: str = ""


_RESOURCES = (
    _Resource("memory", "memory", 24, 1 << 20, " MiB"),
    _Resource("threads", "threads", 4),
    _Resource("file descriptors", "descriptors", 6),
)
ALLOWED = listed(f"{it.allowance}{it.unit or f' {it.name}'}" for it in _RESOURCES)


def _lives(record: SoakRecord) -> dict[tuple[str, int], list[tuple[int, IdleSnapshot]]]:
    """Returns, for each start of each engine, its rests with the numbers of their rounds."""
    lives = defaultdict(list)
    for role in ENGINE_ROLES:
        for number, each in enumerate(record.rounds, 1):
            if rest := each.rest.get(role):
                lives[role, rest.start].append((number, rest))
    return lives


def _title(role: str, start: int) -> str:
    return f"{role[0].upper()} (start {start})" if start > 1 else role[0].upper()


def judge_blocks(record: SoakRecord, builder: ReportBuilder) -> None:
    lives = _lives(record)
    rests = [rest for life in lives.values() for _, rest in life]
    peaks = [
        max((each.peak_blocks.get(role, 0) for each in record.rounds), default=0)
        for role in ENGINE_ROLES
    ]
    summary = (
        f"none was held at {sum(rest.blocks_held == 0 for rest in rests)} of "
        f"{counted(len(rests), 'rest')}; under load, up to {peaks[0]} on P and {peaks[1]} on D"
    )
    with builder.check("blocks", summary, done=bool(rests)) as check:
        for (role, start), life in lives.items():
            if held := [(number, rest.blocks_held) for number, rest in life if rest.blocks_held]:
                number, count = held[0]
                what = "still held" if count > 0 else "had freed twice"
                check.add(
                    "blocks-lost",
                    f"With no request left, {_title(role, start)} {what} "
                    f"{counted(abs(count), 'block')} after round {number}.",
                    details=[listed(f"{r.blocks_held} after round {n}" for n, r in life) + "."],
                )
        # A gauge that never left 0 would say the same of a pool that had leaked away.
        if rests and (not all(peaks) or any(rest.blocks_held is None for rest in rests)):
            check.add(
                "holdings-not-checked",
                "An engine's metrics never showed a block in use.",
                "Leave out --disable-log-stats.",
            )


def _lasting_steps(life: list[tuple[int, IdleSnapshot]], field: str) -> list[str]:
    """Rests follow each calm round, so a round between two of them is a fault."""
    values = [getattr(rest, field) for _, rest in life]
    return [
        f"{step} more since round {life[index][0] - 1}"
        for index in range(1, len(life))
        if life[index][0] - life[index - 1][0] > 1
        and (step := min(values[index:]) - max(values[:index])) > 0
    ]


def judge_resources(record: SoakRecord, builder: ReportBuilder) -> None:
    """An engine's first round is its warm-up, so growth counts from the rest after that."""
    lives = {key: life for key, life in _lives(record).items() if len(life) > 1}
    measured = {role for role, _ in lives} == set(ENGINE_ROLES)
    for resource in _RESOURCES:
        series = {
            _title(*key): [
                round(getattr(rest, resource.field) / resource.scale) for _, rest in life
            ]
            for key, life in lives.items()
        }
        changes = [f"{who} {row[0]:,} to {row[-1]:,}{resource.unit}" for who, row in series.items()]
        with builder.check(
            resource.name, ", ".join(changes) or "not measured", done=measured
        ) as check:
            for who, row in series.items():
                if (growth := row[-1] - row[0]) > resource.allowance:
                    check.add(
                        "resource-grows",
                        f"The {resource.name} of {who} grew by {growth:,}{resource.unit} "
                        f"after its warm-up, where {resource.allowance} would count as flat.",
                        details=[f"At each rest: {', '.join(f'{value:,}' for value in row)}."],
                    )
            for key, life in lives.items():
                # Memory creeps by itself, so a step in it says nothing of the fault.
                if resource.scale == 1 and (steps := _lasting_steps(life, resource.field)):
                    check.add(
                        "growth-after-fault",
                        f"{_title(*key)} kept more {resource.name} after a fault: {listed(steps)}.",
                    )
            if record.ending is None and not (measured and all(map(all, series.values()))):
                message = f"The {resource.name} of each engine could not be read at two rests."
                check.add("holdings-not-checked", message)
