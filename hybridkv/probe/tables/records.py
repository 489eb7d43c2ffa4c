"""What an engine records of its tables. Plain data, which is also the saved trace's format.

Steps are encoded by position, so a new field goes last, with a default.
"""

from typing import Annotated, Literal

import msgspec

TILE_KEYS = 128
"""The widest run of keys that a kernel is assumed to load at once, from a multiple of it on."""

Index = Annotated[int, msgspec.Meta(ge=0, le=1 << 24)]
Size = Annotated[int, msgspec.Meta(ge=1, le=1 << 30)]
Kind = Literal["full", "window", "state", "other"]
Aspect = Literal["entries", "kernel", "values", "state"]


class Table(msgspec.Struct, frozen=True, kw_only=True):
    """The layers of one cache group that share their attention metadata."""

    group: Index
    layers: Annotated[list[str], msgspec.Meta(min_length=1)]
    kind: Kind
    block_size: Size
    kernel_block_size: Size
    kernel_stride: Size = 1
    """Part j of block b is kernel block `b * kernel_stride + j`."""
    window: Index = 0
    extra_retained: Index = 0
    drafts: bool = False
    """Whether a draft model has layers in this table, and so writes beyond each step's tokens."""
    unchecked: dict[Aspect, str] = {}
    """What the probe cannot read of this table, each with the reason."""
    chunk: Index = 0
    """Under chunked local attention, a query sees no token before the last multiple of this."""
    stage: Index = 0
    """The stage of a pipeline whose ranks have this table."""

    @property
    def split(self) -> int:
        return self.block_size // self.kernel_block_size

    def cutoff(self, first_query: int) -> int:
        """The first column that a step may need."""
        if self.chunk:
            return first_query // self.chunk * self.chunk // self.block_size
        if not self.window:
            return 0
        return max(first_query - (self.window - 1 + self.extra_retained), 0) // self.block_size

    def tile_start(self, first_query: int) -> int:
        """The first column that a tile loads along with the window's oldest key."""
        oldest = max(first_query - self.window + 1, 0)
        return oldest // TILE_KEYS * TILE_KEYS // self.block_size


