"""Judges one engine's records as they come. It holds what is live, and no history."""

from collections import defaultdict

from hybridkv.probe.tables.records import Drain, Forward, Layout, Schedule, StepRecord
from hybridkv_checks.report.catalogue import Code
from hybridkv_checks.report.where import Where
from hybridkv_checks.tables.attention import AttentionRules
from hybridkv_checks.tables.context import ScanContext
from hybridkv_checks.tables.known_bugs import KnownBugFinder
from hybridkv_checks.tables.recurrent import StateRules
from hybridkv_checks.tables.violations import ViolationLog
from hybridkv_checks.wording import counted, listed


class EngineJudge:
    def __init__(
        self, role: str, layout: Layout, violations: ViolationLog, bugs: KnownBugFinder
    ) -> None:
        self.bugs = bugs
        self.context = context = ScanContext(role, layout, violations)
        self.counts = context.counts
        self.step_seconds = self.probe_seconds = 0.0
        self.drained = False
        """Every block is accounted for, if only as leaked."""
        self._forwards_due = 0
        self._aborted_loads: set[str] = set()
        self._step = 0
        self._attention: dict[int, list[AttentionRules]] = defaultdict(list)
        self._state: list[StateRules] = []
        self._rules: list[dict[int, AttentionRules | StateRules]] = []
        self._other_groups = {table.group for table in layout.tables if table.kind == "other"}
        self._tables = [layout.tables_of(rank) for rank in range(layout.ranks)]
        for tables in self._tables:
            rules: dict[int, AttentionRules | StateRules] = {}
            self._rules.append(rules)
            for index, table in enumerate(tables):
                if table.kind == "state":
                    self._state.append(state := StateRules(context, table))
                    rules[index] = state
                elif table.kind != "other":
                    self._attention[table.group].append(attention := AttentionRules(context, table))
                    rules[index] = attention

    @property
    def missing_forwards(self) -> int:
        return abs(self._forwards_due)

    def add(self, record: StepRecord) -> None:
        """Raises `LookupError` or `ValueError` if the record does not fit those before it."""
        if isinstance(record, Schedule):
            self._add_schedule(record)
        elif isinstance(record, Forward):
            self._add_forward(record)
        else:
            self._add_drain(record)

    def _add_schedule(self, step: Schedule) -> None:
        context, counts = self.context, self.counts
        if step.step != self._step + 1:
            raise ValueError(f"step {step.step} follows step {self._step}")
        self._step = step.step
        self.bugs.follow_schedule(step)
        changes = context.owners.apply(step)
        self._aborted_loads.update(step.aborted_loads)
        self._aborted_loads.difference_update(step.released)
        for request in step.released:
            for group in self._attention.values():
                for rules in group:
                    rules.forget(request)
        for request, group_index, column in changes.places:
            for rules in self._attention.get(group_index, ()):
                rules.note_change(request, column)
        for state in self._state:
            state.follow(step)
        for block, owner, other in changes.clashes:
            if self._other_groups.isdisjoint((owner.group, other.group)):
                where: Where = {
                    "engine": context.role,
                    "step": step.step,
                    "request": other.request,
                    "group": other.group,
                    "column": other.column,
                    "block": block,
                    "other": owner.request,
                }
                context.violations.add(
                    "block-two-owners",
                    f"Block {block} was given to a second owner while the first still held it.",
                    where,
                    f"It is in {owner.text()}, and in {other.text()}.",
                )
        if step.tokens:
            counts["steps"] += 1
            self._forwards_due += context.layout.ranks
        counts["reuses"] += changes.reuses
        counts["preemptions"] += step.preempted
        counts["aborts"] += step.aborted
        counts["loads_waited_for"] += step.loads_begun
        counts["aborted_loads"] += len(step.aborted_loads)
        counts["poisoned_blocks"] += step.poisoned
        for _, cached, loaded in step.admitted:
            counts["prefix_hits"] += cached > 0
            counts["loads"] += loaded > 0
        self.probe_seconds += step.probe_seconds
        self.step_seconds += step.seconds

    def _add_forward(self, forward: Forward) -> None:
        context = self.context
        if forward.step != self._step:
            raise ValueError(f"a forward pass of step {forward.step} follows step {self._step}")
        if not len(forward.requests) == len(forward.starts) == len(forward.stops):
            raise ValueError("a forward pass lacks some of its positions")
        self.bugs.follow_forward(forward)
        for index, rules in self._rules[forward.rank].items():
            read, table = forward.tables[index], self._tables[forward.rank][index]
            rules.judge(forward, read)
            for block in read.idle_writes:
                context.violations.add(
                    "stale-table-row",
                    f"A row that belongs to no request writes to block {block}.",
                    context.where(forward, table, block=block),
                    f"That block {context.owners.text(block)}.",
                )
        for row in forward.not_finite:
            context.violations.add(
                "output-not-finite",
                f"A step from token {forward.starts[row]:,} put out NaN or infinity.",
                context.where(forward, None, row),
            )
        self._forwards_due -= bool(forward.requests)
        if forward.rank == 0:
            self.counts["idle_batches"] += not forward.requests
        if forward.requests and context.layout.is_first_of_stage(forward.rank):
            self.step_seconds += forward.seconds
            self.probe_seconds += forward.probe_seconds

    def _add_drain(self, drain: Drain) -> None:
        context, finished = self.context, set(drain.finished)
        holders = {block: {p.request for p in context.owners.of(block)} for block in drain.held}
        orphans = [block for block, names in holders.items() if not names and drain.at_rest]
        overdue = []
        if drain.overdue_seconds is not None:
            overdue = [block for block, names in holders.items() if names and names <= finished]
        self.drained = len(orphans) + len(overdue) == len(drain.held)
        if orphans:
            self._note_leak("block-leak", orphans, "by no request", {})
        loads = [block for block in overdue if holders[block] & self._aborted_loads]
        unreleased: list[tuple[Code, list[int], str]] = [
            ("load-never-released", loads, "an aborted load"),
            ("lease-never-released", sorted({*overdue} - {*loads}), "the connector"),
        ]
        for code, blocks, whose in unreleased:
            if blocks:
                how = f"for {whose}, {drain.overdue_seconds:.0f} s after the last answer"
                self._note_leak(code, blocks, how, {"request": min(holders[blocks[0]])})

    def _note_leak(self, code: Code, blocks: list[int], how: str, where: Where) -> None:
        context, first = self.context, blocks[0]
        since = context.owners.allocated_at.get(first)
        self.counts["leaked_blocks"] += len(blocks)
        context.violations.add(
            code,
            f"After the workload, {counted(len(blocks), 'block')} stayed held {how}.",
            {"engine": context.role, **where, "block": first, "blocks": blocks[:64]},
            f"Held: {listed(blocks)}.",
            *([f"Block {first} was last given out at step {since}."] if since else []),
        )
