"""A pipeline on paper: two stages of two ranks, each stage with its own tables."""

import copy

import pytest
from msgspec.structs import replace

from hybridkv.probe.tables.records import Forward, NotFinite
from tests.tables.engine_model import WINDOW, PaperEngine, hybrid
from tests.tables.outcomes import only_error

RANKS = range(4)


def pipeline():
    """Only the later stage has the window and the recurrent state."""
    engine, records = PaperEngine().exercise(), []
    for record in engine.records:
        if not isinstance(record, Forward):
            records.append(record)
            continue
        for rank in RANKS:
            tables = record.tables[WINDOW:] if rank >= 2 else record.tables[:WINDOW]
            records.append(replace(record, rank=rank, tables=copy.deepcopy(tables)))
    tables = [replace(table, stage=int(table.group >= WINDOW)) for table in engine.layout.tables]
    engine.records, engine.layout = records, hybrid(tables=tables, ranks=4, stages=2)
    return engine


def last_pass(engine, rank):
    forwards = (it for it in reversed(engine.records) if isinstance(it, Forward))
    return next(it for it in forwards if it.rank == rank and it.requests)


def test_what_only_a_later_stage_sees_is_counted_once():
    report = pipeline().report()
    assert (report.verdict, report.findings) == ("pass", [])
    assert (report.evidence["window_crossings"], report.evidence["state_seeds"]) == (6, 1)


@pytest.mark.parametrize("rank", RANKS)
def test_a_fault_is_named_by_its_own_stages_layer(rank):
    engine = pipeline()
    last_pass(engine, rank).tables[0].null_block = NotFinite(1, 0)
    where = only_error(engine.report()).where
    assert (where["rank"], where["layer"]) == (rank, "window.1" if rank >= 2 else "full.1")


def test_a_stage_that_misses_a_step_withholds_the_pass():
    engine = pipeline()
    engine.records.remove(last_pass(engine, 3))
    assert engine.report().verdict == "inconclusive"


def test_no_table_may_lie_on_a_stage_that_is_never_judged():
    with pytest.raises(ValueError, match="pipeline stages"):
        hybrid(tables=pipeline().layout.tables)
