"""`kv_transfer_params`: what P tells D by way of the router, and so what nobody may trust."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, TypeVar

import msgspec
import numpy as np

from hybridkv.connector.control.wire import (
    PROTOCOL,
    Address,
    Count,
    Grant,
    Label,
    Name,
    RequestKey,
    SumSizes,
)
from hybridkv.connector.failures import Cause, LoadFailure, OtherProtocol

_Host = Annotated[str, msgspec.Meta(pattern=r"^[A-Za-z0-9_.:%-]{1,253}\Z")]
_Port = Annotated[int, msgspec.Meta(ge=1, le=65_535)]
# The limit allows 16 million tokens of one cache group, at the smallest block size.
MAX_BLOCK_IDS = 1 << 20
MAX_GROUPS = 1024
T = TypeVar("T")


class Ticket(msgspec.Struct, frozen=True):
    # This id is new at every start of P, whatever engine id is configured.
    remote_engine_id: Name
    remote_host: _Host
    remote_port: _Port
    remote_lease: Name
    remote_identity: Name
    remote_num_tokens: Count
    remote_block_ids: list[list[Count]]
    remote_weights: Label = ""
    remote_sum_sizes: SumSizes = ()

    @property
    def address(self) -> Address:
        return self.remote_host, self.remote_port

    def check(self, grant: Grant) -> None:
        """Nothing is read on a ticket's word: it must say just what P has leased."""
        for field, leased in (
            ("remote_identity", grant.identity),
            ("remote_num_tokens", grant.num_tokens),
            ("remote_block_ids", grant.blocks),
            ("remote_weights", grant.weights),
        ):
            if getattr(self, field) != leased:
                raise LoadFailure(Cause.NOT_LEASED, f"{field} is not what P leased to this request")


class Invitation(msgspec.Struct, frozen=True):
    """All that a router can tell D of a pushed request, before P has computed it."""

    remote_host: _Host
    remote_port: _Port
    # The id that P's leg came with.
    remote_request_id: RequestKey

    @property
    def address(self) -> Address:
        return self.remote_host, self.remote_port


def to_params(ticket: Ticket | None) -> dict[str, Any]:
    """With no ticket, D is told that there is nothing to load."""
    fields = msgspec.structs.asdict(ticket) if ticket else {"remote_num_tokens": 0}
    flags = {"do_remote_prefill": True, "do_remote_decode": False, "hybridkv_protocol": PROTOCOL}
    return flags | fields


def from_params(params: Mapping[str, Any]) -> Ticket | None:
    version = params.get("hybridkv_protocol")
    if "remote_request_id" in params and not params.get("remote_block_ids"):
        raise LoadFailure(Cause.INCOMPATIBLE, "transfer_mode is push on P and pull on D")
    if version is None:
        raise LoadFailure(
            Cause.BAD_PARAMS,
            "kv_transfer_params has no hybridkv_protocol: P must use this connector",
        )
    if version != PROTOCOL:
        raise OtherProtocol(
            Cause.INCOMPATIBLE, f"protocol version is {version!r:.20} on P and {PROTOCOL} on D"
        )
    if params.get("remote_num_tokens") == 0 and "remote_lease" not in params:
        return None
    _check_size(params.get("remote_block_ids"))
    return _convert(params, Ticket)


def invitation_in(params: Mapping[str, Any]) -> Invitation:
    """vllm-router passes on no protocol version, so only the side channel checks it."""
    if "hybridkv_protocol" in params and params.get("transfer_mode") != "push":
        raise LoadFailure(Cause.INCOMPATIBLE, "transfer_mode is pull on P and push on D")
    return _convert(params, Invitation)


def _check_size(table: Any) -> None:
    if isinstance(table, list | tuple) and (
        len(table) > MAX_GROUPS
        or sum(len(ids) for ids in table if isinstance(ids, list | tuple)) > MAX_BLOCK_IDS
    ):
        raise LoadFailure(
            Cause.BAD_PARAMS,
            f"remote_block_ids is over the limit of {MAX_GROUPS} groups or {MAX_BLOCK_IDS} ids",
        )


def _convert(params: Mapping[str, Any], kind: type[T]) -> T:
    try:
        # Not strict: routers that carry the parameters as protobuf turn integers into floats.
        return msgspec.convert(params, kind, strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise LoadFailure(Cause.BAD_PARAMS, f"kv_transfer_params: {error}") from None


def identity(
    tokens: Sequence[int],
    *,
    salt: str | None = None,
    lora: str | None = None,
    media: Sequence[tuple[str, int, int]] = (),
    embeddings: bytes | memoryview = b"",
) -> str:
    """A hash of all that a prompt's state depends on, then a dash and a hash of any media."""
    # The header is JSON and holds the count, so no two requests feed the hash the same bytes.
    hasher = hashlib.sha256(msgspec.json.encode([len(tokens), ascii(salt), lora]))
    hasher.update(np.ascontiguousarray(tokens, dtype="<i4").data)
    hasher.update(embeddings)
    text = hasher.hexdigest()[:32]
    if not media:
        return text
    return f"{text}-{hashlib.sha256(msgspec.json.encode(media)).hexdigest()[:31]}"


def without_media(identity: str) -> str:
    return identity.partition("-")[0]


def check_identity(theirs: str, ours: str) -> None:
    if theirs.startswith(f"{ours}-"):
        # This must not count as a sibling's failure: recomputing would take placeholders for text.
        raise LoadFailure(Cause.INCOMPATIBLE, "the prompt has media on P and none on D")
    if theirs != ours:
        raise LoadFailure(Cause.OTHER_PROMPT, "P's state is for other tokens, salt, LoRA or media")
