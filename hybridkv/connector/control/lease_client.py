"""D's holds on P's leases: taken on arrival, renewed while the request waits, then released."""

import functools
import secrets
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from hybridkv.connector.control import wire
from hybridkv.connector.control.channel import Client
from hybridkv.connector.control.executor import PerPeerExecutor, logger
from hybridkv.connector.control.networks import PrefillNetworks
from hybridkv.connector.control.ticket import Ticket
from hybridkv.connector.failures import Cause, LoadFailure

_RENEWALS_PER_LEASE = 4
_IDLE_SECONDS = 60.0
# A P that has let a claim wait this long is not counted on to answer the next.
_PROMPT_SECONDS = 0.1
_REMEMBERED_PEERS = 1024


@dataclass(eq=False)
class LeaseHandle:
    """One hold on a lease. The executor sets `granted` or `failure`; the scheduler reads them."""

    ticket: Ticket
    # The reader's name is random, since siblings and other engines may reuse any request id.
    reader: str = field(default_factory=lambda: secrets.token_hex(8))
    granted: bool = False
    failure: LoadFailure | None = None
    released: bool = False
    interval: float = 0.0


def claim(client: Client, ticket: Ticket, reader: str) -> wire.Grant:
    """Takes or renews a hold. It blocks until P's state is final, and is harmless to repeat."""
    request = wire.Claim(ticket.remote_engine_id, ticket.remote_lease, reader)
    grant = client.call(ticket.address, request, wire.Grant)
    ticket.check(grant)
    return grant


class LeaseClient:
    """No method blocks. Messages to one peer keep their order."""

    def __init__(self, timeout: float, networks: Sequence[str] = ()) -> None:
        self._networks = PrefillNetworks(networks)
        self._client = Client(timeout)
        self._executor = PerPeerExecutor("hybridkv-claim")
        self._changed = threading.Condition()
        self._renew_at: dict[LeaseHandle, float] = {}
        self._wake_at = 0.0
        self._closed = False
        # The engine at each address that granted the latest claim, and when a pending one was sent.
        self._granting: dict[wire.Address, str] = {}
        self._asked_at: dict[wire.Address, float] = {}
        # Renewals have their own thread, as a paused engine takes no steps and a step can be long.
        threading.Thread(target=self._keep_renewing, name="hybridkv-renew", daemon=True).start()

    def take(self, ticket: Ticket) -> LeaseHandle:
        self._networks.check(ticket.address)
        hold = LeaseHandle(ticket)
        self._executor.submit(ticket.address, functools.partial(self._claim, hold))
        return hold

    def expects_grant(self, hold: LeaseHandle) -> bool:
        """Whether blocks may be taken before P answers. A silent P would tie them up for long."""
        ticket, now = hold.ticket, time.monotonic()
        is_prompt = now < self._asked_at.get(ticket.address, now) + _PROMPT_SECONDS
        return is_prompt and self._granting.get(ticket.address) == ticket.remote_engine_id

    def _keep_renewing(self) -> None:
        with self._changed:
            while not self._closed:
                now = time.monotonic()
                for hold in [hold for hold, due in self._renew_at.items() if due <= now]:
                    del self._renew_at[hold]
                    self._executor.submit(hold.ticket.address, functools.partial(self._claim, hold))
                self._wake_at = min(self._renew_at.values(), default=now + _IDLE_SECONDS)
                self._changed.wait(self._wake_at - now)

    def release(self, hold: LeaseHandle) -> None:
        with self._changed:
            hold.released = True
            self._renew_at.pop(hold, None)
        self._executor.submit(hold.ticket.address, functools.partial(self._release, hold))

    def _claim(self, hold: LeaseHandle) -> None:
        ticket = hold.ticket
        self._asked_at[ticket.address] = time.monotonic()
        try:
            hold.interval = claim(self._client, ticket, hold.reader).seconds / _RENEWALS_PER_LEASE
            hold.granted = True
            if len(self._granting) >= _REMEMBERED_PEERS:
                self._granting.clear()
            self._granting[ticket.address] = ticket.remote_engine_id
        except LoadFailure as failure:
            self._granting.pop(ticket.address, None)
            # A renewal that went unanswered is not the end: the next may be in time.
            if not hold.granted or failure.cause not in (Cause.TIMEOUT, Cause.UNREACHABLE):
                hold.failure = failure.with_traceback(None)
                return
        except Exception as error:
            hold.failure = LoadFailure(Cause.INTERNAL, repr(error))
            raise
        finally:
            del self._asked_at[ticket.address]
        with self._changed:
            if not hold.released:
                due = self._renew_at[hold] = time.monotonic() + hold.interval
                if due < self._wake_at:
                    self._changed.notify()

    def _release(self, hold: LeaseHandle) -> None:
        ticket = hold.ticket
        release = wire.Release(ticket.remote_engine_id, ticket.remote_lease, hold.reader)
        try:
            self._client.call(ticket.address, release, wire.Done)
        except LoadFailure as failure:
            logger.debug("A lease is left to expire, as its release failed: %s", failure)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._executor.close()
        self._client.close()
