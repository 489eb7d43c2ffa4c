"""Whatever comes over the side channel or in a ticket is served or refused, and quickly."""

import contextlib
import socket
import struct
import threading
import typing

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hybridkv.connector.control import ticket, wire
from hybridkv.connector.failures import Cause, LoadFailure
from hybridkv.connector.layout.addresses import Extent, check_table
from hybridkv.connector.layout.plan import Route
from hybridkv.connector.pull.peers import Local, check_compatible
from hybridkv.connector.push.receivers import read_offer
from hybridkv.connector.push.server import PushServer
from hybridkv.connector.settings import Settings
from tests.connector.caches import Cache, Model, Shape, allocate

fuzz = settings(max_examples=60, derandomize=True, deadline=None)
END = 40
TABLE, NUM_BLOCKS = allocate(Shape(), END)
MAP = Cache(Model(layers=(2, 0, 1)), Shape(), 0, NUM_BLOCKS).map
WORKER = wire.Worker(b"agent", "DRAM", 0, MAP)
ENGINE = wire.Engine({}, True, [WORKER])
RECEIVER = wire.Receiver("receiver", 1, WORKER)

numbers = st.sampled_from([0, 1, -1, 3, 2**16 + 1, 2**31 - 1, 2**62, 2**64 - 1, -(2**63)])
junk = numbers | st.sampled_from(
    [None, True, 0.5, float("nan"), "", "x" * 3000, "\N{SNOWMAN}", b"\xff", [], [[]], [[-1]], {}]
)


def samples(engine="e", stream="s", secret="guess"):
    reader, worker = (engine, stream), (secret, stream, 0, 0)
    offer = wire.Offer(*reader, 0, [0], msgspec.msgpack.encode(RECEIVER), 0, TABLE)
    return [
        *(wire.Hello(engine), wire.Claim(*reader, "r"), wire.Release(*reader, "r")),
        *(wire.Confirm(*reader, [0]), wire.Seal(secret, stream, 0, b""), ENGINE, wire.Done()),
        *(wire.Grant("identity", END, TABLE, 1.0), wire.Manifests({0: b""})),
        *(wire.Refusal(Cause.DIGEST, ""), wire.Join("request", "identity", "r"), offer),
        *(wire.Await(*reader, 0), wire.Withdraw(*reader, 0), wire.Poll(secret, 0, 0)),
        *(
            wire.Wrote(*worker, 0, 1, 1),
            wire.Stopped(*worker, True),
            wire.Joined(*reader, END, "identity", "weights"),
        ),
        *(wire.Pending(0), wire.Written("lease", TABLE, 1, 1), wire.Quiet(True)),
        wire.WorkerCommands([offer, wire.Stop(stream)]),
    ]


