"""A full disk or a signal leaves whole files of one run, or none."""

import os
import resource
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from itertools import count

import pytest

from hybridkv.errors import HybridKVError
from hybridkv.state.capture_file import save_capture
from hybridkv_checks import scan_trace, write_report
from hybridkv_checks.report.files import set_report_aside, write_share
from hybridkv_checks.sweep.journal import Answer, Journal
from hybridkv_checks.tables.trace import Steps, TraceWriter
from tests.report.samples import request, transfer
from tests.state.pools import healthy
from tests.tables.engine_model import PaperEngine
from tests.tables.test_trace_file import save

OLD, NEW = transfer(request(), model="toy:lfm2"), transfer(request(), model="toy:qwen3")
REPORT = {"report.json", "report.html", "summary.md", "junit.xml"}


@contextmanager
def room_for(size):
    """Python ignores SIGXFSZ, so a write past the limit fails as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(
    "write",
    [
        lambda folder: write_report(NEW, folder),
        lambda folder: write_share(NEW, folder),
        lambda folder: save_capture(folder / "capture", healthy()),
        lambda folder: Journal(folder / "j", {}).add([Answer(question=0, request="r" * 600)]),
    ],
)
def test_a_full_disk_changes_nothing(tmp_path, write):
    write_report(OLD, tmp_path)
    before = contents(tmp_path)
    with room_for(500), pytest.raises(HybridKVError, match="Could not write"):
        write(tmp_path)
    assert contents(tmp_path) == before


def test_a_signal_at_any_step_leaves_the_files_of_one_run(tmp_path, monkeypatch):
    """Also looks at the folder after each step, which is what a kill would leave."""

    def runs():
        shown = {name: text for name, text in contents(tmp_path).items() if name[0] != "."}
        assert "report.json" not in shown or shown.keys() >= REPORT
        return {b"qwen3" in text for text in shown.values()}

    def interrupting(function):
        def step(*arguments, **options):
            function(*arguments, **options)
            assert len(runs()) <= 1
            if next(steps) == chosen:
                signal.raise_signal(signal.SIGUSR1)

        return step

    handler = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        for chosen in count():  # noqa: B007
            write_report(OLD, tmp_path)
            write_share(OLD, tmp_path)
            steps = count()
            with monkeypatch.context() as patch, suppress(KeyboardInterrupt):
                for name in ("fsync", "unlink", "replace"):
                    patch.setattr(os, name, interrupting(getattr(os, name)))
                write_report(NEW, tmp_path)
                break
            assert contents(tmp_path).keys() in (set(), REPORT | {"share.md"})
            assert runs() != {True}
    finally:
        signal.signal(signal.SIGUSR1, handler)
    assert (chosen, runs(), contents(tmp_path).keys()) == (13, {True}, REPORT)


def test_a_new_run_sets_the_earlier_bug_report_aside(tmp_path):
    write_share(OLD, tmp_path)
    set_report_aside(tmp_path)
    assert contents(tmp_path).keys() == {"share.md.earlier-1"}


def test_a_trace_on_a_full_disk_has_an_end_and_is_no_pass(tmp_path):
    begin, engine, steps, *rest = PaperEngine().exercise().trace()
    events = [begin, engine, *(Steps("decode", [record]) for record in steps.records), *rest]
    whole = save(events, tmp_path / "whole").stat().st_size
    for size in (30, 100, 3000, whole - 1):
        with room_for(size):
            path = save(events, tmp_path / str(size))
        assert path.exists() == (size > 100)
        if path.exists():
            report = scan_trace(path)
            assert (report.verdict, report.findings[0].code) == ("inconclusive", "trace-incomplete")
    assert len(contents(tmp_path)) == 3


@pytest.mark.parametrize("words", [["selftest", "--list"], ["completion", "bash"]])
def test_output_to_a_full_disk_is_one_line_of_error(words):
    program = [sys.executable, "-c", "from hybridkv_cli.main import run; run()"]
    env = os.environ | {"PYTHONUNBUFFERED": ""}
    with open("/dev/full", "w") as full:
        done = subprocess.run([*program, *words], stdout=full, stderr=subprocess.PIPE, env=env)
    said = b"error: Cannot write the output: No space left on device.\n"
    assert (done.returncode, done.stderr) == (3, said)


def test_an_unfinished_trace_has_no_name(tmp_path):
    writer = TraceWriter(tmp_path / "trace")
    writer.add(PaperEngine().exercise().trace()[0])
    assert not (tmp_path / "trace").exists()
    del writer
    assert contents(tmp_path) == {}
