"""Push mode over real NIXL agents and a real side channel, with no engine."""

import socket
import struct
import threading

import msgspec
import pytest

from hybridkv.connector.control import wire
from hybridkv.connector.control.metadata import LoadOrder
from hybridkv.connector.control.ticket import Invitation, invitation_in
from hybridkv.connector.failures import Cause, OtherProtocol
from hybridkv.connector.pull.peers import LOADS_PER_PEER
from hybridkv.connector.push.receive_agent import can_bypass_receive_agent, this_process
from tests.connector import pushers
from tests.connector.caches import MAMBA, Shape
from tests.connector.pushers import KEY, Pusher, Receiver
from tests.connector.waiting import until
from tests.connector.workers import END, Prefill

FULL_LAYER, WINDOW_LAYER, LAST_LAYER = 1, 2, 4
pytestmark = pytest.mark.slow
QUICK = {"peer_timeout_seconds": 0.5}


def streaming(stack, prefill=None, decode=None, held=0, on_p=None, **on_d):
    """A pair whose first 40 tokens have arrived, unless D held them."""
    pusher = Pusher(stack, prefill or Shape(), **on_p or {})
    receiver = Receiver(stack, decode or Shape(), **on_d)
    receiver.join(pusher.invitation)
    pusher.arrive().step(40)
    receiver.offer(held)
    until(lambda: held or receiver.has(pusher, FULL_LAYER, 39))
    return pusher, receiver


def assert_delivered(pusher, receiver):
    reports = receiver.reports()
    assert [report.failure for report in reports] == [None] * len(reports)
    assert receiver.holds_exactly(pusher.state)
    assert pusher.frees_its_blocks() and pusher.holds_nothing()
    return sum(report.num_bytes for report in reports)


def stall(pusher):
    """Holds P's next write up, as a frozen link would, until the event is set."""
    entered, gate, write = threading.Event(), threading.Event(), pusher.writers[0].write

    def write_later(*args):
        entered.set()
        assert gate.wait(20)
        write(*args)

    pusher.writers[0].write = write_later
    pusher.step(70)
    assert entered.wait(20)
    return gate


def test_state_arrives_layer_by_layer_once_each_and_recurrent_state_last(stack):
    pusher, receiver = streaming(stack)
    pusher.step(77, after_layer=lambda layer: until(lambda: receiver.has(pusher, layer, 76)))
    cache = receiver.caches[0]
    assert (cache._pages(0)[receiver.table[MAMBA][-1]] == 255).all()
    assert (cache.token(WINDOW_LAYER, receiver.table, 20) == 255).all()
    assert not receiver.loaders[0].reports
    pusher.complete()
    assert assert_delivered(pusher, receiver) == receiver.live_bytes


@pytest.mark.parametrize(
    ("prefill", "decode", "held"),
    [
        (Shape(tp=2, block=80, kernel_blocks=2, drafts=2), Shape(block=48), 48),
        (Shape(block=16, head_major=False, channel_major=False), Shape(tp=2), 32),
    ],
)
def test_unequal_engines_with_a_prefix_hit(stack, prefill, decode, held):
    pusher, receiver = streaming(stack, prefill, decode, held)
    pusher.step(77)
    pusher.complete()
    assert_delivered(pusher, receiver)


def test_a_reply_handed_on_after_the_prefill_is_served_once(stack):
    pusher, receiver = Pusher(stack, Shape()).arrive(), Receiver(stack, Shape())
    invitation = invitation_in(pusher.complete())
    assert invitation.remote_request_id == f"cmpl-{KEY}"
    receiver.join(invitation)
    receiver.offer()
    assert_delivered(pusher, receiver)
    again = receiver.join(invitation)
    assert until(lambda: again.failure).cause is Cause.LEASE_SPENT


@pytest.mark.parametrize("stop", [70, END])
def test_a_preempted_prefill_is_sent_again(stack, stop):
    pusher, receiver = streaming(stack, digest=False, on_p={"digest": False})
    pusher.step(stop)
    until(lambda: receiver.has(pusher, LAST_LAYER, stop - 1))
    pusher.preempt(seed=7)
    pusher.step(30)
    pusher.complete()
    assert_delivered(pusher, receiver)


