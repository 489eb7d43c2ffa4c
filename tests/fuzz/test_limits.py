"""Each limit of docs/limits.md refuses, without building what was asked for."""

import json
import os
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from msgspec.structs import replace
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from hybridkv.errors import UsageError
from hybridkv.launch.planning.flags import Flags
from hybridkv.probe.tables.records import Edit, Schedule
from hybridkv.state.capture_file import open_capture, save_capture
from hybridkv_checks import judge_against, load_matrix, load_prompts, load_report, scan_trace
from hybridkv_checks.sweep.data import read_records
from hybridkv_checks.sweep.journal import Journal
from hybridkv_checks.tables.trace import Steps
from tests.report.samples import request, transfer
from tests.state.pools import healthy
from tests.tables.engine_model import PaperEngine
from tests.tables.test_trace_file import save

READERS = {
    "capture": open_capture,
    "trace": scan_trace,
    "report": load_report,
    "matrix": load_matrix,
    "prompts.jsonl": load_prompts,
    "journal": lambda path: Journal(path, {}),
    "config": lambda path: Flags.parse(["--config", str(path)]),
    **{f"test.{end}": lambda path: read_records(path, {}) for end in ("jsonl", "csv", "parquet")},
}
DEEP = "[" * 200 + "]" * 200
LAUGHS = "a0: &a0 {k: v}\n" + "".join(
    f"a{n + 1}: &a{n + 1} {{<<: [{', '.join([f'*a{n}'] * 9)}]}}\n" for n in range(12)
)


@pytest.mark.parametrize("name", READERS)
def test_a_huge_file_is_refused_unread(tmp_path, name):
    with (tmp_path / name).open("wb") as file:
        file.truncate((1 << 40) + 1)
    with pytest.raises(UsageError, match="larger than the limit"):
        READERS[name](tmp_path / name)
    (tmp_path / name).unlink()


@pytest.mark.parametrize("name", READERS)
def test_a_pipe_that_nobody_writes_to_is_refused(tmp_path, monkeypatch, name):
    monkeypatch.setattr("hybridkv.inputs.PIPE_SECONDS", 0.001)
    os.mkfifo(tmp_path / name)
    with pytest.raises(UsageError, match=r"Nothing came|a pipe"):
        READERS[name](tmp_path / name)


@pytest.mark.parametrize("name", ["capture", "trace", "matrix", "journal", "config"])
def test_an_endless_file_is_refused(name):
    with pytest.raises(UsageError, match=r"larger than the limit|a device"):
        READERS[name](Path("/dev/zero"))


@pytest.mark.parametrize(
    "piped",
    [b"one\ntwo\n", b'{\n  "prompt": "one"\n}\n{\n  "prompt": "two"\n}\n', b'[\n"one",\n"two"\n]'],
)
def test_prompts_may_come_through_a_pipe(piped):
    reader, writer = os.pipe()
    os.write(writer, piped)
    os.close(writer)
    assert [prompt.content for prompt in load_prompts(f"/dev/fd/{reader}")] == ["one", "two"]
    os.close(reader)


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("prompts.jsonl", '{"messages": [{"role": "user", "content": ' + DEEP + "}]}", "nested"),
        ("prompts.jsonl", '"a"\n' * 11, "limit of 10 records"),
        ("prompts.jsonl", "\n" * 101, "limit of 100 lines"),
        ("test.jsonl", '{"a": ' + DEEP + "}", "nested"),
        ("test.csv", "a\n" + "1\n" * 11, "limit of 10 records"),
        ("matrix", f"args = {DEEP}", "nested"),
        ("matrix", "a." * 30_000 + "a = 1", "256 dots"),
        ("matrix", "[[row]]\n" * 1001, "1,000 rows"),
        ("config", f"a: {DEEP}", "nested"),
        ("config", LAUGHS, "aliases written out"),
        ("config", "a: &a [*a]", "alias"),
        ("config", "config: other.yaml", "cannot hold"),
    ],
    ids=lambda value: value[:20],
)
def test_a_small_file_that_asks_for_much_is_refused(tmp_path, monkeypatch, name, content, words):
    monkeypatch.setattr("hybridkv_checks.text_files.MAX_RECORDS", 10)
    monkeypatch.setattr("hybridkv_checks.text_files.MAX_LINES", 2000 if name == "matrix" else 100)
    (tmp_path / name).write_text(content)
    with pytest.raises(UsageError, match=words):
        READERS[name](tmp_path / name)


@pytest.mark.parametrize("use_dictionary", [True, False])
def test_parquet_is_measured_unpacked(tmp_path, monkeypatch, use_dictionary):
    monkeypatch.setattr("hybridkv_checks.sweep.data.MAX_PARQUET_BYTES", 100_000)
    table, path = pyarrow.table({"a": ["x" * 1000] * 500}), tmp_path / "test.parquet"
    pyarrow.parquet.write_table(table, path, compression="zstd", use_dictionary=use_dictionary)
    with pytest.raises(UsageError, match="unpacked"):
        read_records(path, {})


@pytest.mark.parametrize(
    ("field", "count", "words"),
    [("heads", 1 << 40, "the limit is"), ("lanes", 1 << 40, "the limit is"), ("heads", 99, "not")],
)
def test_a_capture_is_held_to_its_declared_shapes_as_it_opens(tmp_path, field, count, words):
    save_capture(tmp_path / "a", healthy())
    header = json.loads(safe_open(tmp_path / "a", "pt").metadata()["hybridkv.capture"])
    header["shards"][0]["part"][field] = count
    save_file(load_file(tmp_path / "a"), tmp_path / "b", {"hybridkv.capture": json.dumps(header)})
    with pytest.raises(UsageError, match=words):
        open_capture(tmp_path / "b")


def test_a_trace_cannot_declare_tables_beyond_memory(tmp_path):
    begin, engine, *_, end = PaperEngine().exercise().trace()

    def rows(count, length):
        edits = [(f"r{n}", 0, Edit(length, [], [])) for n in range(count)]
        return [engine, Steps("decode", [Schedule(1, edits=edits)])]

    wide = replace(engine.layout, ranks=1024, tables=engine.layout.tables * 100)
    bombs = rows(1, 1 << 24), rows(1000, 1 << 20), [replace(engine, layout=wide)]
    for number, events in enumerate(bombs):
        with pytest.raises(UsageError, match="the limit is"):
            scan_trace(save([begin, *events, end], tmp_path / str(number)))


def test_flags_in_an_earlier_report_open_no_file(tmp_path):
    (tmp_path / "c.yaml").write_text("block-size: 32\nenforce-eager: true")
    earlier = transfer(request(), decode={"tp": 2, "flags": ["--config", f"{tmp_path}/c.yaml"]})
    with pytest.raises(UsageError, match="decode flags: --config"):
        judge_against(transfer(request()), earlier)
