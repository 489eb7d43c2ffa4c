import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hybridkv.faults.tables import TABLE_FAULTS
from hybridkv.probe.tables.records import Drain, Edit, NotFinite
from hybridkv_checks.report.catalogue.tables import SCAN_TABLES
from hybridkv_checks.selftest.table_cases import TABLE_SETUPS
from hybridkv_checks.tables.summary import TraceJudge
from hybridkv_checks.tables.trace import Resumed
from tests.tables.engine_model import FULL, STATE, WINDOW, PaperEngine, hybrid, table


def only_error(report):
    errors = [finding for finding in report.findings if finding.severity == "error"]
    assert report.verdict == "fail"
    assert len(errors) == 1, [error.code for error in errors]
    assert "fail" in [check.status for check in report.checks]
    return errors[0]


def errors(report):
    return [finding.code for finding in report.findings if finding.severity == "error"]


def statuses(report):
    return {check.name: check.status for check in report.checks}


@pytest.fixture
def engine():
    """Two requests, at 100 and at 20 tokens."""
    engine = PaperEngine()
    engine.admit("a")
    engine.admit("b")
    engine.step(a=100, b=20)
    return engine


def test_a_healthy_run_passes_every_check_and_counts_what_it_saw():
    report = PaperEngine().exercise().report()
    assert (report.verdict, report.findings) == ("pass", [])
    assert [name for name, status in statuses(report).items() if status != "pass"] == ["drafts"]
    evidence = report.evidence
    assert (evidence["steps"], evidence["prefix_hits"], evidence["state_seeds"]) == (23, 1, 1)
    # "a" starts its last step at 153 and "b" at 89: (153 - 63) // 16 + (89 - 63) // 16.
    assert evidence["window_crossings"] == 6
    assert evidence["reuses"] > 0 and evidence["entries"] > 23 * 3


@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(0, 70)), max_size=25))
def test_no_healthy_schedule_raises_an_error(moves):
    engine = PaperEngine(hybrid(num_blocks=400))
    for name, count in moves:
        if name not in engine.requests:
            engine.admit(name)
        if count:
            engine.step(**dict.fromkeys(engine.requests, 1) | {name: count})
        else:
            engine.release(name)
            engine.admit(filler := f"filler{len(engine.records)}")
            engine.step(**{filler: 3})
    assert errors(engine.report()) == []


@pytest.mark.parametrize(
    ("code", "block"),
    [("null", 0), ("out-of-range", 200), ("out-of-range", -1), ("freed", 150), ("foreign", None)],
)
def test_a_wrong_live_entry_is_named(engine, code, block):
    block = engine.requests["b"].owned[WINDOW][0] if block is None else block
    _, forward = engine.step(b=1, a=1)
    forward.tables[WINDOW].edits.append((1, Edit(7, [2], [block])))
    error = only_error(engine.report())
    assert error.code == f"live-entry-{code}"
    assert error.where.items() >= {"request": "a", "column": 2, "block": block, "step": 2}.items()
    shown, owned = error.where["table_row"], engine.requests["a"].owned[WINDOW]
    assert (shown["scheduler"], shown["live"]) == (owned, [2, 7])
    assert shown["kernel"] == [*owned[:2], block, *owned[3:]]
    assert error.where["places"] == [{"engine": "decode", "group": WINDOW}]


def test_an_entry_that_never_changed_is_judged_again_when_its_block_is_freed(engine):
    block = engine.requests["a"].owned[FULL][0]
    schedule, _ = engine.step(b=1)
    schedule.references[block] = 0
    engine.step(a=1)
    error = only_error(engine.report())
    assert (error.code, error.where["block"], error.where["step"]) == ("live-entry-freed", block, 3)


def test_an_entry_is_judged_again_when_the_scheduler_drops_it(engine):
    schedule, _ = engine.step(a=1)
    schedule.edits.append(("a", WINDOW, Edit(7, [3], [0])))
    assert only_error(engine.report(Drain(held=[]))).code == "live-entry-freed"


def test_a_fault_on_one_rank_is_found_and_a_silent_rank_is_no_pass():
    engine = PaperEngine(hybrid(ranks=2))
    engine.admit("a")
    _, forward = engine.step(a=40)
    assert "trace-incomplete" in [finding.code for finding in engine.report().findings]
    engine.records.append(
        other := msgspec.msgpack.decode(msgspec.msgpack.encode(forward), type=type(forward))
    )
    other.rank = 1
    other.tables[WINDOW].edits[0][1].blocks[1] = 0
    assert only_error(engine.report()).where["rank"] == 1


@pytest.mark.parametrize(
    ("first_query", "extra", "cutoff"), [(0, 0, 0), (78, 0, 0), (79, 0, 1), (79, 1, 0), (200, 9, 8)]
)
def test_the_cutoff(first_query, extra, cutoff):
    assert table(0, "window", window=64, extra_retained=extra).cutoff(first_query) == cutoff


