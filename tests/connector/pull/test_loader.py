"""The workers' halves over real NIXL agents and a real side channel, with no engine."""

import contextlib
import socket
import sys
import threading

import msgspec
import psutil
import pytest
import torch

from hybridkv.connector.control import wire
from hybridkv.connector.control.lease_server import LeaseServer
from hybridkv.connector.control.metadata import LoadOrder
from hybridkv.connector.failures import Cause
from hybridkv.connector.pull import loader as loader_module
from hybridkv.connector.pull import publisher
from hybridkv.connector.pull.peers import LOADS_PER_PEER
from hybridkv.connector.settings import Settings
from tests.connector.caches import Model, Shape
from tests.connector.waiting import until
from tests.connector.workers import Decode, Prefill

# With an index, the pool is a copy at another address, as it is on a GPU.
DEVICES = ["cpu:0", pytest.param("cuda:0", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
def test_one_decoder_serves_prefills_of_any_shape(stack, monkeypatch, device):
    # Small enough that staging is refilled several times in one load.
    monkeypatch.setattr(loader_module, "STAGING_BYTES", 1)
    decode = Decode(stack, Shape(tp=2, block=48), rank=1, device=device)
    shapes = [
        Shape(tp=1, block=16, head_major=False, channel_major=False),
        Shape(tp=4, block=80, kernel_blocks=2, drafts=2, padding=64),
    ]
    prefills = [
        Prefill(stack, shape, seed=seed, device=device) for seed, shape in enumerate(shapes)
    ]
    for held in (0, 48):
        for prefill in prefills:
            assert decode.loads_exactly(prefill, held)


@pytest.mark.parametrize("device", DEVICES)
def test_a_host_and_a_device_agree_on_digests_and_see_a_change(stack, device):
    decode = Decode(stack, Shape(), device=device)
    assert decode.loads_exactly(Prefill(stack, Shape(tp=2)))
    prefill = Prefill(stack, Shape(), device=device)
    prefill.memories[0].views[0][-1] ^= 1
    prefill.memories[0].wait(prefill.memories[0].fence())
    assert "layer.0 ssm" in decode.load(prefill.ticket).failure.message


@pytest.mark.gpu
def test_a_load_waits_for_the_models_stream_and_never_makes_it_wait(stack):
    prefill, decode = (side(stack, Shape(), device="cuda:0") for side in (Prefill, Decode))
    assert decode.loads_exactly(prefill)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(2_000_000_000)
        decode.memory.segments[0].fill_(255)
        fence = decode.memory.fence()
        decode.loader.start(LoadOrder("request", prefill.ticket, 0, decode.table), fence)
        assert not fence.query()
    assert until(lambda: decode.loader.reports).popleft().failure is None
    torch.cuda.synchronize()
    assert decode.holds_exactly(prefill)


def test_a_seal_outlasts_a_pause_of_its_own_scheduler(stack, monkeypatch):
    answer, thawed, asked = LeaseServer.answer, threading.Event(), []

    def lose_the_first_seal(lease_server, request):
        if isinstance(request, wire.Seal):
            asked.append(request)
            if len(asked) == 1:
                thawed.wait(30)
                return wire.Done()
        return answer(lease_server, request)

    monkeypatch.setattr(LeaseServer, "answer", lose_the_first_seal)
    stack.callback(thawed.set)
    prefill = Prefill(stack, Shape(), peer_timeout_seconds=0.2)
    assert asked[0] == asked[1]
    assert Decode(stack, Shape()).loads_exactly(prefill)


def test_d_hears_why_p_could_not_digest(stack, monkeypatch):
    def fail(memory, extent):
        raise torch.OutOfMemoryError("no room")

    monkeypatch.setattr(publisher, "digest", fail)
    failure = Decode(stack, Shape()).load(Prefill(stack, Shape()).ticket).failure
    assert failure.cause is Cause.INTERNAL
    assert failure.message == "P's rank 0 could not digest its state: OutOfMemoryError('no room')"


def test_a_hit_that_ends_within_a_block_keeps_its_tokens(stack):
    prefill, decode = Prefill(stack, Shape()), Decode(stack, Shape())
    assert decode.loads_exactly(prefill, held=48)
    assert (decode.cache.token(1, decode.table, 47) == 255).all()


def test_nixls_private_modules_are_not_needed(stack, monkeypatch):
    import nixl

    monkeypatch.delattr(nixl, "_bindings")
    monkeypatch.setitem(sys.modules, "nixl._bindings", None)
    assert Decode(stack, Shape()).loads_exactly(Prefill(stack, Shape()))


def test_state_that_changed_after_it_was_sealed_is_refused(stack):
    prefill, decode = Prefill(stack, Shape(tp=2)), Decode(stack, Shape())
    prefill.caches[1].token(4, prefill.ticket.remote_block_ids, 70)[0, 3] ^= 1
    failure = decode.load(prefill.ticket).failure
    assert failure.cause is Cause.DIGEST
    assert "layer.4 kv, head or group 1, tokens 64 to 79" in failure.message


@pytest.mark.parametrize("digest", [True, False])
def test_right_bytes_are_refused_once_the_lease_has_ended(stack, digest):
    prefill = Prefill(stack, Shape(), digest=digest, lease_seconds=0.001)
    decode = Decode(stack, Shape(), digest=digest)
    assert decode.loads_exactly(prefill)
    until(prefill.lease_server.reap)
    assert decode.load(prefill.ticket).failure.cause is Cause.LEASE_EXPIRED


def test_the_handshake_names_what_differs(stack):
    decode = Decode(stack, Shape())
    for difference, named in [
        ({"facts": {"model": "other"}}, "model is other on P and m on D"),
        ({"model": Model(kv_cell=512, itemsize=4)}, "layer.0 conv.x dtype is 4 bytes on P"),
        ({"model": Model(kv_cell=512, window=9)}, "layer.2 window is 9 on P and 40 on D"),
        ({"model": Model(kv_cell=512, kv_heads=4)}, "layer.1 kv shape is 4 x 512"),
        ({"digest": False}, "digest is off on P"),
    ]:
        report = decode.load(Prefill(stack, Shape(), **difference).ticket)
        assert report.failure.cause is Cause.INCOMPATIBLE
        assert named in report.failure.message
        assert report.num_bytes == 0


def test_a_null_block_is_never_read(stack):
    prefill, decode = Prefill(stack, Shape()), Decode(stack, Shape())
    blocks = [*prefill.ticket.remote_block_ids[:2], [0, 0, 0, 0]]
    report = decode.load(msgspec.structs.replace(prefill.ticket, remote_block_ids=blocks))
    assert "P lacks a block for live state in cache group 2" in report.failure.message
    assert report.num_bytes == 0


def test_a_restarted_prefill_is_a_new_peer(stack):
    decode = Decode(stack, Shape())
    old = Prefill(stack, Shape())
    assert decode.loads_exactly(old)
    old.lease_server.close()
    new = Prefill(stack, Shape(block=16), seed=1, side_channel_port=old.lease_server.address[1])
    assert decode.load(old.ticket).failure.cause is Cause.PEER_RESTARTED
    assert decode.loads_exactly(new)


@pytest.mark.parametrize(("ending", "connections"), [("arrives", 1), ("breaks", 2)])
def test_after_a_late_read_only_a_broken_connection_is_made_again(
    stack, monkeypatch, ending, connections
):
    decode, prefill = Decode(stack, Shape(), read_timeout_seconds=0.05), Prefill(stack, Shape())
    transport, made = decode.loader._transport, []
    connect, running = transport.connect, transport.running
    monkeypatch.setattr(transport, "connect", lambda *args: made.append(args) or connect(*args))

    def end(handle):
        until(lambda: not running(handle))
        if ending == "breaks":
            raise RuntimeError("the peer has disconnected")

    monkeypatch.setattr(transport, "running", lambda handle: True)
    report = decode.load(prefill.ticket)
    assert report.failure.cause is Cause.TIMEOUT and report.unsettled
    monkeypatch.setattr(transport, "running", end)
    until(lambda: decode.loader.settled)
    monkeypatch.setattr(transport, "running", running)
    monkeypatch.setattr(decode.loader, "_settings", Settings())
    assert decode.loads_exactly(prefill)
    assert len(made) == connections


def tcp_connections():
    found = psutil.Process().net_connections("tcp")
    return {(it.fd, it.laddr, it.raddr) for it in found if it.status == "ESTABLISHED"}


def test_no_load_inherits_a_broken_connection_from_one_that_still_holds_it(stack, monkeypatch):
    monkeypatch.setenv("UCX_TLS", "tcp")
    others = tcp_connections()
    decode, prefill = Decode(stack, Shape(), peer_timeout_seconds=60), Prefill(stack, Shape())
    peers, transport = decode.loader._peers, decode.loader._transport
    assert decode.loads_exactly(prefill)
    held = peers.acquire(prefill.ticket)
    for fd, *_ in tcp_connections() - others:
        with contextlib.suppress(OSError), socket.fromfd(fd, 0, 0) as connection:
            connection.shutdown(socket.SHUT_RDWR)
    assert decode.load(prefill.ticket).failure.cause is Cause.TRANSPORT

    with monkeypatch.context() as patch:
        (name,) = transport._broken_at
        patch.setitem(transport._broken_at, name, transport._broken_at[name] - 60)
        report = decode.load(prefill.ticket)
    assert report.num_bytes == 0 and "earlier loads still hold it" in report.failure.message

    decode.loader.start(LoadOrder("request", prefill.ticket, 0, decode.table))
    until(lambda: transport._dropped._waiters)
    peers.release(held)
    assert until(lambda: decode.loader.reports).popleft().failure is None
    assert decode.loads_exactly(prefill)


def test_loads_that_queue_behind_a_frozen_p_start_no_read(stack, monkeypatch):
    decode = Decode(stack, Shape(), read_timeout_seconds=0.1)
    prefill, loader, frozen = Prefill(stack, Shape()), decode.loader, threading.Event()
    running, answer, read = loader._transport.running, prefill.lease_server.answer, loader.read
    monkeypatch.setattr(loader._transport, "running", lambda it: frozen.is_set() or running(it))
    together = threading.Barrier(LOADS_PER_PEER, timeout=20)

    def answer_once_thawed(request):
        until(lambda: not frozen.is_set())
        return answer(request)

    peer = loader._peers.acquire(prefill.ticket)
    stack.callback(loader._peers.release, peer)
    monkeypatch.setattr(prefill.lease_server._server, "_answer", answer_once_thawed)
    frozen.set()
    with monkeypatch.context() as patch:
        # The next call is the first on its thread, so it connects with this time-out.
        patch.setattr(loader._client, "_timeout", 0.5)
        patch.setattr(loader, "read", lambda *args: (together.wait(), read(*args)))
        for number in range(12):
            loader.start(LoadOrder(str(number), prefill.ticket, 0, decode.table))
        until(lambda: len(loader.reports) == 12)
    assert {report.failure.cause for report in loader.reports} == {Cause.TIMEOUT}
    assert sum(report.unsettled for report in loader.reports) == LOADS_PER_PEER

    frozen.clear()
    until(lambda: len(loader.settled) == LOADS_PER_PEER)
    loader.reports.clear()
    monkeypatch.setattr(loader, "_settings", Settings())
    assert decode.loads_exactly(prefill) and not peer.is_in_doubt
