"""Journals, the sweep's folder and the cache of baselines."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from hybridkv.client.attach import EngineInfo
from hybridkv.errors import UsageError
from hybridkv.launch import PairConfig
from hybridkv_checks.sweep.baselines import Baselines
from hybridkv_checks.sweep.eval_task import Question
from hybridkv_checks.sweep.fingerprint import fingerprint
from hybridkv_checks.sweep.folder import SweepFolder
from hybridkv_checks.sweep.journal import Answer, Journal
from hybridkv_checks.sweep.record import answers_in
from hybridkv_checks.sweep.sources import Running
from tests.client import stand_ins

KEY = {"the model": "a", "the flags": "b"}
ANSWERS = [Answer(question=n, request=f"r{n}", text=f"é\u2028\n{n}") for n in range(3)]
JOURNAL = b"""\
{"format":"hybridkv-answers","version":2,"key":{"the model":"a","the flags":"b"}}
{"type":"remark","finding":{"code":"state-opaque","severity":"warning","message":"m"},\
"crc":1179164156}
{"type":"answer","question":0,"request":"r","text":"t","drafts":[1,2],"moved":"pass","state":"pass",\
"bytes_compared":8,"crc":4284999341}
{"type":"answer","question":1,"request":"s","error":"HTTP 500","blind":["why"],"cached":false,\
"crc":920037351}
"""


def test_a_journal_opens_whole(tmp_path):
    (tmp_path / "j").write_bytes(JOURNAL)
    remark, good, bad = Journal(tmp_path / "j", KEY).entries()
    assert (remark.finding.code, good.drafts, good.bytes_compared) == ("state-opaque", (1, 2), 8)
    assert (bad.text, bad.error, bad.blind) == (None, "HTTP 500", ["why"])


def test_a_journal_cut_at_any_byte_keeps_its_whole_lines_and_goes_on(tmp_path):
    path = tmp_path / "j"
    Journal(path, KEY).add(ANSWERS[:2])
    content = path.read_bytes()
    for size in range(0, len(content), 7):
        path.write_bytes(content[:size])
        whole = max(content[: size + 1].count(b"\n") - 1, 0)
        Journal(path, KEY).add(ANSWERS[2:])
        assert Journal(path, KEY).entries() == [*ANSWERS[:whole], ANSWERS[2]]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b'"question":0', b'"question":', "line 3: damaged"),
        (b'"version":2', b'"version":3', "version 3"),
        (b'"version":2', b'"version":1', "version 1"),
        (b'"crc"', b'"other"', "line 2: damaged"),
        (b'"the flags":"b"', b'"the flags":"c"', "the flags changed"),
    ],
)
def test_a_journal_that_cannot_be_trusted_is_refused(tmp_path, old, new, message):
    (tmp_path / "j").write_bytes(JOURNAL.replace(old, new))
    with pytest.raises(UsageError, match=message):
        Journal(tmp_path / "j", KEY)


def test_an_answer_counts_only_for_the_request_that_got_it():
    old, new = (Question(0, {"prompt": "p", "max_tokens": n}) for n in (8, 9))
    answer = Answer(question=0, request=old.digest, text="t")
    assert (answers_in([answer], [old]), answers_in([answer], [new])) == ([answer], [])


def test_an_unfinished_sweep_is_not_overwritten(tmp_path):
    folder = SweepFolder(tmp_path, ["r"])
    with folder.claimed(resume=False):
        folder.mark("r", finished=False)
        Journal(folder.of_row("r") / "pair.jsonl", KEY).add(ANSWERS)
        with pytest.raises(UsageError, match="Another sweep"), folder.claimed(resume=True):
            pass
    with SweepFolder(tmp_path, ["other"]).claimed(resume=False):
        assert folder.journals()
    with pytest.raises(UsageError, match="did not finish"), folder.claimed(resume=False):
        pass
    with folder.claimed(resume=True):
        assert folder.journals()
        folder.mark("r", finished=True)
    with folder.claimed(resume=False):
        assert not folder.journals()


def test_baselines_are_shared_by_key_and_never_hold_errors(tmp_path, monkeypatch):
    monkeypatch.setenv("HYBRIDKV_CACHE", str(tmp_path))

    def known(key, fresh=False, adding=()):
        journal = Journal(tmp_path / "journal", key)
        with Baselines(fresh, print).sharing(key, journal) as answers:
            found = sorted(answers)
            journal.add(adding)
        journal.path.unlink()
        return found

    assert known(KEY, adding=[*ANSWERS, Answer(question=9, request="r9", error="e")]) == []
    assert known(KEY) == ["r0", "r1", "r2"]
    assert known(KEY, fresh=True) == known(KEY | {"the flags": "c"}) == []
    [cached] = (tmp_path / "baselines").iterdir()
    cached.write_text("damaged\n\n")
    assert known(KEY) == []


def test_running_engines_keep_the_key_that_stored_answers_have():
    def key(**changes):
        known = {"model": "org/m", "served_model_names": ["m"], "vllm": "0.35.0", "tp": 2}
        known |= {"device": "cuda", "kernels": "native", "flags": ["--dtype", "bfloat16"]}
        facts = stand_ins.facts("kv_both", transfer={"kv_role": "kv_both"}, **known | changes)
        engines = SimpleNamespace(
            endpoints={"decode": SimpleNamespace(url="http://d:8000", transfer={})},
            info={
                "decode": EngineInfo(models={"m": 4096}, vllm="0.35.0", facts=facts),
                "router": EngineInfo(models={}, vllm=None, facts=None),
            },
        )
        return Running(engines, "cuda").key("pair", {})["the engines"]

    stored = "708c5eceabbd9caf209f1bf3a38b3e2b"
    assert key() == key(drafts_from_hidden_states=True) == stored
    assert stored not in (key(tp=1), key(draft_model="org/draft"))
    assert key(draft_model="org/draft") == "fbf04dd7ea267bd71cd761ad8c38e843"


def test_the_key_follows_whatever_changes_answers(tmp_path, monkeypatch):
    (tmp_path / "model").mkdir()
    weights, template = tmp_path / "model/model.safetensors", tmp_path / "template"
    weights.write_text("1")
    template.write_text("1")
    config = PairConfig(
        model=tmp_path / "model",
        one_engine=True,
        router=False,
        decode_args=["--chat-template", template],
    )
    before = fingerprint(config, {})

    def changed(config):
        return [name for name, value in fingerprint(config, {}).items() if before[name] != value]

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    assert changed(replace(config, connector="nixl")) == []
    assert changed(replace(config, decode_tp=2)) == ["the flags"]
    assert changed(replace(config, decode_env={"ANY": "1"})) == ["the environment"]
    with monkeypatch.context() as patch:
        patch.setenv("VLLM_BATCH_INVARIANT", "1")
        assert changed(config) == ["the environment"]
    for file in (weights, template):
        before = fingerprint(config, {})
        file.write_text("22")
        assert changed(config) == ["the model"]
