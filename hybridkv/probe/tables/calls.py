"""What the table probe is asked, and what it answers.

A call goes to each data-parallel rank, and the response is a list with the answer of each.
"""

import msgspec

from hybridkv.probe.tables.records import Size, StepRecord

TABLES_METHOD = "hybridkv_tables"
# An engine that serves users stops tracing this long after its reader was last heard from.
GUEST_LEASE_SECONDS = 60.0


class GetLayout(msgspec.Struct, tag=True):
    """Answered with a `Layout`."""


class Start(msgspec.Struct, tag=True):
    """Begins a trace. It replaces any other, except a read-only one that is still being read.

    Answered with the number of blocks left in play.
    """

    pool_blocks: Size | None
    """How many free blocks stay in play; the rest are withheld. A read-only scan must give None."""
    poison: bool = False
    abort_mark: str | None = None
    """A request with this in its id is aborted in the step that begins its load."""
    guest_mark: str | None = None
    """If set, the scan is read-only: other users' requests, whose ids lack this, are left alone."""


class Read(msgspec.Struct, tag=True):
    """Answered with `TraceUpdate`."""

    idle_batch: bool = False
    """First run the batch with no requests that an idle data-parallel rank runs."""
    guest_mark: str | None = None
    """If set, the call is refused unless the running trace was started with this mark."""


class Stop(msgspec.Struct, tag=True):
    """Answered with the last `TraceUpdate`. Unless read-only, it zeroes the blocks in play."""

    guest_mark: str | None = None


TableCall = GetLayout | Start | Read | Stop


class TraceUpdate(msgspec.Struct):
    records: list[StepRecord]
    """The records made since the last call, in order."""
    busy: bool
    """The engine still knows of a request that came during the trace."""


class StepOrder(msgspec.Struct):
    """Goes from the scheduler to the workers with each traced step."""

    step: int
    poison: list[int]
    clear: list[int]
