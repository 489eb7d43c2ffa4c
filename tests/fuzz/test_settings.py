"""What people write by hand reads into sound values, or is refused with the file's name."""

import io
import json

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hybridkv.errors import UsageError
from hybridkv.launch.planning.flags import Flags
from hybridkv_checks import load_matrix, load_prompts
from hybridkv_checks.sweep.data import read_records
from tests.fuzz.damage import damaged_bytes, fuzzing

RECORDS = [{"question": f"{n} + é?", "answer": f"#### {n}"} for n in range(3)]
MATRIX = b"""version = 1
shots = 5
args = "--dtype half"
[[row]]
model = "toy:granite"
expected = 0.5
decode_tp = 2
decode_args = ["--seed", 1]
env = { A = 1 }
"""


def parquet():
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(RECORDS), content := io.BytesIO())
    return content.getvalue()


def prompts(path):
    found = load_prompts(path)
    assert found and all(prompt.content for prompt in found)


def matrix(path):
    for row in load_matrix(path).rows:
        assert "\0" not in "".join([*row.config.vllm_args, *row.config.decode_env.values()])


def records(path):
    found = read_records(path, {"question": True, "answer": True})
    assert found and all(None not in (each["question"], each["answer"]) for each in found)


def config(path):
    words = Flags.parse(["--config", str(path)]).words()
    assert "\0" not in "".join(words) and "--config" not in words


SAMPLES = {
    "p.txt": (prompts, "one\ntwo é\n".encode()),
    "p.jsonl": (prompts, b'{"prompt": "a"}\n[1, 2]\n{"messages": [{"role": "user", "n": 1}]}\n'),
    "m.toml": (matrix, MATRIX),
    "test.json": (records, json.dumps(RECORDS, indent=1).encode()),
    "test.csv": (records, b'question,answer\n"a, b",1\nc,2\n'),
    "test.parquet": (records, parquet()),
    "c.yaml": (config, b"dtype: &a half\nx: *a\nseed: 1\nhf-overrides: {a: [1, 2]}\nl:\n- 1\n"),
}


@pytest.mark.parametrize("name", SAMPLES)
@fuzzing
@given(data=st.data())
def test_a_damaged_file_is_read_or_refused_by_name(tmp_path, name, data):
    read, content = SAMPLES[name]
    (path := tmp_path / name).write_bytes(data.draw(damaged_bytes(content)))
    try:
        read(path)
    except UsageError as error:
        assert name in error.message


def test_prompts_that_are_only_commas_do_not_become_the_default_workload(tmp_path):
    (tmp_path / "p.jsonl").write_text(",\n,")
    with pytest.raises(UsageError, match="no prompts"):
        load_prompts(tmp_path / "p.jsonl")


def test_spaces_as_people_type_and_paste_them(tmp_path):
    (tmp_path / "m.toml").write_bytes(MATRIX.replace(b"e half", "e\xa0half".encode()))
    assert load_matrix(tmp_path / "m.toml").rows[0].config.vllm_args == ("--dtype", "half")
    for content, answer in (('q, a\nx, "1, 2"', "1, 2"), ("q,a\nx, 1", " 1")):
        (tmp_path / "test.csv").write_text(content)
        assert read_records(tmp_path / "test.csv", {"a": True}) == [{"q": "x", "a": answer}]
