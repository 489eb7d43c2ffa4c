"""Matrices, the choice of rows, and what a machine can hold."""

import json
import threading
import time

import pytest

from hybridkv.errors import UsageError
from hybridkv.launch import PairConfig
from hybridkv.launch.planning import devices
from hybridkv.toys import TOY_NAMES
from hybridkv_checks import Matrix, Row, SweepOptions, capacity, load_matrix, load_suite
from hybridkv_checks.sweep.plan import plan_sweep
from hybridkv_checks.sweep.schedule import run_jobs
from hybridkv_cli.main import main

MATRIX = """\
version = 1
model = "toy:granite"
args = "--block-size 64"

[[row]]
expected = 0.5

[[row]]
name = "wide"
decode_tp = 2
args = ["--seed", 1]
"""


def matrix_of(tmp_path, content):
    (tmp_path / "m.toml").write_bytes(content.encode() if isinstance(content, str) else content)
    return load_matrix(tmp_path / "m.toml")


def dry_rows(capsys, *words):
    assert main(["sweep", "--device", "cpu", "--dry-run", "--json", *words]) == 0
    return {row["name"]: row for row in json.loads(capsys.readouterr().out)["rows"]}


def test_rows_add_to_what_stands_above_them(tmp_path):
    first, second = matrix_of(tmp_path, MATRIX).rows
    assert (first.name, first.expected, second.expected) == ("granite-1-1", 0.5, None)
    assert second.config.vllm_args == ("--block-size", "64", "--seed", "1")


@pytest.mark.parametrize(
    "content",
    [
        ("\ufeff\n" + MATRIX.replace("\n", "\r\n\r\n")).encode(),
        MATRIX.encode("utf-16"),
        MATRIX.replace("decode_tp", "Decode-TP").replace("[[row]]", "[[Row]]", 1),
    ],
    ids=["bom-crlf", "utf-16", "letter-case"],
)
def test_a_matrix_as_people_save_it_reads_like_a_clean_one(tmp_path, content):
    assert matrix_of(tmp_path, content) == matrix_of(tmp_path, MATRIX)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("decode_tp", "decod_tp", "line 10: unknown key 'decod_tp'"),
        ("decode_tp = 2", 'decode_tp = "2"', "line 10: decode_tp must be a whole number"),
        ("decode_tp = 2", "decode_tp = 0", "line 10: --decode-tp must be"),
        ("0.5", "77", "line 6: expected must be from 0 to 1"),
        ('"wide"', '"../wide"', "line 9: name must be"),
        ('"wide"', '"Granite-1-1"', "line 8: an earlier row has the name"),
        ('"wide"', '"wide', "line 9: not TOML"),
        ("version = 1", "version = 2", "line 1: version is 2"),
    ],
)
def test_a_bad_matrix_names_the_line_and_cause(tmp_path, old, new, message):
    with pytest.raises(UsageError, match=rf"m\.toml, {message}"):
        matrix_of(tmp_path, MATRIX.replace(old, new))


def test_the_hybrid_suite_has_its_eight_rows():
    assert [
        (row.config.prefill_tp, row.config.decode_tp, row.expected, row.band)
        for row in load_suite("hybrid-ssm").rows
    ] == [
        *[(p, d, 0.77, 0.05) for p, d in ((1, 1), (2, 2), (2, 1))],
        *[(p, d, 0.33, 0.05) for p, d in ((1, 1), (1, 2), (1, 1))],
        *[(p, d, 0.84, 0.03) for p, d in ((1, 1), (2, 2))],
    ]


def test_toys_stand_in_on_the_cpu_with_no_expected_score(capsys):
    rows = dry_rows(capsys, "--hybrid-ssm", "--sliding-window", "--tp")
    assert len(rows) == 17
    for row in rows.values():
        assert row["model"].startswith("toy:") and row["stands_in_for"]
        assert (row["expected"], row["cannot_run"]) == (None, None)


def test_the_variable_selects_the_suite_and_only_narrows_it(capsys, monkeypatch):
    assert "qwen3-1-1" in dry_rows(capsys)
    monkeypatch.setenv("HYBRID_SSM", "1")
    rows = dry_rows(capsys, "--only", "qwen3.5-1-1,NEMOTRON*2-2")
    assert [*rows] == ["qwen3.5-1-1", "nemotron-2-2"]


@pytest.mark.parametrize("toy", TOY_NAMES)
def test_a_toy_sweeps_with_its_whole_context_unless_told_otherwise(toy, capsys):
    for given, context in (([], "8192"), (["--", "--max-model-len", "64"], "64")):
        [row] = dry_rows(capsys, "--model", f"toy:{toy}", *given).values()
        for engine in (*row["pair"][:2], *row["baseline"]):
            assert f"--max-model-len {context} " in " ".join([*engine["argv"], ""])


