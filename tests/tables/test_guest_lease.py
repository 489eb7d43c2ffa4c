"""An engine that serves users stops tracing once its guest has gone."""

from unittest.mock import MagicMock

import pytest

from hybridkv.probe.tables import books
from hybridkv.probe.tables.calls import Read, Refusal, Start
from hybridkv.probe.tables.core import _Session


class Output:
    total_num_scheduled_tokens = 1
    preempted_req_ids = kv_cache_block_copies = None


def test_a_silent_guest_loses_its_trace_and_its_place(monkeypatch):
    core = MagicMock()
    core.collective_rpc.return_value = []
    core.scheduler.schedule = Output
    session = _Session(core)
    session.answer(Start(None, guest_mark="first"))
    assert hasattr(core.scheduler.schedule(), "hybridkv_step")
    with pytest.raises(Refusal, match="another scan is under way"):
        session.answer(Start(None, guest_mark="second"))

    monkeypatch.setattr(books, "GUEST_LEASE_SECONDS", -1)
    assert not hasattr(core.scheduler.schedule(), "hybridkv_step")
    with pytest.raises(Refusal, match="nobody read it"):
        session.answer(Read(guest_mark="first"))

    # A mock has no methods of its own to fall back on, once the hooks are gone.
    core.scheduler = MagicMock()
    session.answer(Start(None, guest_mark="second"))
    with pytest.raises(Refusal, match="another has taken its place"):
        session.answer(Read(guest_mark="first"))
