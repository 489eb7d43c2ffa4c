import socket
import struct
import threading
import time

import psutil
import pytest

from hybridkv.connector.control import wire
from hybridkv.connector.control.channel import Client
from hybridkv.connector.control.executor import PerPeerExecutor
from hybridkv.connector.control.lease_client import LeaseClient
from hybridkv.connector.control.lease_server import LeaseServer
from hybridkv.connector.control.leases import Lease
from hybridkv.connector.control.networks import PrefillNetworks, entry_for
from hybridkv.connector.control.ticket import Ticket
from hybridkv.connector.failures import Cause, LoadFailure, NobodyListens
from hybridkv.connector.layout.addresses import RankMap
from hybridkv.connector.settings import Settings
from hybridkv.errors import UsageError
from tests.connector.waiting import until


@pytest.fixture
def start():
    servers = []

    def start(ranks=1, **options):
        engine = wire.Engine({"model": "m"}, True, [WORKER] * ranks)
        servers.append(LeaseServer(Settings(**options), engine))
        return servers[-1]

    yield start
    for lease_server in servers:
        lease_server.close()


WORKER = wire.Worker(b"", "DRAM", 0, RankMap((), 0, ()))


def lease_out(lease_server, sealed=True):
    lease_id = lease_server.draft(Lease("request", "identity", 5, [[7]]))
    lease_server.grant(lease_id)
    if sealed:
        lease_server.answer(wire.Seal(lease_server.secret, lease_id, 0))
    return Ticket(lease_server.engine_id, *lease_server.address, lease_id, "identity", 5, [[7]])


def refusal(address, request, expected=wire.Done, client=None):
    with pytest.raises(LoadFailure) as raised:
        (client or Client(2)).call(address, request, expected)
    return raised.value


@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
def test_both_address_families(start, host):
    try:
        socket.create_server((host, 0), family=socket.getaddrinfo(host, 0)[0][0]).close()
    except OSError:
        pytest.skip(f"this machine has no {host}")
    lease_server = start(side_channel_host=host)
    engine = Client(2).call(lease_server.address, wire.Hello(lease_server.engine_id), wire.Engine)
    assert engine.facts == {"model": "m"}


def test_a_busy_port_is_named(start):
    port = start().address[1]
    with pytest.raises(UsageError, match=f"port {port}"):
        start(side_channel_port=port)


@pytest.mark.parametrize(
    ("sent", "said"),
    [
        (b"GET / HTTP", "not a hybridkv side channel"),
        (struct.pack("!4sHI", b"HYKV", 1, 0), "protocol version is 1"),
        (struct.pack("!4sHI", b"HYKV", wire.PROTOCOL, 2**31), "over the limit"),
        (struct.pack("!4sHI", b"HYKV", wire.PROTOCOL, 1) + b"\xc1", "unreadable"),
    ],
)
def test_the_server_refuses_other_traffic_and_lives_on(start, sent, said):
    lease_server = start()
    with socket.create_connection(lease_server.address, 2) as connection:
        connection.sendall(sent)
        assert said in wire.receive(connection).message
    assert (
        Client(2).call(lease_server.address, wire.Hello(lease_server.engine_id), wire.Engine).digest
    )


def test_a_dead_peer_and_its_successor_are_told_apart(start):
    client, old = Client(2), start()
    hello = wire.Hello(old.engine_id)
    client.call(old.address, hello, wire.Engine)
    old.close()
    gone = refusal(old.address, hello)
    assert isinstance(gone, NobodyListens) and gone.cause is Cause.UNREACHABLE
    start(side_channel_port=old.address[1])
    assert refusal(old.address, hello, client=client).cause is Cause.PEER_RESTARTED


def test_nothing_is_granted_until_every_rank_is_final(start):
    lease_server = start(ranks=2, peer_timeout_seconds=0.05)
    ticket = lease_out(lease_server)
    claim = wire.Claim(lease_server.engine_id, ticket.remote_lease, "reader")
    assert refusal(lease_server.address, claim).cause is Cause.TIMEOUT
    assert (
        refusal(lease_server.address, wire.Seal("guess", claim.lease, 1)).cause
        is Cause.INCOMPATIBLE
    )
    lease_server.answer(wire.Seal(lease_server.secret, claim.lease, 1))
    assert Client(2).call(lease_server.address, claim, wire.Grant).blocks == [[7]]


