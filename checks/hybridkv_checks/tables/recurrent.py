"""Judges recurrent state: which column a step starts from, and what that block holds.

Under speculation a step keeps the state after each of its queries: the first in the row's own
column, and the others in the scratch columns after it. The next step starts from the one that
follows the last accepted token.
"""

from hybridkv.probe.tables.records import Forward, Schedule, StateRead, Table, TableRead, Verified
from hybridkv_checks.report.catalogue import Code
from hybridkv_checks.tables.context import ScanContext
from hybridkv_checks.tables.owners import NULL_BLOCK
from hybridkv_checks.wording import counted

_NEVER_WRITTEN = -1


def state_column(tokens: int, state_block_size: int) -> int:
    """Returns where the state after so many tokens lives, under prefix caching."""
    return (tokens - 1) // state_block_size


class StateRules:
    """Judges one table on one rank."""

    def __init__(self, context: ScanContext, table: Table) -> None:
        self._context, self._table = context, table
        # The state in each block has absorbed this many tokens, where the trace has shown it.
        self._absorbed: dict[int, int] = {}
        # Each request's last step ended here, its rejected drafts included.
        self._stops: dict[str, int] = {}
        # These requests were under way when the trace began, and have had no traced step yet.
        self._joined: set[str] = set()
        # Each request has this block for this step's checkpoint. It is None if tables hold them.
        self._checkpoints: dict[str, int] | None = None

    def follow(self, step: Schedule) -> None:
        if step.step == 1 and self._context.layout.draft_tokens:
            self._joined = {edit[0] for edit in step.edits} - {one[0] for one in step.admitted}
        if step.checkpoints is not None:
            group = self._table.group
            self._checkpoints = {name: block for name, at, block in step.checkpoints if at == group}
        absorbed = self._absorbed
        for request in step.released:
            self._stops.pop(request, None)
        absorbed.update(dict.fromkeys(step.allocated, _NEVER_WRITTEN))
        for request, cached, loaded in step.admitted:
            if loaded:
                column = self._column(cached + loaded)
                block = self._context.owners.entry(request, self._table.group, column)
                absorbed[block] = cached + loaded
        for source, target in step.copies:
            if source in absorbed:
                absorbed[target] = absorbed[source]
            else:
                absorbed.pop(target, None)

    def judge(self, forward: Forward, read: TableRead) -> None:
        if "state" in self._table.unchecked or not forward.requests:
            return
        if (state := read.state) is None:
            raise ValueError("a step lacks its state indices")
        for row in forward.fresh:
            self._stops.pop(forward.requests[row], None)
        verified = {one.row: one for one in state.verified}
        shifts = {row: (shift, block) for row, shift, block in state.shifts}
        for row, start in enumerate(forward.starts):
            # Where its last step ended, with the drafts that it rejected, is not known.
            if forward.requests[row] in self._joined:
                self._joined.remove(forward.requests[row])
            elif start:
                self._judge_source(forward, state, row, verified.get(row), shifts.get(row))
            self._judge_target(forward, state, row)
        self._absorbed.update(zip(state.blocks, forward.stops, strict=True))
        for one in state.verified:
            self._follow_drafts(forward, state, one)
        if self._context.layout.draft_tokens:
            self._stops.update(zip(forward.requests, forward.stops, strict=True))
        for row, queries, block in state.checkpoints:
            self._judge_checkpoint(forward, row, block)
            if block != NULL_BLOCK:
                self._absorbed[block] = forward.starts[row] + queries
        counts = self._context.counts
        counts["entries"] += len(forward.requests)
        counts["state_rows"] += len(forward.requests)
        if self._context.layout.is_first_of_stage(forward.rank):
            counts["state_seeds"] += sum(forward.starts[row] > 0 for row in forward.fresh)

    def _column(self, tokens: int) -> int:
        has_columns = self._context.layout.prefix_caching
        return state_column(tokens, self._table.block_size) if has_columns else 0

    def _judge_source(
        self,
        forward: Forward,
        state: StateRead,
        row: int,
        verified: Verified | None,
        shift: tuple[int, int] | None,
    ) -> None:
        context, table, start = self._context, self._table, forward.starts[row]
        column, block = state.source_columns[row], state.source_blocks[row]
        last_stop = self._stops.get(forward.requests[row], start)
        if column != self._column(last_stop):
            self._note_column(forward, row, "is seeded from", column, last_stop)
            return
        if not context.check_live(forward, table, row, column, block):
            return
        # Conv state stays in that block, and the SSM state lies as far on as drafts were accepted.
        if verified and verified.accepted != 1:
            distance = verified.accepted - 1
            column = state.target_columns[row] + distance
            block = verified.scratch[distance - 1] if 0 < distance <= len(verified.scratch) else -1
        elif shift:
            column, block = column + shift[0], shift[1]
        if context.check_live(forward, table, row, column, block):
            self._judge_position(forward, row, column, block)

    def _judge_position(self, forward: Forward, row: int, column: int, block: int) -> None:
        start = forward.starts[row]
        absorbed = self._absorbed.get(block, start)
        if absorbed == start:
            return
        code: Code = "state-position-wrong"
        verb, details = "resumes", []
        held = f"holds the state after {absorbed:,}"
        if absorbed == _NEVER_WRITTEN:
            held = "was never written"
        elif forward.requests[row] in self._stops:
            verb, gap = "goes on", counted(abs(absorbed - start), "token")
            if absorbed > start:
                code = "drafts-in-state"
                details = [f"It has absorbed {gap} that the request did not keep."]
            else:
                code, details = "accepted-drafts-lost", [f"It lacks {gap} that the request kept."]
        self._context.violations.add(
            code,
            f"A request {verb} after {start:,} tokens from block {block}, which {held}.",
            self._context.where(forward, self._table, row, column=column, block=block),
            *details,
        )

    def _follow_drafts(self, forward: Forward, state: StateRead, verified: Verified) -> None:
        context, row, size = self._context, verified.row, self._table.block_size
        start, stop, column = forward.starts[row], forward.stops[row], state.target_columns[row]
        blocks = [state.blocks[row], *verified.scratch][: stop - start]
        for distance, block in enumerate(blocks):
            if distance and column == self._column(stop):
                self._judge_written(forward, row, column + distance, block)
            self._absorbed[block] = start + distance + 1
        kept = forward.kept[row]
        context.counts["scratch_states"] += len(blocks) - 1
        if context.layout.is_first_of_stage(forward.rank) and len(blocks) > 1:
            context.counts["steps_that_accept"] += kept > start + 1
            context.counts["steps_that_reject"] += kept < stop
        # After sampling, vLLM copies the state at a block's end to that block, to be cached.
        boundary = kept // size * size
        if context.layout.prefix_caching and boundary > start:
            block = blocks[0]
            if self._column(boundary) == column - 1:
                self._judge_written(forward, row, column - 1, block := verified.boundary_block)
            self._absorbed[block] = boundary

    def _judge_checkpoint(self, forward: Forward, row: int, block: int) -> None:
        context, request = self._context, forward.requests[row]
        column = self._column(forward.stops[row]) - 1
        if self._checkpoints is None:
            # Kernels skip the null block, which is how the scheduler declines a checkpoint.
            if block or context.owners.entry(request, self._table.group, column):
                self._judge_written(forward, row, column, block)
            return
        planned = self._checkpoints.get(request, NULL_BLOCK)
        where = context.where(forward, self._table, row, block=block)
        if block != planned:
            context.violations.add(
                "live-entry-null" if block == NULL_BLOCK else "live-entry-foreign",
                f"A step from token {forward.starts[row]:,} writes a checkpoint to block {block}, "
                f"and the scheduler has set aside {f'block {planned}' if planned else 'none'}.",
                where,
                f"Block {block} {context.owners.text(block)}.",
            )
        elif owner := next(context.owners.of(block), None):
            context.violations.add(
                "block-two-owners",
                f"Block {block} is given a checkpoint while a request's table holds it.",
                where | {"other": owner.request},
                f"It is in {owner.text()}.",
            )

    def _judge_target(self, forward: Forward, state: StateRead, row: int) -> None:
        stop, column = forward.stops[row], state.target_columns[row]
        if column != self._column(stop):
            self._note_column(forward, row, "is carried to", column, stop)
            return
        self._judge_written(forward, row, column, state.blocks[row])
        if state.target_blocks[row] != state.blocks[row]:
            self._judge_written(forward, row, column, state.target_blocks[row])

    def _judge_written(self, forward: Forward, row: int, column: int, block: int) -> None:
        context = self._context
        is_its_own = context.check_live(forward, self._table, row, column, block)
        if is_its_own and context.owners.is_shared(block):
            context.note_second_owner(forward, self._table, row, column)

    def _note_column(self, forward: Forward, row: int, verb: str, given: int, tokens: int) -> None:
        table, due = self._table, self._column(tokens)
        sizes = {
            size
            for other in self._context.layout.tables
            for size in (other.block_size, other.kernel_block_size)
            if state_column(tokens, size) == given
        }
        self._context.violations.add(
            "state-column-wrong",
            f"The state after {tokens:,} tokens {verb} column {given:,}, but at "
            f"{table.block_size:,} tokens a state block it belongs in column {due:,}.",
            self._context.where(forward, table, row, column=given, expected_column=due),
            *(f"A block size of {size} gives that column." for size in sorted(sizes)),
        )