def test_a_stale_entry_that_does_no_harm_is_a_warning(engine):
    engine.masks_window = False
    engine.step(a=1)
    (finding,) = [f for f in engine.report().findings if f.code == "stale-window-entry"]
    assert (finding.severity, finding.where["column"], finding.where["cutoff"]) == ("warning", 0, 2)
    assert errors(engine.report()) == []


def test_a_stale_entry_is_an_error_once_its_block_has_a_new_owner(engine):
    engine.masks_window = False
    stale = engine.requests["a"].owned[WINDOW][:2]
    engine.step(a=1)
    engine.step(b=20)
    assert errors(engine.report()) == []
    engine.step(a=1)
    error = only_error(engine.report())
    assert error.code == "stale-window-entry" and error.where["block"] in stale
    assert "request b" in error.text()


def test_a_stale_entry_is_an_error_if_its_block_holds_nan(engine):
    engine.masks_window = False
    block = engine.requests["a"].owned[WINDOW][1]
    _, forward = engine.step(a=1)
    forward.tables[WINDOW].stale_not_finite = [block]
    forward.not_finite = [0]
    error = only_error(engine.report())
    assert (error.where["column"], error.where["effects"]) == (1, ["output-not-finite"])


@pytest.mark.parametrize(("tokens", "harmful"), [(190, True), (191, False)])
def test_a_stale_entry_beyond_a_tiles_reach_stays_a_warning(tokens, harmful):
    engine = PaperEngine()
    engine.masks_window = False
    engine.admit("a")
    engine.step(a=tokens)
    engine.admit("b")
    engine.step(a=1, b=100)
    assert errors(engine.report()) == (["stale-window-entry"] if harmful else [])


def test_nan_in_the_null_block(engine):
    engine.step(a=1)[1].tables[FULL].null_block = NotFinite(1, 5)
    error = only_error(engine.report())
    assert (error.code, error.where["layer"]) == ("null-block-not-finite", "full.1")


def test_nan_in_the_unwritten_part_of_a_page(engine):
    _, forward = engine.step(a=1)
    forward.tables[FULL].unwritten = [(0, 3, NotFinite(0, 9))]
    forward.not_finite = [0]
    error = only_error(engine.report())
    assert (error.code, error.where["slot"]) == ("leftover-not-finite", 9)


def test_nan_that_no_table_explains_fails_and_takes_in_what_it_leaves_behind(engine):
    engine.step(a=1)[1].not_finite = [0]
    engine.step(b=1)[1].tables[FULL].unwritten = [(0, 0, NotFinite(0, 30))]
    error = only_error(engine.report())
    assert (error.code, error.where["effects"]) == ("output-not-finite", ["leftover-not-finite"])


def test_a_kernel_that_is_given_the_logical_table(engine):
    read = engine.records[1].tables[FULL]
    read.kernel_edits = [(row, Edit(2 * e.length, e.columns, e.blocks)) for row, e in read.edits]
    error = only_error(engine.report())
    assert error.code == "kernel-table-mismatch"
    assert "logical table itself" in error.text()


def test_a_kernel_entry_that_changes_alone(engine):
    engine.step(a=1)[1].tables[FULL].kernel_edits.append((0, Edit(8, [3], [77])))
    assert only_error(engine.report()).where["column"] == 1


def test_a_wrong_slot(engine):
    engine.step(a=1, b=1)[1].tables[FULL].slots[0][2] += 1
    error = only_error(engine.report())
    assert (error.code, error.where["request"]) == ("slot-mapping-mismatch", "b")


def test_a_state_column_in_attention_blocks():
    tables = [table(0, "full"), table(1, "state", 880)]
    engine = PaperEngine(hybrid(tables=tables, num_blocks=7000, max_model_len=131_072))
    engine.admit("a")
    engine.step(a=107_360)
    engine.admit("b", like="a", tokens=107_360)
    state = engine.step(b=1)[1].tables[1].state
    assert state.source_columns == [121] and errors(engine.report()) == []
    state.source_columns, state.source_blocks = [6709], [-1]
    error = only_error(engine.report())
    assert error.code == "state-column-wrong"
    assert (error.where["column"], error.where["expected_column"]) == (6709, 121)
    assert "A block size of 16" in error.text()


@pytest.mark.parametrize(
    ("part", "code"),
    [
        ("target_columns", "state-column-wrong"),
        ("blocks", "live-entry-null"),
        ("target_blocks", "live-entry-null"),
        ("source_blocks", "live-entry-null"),
    ],
)
def test_each_state_index_is_judged(engine, part, code):
    setattr(engine.step(a=1)[1].tables[STATE].state, part, [0])
    assert only_error(engine.report()).code == code


def test_a_checkpoint_in_another_requests_block(engine):
    block = engine.requests["b"].owned[STATE][0]
    engine.step(a=40)[1].tables[STATE].state.checkpoints = [(0, 28, block)]
    assert only_error(engine.report()).code == "live-entry-foreign"


