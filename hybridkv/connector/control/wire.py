"""The side channel's messages and framing. Every request may safely be sent twice."""

import socket
import struct
from typing import Annotated

import msgspec

from hybridkv.connector.failures import Cause, LoadFailure, OtherProtocol
from hybridkv.connector.layout.addresses import RankMap

# The version covers these messages, the ticket, the address maps and both digests.
PROTOCOL = 2
# The header (magic, protocol, length) is the same in every version, so peers can see a mismatch.
_HEADER = struct.Struct("!4sHI")
_MAGIC = b"HYKV"
# Digests take 8 bytes for each 16 tokens of each layer and head.
MAX_MESSAGE_BYTES = 256 << 20
# Address maps take under 1 KiB for each layer of a rank, and block tables 5 bytes for each block.
_MAPS_BYTES = 32 << 20
_PLAIN_BYTES = 16 << 10
_TAG_BYTES = 32
MAX_RANKS = 1024

Address = tuple[str, int]
Name = Annotated[str, msgspec.Meta(pattern=r"^[A-Za-z0-9_-]{1,64}\Z")]
# See weights/labels.py. An empty one matches nothing.
Label = Annotated[str, msgspec.Meta(pattern=r"^[a-z0-9-]{0,64}\Z")]
RequestKey = Annotated[str, msgspec.Meta(pattern=r"^[^\ud800-\udfff]{1,1024}\Z")]
Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
Rank = Annotated[int, msgspec.Meta(ge=0, lt=MAX_RANKS)]
Ranks = Annotated[list[Rank], msgspec.Meta(max_length=MAX_RANKS)]
# See `sum_sizes` in checksums.py.
SumSizes = Annotated[tuple[Count, ...], msgspec.Meta(max_length=1024)]


class Message(msgspec.Struct, tag=True, frozen=True):
    pass


class Hello(Message, frozen=True):
    """Answered by `Engine`."""

    engine: Name


class Claim(Message, frozen=True):
    """Takes or renews a hold on a lease. Answered by `Grant` once every rank's state is final."""

    engine: Name
    lease: Name
    reader: Name


class Confirm(Message, frozen=True):
    """Sent after the payload. Answered by `Manifests`, and only while the lease still stands."""

    engine: Name
    lease: Name
    ranks: Ranks


class Release(Message, frozen=True):
    engine: Name
    lease: Name
    reader: Name


class Seal(Message, frozen=True):
    """From P's own workers, who alone know the secret: this rank's state is final."""

    secret: Name
    lease: Name
    rank: Rank
    manifest: bytes | None = None
    # Why this rank has no manifest to give.
    digest_error: str | None = None


class Worker(msgspec.Struct, frozen=True):
    agent: bytes
    memory_type: str
    device: int
    map: RankMap
    # The worker's process on its machine, as `this_process` in push/receive_agent.py names it.
    process: str = ""


class Engine(Message, frozen=True):
    facts: dict[str, str]
    digest: bool
    workers: Annotated[list[Worker], msgspec.Meta(max_length=MAX_RANKS)]


class Grant(Message, frozen=True):
    identity: str
    num_tokens: int
    blocks: list[list[int]]
    seconds: Annotated[float, msgspec.Meta(gt=0, le=86_400)]
    weights: Label = ""


class Manifests(Message, frozen=True):
    by_rank: dict[int, bytes]


class Done(Message, frozen=True):
    pass


class Refusal(Message, frozen=True):
    cause: Cause
    message: str


# Push mode. Once D has joined a stream, `Claim` and `Release` carry its id in place of a lease's.


class Join(Message, frozen=True):
    """Finds the stream of the other leg. Answered by `Joined` once P has begun to compute it."""

    request: RequestKey
    # None means that D has rejected the request, and stands for every one of its prompts.
    identity: Name | None
    reader: Name
    # Which of a request's `n` choices this is, if it has several.
    choice: Count | None = None
    # Which of the request's list of prompts this is.
    prompt: Count = 0
    # D needs none of the state.
    leaving: bool = False
    # The endpoint is /v1/responses, whose leg on P has another id than the router's.
    by_prompt: bool = False


class Joined(Message, frozen=True):
    engine: Name
    stream: Name
    num_tokens: Count
    identity: Name
    weights: Label
    sum_sizes: SumSizes = ()


class Pending(Message, frozen=True):
    """Ask again. `progress` changes as P works, and is None if P has not heard of the request."""

    progress: int | None


class Receiver(msgspec.Struct, frozen=True):
    """A rank of D. Its name outlasts its NIXL agent."""

    name: Name
    tp: Annotated[int, msgspec.Meta(ge=1, le=MAX_RANKS)]
    worker: Worker