def places(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def damaged(data, message, values=junk):
    """Encoded, with one value anywhere inside it replaced."""
    tree = msgspec.msgpack.decode(msgspec.msgpack.encode(message))
    everywhere = list(places(tree))
    holder, key = everywhere[data.draw(st.integers(0, len(everywhere) - 1))]
    holder[key] = data.draw(values)
    return msgspec.msgpack.encode(tree)


def framed(body, size=None):
    return struct.pack("!4sHI", b"HYKV", wire.PROTOCOL, size or len(body)) + body


def received(frame):
    """The sender stays connected, so a receiver that waits for more bytes times out."""
    ours, theirs = socket.socketpair()
    with ours, theirs:
        theirs.sendall(frame)
        ours.settimeout(10)
        return wire.receive(ours)


def test_the_samples_cover_every_message():
    kinds = wire.Request | wire.Reply | wire.PushRequest | wire.PushReply
    assert {type(message) for message in samples()} == set(typing.get_args(kinds))


@fuzz
@given(st.data())
def test_damaged_bytes_are_a_message_or_a_refusal(data):
    body = bytearray(msgspec.msgpack.encode(data.draw(st.sampled_from(samples()))))
    at = data.draw(st.integers(0, len(body) - 1))
    body[at : at + data.draw(st.integers(0, 8))] = data.draw(st.binary(min_size=1, max_size=6))
    with contextlib.suppress(LoadFailure):
        assert isinstance(received(framed(body)), wire.Message)


@pytest.fixture(scope="module")
def push_server():
    push_server = PushServer(Settings(peer_timeout_seconds=0.001), ENGINE)
    yield push_server
    push_server.close()


@fuzz
@given(data=st.data())
def test_p_answers_every_damaged_request_of_a_reader(push_server, data):
    stream = push_server.open("request", "identity", END)
    push_server.advance(stream, 0)
    with socket.create_connection(push_server.address, 10) as connection:
        wire.send(connection, wire.Join("request", "identity", "r"))
        wire.receive(connection)
        message = data.draw(st.sampled_from(samples(push_server.engine_id, stream.id)))
        connection.sendall(framed(damaged(data, message)))
        # A handler that raised anything else would close the connection with no answer.
        assert isinstance(wire.receive(connection), wire.Reply | wire.PushReply)
    assert not any(stream.writers.values()), "only P's workers may say that state has landed"
    push_server.end(stream, Cause.ABORTED, "")


def assert_stays_in_the_request(route, side):
    """However wrong the peer's map is, our own addresses are those of the request's blocks."""
    theirs, ours = (Extent(it.groups, TABLE, 0, END) for it in (route.sources[0], route.target))
    check_table("P", theirs, route.sources[0].num_blocks)
    check_table("D", ours, route.target.num_blocks)
    first = min(layer.address for layer in MAP.layers)
    stride = MAP.layers[0].page.block_stride
    for runs in route.plan(theirs, ours).direct.values():
        starts = getattr(runs, side) - first
        blocks = {*(starts // stride).tolist(), *((starts + runs.size - 1) // stride).tolist()}
        assert blocks <= {block for ids in TABLE for block in ids}


@fuzz
@given(st.data())
def test_a_damaged_handshake_is_refused_or_harms_no_other_request(data):
    with contextlib.suppress(LoadFailure):
        engine = received(framed(damaged(data, ENGINE, numbers)))
        check_compatible(engine, Local(MAP, 0, 1, {}, True))
        assert_stays_in_the_request(Route([it.map for it in engine.workers], MAP, 0, 1), "target")


@fuzz
@given(st.data())
def test_a_damaged_offer_is_refused_or_gets_no_other_requests_state(data):
    offer = wire.Offer("e", "s", 0, [0], damaged(data, RECEIVER, numbers), 0, TABLE)
    with contextlib.suppress(LoadFailure):
        assert_stays_in_the_request(read_offer(offer, [MAP])[1], "source")


@pytest.mark.parametrize("message", samples(), ids=lambda message: type(message).__name__)
def test_a_message_over_its_limit_is_refused_before_its_body_is_read(message):
    limit = wire.LIMITS.get(type(message), 16 << 10)
    start = msgspec.msgpack.encode(message).ljust(32)[:32]
    with pytest.raises(LoadFailure, match=f"over the limit of {limit}"):
        received(framed(start, limit + 1))


def test_the_largest_real_messages_pass():
    """A million tokens in 16-token blocks, in four groups."""
    blocks = [list(range(70_000, 70_000 + 2**16))] * 4
    message = wire.Grant("identity", 2**20, blocks, 30.0)
    ours, theirs = socket.socketpair()
    with ours, theirs:
        threading.Thread(target=wire.send, args=(theirs, message)).start()
        assert wire.receive(ours) == message
    real = ticket.Ticket("e", "::1", 1, "lease", "identity", 2**20, blocks)
    assert ticket.from_params(ticket.to_params(real)) == real


@pytest.mark.parametrize(
    "blocks", [[[]] * (ticket.MAX_GROUPS + 1), [[0] * 1025] * 1024], ids=["groups", "ids"]
)
def test_a_ticket_over_its_limit_is_refused(blocks):
    params = ticket.to_params(ticket.Ticket("e", "host", 1, "lease", "identity", END, blocks))
    with pytest.raises(LoadFailure, match="remote_block_ids is over the limit"):
        ticket.from_params(params)


INVITATION = {"remote_host": "::1", "remote_port": 1, "remote_request_id": "request"}


@fuzz
@given(st.sampled_from(sorted(INVITATION)), junk | st.just("\ud800") | st.text(max_size=5))
def test_junk_gives_an_invitation_that_can_be_sent_or_fails_the_request(field, value):
    try:
        invitation = ticket.invitation_in(INVITATION | {field: value})
    except LoadFailure as failure:
        assert failure.cause is Cause.BAD_PARAMS
        return
    join = wire.Join(invitation.remote_request_id, "identity", "r")
    assert received(framed(msgspec.msgpack.encode(join))) == join


def test_engines_in_different_modes_say_so():
    with pytest.raises(LoadFailure, match="push on P and pull on D"):
        ticket.from_params(INVITATION)
    with pytest.raises(LoadFailure, match="pull on P and push on D"):
        ticket.invitation_in(ticket.to_params(ticket.Ticket("e", "h", 1, "l", "i", END, TABLE)))
