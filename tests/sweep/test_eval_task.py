import csv
import io
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from hypothesis import example, given

from hybridkv.errors import UsageError
from hybridkv_checks import SweepOptions
from hybridkv_checks.sweep.data import read_records, split_files
from hybridkv_checks.sweep.eval_task import EvalTask
from tests.fuzz.damage import damaged_bytes, fuzzing
from tests.sweep.sums import records, write_sums

GSM8K = Path(__file__).parents[3] / "shared/data/gsm8k"
RECORDS = list(records("test", 3))
LINES = [json.dumps(record, ensure_ascii=False) for record in RECORDS]
FIELDS = {"answer": True, "question": True}


def prompts(task="gsm8k", **options):
    return [q.body["prompt"] for q in EvalTask(task, SweepOptions(**options)).questions]


def as_csv(delimiter, names=("question", "answer")):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([names, *(r.values() for r in RECORDS)])
    return text.getvalue()


@pytest.mark.slow
@pytest.mark.skipif(not GSM8K.is_dir(), reason="../shared/data/gsm8k is absent")
def test_requests_and_marks_equal_those_of_lm_evals_own_evaluator(tmp_path):
    import lm_eval
    from lm_eval.api.model import LM

    eval_task = EvalTask("gsm8k", SweepOptions(data=GSM8K, limit=30))
    texts = {
        q.body["prompt"]: [q.target, q.target.replace("####", "So"), "#### 1"][q.number % 3]
        for q in eval_task.questions
    }

    class Scripted(LM):
        loglikelihood = loglikelihood_rolling = None

        def generate_until(self, requests):
            return [texts[request.args[0]] for request in requests]

    task = {
        "include": str(Path(lm_eval.__file__).parent / "tasks/gsm8k/gsm8k.yaml"),
        "dataset_path": "json",
        "dataset_name": None,
        "dataset_kwargs": {
            "data_files": {split: str(GSM8K / f"{split}.jsonl") for split in ("train", "test")},
            "cache_dir": str(tmp_path),
        },
        "task": "local",
    }
    (tmp_path / "task.yaml").write_text(json.dumps(task))
    manager = lm_eval.tasks.TaskManager(include_defaults=False)
    theirs = lm_eval.simple_evaluate(
        Scripted(), tasks=[str(tmp_path / "task.yaml")], limit=30, task_manager=manager
    )["results"]["local"]
    marks = eval_task.marks({q.number: texts[q.body["prompt"]] for q in eval_task.questions})
    ours = {name: sum(by_question.values()) / 30 for name, by_question in marks.items()}
    assert ours == {name: theirs[f"exact_match,{name}"] for name in eval_task.filters}
    assert 0 < ours["strict-match"] < ours["flexible-extract"] < 1


def test_the_limit_changes_no_shots_and_fixed_shots_are_shared(sums):
    few = prompts(data=sums, limit=2)
    assert few == prompts(data=sums, limit=5)[:2]
    assert few[0].count("Question:") == 6
    assert len({p.rpartition("Question:")[0] for p in few}) == 2
    fixed = prompts(data=sums, limit=2, fixed_shots=True)
    assert len({p.rpartition("Question:")[0] for p in fixed}) == 1


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("#" * (17 << 20), "16 MiB"),
        ("a: " + "[" * 100, "nested too deeply"),
        (
            "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * (9 if n else 0)}x]\n" for n in range(9)),
            "aliases",
        ),
        ("task: [", "could not build"),
    ],
    ids=["large", "deep", "aliased", "cut"],
)
def test_a_bad_task_file_is_refused(tmp_path, text, reason):
    (tmp_path / "task.yaml").write_text(text)
    with pytest.raises(UsageError, match=reason):
        EvalTask(str(tmp_path / "task.yaml"), SweepOptions())


TASK = b"""task: mine
test_split: test
training_split: train
num_fewshot: 1
doc_to_text: "Q: {{question}}"
doc_to_target: &target answer
generation_kwargs: {until: ["Q:"], max_gen_toks: 8}
metric_list:
- {metric: exact_match, aggregation: mean, higher_is_better: true}
"""


@fuzzing
@given(content=damaged_bytes(TASK))
@example(content=TASK)
@example(content=TASK.replace(b"toks: 8", b"toks: 0"))
@example(content=TASK.replace(b"toks: 8", b"toks: -8"))
def test_a_damaged_task_file_is_read_or_refused(tmp_path, sums, content):
    (tmp_path / "task.yaml").write_bytes(content)
    try:
        eval_task = EvalTask(str(tmp_path / "task.yaml"), SweepOptions(data=sums, limit=2))
    except UsageError:
        assert content != TASK
    else:
        assert len(eval_task.questions) == 2 and eval_task.max_tokens > 0 and eval_task.shots >= 0
        assert all(isinstance(question.body["prompt"], str) for question in eval_task.questions)


