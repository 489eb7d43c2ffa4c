"""What the probe is asked, and what each rank answers."""

import msgspec

from hybridkv.probe.capture.watch import Stage
from hybridkv.probe.facts import DescribeEngine, EngineFacts
from hybridkv.probe.history.records import History
from hybridkv.state.address import Part, Shard, Span

OUTPUT_LAYER = "output"
"""The made-up layer under which a step's final hidden states are captured."""


class Describe(msgspec.Struct, tag=True):
    """Answered with a `RankInfo`. The first call also installs the hooks."""


class DescribeCache(msgspec.Struct, tag=True):
    """Answered with a `CachePlan`. It installs no hooks."""


class SumWeights(msgspec.Struct, tag=True):
    """Answered with a `WeightSum` for each parameter, by its name."""


class GetTrace(msgspec.Struct, tag=True):
    tag: str
    release: bool = False


class GetDigests(msgspec.Struct, tag=True):
    replica: int
    tag: str
    stage: Stage
    slices: dict[int, list[tuple[int, Span]]]
    """The shard indices and spans to digest, by rank."""
    finite: bool


class GetValues(msgspec.Struct, tag=True):
    replica: int
    tag: str
    stage: Stage
    shards: dict[int, list[int]]
    """The indices of the shards to fetch, by rank."""


class Release(msgspec.Struct, tag=True):
    tags: list[str]
    owner: str | None = None
    """If set, all that is held for this client is released too."""


StoreCall = GetTrace | GetDigests | GetValues | Release
Call = Describe | DescribeCache | DescribeEngine | SumWeights | StoreCall


class WeightSum(msgspec.Struct, frozen=True):
    dtype: str
    values: int
    total: int
    """The sum of the values' bits, which does not depend on how they are dealt out to ranks."""
    is_vector: bool = False


class RankInfo(msgspec.Struct, kw_only=True):
    engine: EngineFacts
    arithmetic: dict[str, str]
    """All that decides how the rank rounds, such as its TP, its device and its kernels."""
    replica: int
    """Which of the engine's data-parallel copies the rank belongs to."""
    stage: int = 0
    """Under pipeline parallelism, a rank holds only the layers of its stage."""
    parts: list[Part]
    kinds: dict[str, str]
    """Each layer that has a cache, and how it is read."""
    opaque: dict[str, str]
    """Layers whose state has no named parts, each with the reason."""
    unchecked: dict[str, str]
    """Layers that hold state which the probe cannot read, each with the reason."""
    bytes_per_token: int
    recurrent_bytes: int
    poison: list[int] = []
    """By part, the fingerprint of a head that still holds the probe's poison."""


class Step(msgspec.Struct, frozen=True):
    """One forward pass over the prompt's tokens `[start, stop)`."""

    start: int
    stop: int
    batch_tokens: int

    @property
    def alone(self) -> bool:
        return self.batch_tokens == self.stop - self.start


class Load(msgspec.Struct, frozen=True, kw_only=True):
    """What the scheduler expected of the connector."""

    local_hit: int
    stop: int
    """The load was to fill the tokens `[local_hit, stop)`."""
    is_async: bool
    prompt_tokens: int
    blocks: list[list[int]]
    """The request's table in each cache group."""
    shared_blocks: list[int]
    """The blocks that belong to the prefix cache, and that the load must leave alone."""


class CaptureInfo(msgspec.Struct):
    tokens: int
    shards: list[Shard]


class RankTrace(msgspec.Struct, kw_only=True):
    """What one rank saw of one watched request."""

    request_id: str
    prompt_tokens: int
    first_query: int | None = None
    """Where the request's first step began. Unlike `steps`, it outlasts a preemption."""
    steps: list[Step] = []
    load: Load | None = None
    load_failed: bool = False
    reported_hit: int = 0
    """The local prefix hit, in tokens, that the scheduler last reported to the connector."""
    captures: dict[Stage, CaptureInfo] = {}
    history: History | None = None
    problem: str | None = None
    """Why the probe gave up on the request."""
    repeated: bool = False
    """Another request came under the same tag, as after a router's retry, and was not followed."""
    over_budget: bool = False
    """The captures went over the budget and were dropped, but the steps were still followed."""