def test_the_baseline_is_d_with_no_connector_probe_or_fault(capsys):
    words = ["--model", "toy:granite", "--decode-tp", "2", "--decode-args=--block-size 32"]
    [row] = dry_rows(capsys, *words, "--plant", "state-step-count").values()
    prefill, _, router = row["pair"]
    assert "state-step-count" in prefill["env"].values()
    assert "--disable-retries" in router["argv"]
    [plain] = row["baseline"]
    line = " ".join(plain["argv"])
    assert "--tensor-parallel-size 2" in line and "--block-size 32" in line
    assert "kv-transfer" not in line and "probe" not in line
    assert "state-step-count" not in plain["env"].values()


@pytest.mark.parametrize(
    "words",
    [
        ["--only", "nothing"],
        ["--resume"],
        ["--tp", "--decode-tp", "2"],
        ["--tp", "--matrix", "m.toml"],
        ["--model", "toy:nothing"],
        ["--plant", "nothing"],
        ["--limit", "0"],
        ["--margin", "3"],
        ["--budget", "soon"],
    ],
    ids=" ".join,
)
def test_bad_usage_exits_2(words):
    assert main(["sweep", "--device", "cpu", "--dry-run", *words]) == 2


def test_cuda_forbids_stand_ins(monkeypatch, capsys):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert main(["sweep", "--hybrid-ssm", "--device", "cuda", "--dry-run"]) in (2, 3)
    assert "toy" not in capsys.readouterr().out


def test_an_expected_score_holds_only_for_the_task_as_stated(tmp_path):
    def expected(text, **options):
        plan = plan_sweep(matrix_of(tmp_path, text), SweepOptions(device="cpu", **options))
        return plan.rows[0].row.expected, plan.unexpected_by, plan.options.shots

    assert expected(MATRIX, shots=1) == (0.5, None, 1)
    stated = "shots = 3\n" + MATRIX
    assert expected(stated) == expected(stated, shots=3) == (0.5, None, 3)
    assert expected(stated, shots=1) == (None, "--shots", 1)
    assert expected(stated, task="drop") == (None, "--task", None)


def test_a_row_that_the_gpus_cannot_hold_is_skipped_with_the_reason(monkeypatch):
    monkeypatch.setattr("hybridkv_checks.sweep.plan.find_gpus", lambda _: ["0", "1"])
    monkeypatch.setattr(devices, "find_gpus", lambda _: ["0", "1"])
    monkeypatch.setattr(capacity, "describe_gpu", lambda _: devices.GpuModel("G", 24 << 30))
    monkeypatch.setattr(capacity, "weight_bytes", lambda m, _: (30 if "granite" in m else 1) << 30)
    configs = {
        "apart": PairConfig(),
        "shared": PairConfig(decode_tp=2),
        "wide": PairConfig(decode_tp=4),
        "heavy": PairConfig(model="toy:granite"),
    }
    rows = [Row(name=name, config=c, stand_in="toy:qwen3") for name, c in configs.items()]
    apart, shared, wide, heavy = plan_sweep(Matrix(name="m", rows=rows), SweepOptions()).rows
    assert (apart.pair.shares_gpus, shared.pair.shares_gpus) == (False, True)
    assert apart.stands_in_for is None
    assert wide.skipped == "It needs 4 GPUs, and this machine has 2."
    assert "30.0 GiB, and its share of a GPU has room for 22.0" in heavy.skipped


def test_the_weights_of_a_folder_are_sized_from_its_index(tmp_path):
    assert capacity.weight_bytes(str(tmp_path), None) is None
    (tmp_path / "model.safetensors.index.json").write_text('{"metadata": {"total_size": 77}}')
    assert capacity.weight_bytes(str(tmp_path), None) == 77


class Job:
    def __init__(self, gpus_wanted, work):
        self.gpus_wanted, self.work, self.got = gpus_wanted, work, None

    def run(self, gpus):
        self.got = gpus
        self.work()


def test_rows_run_side_by_side_on_gpus_of_their_own():
    together = threading.Barrier(2, timeout=10)
    jobs = [Job(2, together.wait), Job(4, lambda: None), Job(2, together.wait)]
    run_jobs(jobs, list("0123"), threading.Event(), None, lambda _: None)
    assert [job.got for job in jobs] == [["0", "1"], list("0123"), ["2", "3"]]
    assert not together.broken


def test_the_deadline_stops_the_running_row_and_starts_no_other():
    stop = threading.Event()
    jobs = [Job(0, stop.wait), Job(0, stop.wait)]
    run_jobs(jobs, [], stop, time.monotonic() + 0.3, lambda _: None)
    assert [job.got for job in jobs] == [[], None]
