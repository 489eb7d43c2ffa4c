"""A large load on the host is digested piece by piece, while later pieces are in flight."""

import pytest

from hybridkv.connector.failures import Cause, LoadFailure
from hybridkv.connector.layout import plan
from hybridkv.connector.pull import loader
from hybridkv.connector.pull.digester import Digester
from hybridkv.connector.transport import Transfers
from tests.connector.caches import Shape
from tests.connector.workers import MODEL, Decode, Prefill


@pytest.fixture
def early(monkeypatch):
    """The layers that were digested before their load's last piece. Each layer is one piece."""
    monkeypatch.setattr(loader, "MIN_PIECE_BYTES", 1)
    monkeypatch.setattr(plan, "MAX_PIECE_BYTES", 1)
    layers, landed = [], Digester.landed

    def note(digester, these):
        layers.extend(these.tolist())
        landed(digester, these)

    monkeypatch.setattr(Digester, "landed", note)
    return layers


@pytest.mark.parametrize("theirs", [Shape(), Shape(tp=2), Shape(channel_major=False, drafts=2)])
def test_a_load_in_pieces_is_exact(stack, early, theirs):
    assert Decode(stack, Shape()).loads_exactly(Prefill(stack, theirs))
    assert len(early) == len(set(early)) >= 3


def test_a_change_in_any_piece_is_refused(stack, early):
    prefill, decode = Prefill(stack, Shape()), Decode(stack, Shape())
    for layer in range(len(MODEL.layers)):
        prefill.memories[0].views[layer][-1] ^= 1
        failure = decode.load(prefill.ticket).failure
        prefill.memories[0].views[layer][-1] ^= 1
        assert failure.cause is Cause.DIGEST
    assert early


class Link:
    """Each read is named by its runs, and ends when the test says so."""

    def __init__(self):
        self.posted, self.ended, self.failed = [], set(), set()

    def prepare(self, remote, runs):
        return runs

    def post(self, handle):
        self.posted.append(handle)

    def running(self, handle):
        if handle in self.failed:
            raise RuntimeError("broken")
        return handle not in self.ended

    def release(self, handle):
        return True


BATCHES = [[(None, "a"), (None, "b")], [(None, "c")], [(None, "d")]]


def test_a_piece_is_given_only_when_all_its_reads_have_ended():
    link = Link()
    reads = Transfers(link)
    link.ended = {"a", "c", "d"}
    with pytest.raises(LoadFailure, match="did not finish"):
        next(reads.run(BATCHES, 0.01))
    assert link.posted == ["a", "b", "c", "d"]
    assert not reads.settled()
    link.ended.add("b")
    assert reads.settled()
    assert list(Transfers(link).run(BATCHES, 1)) == [0, 1, 2]


def test_a_read_that_fails_gives_no_piece_and_starts_no_more():
    link = Link()
    link.ended, link.failed = {"a", "b", "d"}, {"c"}
    pieces = Transfers(link).run(BATCHES, 1)
    assert next(pieces) == 0
    with pytest.raises(LoadFailure, match="broken"):
        next(pieces)
    assert "d" not in link.posted
