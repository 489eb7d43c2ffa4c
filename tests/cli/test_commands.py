"""`diff`, and the ways that `verify-transfer` ends before any engine starts."""

import json
import subprocess
import sys

import pytest
import torch

from hybridkv.state.capture_file import save_capture
from hybridkv.state.snapshot import LocalSnapshot
from hybridkv_cli.main import main
from tests.state.pools import Layout, Model, damaged, engine, healthy, snapshot


@pytest.fixture
def diff(tmp_path, capsys):
    def run(a, b):
        save_capture(tmp_path / "a", a)
        save_capture(tmp_path / "b", b)
        code = main(["diff", f"{tmp_path}/a", f"{tmp_path}/b", "--json", "--out", str(tmp_path)])
        report = json.loads(capsys.readouterr().out)
        assert report == json.loads((tmp_path / "report.json").read_text())
        return code, [finding["code"] for finding in report["findings"]]

    return run


def test_diff_passes_across_layouts(diff):
    assert diff(healthy(), healthy(layout=Layout(tp=2, kernel_block=3))) == (0, [])


def test_diff_fails_on_a_changed_value(diff):
    assert diff(healthy(), damaged(lambda truth: truth["ssm"][0, 0].neg_())) == (
        1,
        ["state-differs"],
    )


def test_diff_fails_on_equal_nan_and_on_a_null_entry(diff):
    nan = damaged(lambda truth: truth["ssm"].fill_(torch.nan))
    assert diff(nan, nan) == (1, ["state-not-finite"])
    ranks = engine(Model(), Layout())
    ranks[0].tables[1] = [0]
    assert diff(healthy(), snapshot(ranks)) == (1, ["live-entry-null"])


def test_diff_says_what_only_one_side_has(diff):
    assert diff(healthy(), healthy(Model(window=4))) == (0, ["token-ranges-differ"])
    one_rank = snapshot(engine(Model(), Layout(tp=2))[:1])
    assert diff(healthy(), one_rank) == (3, ["state-not-checked"])
    assert diff(one_rank, healthy()) == (3, ["nothing-compared", "state-not-checked"])


def test_diff_of_nothing_is_no_pass(diff):
    assert diff(*[LocalSnapshot(0, [], None)] * 2) == (3, ["nothing-compared"])
    assert diff(healthy(), healthy(Model(dtype=torch.float16)))[0] == 3


def test_a_refused_diff_leaves_no_earlier_pass(diff, tmp_path):
    diff(healthy(), healthy())
    (tmp_path / "b").write_bytes(b"cut")
    assert main(["diff", f"{tmp_path}/a", f"{tmp_path}/b", "--out", str(tmp_path)]) == 2
    assert not (tmp_path / "report.json").exists()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--lengths", "1,1024"], "1,024 tokens does not fit the context of 1,024"),
        (["--lengths", "1,x"], "--lengths must be whole numbers"),
        (["--lengths", "0"], "--lengths must be 1 or more"),
        (["--duration", "soon"], "--duration must be a time"),
        (["--memory-budget", "0"], "--memory-budget must be a size"),
        (["--prompts", "gone.txt"], "gone.txt: No such file"),
        (["--prompts", "long.txt"], "long.txt, line 2: a prompt of at least"),
        (["--prompts", "ids.jsonl"], "token id 99999 is outside the vocabulary"),
        (["toy:nope"], "nope"),
        (["--decode-tp", "3"], "3"),
    ],
)
def test_bad_input_ends_before_any_engine(tmp_path, monkeypatch, capsys, arguments, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "long.txt").write_text("short\n" + "zq 7 " * 2000)
    (tmp_path / "ids.jsonl").write_text('{"token_ids": [99999]}')
    assert main(["verify-transfer", "--device", "cpu", *arguments]) == 2
    error = capsys.readouterr().err
    assert words in error
    assert "Traceback" not in error
    assert not (tmp_path / "reports").exists()


def test_help_and_usage_errors_import_neither_torch_nor_vllm():
    script = """
import sys
from hybridkv_cli.main import main
lines = ["verify-transfer --help", "verify-transfer --lengths 5000", "diff --help", "diff a b"]
print([main(line.split()) for line in lines], {"torch", "vllm"} & set(sys.modules))
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout.splitlines()[-1] == "[0, 2, 0, 2] set()"
