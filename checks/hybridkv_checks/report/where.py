"""The keys of a finding's `where`. Each is optional, and the value is a plain dict at run time."""

from typing import Annotated, NotRequired, TypedDict

import msgspec

Range = Annotated[list[int], msgspec.Meta(min_length=2, max_length=2)]
"""A range is `[start, stop]`, and `stop` lies outside it."""
Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 62)]
Measure = Annotated[list[float], msgspec.Meta(min_length=3, max_length=3)]
"""A measure is an estimate and the two ends of its interval. Lower is worse."""


class AffectedLayers(TypedDict):
    rank: int
    part: str
    layers: list[str]


class ShardCounts(TypedDict):
    """Says how many values differ in one shard that was compared. An exact shard has no counts."""

    layer: str
    part: str
    rank: int
    axis: str
    heads: Range
    positions: Range
    lanes: int
    step: NotRequired[int]
    """Each count in `by_position` covers this many positions."""
    by_head: NotRequired[list[int]]
    by_position: NotRequired[list[int]]


class DifferingHeads(TypedDict):
    comparison: str
    layer: str
    part: str
    rank: int
    heads: list[int]


class DamageSize(TypedDict):
    """Says how wrong one shard is, over the requests in which it is wrong."""

    layer: str
    part: str
    rank: int
    requests: Count
    values: Count
    values_compared: Count
    largest_error: float | None
    """None stands for a value that is not finite."""


class EngineGroup(TypedDict):
    engine: str
    group: NotRequired[int | None]


class ByteLocation(TypedDict):
    rank: int
    block: int | None
    byte_offset: int | None


class TableExcerpt(TypedDict):
    """Holds one request's row of a block table, as the scheduler and the kernels have it."""

    first_column: int
    scheduler: list[int]
    kernel: list[int | None]
    live: Range | None


class ComparedWhere(TypedDict, total=False):
    """`--against` compares these keys, and so validates them in an earlier report."""

    # These say which check made the finding, and on what.
    check: str
    row: str
    route: list[str]
    via_router: bool
    engine: str
    roles: list[str]
    fault: str
    setup: str
    # These say which state is wrong, and in what way.
    layer: str
    part: str
    rank: int
    group: int
    side: str
    pattern: str | None
    cause: str
    tier: str
    known_bugs: list[str]
    prompt_tokens: int
    # These say how far the fault reaches.
    layers: list[str]
    affected: list[AffectedLayers]
    wrong_heads: list[DifferingHeads]
    map: list[ShardCounts]
    places: list[EngineGroup]
    lengths: list[int]
    count: int
    sightings: Count
    measure: Measure
    # These say how large it is: in its first difference, and over all requests.
    rule: str
    values: Count
    largest_error: float | None
    sizes: list[DamageSize]
    # These list the codes that came with it: its consequences, or what a selftest's check found.
    effects: list[str]
    found: list[str]


class Where(ComparedWhere, total=False):
    """Adds the keys that `--against` passes over. Most of them change from run to run."""

    request: int | str
    time: str
    prefill_replica: int
    decode_replica: int
    # A comparison of state gives these, for its first difference.
    heads: Range
    channels: Range
    tokens: Range | int
    """`layout` gives a prompt's length, and every other command a range."""
    taps: Range
    rows: Range
    lanes: Range
    expected: ByteLocation
    actual: ByteLocation
    step: int
    answer_token: int
    # `scan-tables` gives these.
    queries: Range
    column: int
    expected_column: int
    cutoff: int
    block: int
    blocks: list[int]
    slot: int
    other: str
    table_row: TableExcerpt
    # `layout` gives these.
    overlaid_layer: str
    state_block_sizes: list[int]
    attention_block_sizes: list[int]
    # `hunt` gives this.
    case: str
    # `doctor` gives these.
    package: str
    area: str
    flag: str
