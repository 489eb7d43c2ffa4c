"""The rules for the entries, values and state columns that a step reads."""

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hybridkv.probe.tables.records import Drain, Edit, NotFinite
from hybridkv_checks.tables.trace import Resumed
from tests.tables.engine_model import FULL, STATE, WINDOW, PaperEngine, hybrid, table
from tests.tables.outcomes import errors, only_error, statuses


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


def test_an_idle_row_that_writes(engine):
    engine.idle().tables[STATE].idle_writes = [engine.requests["b"].owned[STATE][0]]
    error = only_error(engine.report())
    assert error.code == "stale-table-row" and "request b" in error.text()
