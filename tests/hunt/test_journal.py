import time

import pytest
from msgspec.structs import replace

from hybridkv.errors import EngineError, UsageError
from hybridkv.host.limits import CANNOT_RUN
from hybridkv_checks import Finding, write_report
from hybridkv_checks.hunt import settling
from hybridkv_checks.hunt.case import Scan
from hybridkv_checks.hunt.journal import Found, Journal, Terms
from hybridkv_checks.hunt.search import Hunt
from hybridkv_checks.hunt.settling import Settler
from hybridkv_checks.hunt.trial import Outcome, Trial
from hybridkv_checks.report.builder import ReportBuilder
from hybridkv_cli.main import main
from tests.cli.support import run_for_report
from tests.hunt.samples import FINDING, SETUP, case, script_of, turn

TERMS = Terms(device="cpu", vllm="0.36.0", shards=2)
JUDGED = {"toy:gemma3 with nixl": 3}


def shard(folder, number, *cases, **fields):
    found = [Found(case=one, finding=FINDING, seconds=1) for one in cases]
    fields = {"terms": TERMS, "is_finished": True, "judged": JUDGED, "bytes_compared": 5} | fields
    Journal(shard=number, found=found, **fields).write(path := folder / f"shard-{number}")
    return path


def merged(tmp_path, *folders):
    code, report = run_for_report("hunt", "--merge", *folders, "--out", tmp_path / "merged")
    return code, [finding["code"] for finding in report["findings"]], report["evidence"]


def test_a_merge_adds_up_and_keeps_the_smaller_case_of_one_cause(tmp_path):
    wide = case(replace(SETUP, decode_tp=2))
    code, codes, evidence = merged(tmp_path, shard(tmp_path, 1, wide), shard(tmp_path, 2, case()))
    assert (code, codes) == (1, ["transfer-mismatch"])
    assert (evidence["scenarios_judged"], evidence["bytes_compared"]) == (6, 10)
    assert evidence["cases"] == [f"cases/{case().name}.json"]
    assert (tmp_path / "merged" / evidence["cases"][0]).read_text() == case().to_json()


def test_a_case_is_not_given_up_for_one_of_another_model_or_one_that_is_less_sure():
    wide = replace(case(replace(SETUP, decode_tp=2)), is_confirmed=True)
    other_model = replace(case(replace(SETUP, model="toy:granite")), is_confirmed=True)
    for later in (other_model, case()):
        journal = Journal(terms=TERMS)
        for one in (wide, later):
            journal.add(Found(case=one, finding=FINDING, seconds=1))
        assert [found.case for found in journal.found] == [wide, later]


def test_a_merge_passes_only_with_every_shard_whole(tmp_path):
    first = shard(tmp_path, 1)
    assert merged(tmp_path, first, shard(tmp_path, 2))[:2] == (0, [])
    assert merged(tmp_path, first)[:2] == (3, ["hunt-unfinished"])
    interrupted = shard(tmp_path, 2, is_finished=False)
    assert merged(tmp_path, first, interrupted)[:2] == (3, ["hunt-unfinished"])


def test_shards_of_other_hunts_do_not_merge(tmp_path, capsys):
    other = shard(tmp_path, 2, terms=replace(TERMS, seed=1))
    words = ["hunt", "--merge", str(shard(tmp_path, 1)), str(other), "--out", str(tmp_path / "out")]
    assert main(words) == 2
    assert "differ in seed" in " ".join(capsys.readouterr().err.split())


def test_a_hunt_that_judged_nothing_of_what_was_named_is_no_pass():
    assert Journal(terms=TERMS).report().verdict == "inconclusive"
    report = Journal(terms=replace(TERMS, connectors=("nixl", "bundled")), judged=JUDGED).report()
    assert (report.verdict, report.summary) == (
        "inconclusive",
        "No scenario was judged with bundled.",
    )


@pytest.mark.parametrize(("in_base", "verdict"), [(True, "pass"), (False, "fail"), (None, "fail")])
def test_only_a_failure_in_the_base_too_is_excused(in_base, verdict):
    found = Found(case=case(), finding=FINDING, seconds=1, fails_in_base=in_base)
    assert Journal(terms=TERMS, judged=JUDGED, found=[found]).report().verdict == verdict


