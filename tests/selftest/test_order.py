"""Which checks run around each fault, with a stand-in for the pair."""

from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from hybridkv.launch import PairConfig
from hybridkv_checks.selftest import run
from hybridkv_checks.selftest.cases import FaultCase, FaultSetup
from tests.selftest.test_outcomes import report

FAULTS = ["neighbour-cleared", "draftless-step"]


@pytest.fixture
def selftest(tmp_path, monkeypatch):
    def selftest(*, may_linger=False, firings=1):
        """Returns what was planted during each check, and the report."""
        planted = []

        def check(pair):
            planted.append(fault := (tmp_path / "planted").read_text())
            pair.count += firings if fault else 0
            return report("state-changed") if fault else report()

        def outputs(pair):
            pair.count += 100

        @contextmanager
        def launch(selftest, config):
            plan = SimpleNamespace(config=config, connector="bundled")
            pair = SimpleNamespace(plan=plan, count=0, raise_if_dead=lambda: None)
            pair.firings = lambda: pair.count
            yield pair

        cases = tuple(FaultCase(name, check, outputs, may_linger) for name in FAULTS)
        monkeypatch.setattr(run, "FAULT_SETUPS", [FaultSetup(PairConfig(), cases)])
        monkeypatch.setattr(run.SelfTest, "_launch", launch)
        monkeypatch.setattr(run, "write_report", lambda *_: None)
        test = run.SelfTest(FAULTS, 0, "cpu")
        test.run(tmp_path, lambda _: None)
        return planted, test.report()

    return selftest


def test_one_healthy_run_serves_until_a_fault_may_have_left_damage(selftest):
    first, second = FAULTS
    assert selftest()[0] == ["", first, second]
    assert selftest(may_linger=True)[0] == ["", first, "", second]


@pytest.mark.parametrize(("firings", "verdict"), [(2, "pass"), (0, "inconclusive")])
def test_only_firings_during_a_faults_own_check_count(firings, verdict, selftest):
    _, result = selftest(firings=firings)
    assert result.verdict == verdict
    assert [row["firings"] for row in result.evidence["faults"]] == [firings, firings]
