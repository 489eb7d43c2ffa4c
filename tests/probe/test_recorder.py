"""The recorder on a small pool, with steps staged by hand."""

import torch

from hybridkv.probe.capture.recorder import BatchRow, Recorder
from hybridkv.probe.capture.watch import Watch
from tests.state.pools import Layout, Model, engine

WATCH = Watch(tag="tag", stages=("prefilled",), memory_budget=1 << 20)


def prefill(recorder, rank, request_id, start=0):
    tables = [torch.tensor(table) for table in rank.tables]
    recorder.follow(request_id, WATCH, 9)
    if request_id in recorder.by_request:
        row = BatchRow(request_id, start, 9 - start, 0, 9 - start, tables)
        recorder.before_forward(row)
        recorder.after_step(row)
    return recorder.by_tag["tag"]


def first_value(followed):
    return float(next(followed.captures["prefilled"].snapshot.values([0]))[0, 0, 0])


def test_a_request_preempted_in_its_last_step_is_captured_again():
    (rank,) = engine(Model(), Layout())
    recorder = Recorder(rank.parts, 0, prefix_caching=False)
    discarded = first_value(prefill(recorder, rank, "request"))
    rank.pool.fill_(7)
    assert first_value(prefill(recorder, rank, "another request")) == discarded
    followed = prefill(recorder, rank, "request", start=4)
    assert first_value(followed) == 7 != discarded
    assert [(step.start, step.stop) for step in followed.trace.steps] == [(4, 9)]


def test_a_second_request_under_a_tag_is_noted_for_good():
    (rank,) = engine(Model(), Layout())
    recorder = Recorder(rank.parts, 0, prefix_caching=False)
    requests = ("request", "request", "retry", "request")
    noted = [prefill(recorder, rank, request).trace.repeated for request in requests]
    assert noted == [False, False, True, True]