def test_state_that_changed_after_it_was_sent_is_refused(stack):
    pusher, receiver = streaming(stack)
    pusher.caches[0].token(FULL_LAYER, pusher.table, 20)[1, 3] ^= 1
    pusher.complete()
    (report,) = receiver.reports()
    assert report.failure.cause is Cause.DIGEST
    assert "layer.1 kv, head or group 1, tokens 16 to 31" in report.failure.message


def test_an_abort_on_p_fails_the_load(stack):
    pusher, receiver = streaming(stack)
    assert pusher.finish(completed=False) == (False, None)
    (report,) = receiver.reports()
    assert report.failure.cause is Cause.ABORTED
    until(lambda: receiver.loaders[0].settled)
    assert pusher.holds_nothing()


@pytest.mark.parametrize("cause", [Cause.ABORTED, Cause.TIMEOUT])
def test_blocks_stay_out_of_use_until_the_last_write_has_landed(stack, cause):
    seconds = 1.5 if cause is Cause.TIMEOUT else 30
    pusher, receiver = streaming(stack, on_p=QUICK, read_timeout_seconds=seconds)
    loader = receiver.loaders[0]
    gate = stall(pusher)
    if cause is Cause.ABORTED:
        receiver.joins.release(receiver.hold)
    (report,) = receiver.reports()
    assert (report.failure.cause, report.unsettled) == (cause, True)
    # P need not wait: its blocks are only read.
    pusher.complete()
    assert pusher.frees_its_blocks()
    until(lambda: all(job.stop for job in pusher.writers[0]._jobs))
    assert not loader.settled
    gate.set()
    until(lambda: loader.settled)
    assert receiver.has(pusher, FULL_LAYER, 69) and not receiver.has(pusher, FULL_LAYER, 70)
    assert pusher.holds_nothing()


def test_loads_that_wait_for_their_turn_behind_a_silent_p_fail_together(stack, monkeypatch):
    prefill, receiver, thawed = Prefill(stack, Shape()), Receiver(stack, Shape()), threading.Event()
    ticket, loader, heard = prefill.ticket, receiver.loaders[0], []
    stack.callback(thawed.set)
    peer = loader._peers.acquire(ticket)
    stack.callback(loader._peers.release, peer)
    written = wire.Written(ticket.remote_lease, ticket.remote_block_ids, 0, 0)
    monkeypatch.setattr(loader, "_receive", lambda *_: written)
    monkeypatch.setattr(loader._client, "_timeout", 0.5)

    def stay_silent(request):
        heard.append(request)
        thawed.wait(30)
        return wire.Done()

    monkeypatch.setattr(prefill.lease_server._server, "_answer", stay_silent)
    for _ in range(LOADS_PER_PEER):
        peer.turns.acquire()
    for number in range(12):
        loader.start(LoadOrder(str(number), ticket, 0, receiver.table))
    until(lambda: len(peer.turns._cond._waiters) == 12)
    peer.turns.release()
    until(lambda: len(loader.reports) == 12)
    assert {report.failure.cause for report in loader.reports} == {Cause.TIMEOUT}
    assert len(until(lambda: heard)) < 4 and peer.is_in_doubt


def test_a_write_that_broke_off_costs_the_agent_and_not_the_next_request(stack):
    pusher, receiver = streaming(stack)
    loader, writer = receiver.loaders[0], pusher.writers[0]
    receive_agent, write = loader._receive_agents._current, writer.write
    writer.write = lambda job, to, runs: write(job, to, runs.shifted(0, 1 << 44))
    pusher.complete()
    (report,) = receiver.reports()
    assert report.failure.cause is Cause.TRANSPORT
    until(lambda: loader.settled)
    assert receive_agent.closed and pusher.frees_its_blocks()
    writer.write = write
    pusher.arrive(seed=1).complete()
    receiver.join(pusher.invitation)
    receiver.offer()
    assert_delivered(pusher, receiver)


def test_a_stuck_write_from_another_machine_is_shut_out(stack, monkeypatch):
    monkeypatch.setattr(pushers, "this_process", lambda: "another-boot pid:[1] 1")
    monkeypatch.setenv("UCX_TLS", "self,tcp")
    pusher, receiver = streaming(stack, on_p=QUICK, peer_timeout_seconds=1)
    gate = stall(pusher)
    receiver.joins.release(receiver.hold)
    until(lambda: receiver.loaders[0].settled)
    gate.set()
    pusher.finish(completed=False)
    assert pusher.holds_nothing()
    assert not receiver.has(pusher, FULL_LAYER, 69)