@pytest.mark.parametrize(("tokens", "found"), [(40, ["live-entry-null"]), (70, [])])
def test_a_null_checkpoint_is_wrong_only_where_the_scheduler_has_a_block(engine, tokens, found):
    engine.step(a=tokens)[1].tables[STATE].state.checkpoints = [(0, 28, 0)]
    assert errors(engine.report()) == found


@pytest.mark.parametrize(
    ("planned", "written", "found"),
    [
        ("spare", "spare", []),
        ("spare", "null", ["live-entry-null"]),
        ("spare", "held", ["live-entry-foreign"]),
        (None, "spare", ["live-entry-foreign"]),
        ("held", "held", ["block-two-owners"]),
    ],
)
def test_a_detached_checkpoint_goes_to_the_block_set_aside(engine, planned, written, found):
    held = engine.requests["b"].owned[STATE][0]
    blocks = {"null": 0, "held": held, "spare": engine.layout.num_blocks - 1}
    schedule, forward = engine.step(a=40)
    group = engine.layout.tables[STATE].group
    schedule.checkpoints = [("a", group, blocks[planned])] if planned else []
    forward.tables[STATE].state.checkpoints = [(0, 28, blocks[written])]
    assert errors(engine.report()) == found


def test_a_hit_on_state_that_stopped_mid_block(engine):
    engine.admit("c", like="a", tokens=128)
    engine.step(c=1)
    error = only_error(engine.report())
    assert error.code == "state-position-wrong"
    assert "after 128 tokens" in error.message and "after 100" in error.message


def test_a_resumed_state_that_differs_from_a_fresh_one(engine):
    where = {"layer": "state.0", "part": "ssm"}
    engine.events = [Resumed(role="decode", request="a", tokens=64, bytes_compared=8, where=where)]
    error = only_error(engine.report())
    assert (error.code, error.where["part"]) == ("resumed-state-differs", "ssm")


def test_a_held_block_that_is_handed_out_again(engine):
    engine._free.append(engine.requests["a"].owned[FULL][0])
    engine.admit("c")
    engine.step(c=32)
    error = only_error(engine.report())
    assert (error.code, error.where["other"]) == ("block-two-owners", "a")


def test_a_part_filled_block_that_is_shared_and_written(engine):
    engine.admit("c", like="b", tokens=32)
    engine.requests["c"].computed = 20
    engine.step(c=1)
    assert only_error(engine.report()).code == "block-two-owners"


def test_a_block_handed_out_twice_in_one_step_for_loads():
    engine = PaperEngine(hybrid(tables=[table(0, "full")]))
    engine._free.append(engine._free[-1])
    for name in "ab":
        engine.admit(name)
        engine._plan(name, 16)
    engine.admit("c")
    engine.step(c=1)
    assert only_error(engine.report()).code == "block-two-owners"


@pytest.mark.parametrize(
    ("writer", "tokens", "found"),
    [("b", 16, ["block-two-owners"]), ("a", 16, ["block-two-owners"]), ("a", 1, [])],
)
def test_rewriting_the_end_of_a_block_that_has_long_been_shared(writer, tokens, found):
    engine = PaperEngine(hybrid(tables=[table(0, "full")]))
    engine.admit("a")
    engine.step(a=32)
    engine.admit("b", like="a", tokens=32)
    engine.step(b=1)
    engine.requests[writer].computed = 32 - tokens
    engine.step(**{writer: tokens + (writer == "b")})
    assert errors(engine.report()) == found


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


def test_a_hit_on_blocks_that_the_same_step_fills_is_healthy():
    engine = PaperEngine(hybrid(tables=[table(0, "full")]))
    engine.admit("a")
    engine._plan("a", 40)
    engine.admit("b", like="a", tokens=32)
    engine.step(a=40, b=3)
    assert errors(engine.report()) == []


def test_an_idle_row_that_writes(engine):
    engine.idle().tables[STATE].idle_writes = [engine.requests["b"].owned[STATE][0]]
    error = only_error(engine.report())
    assert error.code == "stale-table-row" and "request b" in error.text()


def test_a_block_that_no_request_holds_has_leaked():
    engine = PaperEngine().exercise()
    error = only_error(engine.report(Drain(held=[3])))
    assert (error.code, error.where["blocks"]) == ("block-leak", [3])
    assert engine.report(Drain(held=[3], at_rest=False)).verdict == "inconclusive"


def test_a_lease_is_a_leak_only_once_it_is_overdue(engine):
    held = engine.requests["b"].owned[FULL]
    assert statuses(engine.report(Drain(held, finished=["b"])))["drain"] == "not-checked"
    error = only_error(engine.report(Drain(held, finished=["b"], overdue_seconds=45)))
    assert (error.code, error.where["request"]) == ("lease-never-released", "b")


def test_an_aborted_load_that_keeps_its_blocks(engine):
    engine.step(a=1)[0].aborted_loads = ["b"]
    held = engine.requests["b"].owned[FULL]
    error = only_error(engine.report(Drain(held, finished=["b"], overdue_seconds=45)))
    assert (error.code, error.where["request"]) == ("load-never-released", "b")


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