def test_a_hold_is_renewed_past_the_lease_and_then_released(start):
    lease_server, lease_client = start(lease_seconds=1.2), LeaseClient(2)
    hold = lease_client.take(lease_out(lease_server))
    until(lambda: hold.granted)
    time.sleep(1.4)
    assert lease_server.reap() == []
    lease_client.release(hold)
    assert until(lease_server.reap) == [("request", Cause.LEASE_SPENT)]


def test_d_connects_only_to_its_prefill_networks(start):
    ticket = lease_out(start())
    with pytest.raises(LoadFailure, match="not in prefill_networks"):
        LeaseClient(2, ["2001:db8::/32", "192.0.2.0/24"]).take(ticket)
    hold = LeaseClient(2, ["127.0.0.0/8"]).take(ticket)
    until(lambda: hold.granted)


def test_an_entry_with_a_port_admits_no_other_p_of_that_machine(start):
    own, other = lease_out(start()), lease_out(start())
    lease_client = LeaseClient(2, [entry_for(*own.address)])
    with pytest.raises(LoadFailure, match="not in prefill_networks"):
        lease_client.take(other)
    hold = lease_client.take(own)
    until(lambda: hold.granted)


@pytest.mark.parametrize(
    ("entry", "inside", "outside"),
    [
        ("[0::1]:5600", ("::1", 5600), ("::1", 5601)),
        ("::1", ("::1", 5600), ("::2", 5600)),
        ("2001:db8::1:5600", ("2001:db8::1:5600", 1), ("2001:db8::1", 5600)),
        ("p.example:5600", ("p.example", 5600), ("q.example", 5600)),
        ("p.example:0", ("p.example", 5601), ("p.example.org", 5601)),
        ("127.0.0.0/8", ("127.0.0.2", 1), ("localhost", 1)),
    ],
)
def test_what_an_entry_of_prefill_networks_admits(entry, inside, outside):
    networks = PrefillNetworks([entry])
    networks.check(inside)
    with pytest.raises(LoadFailure, match="not in prefill_networks"):
        networks.check(outside)


def test_a_silent_peer_holds_up_neither_the_caller_nor_another_peer(start):
    lease_client, answered = LeaseClient(1), lease_out(start())
    with socket.create_server(("127.0.0.1", 0)) as silent:
        ticket = Ticket("engine", *silent.getsockname(), "lease", "identity", 5, [[7]])
        stuck = [lease_client.take(ticket) for _ in range(50)]
        healthy = lease_client.take(answered)
        until(lambda: healthy.granted)
        assert not stuck[-1].failure
        # One time-out each would take 50 s.
        until(lambda: all(hold.failure for hold in stuck), seconds=10)
    assert {hold.failure.cause for hold in stuck} == {Cause.TIMEOUT}


def test_a_peer_that_is_back_serves_the_next_request_at_once(start):
    lease_server, lease_client = start(), LeaseClient(0.2)
    ticket = lease_out(lease_server)
    with lease_server._changed:
        stuck = lease_client.take(ticket)
        assert until(lambda: stuck.failure).cause is Cause.TIMEOUT
    lease_client._client._timeout = 10
    later = lease_client.take(lease_out(lease_server))
    until(lambda: later.granted or later.failure)
    assert later.failure is None


def test_a_lane_keeps_its_order_and_outlives_a_failed_job():
    lanes, done, gate = PerPeerExecutor("test"), [], threading.Event()
    for job in (gate.wait, lambda: done.append(1), lambda: 1 / 0, lambda: done.append(2)):
        lanes.submit("peer", job)
    gate.set()
    assert lanes.close(10)
    assert done == [1, 2]


def test_a_burst_leaves_one_thread_and_one_connection(start):
    lease_server, client, lanes = start(), Client(2), PerPeerExecutor("burst", 8)
    together = threading.Barrier(9)

    def ask():
        client.call(lease_server.address, wire.Hello(lease_server.engine_id), wire.Engine)
        together.wait(10)
        together.wait(10)

    def held():
        ours = [it for it in psutil.Process().net_connections() if it.raddr]
        return (
            sum(thread.name == "burst" for thread in threading.enumerate()),
            sum(it.raddr == lease_server.address for it in ours),
            sum(it.laddr == lease_server.address for it in ours),
        )

    for _ in range(8):
        lanes.submit("peer", ask)
    together.wait(10)
    assert held() == (8, 8, 8)
    together.wait(10)
    until(lambda: held() == (1, 1, 1))
    client.close()
    until(lambda: held() == (1, 0, 0))
    assert lanes.close(10)
