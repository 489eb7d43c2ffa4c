"""The push protocol over a network that loses, delays and repeats its messages."""

import contextlib

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from hybridkv.connector.control import wire
from hybridkv.connector.control.names import name_of
from hybridkv.connector.control.ticket import Invitation
from hybridkv.connector.failures import Cause, LoadFailure
from hybridkv.connector.push import streams
from hybridkv.connector.push.decode import Joins
from hybridkv.connector.push.server import PushServer
from hybridkv.connector.push.streams import Stream, StreamTable
from hybridkv.connector.settings import Settings
from tests.connector.waiting import until

RANKS = (0, 1)
ranks = st.sampled_from(RANKS)


class Protocol(RuleBasedStateMachine):
    """The model is what P's workers really do, and what D has concluded."""

    @initialize()
    def start(self):
        self.table, self.stream = StreamTable(len(RANKS), 10), Stream("s", "request", "i", 5)
        self.table.add(self.stream)
        self.network = [wire.Offer("e", "s", rank, [0, 1], b"", 0, []) for rank in RANKS]
        self.taken = dict.fromkeys(RANKS, 0)
        # By rank of D and of P: the last attempt that a running writer has delivered.
        self.running = {}
        self.started = []
        self.given_back = set()

    @precondition(lambda self: self.network)
    @rule(pick=st.integers(0, 9), again=st.booleans())
    def carry(self, pick, again):
        message = self.network[pick % len(self.network)]
        if not again:
            self.network.remove(message)
        table = self.table
        handle = {wire.Offer: table.offer, wire.Wrote: table.wrote, wire.Stopped: table.stopped}
        with contextlib.suppress(LoadFailure):
            handle[type(message)](message)

    @rule(rank=ranks, lost=st.booleans())
    def poll(self, rank, lost):
        commands = self.table.commands(rank, self.taken[rank])
        for command in () if lost else commands:
            self.taken[rank] += 1
            if isinstance(command, wire.Offer):
                self.running[command.rank, rank] = None
                self.started.append((command.rank, rank))
            for to in RANKS if isinstance(command, wire.Stop) else ():
                if self.running.pop((to, rank), "none") != "none":
                    self.network.append(wire.Stopped("secret", "s", rank, to, True))

    @rule()
    def write(self):
        for to, rank in self.running:
            self.running[to, rank] = attempt = self.stream.attempt
            self.network.append(wire.Wrote("secret", "s", rank, to, attempt, 1, 1))

    @rule(event=st.sampled_from(["preempt", "finish", "finish", "end"]))
    def happen(self, event):
        if event == "end":
            self.table.end(self.stream, Cause.ABORTED, "")
        elif event == "finish":
            self.stream.lease = "lease"
        elif not self.stream.lease:
            self.stream.attempt += 1

    @invariant()
    def nothing_writes_to_blocks_that_d_has_given_back(self):
        self.given_back |= {rank for rank in RANKS if self.table.quiet("s", rank)}
        assert not self.given_back & {to for to, _ in self.running}

    @invariant()
    def d_is_told_that_all_has_landed_only_of_the_last_attempt(self):
        for to in RANKS:
            if not self.stream.ending and self.stream.reports(to):
                assert self.stream.lease
                assert [self.running[to, rank] for rank in RANKS] == [self.stream.attempt] * 2

    @invariant()
    def no_offer_is_served_twice(self):
        assert len(set(self.started)) == len(self.started)


TestProtocol = Protocol.TestCase
TestProtocol.settings = settings(max_examples=40, derandomize=True, deadline=None)


def test_a_choice_waits_for_its_own_stream():
    table = StreamTable(1, 10)
    first, second = (Stream(f"s{n}", f"{n}_cmpl-key-0-0123abcd", "i", 5) for n in range(2))
    table.add(first)
    assert table.join(wire.Join("key", "i", "b", choice=1), 0) is None
    table.add(second)
    assert table.join(wire.Join("key", "i", "b", choice=1), 0) is second


def test_a_list_of_equal_prompts_does_too():
    table = StreamTable(1, 10)
    table.add(first := Stream("s", "cmpl-key-0-0123abcd", "i", 5))
    assert table.join(wire.Join("key", "i", "b", prompt=1), 0) is None
    assert table.join(wire.Join("key", "i", "a"), 0) is first


@pytest.mark.parametrize("request_id", ["chatcmpl-job-17-0a1b2c3d", "2_cmpl-job-17-3-0a1b2c3d"])
def test_only_the_whole_id_names_a_request(request_id):
    name = name_of(request_id)
    assert name.answers_to("job-17") and name.answers_to(name.key)
    assert not any(map(name.answers_to, ["job", "job-1", "17", "cmpl", "chatcmpl-job", "cmpl-job"]))


