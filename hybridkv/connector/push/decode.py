"""The scheduler's half on D in push mode: find each request's stream on P, and hold it."""

import functools
import time
from collections import OrderedDict
from typing import TYPE_CHECKING

import msgspec

from hybridkv.connector import checksums
from hybridkv.connector.control import wire
from hybridkv.connector.control.executor import PerPeerExecutor
from hybridkv.connector.control.lease_client import LeaseClient, LeaseHandle
from hybridkv.connector.control.names import name_of
from hybridkv.connector.control.ticket import Invitation, Ticket, invitation_in
from hybridkv.connector.failures import Cause, LoadFailure
from hybridkv.connector.pull.decode import Decode, DecodeSide
from hybridkv.connector.settings import Settings

if TYPE_CHECKING:
    from vllm.v1.request import Request

# A join waits a moment on P and then queues again, so any number of requests share these threads.
_JOINS_PER_PEER = 32
_REMEMBERED_JOINS = 4096
# How long to try telling P of a request that D rejected. P has most often rejected it too.
_REJECTION_SECONDS = 2.0


class Joins(LeaseClient):
    """A hold is granted once P has begun its request. Its ticket names the stream, and no blocks.

    Blocks taken any sooner would sit idle while P queues, and could be the ones that P's finished
    requests are waiting for.
    """

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings.peer_timeout_seconds, settings.prefill_networks)
        self._patience = settings.lease_seconds
        self._askers = PerPeerExecutor("hybridkv-join", _JOINS_PER_PEER)
        self._recent: OrderedDict[Invitation, None] = OrderedDict()

    def join(
        self, invitation: Invitation, identity: str | None, request_id: str = ""
    ) -> LeaseHandle:
        """With no identity, D's front end has given the request up, and P is only told so."""
        self._networks.check(invitation.address)
        hold, name = (
            LeaseHandle(Ticket("", *invitation.address, "", "", 0, [])),
            name_of(request_id),
        )
        if identity is not None:
            self._recent[invitation] = None
            if len(self._recent) > _REMEMBERED_JOINS:
                self._recent.popitem(last=False)
        elif invitation in self._recent:
            # The front end also rejects a request that failed in the engine, which has told P.
            return hold
        key = invitation.remote_request_id
        by_prompt = name.is_response and not name.answers_to(key)
        join = wire.Join(
            key, identity, hold.reader, name.choice, name.prompt_under(key), by_prompt=by_prompt
        )
        self._ask_soon(hold, join, time.monotonic())
        return hold

    def expects_grant(self, hold: LeaseHandle) -> bool:
        return False

    def is_later_turn(self, invitation: Invitation, request_id: str) -> bool:
        """After a built-in tool, a response goes on with a prompt that P never gets."""
        name = name_of(request_id)
        return name.is_response and bool(name.number) and invitation in self._recent

    def _ask_soon(self, hold: LeaseHandle, join: wire.Join, since: float) -> None:
        self._askers.submit(hold.ticket.address, functools.partial(self._ask, hold, join, since))

    def _ask(self, hold: LeaseHandle, join: wire.Join, since: float) -> None:
        """`since` is when P last knew of the request, or else when D got it."""
        address, join = hold.ticket.address, msgspec.structs.replace(join, leaving=hold.released)
        patience = self._patience if join.identity else _REJECTION_SECONDS
        try:
            reply = self._client.poll(address, join, wire.Joined)
        except LoadFailure as failure:
            hold.failure = failure.with_traceback(None)
            return
        except Exception as error:
            hold.failure = LoadFailure(Cause.INTERNAL, repr(error))
            raise
        if isinstance(reply, wire.Joined):
            ticket = Ticket(
                reply.engine,
                *address,
                reply.stream,
                reply.identity,
                reply.num_tokens,
                [],
                reply.weights,
                reply.sum_sizes,
            )
            with self._changed:
                hold.ticket = ticket
                released = hold.released
            # The first renewal grants the hold.
            self._executor.submit(
                address, functools.partial(self._release if released else self._claim, hold)
            )
        elif reply.progress is None and time.monotonic() - since > patience:
            hold.failure = LoadFailure(
                # With no id to go by, P may well have got the request, and made other tokens of it.
                Cause.OTHER_PROMPT if join.by_prompt else Cause.NOT_LEASED,
                f"in {self._patience:g} s, P got no request with this id and the same tokens, "
                "salt and LoRA",
            )
        elif not self._closed:
            since = since if reply.progress is None else time.monotonic()
            self._ask_soon(hold, join, since)

    def release(self, hold: LeaseHandle) -> None:
        with self._changed:
            if hold.ticket.remote_lease:
                super().release(hold)
            else:
                # The join goes on, so that P hears of this even if its leg has yet to arrive.
                hold.released = True

    def close(self) -> None:
        super().close()
        self._askers.close()


class PushDecodeSide(DecodeSide):
    lease_client: Joins

    def _take_hold(self, request: "Request", decode: Decode) -> None:
        # Any checksums here are an earlier reply's or a sibling's. The load brings its own.
        request.kv_transfer_params.pop(checksums.PARAMETER, None)
        invitation = invitation_in(request.kv_transfer_params)
        if self.lease_client.is_later_turn(invitation, request.request_id):
            return
        # vLLM gives a request that its front end has rejected a made-up prompt.
        identity = None if request.abort_immediately else decode.identity
        decode.hold = self.lease_client.join(invitation, identity, request.request_id)

    def finish(self, request_id: str) -> None:
        """An aborted load would last as long as the prefill, so P is told now."""
        super().finish(request_id)
        if (decode := self._loading.get(request_id)) and decode.hold:
            self.lease_client.release(decode.hold)
