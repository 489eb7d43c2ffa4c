"""A row's default scenario and its mistakes, on engines that are played by stand-ins."""

from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from hybridkv.errors import EngineError, UsageError
from hybridkv.launch import PairConfig
from hybridkv_checks import Finding, Matrix, Row, SweepOptions, run_sweep
from hybridkv_checks.compare.ledger import Ledger
from hybridkv_checks.sweep.arm import Arm
from hybridkv_checks.sweep.sources import LaunchedEngines

BUG = "padded-one-token-prompt"
WRONG = Finding.of("transfer-mismatch", "D's state differs.")


class Engines:
    """`scenario` stands for the requests of one run, and `trouble` is raised by row."""

    def __init__(self):
        self.findings, self.workloads, self.trouble = [], [], {}
        self.scenario = lambda progress: None

    def transfer_run(self, environment, workload, save_to, budget, progress):
        self.workloads.append(workload)
        report = Ledger().report(environment, {})
        report.findings = list(self.findings)
        report.evidence |= {"requests": 40, "paths": {"transfer": 39, "abort": 0}}
        return SimpleNamespace(
            send_through=lambda _: self.scenario(progress),
            cut_short=lambda error: report.findings.append(Finding.of("engine-error", "Gone.")),
            report=lambda: report,
        )

    @contextmanager
    def open(self, arm, logs, sampled, settings):
        if error := self.trouble.get(logs.parent.name):
            raise error
        reply = SimpleNamespace(reply={"choices": [{"index": 0, "text": "2"}]})
        engines = SimpleNamespace(raise_if_dead=lambda: None)
        sender = SimpleNamespace(send=lambda *_: reply, engines=engines)
        yield (WatchedArm if arm == "pair" else Arm)(sender, **settings())


class WatchedArm(Arm):
    def _prepare(self, questions):
        self._run_scenario()

    def _ask(self, question):
        answer = super()._ask(question)
        answer.moved = answer.state = "pass"
        return answer


@pytest.fixture
def engines(monkeypatch, tmp_path):
    engines = Engines()
    monkeypatch.setenv("HYBRIDKV_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(LaunchedEngines, "open", lambda _, *given: engines.open(*given))
    monkeypatch.setattr("hybridkv_checks.sweep.sources.fingerprint", lambda _, s: {"all": str(s)})
    monkeypatch.setattr("hybridkv_checks.sweep.scenario.TransferRun", engines.transfer_run)
    monkeypatch.setattr("hybridkv_checks.sweep.scenario.environment_of", lambda _: {})
    return engines


@pytest.fixture
def sweep(engines, tmp_path, sums):
    def run(names="a", row_allows=(), **options):
        rows = [Row(name=name, config=PairConfig(), allow=row_allows) for name in names]
        settings = SweepOptions(data=sums, limit=2, shots=0, device="cpu", **options)
        return run_sweep(Matrix(name="m", rows=rows), tmp_path / "out", settings)

    return run


def outcome(report):
    return report.verdict, [f.code for f in report.findings if f.code != "answers-resumed"]


def test_a_row_has_the_scenarios_counts_and_a_resumed_one_does_not_repeat_it(engines, sweep):
    for report in (sweep(), sweep(resume=True)):
        assert outcome(report) == ("pass", [])
        assert report.evidence["rows"][0]["scenario"]["requests"] == 40
        assert report.evidence["paths"] == {"transfer": 39, "abort": 0}
    assert len(engines.workloads) == 1


def test_wrong_state_in_the_scenario_fails_the_row_and_outlasts_a_resumption(engines, sweep):
    engines.findings = [WRONG]
    for report in (sweep(), sweep(resume=True)):
        assert outcome(report) == ("fail", ["transfer-mismatch", "row-stopped"])
        [row] = report.evidence["rows"]
        assert (row["state"]["status"], row["answered"]) == ("fail", 0)
    report = sweep(resume=True, keep_going=True)
    assert outcome(report) == ("fail", ["transfer-mismatch"])
    assert (report.evidence["rows"][0]["answered"], len(engines.workloads)) == (2, 1)


def test_a_scenario_that_was_cut_short_is_no_pass_and_runs_again(engines, sweep):
    def die(progress):
        raise EngineError("Gone.")

    engines.scenario = die
    assert outcome(sweep()) == ("inconclusive", ["engine-error"])
    engines.scenario = lambda progress: None
    assert outcome(sweep(resume=True)) == ("pass", [])


def test_an_error_of_a_scenario_that_was_cut_short_is_not_lost(engines, sweep):
    engines.findings = [WRONG, Finding.of("engine-error", "Gone.")]
    sweep(keep_going=True)
    engines.findings = []
    assert outcome(sweep(resume=True, keep_going=True)) == ("fail", ["transfer-mismatch"])
    assert len(engines.workloads) == 2


def test_allowed_bugs_reach_the_scenario_and_the_report_and_bind_a_resumption(engines, sweep):
    report = sweep(row_allows=[BUG], allow=["nixl-window-edge"])
    both = [BUG, "nixl-window-edge"]
    assert list(engines.workloads[0].allow) == both == report.environment["allowed"]
    assert report.evidence["rows"][0]["allowed"] == both
    with pytest.raises(UsageError, match="another set-up"):
        sweep(resume=True)


def test_a_mistake_in_every_row_is_bad_usage_and_costs_no_earlier_answer(engines, sweep, tmp_path):
    def files():
        paths = (tmp_path / "out").glob("rows/*/*")
        return {path: path.read_bytes() for path in paths if path.is_file()}

    sweep("ab")
    before = files()
    engines.trouble = dict.fromkeys("ab", UsageError("Question 0 is too long."))
    with pytest.raises(UsageError, match="too long"):
        sweep("ab")
    assert files() == before
    del engines.trouble["b"]
    assert outcome(sweep("ab")) == ("inconclusive", ["row-error"])


def test_a_death_in_every_row_is_no_mistake(engines, sweep):
    engines.trouble = {"a": EngineError("It died.")}
    assert outcome(sweep()) == ("inconclusive", ["row-error"])
