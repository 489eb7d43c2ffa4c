"""P's end of the side channel: the lease table, served from threads so that no step waits on it."""

import secrets
import threading
import time
from collections.abc import Callable

from hybridkv.connector.control import wire
from hybridkv.connector.control.channel import Server
from hybridkv.connector.control.leases import Lease, LeaseTable
from hybridkv.connector.failures import Cause, LoadFailure
from hybridkv.connector.settings import Settings


class LeaseServer:
    def __init__(self, settings: Settings, engine: wire.Engine) -> None:
        self.engine_id = secrets.token_hex(16)
        self.secret = secrets.token_hex(16)
        # The scheduler keeps this up to date. See checksums.py.
        self.sum_sizes: tuple[int, ...] = ()
        self._engine = engine
        # P waits less than the reader's time-out, so that the reader hears why it failed.
        self._patience = 0.9 * settings.peer_timeout_seconds
        self._table = LeaseTable(settings.lease_seconds)
        self._changed = threading.Condition()
        self._server = Server((settings.side_channel_host, settings.side_channel_port), self.answer)
        self.address = self._server.address

    def draft(self, lease: Lease) -> str:
        # The id must be unguessable, since knowing it is what entitles a reader.
        lease_id = secrets.token_hex(16)
        with self._changed:
            self._table.draft(lease_id, lease)
        return lease_id

    def discard(self, lease_id: str) -> None:
        with self._changed:
            self._table.discard(lease_id)

    def grant(self, lease_id: str, weights: str = "") -> None:
        with self._changed:
            self._table.grant(lease_id, time.monotonic(), weights)

    def give_up(self, lease_id: str) -> None:
        """Has the next `reap` end the lease as spent, unless a reader holds it."""
        with self._changed:
            self._table.release(lease_id, self.secret)

    def reap(self) -> list[tuple[str, Cause]]:
        with self._changed:
            if ended := self._table.reap(time.monotonic()):
                self._changed.notify_all()
            return ended

    @property
    def held(self) -> int:
        with self._changed:
            return self._table.held

    def answer(self, request: wire.Message) -> wire.Message:
        if isinstance(request, wire.Hello | wire.Claim | wire.Confirm):
            self._check_engine(request.engine)
        with self._changed:
            match request:
                case wire.Seal() if secrets.compare_digest(request.secret, self.secret):
                    self._table.seal(
                        request.lease, request.rank, request.manifest, request.digest_error
                    )
                    self._changed.notify_all()
                    return wire.Done()
                case wire.Hello():
                    return self._engine
                case wire.Claim():
                    return self._claim(request)
                case wire.Confirm(_, lease_id, ranks):
                    lease = self._await(lease_id, lambda it: it.has_manifests(ranks))
                    return wire.Manifests({rank: lease.manifests[rank] for rank in ranks})
                case wire.Release():
                    self._table.release(request.lease, request.reader)
                    return wire.Done()
        raise LoadFailure(Cause.INCOMPATIBLE, f"P does not accept this {type(request).__name__}")

    def _check_engine(self, engine_id: str) -> None:
        if engine_id != self.engine_id:
            raise LoadFailure(Cause.PEER_RESTARTED, "another engine now listens at P's address")

    def _claim(self, claim: wire.Claim) -> wire.Grant:
        self._table.claim(claim.lease, claim.reader, time.monotonic())
        lease = self._await(claim.lease, lambda it: len(it.sealed) == len(self._engine.workers))
        return wire.Grant(
            lease.identity, lease.num_tokens, lease.blocks, self._table.seconds, lease.weights
        )

    def _await(self, lease_id: str, ready: Callable[[Lease], bool]) -> Lease:
        if not self._changed.wait_for(lambda: ready(self._table.find(lease_id)), self._patience):
            raise LoadFailure(Cause.TIMEOUT, "P's workers have not published this state")
        return self._table.find(lease_id)

    def close(self) -> None:
        self._server.close()
