"""What the scheduler's half of the connector and the workers' halves tell each other."""

from dataclasses import dataclass, field

from hybridkv.connector.control.ticket import Ticket
from hybridkv.connector.control.wire import Address
from hybridkv.connector.failures import LoadFailure


@dataclass(frozen=True)
class SealOrder:
    """This step makes a lease's state final. Say so to the scheduler at `address`."""

    address: Address
    secret: str
    lease: str
    num_tokens: int
    blocks: list[list[int]]


@dataclass(frozen=True)
class LoadOrder:
    """Fill `blocks` with all of the ticket's state but its first `held` tokens."""

    request_id: str
    ticket: Ticket
    held: int
    blocks: list[list[int]]
    # Set while P has yet to answer this reader's claim. Each rank then claims before it reads.
    unanswered_reader: str | None = None


@dataclass(frozen=True)
class PushOrder:
    """After this step, a stream's first `final` tokens are final in `blocks`.

    Recurrent state is final when all `num_tokens` are. A new `attempt` voids all earlier ones.
    """

    address: Address
    secret: str
    stream: str
    attempt: int
    final: int
    num_tokens: int
    blocks: list[list[int]]


@dataclass
class SchedulerMetadata:
    seals: list[SealOrder] = field(default_factory=list)
    # vLLM frees a held request, or fails a waiting one, only on every worker's word.
    frees: list[str] = field(default_factory=list)
    refusals: list[str] = field(default_factory=list)
    loads: list[LoadOrder] = field(default_factory=list)
    pushes: list[PushOrder] = field(default_factory=list)
    ended_streams: list[str] = field(default_factory=list)
    asks_for_weights: bool = False
    runs_no_request: bool = False


@dataclass
class LoadReport:
    """How one rank's load ended."""

    request_id: str
    failure: LoadFailure | None = None
    # The load failed, but vLLM is told that it is done, since its policy might fail the request.
    # The scheduler's half takes the blocks back before vLLM can use them.
    is_taken_back: bool = False
    # A transfer was given up but may still write. The rank says later when it has settled.
    unsettled: bool = False
    num_bytes: int = 0
    num_descriptors: int = 0
    seconds: float = 0.0
    digest_seconds: float = 0.0
    # P's checksums for vLLM, which in push mode come with the load.
    sums: bytes = b""
