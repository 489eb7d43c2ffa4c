"""The lease protocol over a network that loses, delays and repeats its messages."""

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from hybridkv.connector.control.leases import Lease, LeaseTable
from hybridkv.connector.failures import Cause, LoadFailure

SECONDS = 10
leases = st.sampled_from(["a", "b"])
readers = st.sampled_from(["x", "y", "z"])


def lease(request_id):
    return Lease(request_id, "identity", 5, [[1]])


class Protocol(RuleBasedStateMachine):
    """The model is the history of what P has heard, not a second lease table."""

    @initialize()
    def start(self):
        self.table = LeaseTable(SECONDS)
        self.now = 0
        self.network = []
        self.granted_at = {}
        self.heard = []
        self.freed = set()
        for name in "ab":
            self.table.draft(name, lease(name))
        self.grant("a")

    @rule(name=leases)
    def grant(self, name):
        if name not in self.granted_at:
            self.table.grant(name, self.now)
            self.granted_at[name] = self.now

    @rule(kind=st.sampled_from(["claim", "claim", "release"]), name=leases, reader=readers)
    def send(self, kind, name, reader):
        if name in self.granted_at:
            self.network.append((kind, name, reader))

    @precondition(lambda self: self.network)
    @rule(pick=st.integers(0, 99), fate=st.sampled_from(["once", "once", "again", "lost"]))
    def carry(self, pick, fate):
        kind, name, reader = self.network[pick % len(self.network)]
        if fate != "again":
            del self.network[pick % len(self.network)]
        if fate == "lost":
            return
        if kind == "release":
            self.table.release(name, reader)
        elif name in self.freed or reader in self._who("release", name):
            with pytest.raises(LoadFailure):
                self.table.claim(name, reader, self.now)
            return
        else:
            self.table.claim(name, reader, self.now)
        self.heard.append((kind, name, reader, self.now))

    def _who(self, kind, name, since=-1 - SECONDS):
        return {who for k, n, who, at in self.heard if (k, n) == (kind, name) and at > since}

    @rule(seconds=st.sampled_from([0, 1, 4, 9]))
    def step(self, seconds):
        self.now += seconds
        ended = [name for name, _ in self.table.reap(self.now)]
        assert len(set(ended)) == len(ended) and not self.freed & set(ended), "freed twice"
        assert set(ended) <= set(self.granted_at), "a draft was freed"
        for name in set(self.granted_at) - self.freed:
            released = self._who("release", name)
            reading = self._who("claim", name, self.now - SECONDS) - released
            all_done = bool(released) and self._who("claim", name) <= released
            overdue = self.now >= self.granted_at[name] + SECONDS
            assert (name in ended) == (not reading and (all_done or overdue))
        self.freed.update(ended)

    @invariant()
    def a_read_is_confirmed_just_while_the_blocks_are_held(self):
        for name in "ab":
            if name in self.granted_at and name not in self.freed:
                assert self.table.find(name).request_id == name
            else:
                with pytest.raises(LoadFailure):
                    self.table.find(name)

    def teardown(self):
        if hasattr(self, "table"):
            self.step(SECONDS)
            assert self.freed == set(self.granted_at), "silence must free everything"
            assert self.table.held == 0


TestProtocol = Protocol.TestCase
TestProtocol.settings = settings(max_examples=60, stateful_step_count=40)


def granted(*names):
    table = LeaseTable(SECONDS)
    for name in names:
        table.draft(name, lease(name))
        table.grant(name, 0)
    return table


def test_a_renewed_lease_does_not_shelter_a_later_one():
    table = granted("old", "new")
    table.claim("old", "x", 9)
    assert table.reap(11) == [("new", Cause.LEASE_EXPIRED)]


def test_release_waits_for_every_reader_however_often_one_repeats_it():
    table = granted("a")
    table.claim("a", "x", 0)
    table.claim("a", "y", 0)
    table.release("a", "x")
    table.release("a", "x")
    assert table.reap(1) == []
    table.release("a", "y")
    assert table.reap(1) == [("a", Cause.LEASE_SPENT)]


def test_a_late_reader_hears_how_the_lease_ended():
    table = granted("spent", "expired")
    table.release("spent", "x")
    table.reap(SECONDS)
    for name, cause in [
        ("spent", Cause.LEASE_SPENT),
        ("expired", Cause.LEASE_EXPIRED),
        ("invented", Cause.NOT_LEASED),
    ]:
        with pytest.raises(LoadFailure) as raised:
            table.claim(name, "y", SECONDS)
        assert raised.value.cause is cause
