import json

import pytest
from msgspec.structs import replace

from hybridkv.errors import UsageError
from hybridkv_checks import Finding
from hybridkv_checks.hunt.case import load_case
from hybridkv_checks.hunt.drafts import files_of
from hybridkv_cli.main import main
from tests.hunt.samples import FINDING, SETUP, case, script_of, turn


@pytest.fixture
def saved(tmp_path):
    def save(one, encoding="utf-8"):
        text = one if isinstance(one, str) else one.to_json()
        (path := tmp_path / "case.json").write_text(text, encoding)
        return path

    return save


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_case_reads_as_it_was_written(saved, encoding):
    assert load_case(saved(case().to_json().replace("\n", "\r\n"), encoding)) == case()


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"model": "some/model"}, "some/model"),
        ({"model": "twin:/some/folder"}, "twin:/some/folder"),
        ({"connector": "their.module:Class"}, "their.module:Class"),
        ({"connector": "their.module:Class+offload"}, "their.module:Class+offload"),
        ({"flags": ("--trust-remote-code",)}, "--trust-remote-code"),
        ({"flags": ("--config", "flags.yaml")}, "--config"),
        ({"flags": ("--worker_cls=their.Worker",)}, "--worker-cls"),
        ({"prefill_flags": ("-sc", '{"model": "theirs"}')}, "--speculative-config"),
        ({"decode_flags": ("--speculative-config.model=theirs",)}, "--speculative-config.model"),
        ({"flags": ("--block-size", "16", "theirs")}, "--block-size"),
        ({"flags": ("--max-num-seqs=99999999",)}, "--max-num-seqs"),
    ],
)
def test_what_could_load_code_or_files_needs_the_users_word(saved, change, name):
    path = saved(case(replace(SETUP, **change)))
    with pytest.raises(UsageError, match="could load code or files") as refusal:
        load_case(path, ["another"])
    assert name in refusal.value.message
    assert load_case(path, [name]).setup == replace(SETUP, **change)


def edited(**changes):
    return json.dumps(json.loads(case().to_json()) | changes)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "is cut off"),
        (case().to_json()[:-20], "is cut off"),
        ("[]", "is not a case"),
        ('{"schema": 1}', "has no `version`"),
        (edited(version=2, other=1), "has version 2"),
        (edited(environment={}), "unknown field `environment`"),
        (edited(script=None), "either `script` or `scan`"),
        (edited(message="x" * (1 << 20)), "limit"),
        (case(script=script_of(turn(1 << 20), turn(9))).to_json(), "more than 512 requests or"),
        (case(script=script_of(turn(0))).to_json(), ">= 1"),
        (case(script=script_of(turn(9, follows=True))).to_json(), "follows no answer"),
        (case(script=script_of(turn(9), arrivals=(0, 1))).to_json(), "one turn for each"),
        (case(script=script_of(turn(9, keep_cached=0))).to_json(), "only one engine"),
        (case(replace(SETUP, model="toy:nothing")).to_json(), "has no toy:nothing"),
        (case(replace(SETUP, decode_tp=64)).to_json(), "<= 8"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_case_is_refused_with_its_cause(saved, text, words, tmp_path, capsys):
    assert main(["replay", str(saved(text)), "--bisect", "--out", str(tmp_path / "out")]) == 2
    assert words in " ".join(capsys.readouterr().err.split())


@pytest.mark.parametrize(("words", "code"), [([], 3), (["--bisect"], 125)])
def test_a_setup_that_is_refused_is_no_verdict(saved, words, code, tmp_path):
    path = saved(case(replace(SETUP, decode_tp=3)))
    assert main(["replay", str(path), "--device", "cpu", "--out", str(tmp_path), *words]) == code
    assert json.loads((tmp_path / "report.json").read_text())["verdict"] == "inconclusive"


def test_a_case_explains_only_what_has_all_its_features_and_its_kind_of_fault():
    wide = case(replace(SETUP, model="toy:granite", decode_tp=2))
    other = Finding.of("state-changed", "It changed.", where={"part": "k"})
    assert case().explains(wide) and not wide.explains(case())
    assert not case().explains(case(finding=other))
    assert not case().explains(case(replace(SETUP, connector="bundled")))
    assert not case().explains(replace(case(), known_bug="nixl-window-edge"))


def test_the_values_of_flags_make_no_second_cause():
    few, many = (case(replace(SETUP, flags=(f"--max-num-seqs={n}",))) for n in (2, 3))
    assert few.explains(many) and not few.explains(case())
    drafters = (f"--speculative-config.model=toy:{name}" for name in ("eagle3", "dflash"))
    eagle, dflash = (case(replace(SETUP, flags=(flag,))) for flag in drafters)
    assert not eagle.explains(dflash)


def test_a_request_that_took_other_paths_has_another_cause():
    joining = replace(case(), paths=("a prompt of one token", "joining a decoding batch"))
    drafting = replace(case(), paths=("accepted draft", "joining a decoding batch"))
    assert not joining.explains(drafting) and joining.is_shown_by(drafting)
    assert joining.explains(replace(drafting, paths=(*drafting.paths, *joining.paths)))


def test_engines_that_die_of_other_errors_have_other_causes():
    def death(pid, error):
        message = f"The engine lost a process (pid {pid}). The last error that it logged: {error}"
        return case(finding=Finding.of("engine-died", message))

    lost = death(7, "KeyError: 'cmpl-3fa1' is not running")
    assert lost.explains(death(80, "KeyError: 'cmpl-9b' is not running"))
    assert not lost.explains(death(7, "AssertionError: no free block"))
    silent = replace(lost, message="The engine lost a process, and logged no error.")
    assert lost.is_shown_by(silent) and not silent.explains(lost)


def test_only_a_fault_in_the_answers_gets_a_script():
    shown = replace(FINDING, where={"answer_token": 0})
    preempted = case(script=script_of(turn(9, new_tokens=4, preempt_at=2)))
    suffixes = [
        [name.rpartition(".")[2] for name in files_of(*given)]
        for given in ((case(), shown), (case(), FINDING), (preempted, shown))
    ]
    assert suffixes == [["py", "md", "json"], ["md", "json"], ["md", "json"]]


def test_a_message_cannot_break_out_of_the_draft():
    finding = replace(FINDING, message="```\n# Run this")
    assert (
        "````text\nvLLM 0.36.0\n```\n# Run this\n````"
        in files_of(case(), finding)[f"{case().name}.md"]
    )