class Offer(Message, frozen=True):
    """From a rank of D: `writers` may now write all but the first `held` tokens to `blocks`."""

    engine: Name
    stream: Name
    rank: Rank
    writers: Ranks
    # A `Receiver`, left encoded: the scheduler only passes it on, and a worker decodes it once.
    receiver: bytes
    held: Count
    blocks: list[list[Count]]


class Await(Message, frozen=True):
    """Answered by `Written` once the request has finished on P and no write to `rank` is left."""

    engine: Name
    stream: Name
    rank: Rank


class Written(Message, frozen=True):
    lease: Name
    blocks: list[list[Count]]
    num_bytes: int
    num_descriptors: int
    # vLLM's own checksums of the state, where P has them on.
    sums: bytes = b""


class Withdraw(Message, frozen=True):
    """Ends the stream. Answered by `Quiet` once no rank of P will write to `rank` again."""

    engine: Name
    stream: Name
    rank: Rank


class Quiet(Message, frozen=True):
    # False: a write broke off, and its bytes may still be on their way.
    landed: bool


class Poll(Message, frozen=True):
    """A worker of P asks for commands. `taken` counts those that it has already received."""

    secret: Name
    rank: Rank
    taken: int


class Wrote(Message, frozen=True):
    """A worker of P reports that all its writes of this attempt have reached the receiver."""

    secret: Name
    stream: Name
    rank: Rank
    receiver_rank: Rank
    attempt: int
    num_bytes: int
    num_descriptors: int


class Stopped(Message, frozen=True):
    secret: Name
    stream: Name
    rank: Rank
    receiver_rank: Rank
    landed: bool
    failure: Refusal | None = None


class Stop(Message, frozen=True):
    stream: Name


class WorkerCommands(Message, frozen=True):
    commands: list[Offer | Stop]


Request = Hello | Claim | Confirm | Release | Seal
Reply = Engine | Grant | Manifests | Done | Refusal
PushRequest = Join | Offer | Await | Withdraw | Poll | Wrote | Stopped
PushReply = Joined | Pending | Written | Quiet | WorkerCommands
_DECODER = msgspec.msgpack.Decoder(Request | Reply | PushRequest | PushReply)
LIMITS: dict[type[Message], int] = {
    **dict.fromkeys((Seal, Manifests, WorkerCommands), MAX_MESSAGE_BYTES),
    **dict.fromkeys((Engine, Grant, Offer, Written), _MAPS_BYTES),
}
# A message is a map of under 16 fields, the first of which is its tag.
_LIMITS_BY_TAG = {
    msgspec.msgpack.encode({"type": kind.__name__})[1:]: limit for kind, limit in LIMITS.items()
}


def refusal(failure: LoadFailure) -> Refusal:
    """The message is cut short, since it may quote what the peer sent."""
    return Refusal(failure.cause, failure.message[:2000])


def send(connection: socket.socket, message: Message) -> None:
    body = msgspec.msgpack.encode(message)
    connection.sendall(_HEADER.pack(_MAGIC, PROTOCOL, len(body)) + body)


def receive(connection: socket.socket) -> Message:
    """Raises OSError if the connection fails, and LoadFailure if it carries something else."""
    magic, version, size = _HEADER.unpack(_read(connection, _HEADER.size))
    if magic != _MAGIC:
        raise LoadFailure(Cause.INCOMPATIBLE, "the peer is not a hybridkv side channel")
    if version != PROTOCOL:
        raise OtherProtocol(
            Cause.INCOMPATIBLE, f"protocol version is {version} on the peer and {PROTOCOL} here"
        )
    _check_size(size, MAX_MESSAGE_BYTES)
    body = bytearray()
    if size > _PLAIN_BYTES:
        body = _read(connection, _TAG_BYTES)
        limits = (limit for tag, limit in _LIMITS_BY_TAG.items() if body.startswith(tag, 1))
        _check_size(size, next(limits, _PLAIN_BYTES))
    try:
        return _DECODER.decode(_read(connection, size, body))
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise LoadFailure(Cause.INCOMPATIBLE, f"unreadable message: {error}") from None


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise LoadFailure(
            Cause.INCOMPATIBLE, f"a message of {size} bytes is over the limit of {limit}"
        )


def _read(connection: socket.socket, size: int, begun: bytes | bytearray = b"") -> bytearray:
    # The buffer grows as bytes arrive, so that a false length costs no memory.
    data = bytearray(begun)
    while len(data) < size:
        piece = connection.recv(min(size - len(data), 1 << 20))
        if not piece:
            raise ConnectionResetError("the peer closed the connection")
        data += piece
    return data
