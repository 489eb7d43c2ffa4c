import threading
from contextlib import contextmanager
from types import SimpleNamespace

from hybridkv_checks import SweepOptions
from hybridkv_checks.sweep.arm import Arm
from hybridkv_checks.sweep.eval_task import Question
from hybridkv_checks.sweep.row import RowRun, Shared


class EchoingSource:
    gpus_wanted, shares_baselines = 0, False

    def key(self, arm, settings):
        return {}

    @contextmanager
    def open(self, arm, logs, sampled, settings):
        yield Arm(
            SimpleNamespace(send=lambda *_: SimpleNamespace(reply={"choices": [{}]})), **settings()
        )


def test_a_row_gives_both_arms_settings_that_they_take(tmp_path):
    task = SimpleNamespace(
        name="sums",
        shots=0,
        max_tokens=1,
        questions=[Question(0, {"prompt": "1 + 1", "max_tokens": 1})],
        text_of=lambda reply: "2",
        marks=lambda answers: {},
    )
    shared = Shared(
        eval_task=task,
        options=SweepOptions(concurrency=1),
        baselines=None,
        stop=threading.Event(),
        progress=lambda _: None,
    )
    run = RowRun("row", EchoingSource(), tmp_path, shared)
    run.run([])
    record = run.record()
    assert (record.ending, record.reason) == ("finished", "")
    assert [answer.text for answer in (*record.pair, *record.baseline)] == ["2", "2"]
