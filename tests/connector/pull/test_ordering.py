"""The orderings that a GPU needs, on a stand-in for its queue that runs work once it is awaited."""

import threading

import numpy as np
import pytest

from hybridkv.connector.control import wire
from hybridkv.connector.control.leases import Lease
from hybridkv.connector.control.metadata import LoadOrder, SealOrder
from hybridkv.connector.failures import Cause, LoadFailure
from hybridkv.connector.pull import loader as loader_module
from hybridkv.connector.pull.publisher import StatePublisher
from hybridkv.connector.settings import Settings
from tests.connector.caches import Shape
from tests.connector.waiting import until
from tests.connector.workers import END, Decode, Prefill


class Fence:
    """An event behind `work`, which the device does once the test lets it."""

    def __init__(self, work):
        self._work = work
        self.awaited, self.allowed = threading.Event(), threading.Event()

    def synchronize(self):
        self.awaited.set()
        assert self.allowed.wait(30)
        self._work()


def test_a_former_owners_queued_step_never_lands_on_received_bytes(stack):
    prefill, decode = Prefill(stack, Shape()), Decode(stack, Shape())
    decode.expected.pool[:] = 7
    decode.expected.put(prefill.state, decode.table, 0, END)
    fence = Fence(lambda: decode.cache.pool.fill(7))
    # It returns while the device is still busy: the model's thread does not wait.
    decode.loader.start(LoadOrder("request", prefill.ticket, 0, decode.table), fence)
    assert fence.awaited.wait(30)
    assert not decode.loader.reports
    fence.allowed.set()
    assert until(lambda: decode.loader.reports).popleft().failure is None
    assert np.array_equal(decode.cache.pool, decode.expected.pool)


def test_zeroing_that_the_device_does_after_the_load_spares_its_bytes(stack, monkeypatch):
    prefill, decode = Prefill(stack, Shape()), Decode(stack, Shape(block=48, kernel_blocks=2))
    queued, zero = [], decode.memory.zero_unwritten
    monkeypatch.setattr(decode.memory, "zero_unwritten", queued.append)
    assert decode.load(prefill.ticket).failure is None
    assert not decode.holds_exactly(prefill)
    zero(*queued)
    assert decode.holds_exactly(prefill)


def test_staging_is_neither_refilled_nor_reported_before_it_is_unpacked(stack, monkeypatch):
    monkeypatch.setattr(loader_module, "STAGING_BYTES", 1)
    prefill = Prefill(stack, Shape(head_major=False, channel_major=False))
    decode = Decode(stack, Shape(), digest=False)
    queued, unpack, fences = [], decode.memory.unpack, []

    def fence():
        behind, queued[:] = list(queued), []
        fences.append(Fence(lambda: [unpack(*copy) for copy in behind]))
        fences[-1].allowed.set()
        return fences[-1]

    monkeypatch.setattr(decode.memory, "unpack", lambda *copy: queued.append(copy))
    monkeypatch.setattr(decode.memory, "fence", fence)
    assert decode.loads_exactly(prefill)
    assert len(fences) > 1


def test_state_is_neither_granted_nor_digested_before_its_step_has_run(stack):
    prefill = Prefill(stack, Shape())
    prefill.lease_server._patience = 0.09
    lease_server, pool, blocks = (
        prefill.lease_server,
        prefill.caches[0].pool,
        prefill.ticket.remote_block_ids,
    )
    final, pool[:] = pool.copy(), 0
    lease = lease_server.draft(Lease("request", "identity", END, blocks))
    # With async scheduling, and always with a drafter, P replies before the device is done.
    lease_server.grant(lease)
    fence = Fence(lambda: np.copyto(pool, final))
    publisher = StatePublisher(Settings(), prefill.memories[0], 0)
    stack.callback(publisher.close)
    publisher.start(SealOrder(lease_server.address, lease_server.secret, lease, END, blocks), fence)
    with pytest.raises(LoadFailure) as early:
        lease_server.answer(wire.Claim(lease_server.engine_id, lease, "reader"))
    assert early.value.cause is Cause.TIMEOUT

    fence.allowed.set()
    assert until(lambda: lease_server._table.find(lease).manifests) == (
        lease_server._table.find(prefill.ticket.remote_lease).manifests
    )
    assert lease_server.answer(wire.Claim(lease_server.engine_id, lease, "reader")).blocks == blocks
