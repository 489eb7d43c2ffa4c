"""An engine says so when a lost peer's GPU memory may stay allocated because of it."""

from types import SimpleNamespace as Bag
from unittest.mock import Mock

import pytest

from hybridkv.connector import ipc_mappings
from hybridkv.connector.pull.peers import Peer, Peers
from hybridkv.connector.push.receivers import Receiver, Receivers
from hybridkv.connector.transport import Remote

ADDRESS = ("127.0.0.1", 1)


@pytest.fixture
def warned(monkeypatch):
    monkeypatch.delenv("UCX_CUDA_IPC_CACHE", raising=False)
    monkeypatch.setattr(ipc_mappings, "logger", Mock())
    return ipc_mappings.logger.warning


def meet(peers, engine, memory="VRAM"):
    peers._shake_hands = lambda _: Peer(engine, ADDRESS, None, {0: Remote(engine, memory, 0)}, [])
    return peers.acquire(Bag(address=ADDRESS, remote_engine_id=engine))


@pytest.mark.parametrize(
    ("memory", "cache", "count"), [("VRAM", "y", 1), ("VRAM", "n", 0), ("DRAM", "y", 0)]
)
def test_d_warns_once_of_a_lost_p_on_a_gpu(warned, monkeypatch, memory, cache, count):
    monkeypatch.setenv("UCX_CUDA_IPC_CACHE", cache)
    peers = Peers(None, Mock(), None, 1)
    peer = meet(peers, "first", memory)
    peers.forget(peer)
    peers.forget(peer, broken=True)
    assert warned.call_count == count


def test_d_warns_of_a_replaced_p_and_not_as_it_shuts_down(warned):
    peers = Peers(None, Mock(), None, 1)
    meet(peers, "first")
    meet(peers, "second")
    peers.close()
    assert warned.call_count == 1


def test_a_pushing_p_warns_of_a_lost_d(warned):
    receivers, receiver = Receivers(Mock(), []), Receiver("d", None, Remote("d", "VRAM", 0))
    receivers.release(receiver, broken=False)
    assert not warned.called
    for _ in range(2):
        receivers.release(receiver, broken=True)
    assert warned.call_count == 1
