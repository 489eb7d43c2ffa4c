"""Damaged evidence is refused or judged as before. It never crashes a check, and never passes."""

import json
import struct
import zlib
from contextlib import suppress

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from hybridkv.errors import UsageError
from hybridkv.probe.tables.records import Edit
from hybridkv.state.capture_file import save_capture
from hybridkv_checks import Finding, diff_captures, judge_against, scan_trace
from hybridkv_checks.report.writers.html import html
from hybridkv_checks.report.writers.junit import junit
from hybridkv_checks.report.writers.markdown import markdown
from hybridkv_checks.report.writers.share import share
from hybridkv_checks.sweep.baselines import Baselines
from hybridkv_checks.sweep.journal import Answer, Journal, Remark
from tests.fuzz.damage import changed, damaged_bytes, damaged_values, fuzzing, places
from tests.report.samples import compared, request, transfer
from tests.state.pools import damaged, healthy
from tests.tables.engine_model import WINDOW, PaperEngine
from tests.tables.test_trace_file import save

KEY = {"the model": "a"}
FAULT = Finding(code="transfer-mismatch", severity="error", message="m", where={"rank": 0})
ENTRIES = [
    Remark(finding=Finding(code="state-not-checked", severity="warning", message="m", gap=True)),
    Answer(question=0, request="r0", text="7", moved="pass", state="fail", finding=FAULT),
    Answer(question=1, request="r1", text="8", drafts=(1, 2)),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("evidence")
    save_capture(folder / "good", healthy())
    save_capture(folder / "bad", damaged(lambda truth: truth["k"][0, 1, 0].neg_()))
    engine = PaperEngine().exercise()
    engine.records[5].tables[WINDOW].edits.append((0, Edit(9, [7], [0])))
    save(engine.trace(), folder / "trace")
    Journal(folder / "journal", KEY).add(ENTRIES)
    return folder


def harmed(data, path):
    path.with_name("harmed").write_bytes(data.draw(damaged_bytes(path.read_bytes())))
    return path.with_name("harmed")


def render(report):
    assert all(writer(report) for writer in (html, junit, markdown, share, type(report).to_json))


def frames_of(path):
    name, _, rest = path.read_bytes().partition(b"\n")
    bodies = []
    while rest:
        end = 8 + struct.unpack_from("<I", rest)[0]
        bodies.append(rest[8:end])
        rest = rest[end:]
    return name + b"\n", bodies


def framed(path, name, bodies):
    frames = (struct.pack("<II", len(body), zlib.crc32(body)) + body for body in bodies)
    path.write_bytes(name + b"".join(frames))
    return path


@fuzzing
@given(st.data())
def test_a_damaged_capture_neither_passes_nor_raises_a_false_alarm(folder, data):
    for name, verdict in (("bad", "fail"), ("good", "pass")):
        with suppress(UsageError):
            assert diff_captures(folder / "good", harmed(data, folder / name)).verdict == verdict


@fuzzing
@given(st.data())
def test_a_capture_with_an_odd_header_never_passes(folder, data):
    header = json.loads(safe_open(folder / "bad", "pt").metadata()["hybridkv.capture"])
    metadata = {"hybridkv.capture": json.dumps(data.draw(damaged_values(header)))}
    save_file(load_file(folder / "bad"), folder / "odd", metadata)
    for pair in ((folder / "good", folder / "odd"), (folder / "odd", folder / "good")):
        with suppress(UsageError):
            render(report := diff_captures(*pair))
            assert report.verdict != "pass"


def test_one_changed_digit_in_a_captures_header_is_refused(folder):
    content = (folder / "good").read_bytes()
    (folder / "digit").write_bytes(content.replace(b'tokens\\":9', b'tokens\\":8'))
    with pytest.raises(UsageError, match="not as it was saved"):
        diff_captures(folder / "good", folder / "digit")


def test_state_that_could_not_be_paired_is_no_pass(tmp_path):
    state = healthy()
    save_capture(tmp_path / "a", state)
    for index, shard in enumerate(state.shards):
        if shard.part.name == "ssm":
            part = msgspec.structs.replace(shard.part, axis="tap")
            state.shards[index] = msgspec.structs.replace(shard, part=part)
    save_capture(tmp_path / "b", state)
    report = diff_captures(tmp_path / "a", tmp_path / "b")
    assert (report.verdict, report.findings[0].code) == ("inconclusive", "state-not-checked")


@fuzzing
@given(st.data())
def test_a_damaged_trace_never_passes(folder, data):
    with suppress(UsageError):
        assert scan_trace(harmed(data, folder / "trace")).verdict == "fail"


@fuzzing
@given(st.data())
def test_a_trace_with_an_odd_value_is_judged_or_refused(folder, data):
    name, bodies = frames_of(folder / "trace")
    events = [msgspec.msgpack.decode(body) for body in bodies]
    events[0]["environment"] = dict(transfer().environment)
    index = data.draw(st.integers(0, len(events) - 1))
    events[index] = data.draw(damaged_values(events[index]))
    if index < len(events) - 1:
        # The end's checksum is made to fit, so that the odd value reaches the judge.
        earlier = map(msgspec.msgpack.encode, events[:-1])
        heads = (struct.pack("<II", len(body), zlib.crc32(body)) for body in earlier)
        events[-1]["checksum"] = zlib.crc32(b"".join(heads))
    with suppress(UsageError):
        render(scan_trace(framed(folder / "odd", name, map(msgspec.msgpack.encode, events))))


def test_a_trace_whose_end_has_no_checksum_is_refused(folder):
    name, (*bodies, last) = frames_of(folder / "trace")
    end = msgspec.msgpack.decode(last)
    del end["checksum"]
    with pytest.raises(UsageError, match="missing or out of place"):
        scan_trace(framed(folder / "odd", name, [*bodies, msgspec.msgpack.encode(end)]))


def test_a_trace_that_lost_a_whole_frame_is_refused(folder):
    name, bodies = frames_of(folder / "trace")
    for index in range(len(bodies)):
        with pytest.raises(UsageError, match=r"damaged|cut off"):
            scan_trace(framed(folder / "odd", name, bodies[:index] + bodies[index + 1 :]))


@fuzzing
@given(st.data())
def test_a_damaged_journal_gives_only_entries_that_were_written(folder, data):
    with suppress(UsageError):
        entries = Journal(harmed(data, folder / "journal"), KEY).entries()
        assert entries == ENTRIES[: len(entries)]


@pytest.mark.parametrize("change", [(b'"finding":{"code":"t', b'"findinf":{"code":"t'), None])
def test_a_journal_cannot_lose_a_finding(folder, change):
    lines = (folder / "journal").read_bytes().splitlines(keepends=True)
    content = b"".join(lines).replace(*change) if change else b"".join([lines[0], *lines[2:]])
    (folder / "harmed").write_bytes(content)
    with pytest.raises(UsageError, match="not as it was written"):
        Journal(folder / "harmed", KEY)


def test_a_cached_baseline_with_a_changed_answer_is_passed_over(tmp_path, monkeypatch):
    monkeypatch.setenv("HYBRIDKV_CACHE", str(tmp_path))
    said, journal = [], Journal(tmp_path / "journal", KEY)
    with Baselines(False, said.append).sharing(KEY, journal):
        journal.add(ENTRIES[2:])
    (cached,) = (tmp_path / "baselines").iterdir()
    cached.write_bytes(cached.read_bytes().replace(b'"8"', b'"9"'))
    with Baselines(False, said.append).sharing(KEY, journal) as known:
        assert (known, "passing over" in said[0]) == ({}, True)


STRUCK = request(transfer=compared(("ssm", 0, 0)))
EARLIER = transfer(STRUCK, request(20), planted=None)
STORED = json.loads(EARLIER.to_json())
ANOTHER_FAULT = transfer(request(20, continuation=compared(("k", 0, 0))), planted=None)


@fuzzing
@given(damaged_bytes(EARLIER.to_json().encode()) | damaged_values(STORED))
def test_no_damaged_report_excuses_another_fault(folder, stored):
    (folder / "r").write_bytes(stored if isinstance(stored, bytes) else json.dumps(stored).encode())
    with suppress(UsageError):
        render(report := judge_against(ANOTHER_FAULT, folder / "r"))
        assert report.verdict == "fail"


@pytest.mark.parametrize(
    ("now", "earlier"),
    [
        (transfer(request(transfer=compared(("ssm", 0)))), EARLIER),
        (transfer(STRUCK, request(20, transfer=STRUCK.transfer)), EARLIER),
        (EARLIER, transfer(STRUCK, planted="tp-reshard")),
    ],
)
def test_a_report_that_lost_a_key_excuses_no_more_than_before(now, earlier):
    stored = json.loads(earlier.to_json())
    # One shard of the map stands for the rest.
    where = stored["findings"][0]["where"]
    where["map"] = [shard for shard in where["map"] if "by_head" in shard]
    for path in [path for path in places(stored) if isinstance(path[-1], str)]:
        if path[:2] != ("evidence", "comparisons"):
            with suppress(UsageError, msgspec.ValidationError):
                lacking = msgspec.convert(changed(stored, path), type(now))
                assert judge_against(now, lacking).verdict == "fail", path