def test_another_generative_task_runs_by_name(sums):
    eval_task = EvalTask("gsm8k_cot", SweepOptions(data=sums, limit=2))
    total = eval_task.questions[1].target
    marks = eval_task.marks({0: "The answer is 0.", 1: f"The answer is {total}."})
    assert (eval_task.shots, marks[eval_task.filter]) == (8, {0: False, 1: True})


@pytest.mark.parametrize(
    ("task", "reason"),
    [("hellaswag", "generates nothing"), ("humaneval", "runs code"), ("no.yaml", "does not exist")],
)
def test_a_task_that_cannot_be_swept_says_why(sums, task, reason):
    with pytest.raises(UsageError, match=reason):
        EvalTask(task, SweepOptions(data=sums))


def test_the_training_split_is_needed_only_for_shots(tmp_path):
    (write_sums(tmp_path, 2) / "train.jsonl").unlink()
    assert len(prompts(data=tmp_path, shots=0)) == 2
    with pytest.raises(UsageError, match="no file for the train split"):
        prompts(data=tmp_path)
    (tmp_path / "train.jsonl").write_text(LINES[0])
    with pytest.raises(UsageError, match="to draw 5 shots"):
        prompts(data=tmp_path)


@pytest.mark.slow
def test_a_hub_that_refuses_is_asked_once_and_the_message_names_data(tmp_path):
    asked = []

    class Refusing(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(503)

        do_HEAD = do_GET

    with HTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "NO_PROXY": "127.0.0.1"}
        run = subprocess.run(
            [sys.executable, "-m", "hybridkv_cli", "sweep", "--device", "cpu"],
            env=os.environ | hub | {"HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0"},
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )
        server.shutdown()
    assert (run.returncode, "--data DIR" in run.stderr) == (2, True), run.stderr
    assert [path for path in asked if "gsm8k" in path] == ["/api/datasets/openai/gsm8k"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("test.jsonl", ("\ufeff" + "\r\n\r\n".join(LINES) + "\r\n\r\n").encode()),
        ("Test.JSONL", "\n".join(LINES).replace('"question"', '"Question"').encode("utf-16")),
        ("gsm8k_test.json", json.dumps(RECORDS, indent=2).encode()),
        ("test.csv", as_csv(";", ("QUESTION", " Answer ")).encode("utf-8-sig") + b";\r\n\r\n"),
        ("test.tsv", ("Questions, exported\r\n\r\n" + as_csv("\t")).encode()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_data_as_people_save_it_reads_like_a_clean_file(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    (tmp_path / "._test.jsonl").write_bytes(b"\0")
    (tmp_path / "test_socratic.jsonl").touch()
    [file] = split_files(tmp_path, "main", "test")
    assert read_records(file, FIELDS) == RECORDS


def test_a_copy_of_the_hub_repository_reads_whole_or_not_at_all(tmp_path):
    import pyarrow.parquet

    (tmp_path / "main").mkdir()
    shards = [tmp_path / "main" / f"test-0000{n}-of-00003.parquet" for n in range(3)]
    for shard, record in zip(shards, RECORDS, strict=True):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([record]), shard)
    assert prompts(data=tmp_path, shots=0) == [
        f"Question: {r['question']}\nAnswer:" for r in RECORDS
    ]
    shards[1].unlink()
    with pytest.raises(UsageError, match="should have 3"):
        split_files(tmp_path, "main", "test")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("test.jsonl", f"{LINES[0]}\n\n{LINES[1][:30]}", "line 3: cut off"),
        ("test.jsonl", f'{LINES[0]}\n{{"question": "q"}}', "line 2: there is no answer"),
        ("test.jsonl", '{"question": "q", "answer": null}', "line 1: answer has no value"),
        ("test.jsonl", f"{LINES[0]}\n7", "line 2: expected an object"),
        ("test.jsonl", "\n\n", "has no records"),
        ("test.json", f"[\n{LINES[0]},\n{LINES[1]}", "line 3: cut off"),
        ("test.csv", as_csv(",")[:-8], "line 6: cut off"),
        ("test.csv", "question,answer\nq,a,b", "line 2: 3 cells"),
        ("test.parquet", "PAR1", "cut off, or is not Parquet"),
    ],
    ids=range(9),
)
def test_bad_data_names_the_file_line_and_cause(tmp_path, name, text, message):
    (tmp_path / name).write_text(text, encoding="utf-8")
    with pytest.raises(UsageError, match=f"{name}.*{message}"):
        read_records(tmp_path / name, FIELDS)