class Layout(msgspec.Struct, frozen=True, kw_only=True):
    tables: list[Table]
    num_blocks: Size
    ranks: Annotated[int, msgspec.Meta(ge=1, le=1024)] = 1
    max_model_len: Size
    prefix_caching: bool = True
    draft_tokens: Index = 0
    """The most drafts that a step verifies for one request. Each has a scratch block for state."""
    stages: Size = 1
    """The ranks are dealt to the stages of a pipeline in order, and in equal shares."""

    def __post_init__(self) -> None:
        if self.ranks % self.stages or any(table.stage >= self.stages for table in self.tables):
            raise ValueError("its ranks or tables do not fit its pipeline stages")

    def tables_of(self, rank: int) -> list[Table]:
        """The tables that a rank's forward passes list, in their order."""
        stage = rank * self.stages // self.ranks
        return [table for table in self.tables if table.stage == stage]

    def is_first_of_stage(self, rank: int) -> bool:
        return rank % (self.ranks // self.stages) == 0

    @property
    def requests_grow(self) -> bool:
        """Recurrent state alone, with no prefix caching, never needs a further block."""
        return self.prefix_caching or any(table.kind != "state" for table in self.tables)


class Edit(msgspec.Struct, array_like=True, gc=False):
    """Cut a row to `length`, or pad it with nulls, and then set some of its columns."""

    length: Index
    columns: list[Index]
    blocks: list[int]


class Schedule(msgspec.Struct, array_like=True, gc=False, tag="s"):
    """What changed in the scheduler's tables and pool, up to the end of its planning of a step."""

    step: int
    tokens: int = 0
    released: list[str] = []
    """Requests that hold no blocks any more."""
    edits: list[tuple[str, Index, Edit]] = []
    """The changes to block tables, by request and cache group."""
    allocated: list[int] = []
    references: dict[int, int] = {}
    """The pool's own count, for each block whose count may have changed."""
    admitted: list[tuple[str, int, int]] = []
    """Requests with a head start: the tokens from the prefix cache, and those from a connector."""
    copies: list[tuple[int, int]] = []
    preempted: int = 0
    aborted: int = 0
    poisoned: int = 0
    seconds: float = 0.0
    probe_seconds: float = 0.0
    """The part of `seconds` that went into making this record."""
    loads_begun: int = 0
    """Requests that from this step on wait for a connector to fill their blocks."""
    aborted_loads: list[str] = []
    """Requests that were aborted while they waited for a load."""
    checkpoints: list[tuple[str, Index, int]] | None = None
    """By request and cache group, the block outside its table that is set aside for a checkpoint.

    None where the engine writes checkpoints to a column of the table.
    """


class Verified(msgspec.Struct, array_like=True, gc=False):
    """A row on the kernels for draft tokens, which keep the state after each of its queries."""

    row: Index
    accepted: int
    """The kernels start from the state that the last step left after this many queries."""
    scratch: list[int]
    """The blocks for the state after the second query, the third and so on."""
    boundary_block: int = -1
    """The entry before the row's own column, which is given the state at that block's end."""


class StateRead(msgspec.Struct, array_like=True, gc=False):
    """For each row: state is copied from source to target, and the kernels then work on `blocks`.

    A source block is -1 where its column lies outside the table.
    """

    blocks: list[int]
    source_columns: list[int]
    source_blocks: list[int]
    target_columns: list[int]
    target_blocks: list[int]
    checkpoints: list[tuple[Index, int, int]] = []
    """A row, a count of its queries, and the block that is given the state after those."""
    verified: list[Verified] = []
    shifts: list[tuple[Index, int, int]] = []
    """Each row copied from a scratch block, that block's distance from the source, and its id."""


class NotFinite(msgspec.Struct, array_like=True, gc=False):
    """The first NaN or infinity in some part of a page."""

    layer: Index
    """An index into the table's layers."""
    slot: int


class TableRead(msgspec.Struct, array_like=True, gc=False):
    """What one table's kernels were given. Edits are by row, since the request's last step."""

    edits: list[tuple[Index, Edit]] = []
    kernel_edits: list[tuple[Index, Edit]] = []
    slots: list[list[int]] = []
    """Each distinct slot mapping, as runs of consecutive slots: first, length, first, ..."""
    state: StateRead | None = None
    idle_writes: list[int] = []
    """Blocks that are written to through rows or tokens of no request."""
    null_block: NotFinite | None = None
    unwritten: list[tuple[Index, Index, NotFinite | None]] = []
    """By row and column, the part-filled pages that were looked at."""
    stale_not_finite: list[int] = []
    """Blocks below a window and in a tile's reach that hold NaN or infinity."""
    drafted: list[tuple[Index, int, int]] = []
    """By row, a draft model's last pass: its token, its slot, and the entry that it read there."""


class Forward(msgspec.Struct, array_like=True, gc=False, tag="f"):
    """One rank's forward pass. Row i runs the tokens `[starts[i], stops[i])` of `requests[i]`.

    An idle batch has no requests.
    """

    step: int
    rank: Index
    requests: list[str]
    starts: list[Index]
    stops: list[Index]
    fresh: list[Index]
    """Rows whose request is new or resumed. Their edits apply to an empty row."""
    tables: list[TableRead]
    not_finite: list[Index] = []
    """Rows whose output holds NaN or infinity."""
    seconds: float = 0.0
    probe_seconds: float = 0.0
    kept: list[Index] = []
    """Under speculation: where each row stands once its rejected drafts are dropped."""


class Drain(msgspec.Struct, array_like=True, tag="d"):
    """The pool when tracing ended."""

    held: list[int]
    """The blocks still held, except those held since before the trace or queued for release."""
    finished: list[str] = []
    """Requests that are over, and whose blocks wait for the connector."""
    at_rest: bool = True
    """Nothing was under way that could still release a block which no request holds."""
    overdue_seconds: float | None = None
    """How long the finished requests were waited for, if each should have been released."""


StepRecord = Schedule | Forward | Drain