def test_the_notice_of_a_failed_request_spares_its_retry(stack):
    pusher, receiver = streaming(stack)
    pusher.finish(completed=False)
    receiver.reports()
    until(lambda: receiver.loaders[0].settled)
    pusher.arrive(seed=1)
    receiver.join(pusher.invitation, None)
    pusher.complete()
    receiver.join(pusher.invitation)
    receiver.offer()
    assert_delivered(pusher, receiver)


def test_p_frees_the_blocks_of_a_reader_that_has_gone_silent(stack):
    pusher, receiver = streaming(stack, on_p={"lease_seconds": 2})
    receiver.joins.close()
    until(lambda: pusher.step() or receiver.loaders[0].reports)
    assert receiver.loaders[0].reports[0].failure.cause is Cause.LEASE_EXPIRED
    pusher.complete()
    assert pusher.frees_its_blocks() and pusher.holds_nothing()


@pytest.mark.parametrize("identity", ["identity", None])
def test_a_d_that_needs_nothing_releases_p_even_before_p_has_the_request(stack, identity):
    pusher, receiver = Pusher(stack, Shape()), Receiver(stack, Shape())
    receiver.joins.release(receiver.join(pusher.invitation, identity))
    pusher.arrive().complete()
    assert pusher.frees_its_blocks() and pusher.holds_nothing()


def test_another_prompt_or_id_never_gets_the_stream(stack):
    pusher, receiver = Pusher(stack, Shape()), Receiver(stack, Shape(), lease_seconds=0.01)
    pusher.arrive().complete()
    near_miss = msgspec.structs.replace(pusher.invitation, remote_request_id=KEY[:-1])
    stranger = receiver.join(near_miss)
    assert until(lambda: stranger.failure).cause is Cause.NOT_LEASED
    other = receiver.join(pusher.invitation, "other")
    assert until(lambda: other.failure).cause is Cause.OTHER_PROMPT


def test_a_gpu_container_on_this_machine_may_write_until_it_is_known_to_be_gone():
    neighbour = f"{this_process().split()[0]} pid:[1] 7"
    assert can_bypass_receive_agent(neighbour, on_gpu=True, is_gone=False)
    assert not can_bypass_receive_agent(neighbour, on_gpu=True, is_gone=True)
    assert not can_bypass_receive_agent(neighbour, on_gpu=False, is_gone=False)
    assert can_bypass_receive_agent(this_process(), on_gpu=False, is_gone=True)


def test_weights_that_change_during_the_prefill_end_the_stream(stack):
    pusher, receiver = streaming(stack)
    assert receiver.hold.ticket.remote_weights == pusher.weights
    pusher.weights = "second"
    pusher.complete()
    assert [report.failure.cause for report in receiver.reports()] == [Cause.OTHER_WEIGHTS]
    assert pusher.frees_its_blocks() and pusher.holds_nothing()


def test_a_join_with_other_media_learns_so_without_waiting(stack):
    pusher, receiver = Pusher(stack, Shape()), Receiver(stack, Shape())
    hold = receiver.join(pusher.invitation, "identity-media")
    pusher.arrive().step(40)
    until(lambda: hold.granted)
    assert hold.ticket.remote_identity == "identity"


def test_a_join_knows_an_earlier_hybridkv_by_its_answer(stack):
    listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
    hold = Receiver(stack, Shape()).join(Invitation(*listener.getsockname(), KEY))
    with listener.accept()[0] as connection:
        connection.recv(10)
        connection.sendall(struct.pack("!4sHI", b"HYKV", 1, 0))
    assert isinstance(until(lambda: hold.failure), OtherProtocol)


@pytest.mark.parametrize("sums", [b"vLLM's", b""])
def test_a_load_waits_for_vllms_checksums_and_brings_them(stack, sums):
    pusher, receiver = Pusher(stack, Shape()), Receiver(stack, Shape())
    pusher.push_server.sum_sizes = (16, 1)
    receiver.join(pusher.invitation)
    pusher.arrive().complete()
    receiver.offer()
    assert receiver.hold.ticket.remote_sum_sizes == (16, 1)
    (stream,) = pusher.push_server._streams.open.values()
    until(lambda: stream.writers and all(stream.writers.values()))
    assert stream.reports(0) is None
    pusher.side.publish_sums({pusher.request.request_id: sums} if sums else {})
    assert [(it.failure, it.sums) for it in receiver.reports()] == [(None, sums)]
