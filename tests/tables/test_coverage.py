"""What a scan must have seen before it may pass."""

import msgspec
import pytest

from hybridkv.faults.tables import TABLE_FAULTS
from hybridkv_checks.report.catalogue.tables import SCAN_TABLES
from hybridkv_checks.selftest.table_cases import TABLE_SETUPS
from hybridkv_checks.tables.summary import TraceJudge
from tests.tables.engine_model import WINDOW, PaperEngine, hybrid, table
from tests.tables.outcomes import statuses


@pytest.mark.parametrize(("loaded", "verdict"), [(0, "inconclusive"), (64, "pass")])
def test_a_pair_passes_only_if_something_was_loaded(loaded, verdict):
    engine = PaperEngine(hybrid(tables=[table(0, "full")])).exercise()
    engine.records[2].admitted = [("b", 64, loaded)]
    begin, decode, steps, *rest = engine.trace()
    prefill = [msgspec.structs.replace(event, role="prefill") for event in (decode, steps)]
    judge = TraceJudge()
    for event in (begin, decode, steps, *prefill, *rest):
        judge.add(event)
    assert judge.report().verdict == verdict


@pytest.mark.parametrize(("aborted", "status"), [([], "not-checked"), (["x"], "pass")])
def test_where_requests_wait_for_loads_one_must_be_aborted_meanwhile(aborted, status):
    engine = PaperEngine().exercise()
    engine.records[0].loads_begun, engine.records[0].aborted_loads = 1, aborted
    assert statuses(engine.report())["workload"] == status


def test_a_run_that_never_crossed_the_window_does_not_pass():
    tables = hybrid().tables
    tables[WINDOW] = table(WINDOW, "window", window=512)
    report = PaperEngine(hybrid(tables=tables)).exercise().report()
    assert (report.verdict, report.findings[0].code) == ("inconclusive", "not-exercised")
    assert statuses(report)["window"] == "not-checked"


def test_a_model_with_no_window_and_no_state_can_pass():
    report = PaperEngine(hybrid(tables=[table(0, "full")])).exercise().report()
    assert report.verdict == "pass"
    assert statuses(report)["window"] == statuses(report)["state columns"] == "not-applicable"


@pytest.mark.parametrize(("caching", "status"), [(True, "not-checked"), (False, "pass")])
def test_a_preemption_is_asked_only_of_requests_that_can_grow(caching, status):
    layout = hybrid(tables=[table(0, "state", 1024)], prefix_caching=caching)
    engine = PaperEngine(layout)
    for name in "ab":
        engine.admit(name)
        schedule, _ = engine.step(**{name: 5})
        engine.release(name)
    schedule.aborted, schedule.admitted = 1, [("b", 1, 0)]
    assert statuses(engine.report())["workload"] == status


def test_blocks_under_other_rules_are_not_checked():
    ring = table(1, "other", unchecked={"entries": "it is a ring buffer"})
    report = PaperEngine(hybrid(tables=[table(0, "full"), ring])).exercise().report()
    assert (report.verdict, report.findings[0].code) == ("inconclusive", "tables-not-checked")
    assert statuses(report)["window"] == "not-checked"


def test_a_trace_with_no_steps_checks_nothing():
    report = PaperEngine().report()
    assert (report.verdict, set(statuses(report).values())) == ("inconclusive", {"not-checked"})


def test_every_table_fault_has_one_trial_and_a_code_of_its_own():
    tried = [trial.fault for bench in TABLE_SETUPS for trial in bench.cases]
    assert sorted(tried) == sorted(fault.name for fault in TABLE_FAULTS)
    assert len({fault.code for fault in TABLE_FAULTS} & SCAN_TABLES.keys()) == len(TABLE_FAULTS)