def test_a_batch_of_equal_chats_takes_a_stream_each():
    table = StreamTable(1, 10)
    first, second = (Stream(f"s{n}", f"chatcmpl-key_{n}-0123abcd", "i", 5) for n in range(2))
    joins = [
        wire.Join("key", "i", it.id, prompt=it.name.prompt_under("key")) for it in (first, second)
    ]
    table.add(first)
    assert [table.join(join, 0) for join in joins] == [first, None]
    table.add(second)
    assert table.join(joins[1], 0) is second


def test_a_chat_whose_id_ends_in_a_number_is_no_batch():
    name = name_of("chatcmpl-job_7-0123abcd")
    assert name.answers_to("job_7") and name.prompt_under("job_7") == 0
    assert not name.is_batch and not name.is_response


def test_a_response_is_found_by_its_prompt_and_only_by_a_response():
    table = StreamTable(1, 10)
    table.add(Stream("chat", "chatcmpl-other-0123abcd", "i", 5))
    table.add(Stream("other prompt", "resp_1_0-0123abcd", "j", 5))
    table.add(earlier := Stream("earlier", "resp_2_0-0123abcd", "i", 5))
    table.end(earlier, Cause.ABORTED, "")
    a, b = (wire.Join("key", "i", reader, by_prompt=True) for reader in "ab")
    assert table.join(a, 0) is None
    table.add(first := Stream("first", "resp_3_0-0123abcd", "i", 5))
    assert table.join(wire.Join("key", "i", "chat"), 0) is None
    assert [table.join(join, 0) for join in (a, a, b)] == [first, first, None]
    table.add(second := Stream("second", "resp_4_0-0123abcd", "i", 5))
    assert table.join(b, 0) is second


def test_a_response_that_is_named_gets_its_own_stream():
    table = StreamTable(1, 10)
    table.add(Stream("other", "resp_1_0-0123abcd", "i", 5))
    table.add(own := Stream("own", "resp_2_0-0123abcd", "i", 5))
    assert table.join(wire.Join("resp_2", "i", "a", by_prompt=True), 0) is own


def test_the_turn_after_a_built_in_tool_waits_for_no_stream():
    with (
        contextlib.closing(PushServer(Settings(), wire.Engine({}, True, []))) as server,
        contextlib.closing(Joins(Settings())) as joins,
    ):
        invitation = Invitation(*server.address, "key")
        assert not joins.is_later_turn(invitation, "job_1-0123abcd")
        joins.join(invitation, "i", "resp_1_0-0123abcd")
        assert joins.is_later_turn(invitation, "resp_1_1-0123abcd")
        assert not joins.is_later_turn(invitation, "chatcmpl-key_1-0123abcd")


@pytest.fixture
def channel():
    settings = Settings(lease_seconds=1)
    with (
        contextlib.closing(PushServer(settings, wire.Engine({}, True, []))) as server,
        contextlib.closing(Joins(settings)) as joins,
    ):
        yield server, lambda name: joins.join(Invitation(*server.address, "key"), "new", name)


@pytest.mark.parametrize(
    ("on_p", "on_d", "cause", "is_freed"),
    [
        ("chatcmpl-key-0123abcd", "chatcmpl-key-4567abcd", Cause.OTHER_PROMPT, True),
        ("1_cmpl-key-2-0123abcd", "1_cmpl-key-2-4567abcd", Cause.OTHER_PROMPT, True),
        ("resp_1_0-0123abcd", "resp_2_0-4567abcd", Cause.OTHER_PROMPT, False),
        ("cmpl-key-0-0123abcd", "cmpl-key-1-4567abcd", Cause.NOT_LEASED, False),
        ("0_cmpl-key-0-0123abcd", "1_cmpl-key-0-4567abcd", Cause.NOT_LEASED, False),
        ("chatcmpl-other-0123abcd", "chatcmpl-key-4567abcd", Cause.NOT_LEASED, False),
    ],
)
def test_other_tokens_for_the_same_request_are_recomputed(channel, on_p, on_d, cause, is_freed):
    server, join = channel
    stream, hold = server.open(on_p, "old", 5), join(on_d)
    assert until(lambda: hold.failure).cause is cause
    assert bool(stream.ending) == is_freed


def test_ended_streams_are_forgotten_but_never_while_a_writer_runs(monkeypatch):
    monkeypatch.setattr(streams, "_REMEMBERED_ENDINGS", 2)
    table = StreamTable(1, 10)
    for name in "abcde":
        table.add(Stream(name, name, name, 5))
        if name == "a":
            table.offer(wire.Offer("e", "a", 0, [0], b"", 0, []))
        table.end(table.find(name), Cause.ABORTED, "")
    assert list(table.by_id) == list(table._by_identity) == ["a", "d", "e"]
    assert [table.quiet(name, 0) for name in "abe"] == [None, wire.Quiet(False), wire.Quiet(True)]