def test_only_an_interrupted_hunt_on_the_same_terms_resumes(tmp_path):
    folder = shard(tmp_path, 1, case(), is_finished=False)
    assert Hunt(TERMS, 1, folder, print).journal.found[0].case == case()
    with pytest.raises(UsageError, match="interrupted hunt with other options"):
        Hunt(replace(TERMS, vllm="0.35.0"), 1, folder, print)
    assert Hunt(TERMS, 1, shard(tmp_path, 1, case()), print).journal.judged == {}


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--shard", "3/2"], "--shard must be K/N"),
        (["--budget", "0"], "--budget must be more"),
        (["--budget", "soon"], "--budget must be a time"),
        (["toy:nothing"], "Unknown model"),
        (["--connector", "nothing"], "Unknown connector"),
        (["--base", "/nothing/python"], "Cannot run --base"),
        (["--", "--hf-token", "secret"], "meant to be shared"),
        (["--merge"], "needs the folders"),
        (["--merge", "folder", "--seed", "1"], "takes no --seed"),
        (["--merge", "folder"], "hunt.json"),
    ],
)
def test_bad_usage_starts_nothing(words, cause, tmp_path, capsys):
    assert main(["hunt", "--out", str(tmp_path), *words]) == 2
    assert cause in " ".join(capsys.readouterr().err.split())
    assert not (tmp_path / "logs").exists()


@pytest.mark.parametrize(("code", "is_excused"), [(FINDING.code, True), ("state-changed", False)])
def test_the_base_excuses_only_the_same_failure(code, is_excused, tmp_path, monkeypatch):
    def replay_in_the_base(python, words, timeout):
        theirs = ReportBuilder([Finding.of(code, "It fails.")]).conclude("replay", {}, passed="")
        write_report(theirs, words[words.index("--out") + 1])
        return 1

    monkeypatch.setattr(settling, "run_in", replay_in_the_base)
    monkeypatch.setattr(Settler, "_shrink_and_confirm", lambda *_: None)
    terms = replace(TERMS, base="python")
    folder = shard(tmp_path, 1, case(), terms=terms, is_finished=False)
    (hunt := Hunt(terms, 1, folder, print)).run(0.001, time.monotonic())
    assert hunt.journal.report().verdict == ("pass" if is_excused else "fail")


@pytest.mark.parametrize(("paths", "left"), [(("transfer",), 1), (("preemption",), 2)])
def test_failures_that_shrink_to_one_cause_leave_one_case(paths, left, tmp_path, monkeypatch):
    def shrink(settler, _):
        small = replace(settler._found.case, setup=SETUP, is_confirmed=True)
        settler._keep(small, FINDING)

    monkeypatch.setattr(Settler, "_shrink_and_confirm", shrink)
    first = replace(case(replace(SETUP, decode_tp=2)), paths=("abort", "transfer"))
    second = replace(case(replace(SETUP, prefill_tp=2), script_of(turn(95))), paths=paths)
    folder = shard(tmp_path, 1, first, second, is_finished=False)
    (hunt := Hunt(TERMS, 1, folder, print)).run(0.001, time.monotonic())
    assert sum(found.sightings for found in hunt.journal.found) == 2
    assert len(hunt.journal.found) == len(list(folder.glob("cases/*.json"))) == left


@pytest.mark.parametrize(("known_bugs", "allowed"), [(True, ["nixl-window-edge"]), (False, [])])
def test_with_the_table_off_a_known_bug_is_never_passed_over(known_bugs, allowed):
    journal = Journal(terms=replace(TERMS, known_bugs=known_bugs))
    finding = replace(FINDING, where={"known_bugs": ["nixl-window-edge"]})
    met = journal.case_of(case().setup, case().script, finding)
    journal.found.append(Found(case=met, finding=finding, seconds=1))
    assert journal.allowed() == allowed


def test_what_was_found_before_a_kernel_was_missed_stands(tmp_path, monkeypatch):
    failed = Outcome(ReportBuilder([FINDING]).conclude("hunt", {}, passed=""))
    trial = Trial(SETUP.config("cpu"), lambda: tmp_path)
    monkeypatch.setattr(trial, "start", lambda: None)
    monkeypatch.setattr(trial, "_judged", lambda *_: failed)
    monkeypatch.setattr(trial, "_death", lambda *_: EngineError(f"It died: {CANNOT_RUN} this."))
    assert trial.send(Scan(seed=0, requests=1)).errors == [FINDING]
