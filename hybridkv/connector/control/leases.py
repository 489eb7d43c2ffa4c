"""Who may still read which of P's blocks. Pure: the caller supplies the time and the lock.

A lease is drafted when its last prefill step is scheduled, so that the workers can seal it right
after that step, and granted when the request finishes. It ends in `reap` and nowhere else, and only
then are its blocks freed. So a reader that finds the lease alive after its read knows that the
blocks never changed hands. All times are P's own: no clock crosses the wire.
"""

import math
from collections import OrderedDict
from dataclasses import dataclass, field

from hybridkv.connector.failures import Cause, LoadFailure

_REMEMBERED_ENDINGS = 65_536


@dataclass
class Lease:
    request_id: str
    identity: str
    num_tokens: int
    blocks: list[list[int]]
    # The label of the weights that computed the state, set when the lease is granted.
    weights: str = ""
    # When the lease ends if no reader comes. None until it is granted.
    deadline: float | None = None
    readers: dict[str, float] = field(default_factory=dict)
    released: set[str] = field(default_factory=set)
    # Ranks whose state is final, and their digests.
    sealed: set[int] = field(default_factory=set)
    manifests: dict[int, bytes] = field(default_factory=dict)
    digest_errors: dict[int, str] = field(default_factory=dict)

    def has_manifests(self, ranks: list[int]) -> bool:
        """Raises if one of them will never come."""
        for rank in ranks:
            if error := self.digest_errors.get(rank):
                raise LoadFailure(
                    Cause.INTERNAL, f"P's rank {rank} could not digest its state: {error}"
                )
        return self.manifests.keys() >= set(ranks)

    def ending(self, now: float) -> Cause | None:
        if self.deadline is None or any(now < deadline for deadline in self.readers.values()):
            return None
        if self.released and not self.readers:
            return Cause.LEASE_SPENT
        return Cause.LEASE_EXPIRED if now >= self.deadline else None


class LeaseTable:
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._leases: dict[str, Lease] = {}
        self._endings: OrderedDict[str, Cause] = OrderedDict()

    def draft(self, lease_id: str, lease: Lease) -> None:
        self._leases[lease_id] = lease

    def discard(self, lease_id: str) -> None:
        """Forget a draft. Nobody has been told its id."""
        del self._leases[lease_id]

    def grant(self, lease_id: str, now: float, weights: str = "") -> None:
        lease = self._leases[lease_id]
        lease.deadline, lease.weights = now + self.seconds, weights

    def seal(
        self, lease_id: str, rank: int, manifest: bytes | None, error: str | None = None
    ) -> None:
        if lease := self._leases.get(lease_id):
            lease.sealed.add(rank)
            if manifest is not None:
                lease.manifests[rank] = manifest
            if error is not None:
                lease.digest_errors[rank] = error

    def find(self, lease_id: str) -> Lease:
        """The lease, or the reason why there is none."""
        lease = self._leases.get(lease_id)
        if lease is not None and lease.deadline is not None:
            return lease
        match self._endings.get(lease_id):
            case Cause.LEASE_SPENT:
                raise LoadFailure(Cause.LEASE_SPENT, "its readers have released the lease")
            case Cause.LEASE_EXPIRED:
                raise LoadFailure(
                    Cause.LEASE_EXPIRED, f"nobody renewed the lease for {self.seconds:g} s"
                )
        raise LoadFailure(Cause.NOT_LEASED, "P knows no such lease")

    def claim(self, lease_id: str, reader: str, now: float) -> Lease:
        """Take or renew `reader`'s hold on the lease. A claim after its release is refused."""
        lease = self.find(lease_id)
        if reader in lease.released:
            raise LoadFailure(Cause.LEASE_SPENT, "this reader has released the lease")
        lease.readers[reader] = now + self.seconds
        return lease

    def release(self, lease_id: str, reader: str) -> None:
        if lease := self._leases.get(lease_id):
            lease.readers.pop(reader, None)
            lease.released.add(reader)

    def expire(self, lease_id: str) -> None:
        """Have the next `reap` end the lease, whoever holds it."""
        lease = self._leases[lease_id]
        lease.readers.clear()
        lease.deadline = -math.inf

    def reap(self, now: float) -> list[tuple[str, Cause]]:
        """End every lease that is over, and return the requests whose blocks may now be freed."""
        ended = []
        for lease_id, lease in list(self._leases.items()):
            if cause := lease.ending(now):
                del self._leases[lease_id]
                self._endings[lease_id] = cause
                ended.append((lease.request_id, cause))
        while len(self._endings) > _REMEMBERED_ENDINGS:
            self._endings.popitem(last=False)
        return ended

    @property
    def held(self) -> int:
        return sum(lease.deadline is not None for lease in self._leases.values())
