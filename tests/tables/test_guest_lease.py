"""An engine that serves users stops tracing once its guest has gone."""

from unittest.mock import MagicMock

import pytest

from hybridkv.probe.guard import Refusal
from hybridkv.probe.tables import scheduler_tracer, tracer
from hybridkv.probe.tables.calls import Read, Start
from hybridkv.probe.tables.core import Session


class Output:
    total_num_scheduled_tokens = 1
    preempted_req_ids = kv_cache_block_copies = None


def test_a_silent_guest_loses_its_trace_and_its_place(monkeypatch):
    core = MagicMock()
    core.collective_rpc.return_value = []
    core.scheduler.schedule = Output
    session = Session(core)
    session.answer(Start(None, guest_mark="first"))
    assert hasattr(core.scheduler.schedule(), "hybridkv_step")
    with pytest.raises(Refusal, match="another scan is under way"):
        session.answer(Start(None, guest_mark="second"))

    monkeypatch.setattr(scheduler_tracer, "GUEST_LEASE_SECONDS", -1)
    assert not hasattr(core.scheduler.schedule(), "hybridkv_step")
    with pytest.raises(Refusal, match="nobody read it"):
        session.answer(Read(guest_mark="first"))

    session.answer(Start(None, guest_mark="second"))
    with pytest.raises(Refusal, match="another has taken its place"):
        session.answer(Read(guest_mark="first"))


@pytest.mark.parametrize("is_guest", [True, False])
def test_a_worker_that_runs_only_idle_batches_stops_tracing_for_a_silent_guest(
    monkeypatch, is_guest
):
    layout = MagicMock(tables=[])
    monkeypatch.setattr(tracer, "find_tables", lambda _: (layout, []))
    monkeypatch.setattr(tracer, "Blocks", MagicMock())
    worker = MagicMock()
    traced = tracer.WorkerTracer(worker)
    traced.start(poison=False, is_guest=is_guest)
    worker.model_runner.execute_model(Output(), dummy_run=True)
    assert traced.take(idle_batch=False) == []

    monkeypatch.setattr(tracer, "GUEST_LEASE_SECONDS", -1)
    worker.model_runner.execute_model(Output(), dummy_run=True)
    assert traced._active != is_guest
    if is_guest:
        with pytest.raises(Refusal, match="nobody read it"):
            traced.take(idle_batch=False)
