"""A block has one writer, and comes back in the end."""

import pytest

from hybridkv.probe.tables.records import Drain
from tests.tables.engine_model import FULL, PaperEngine, hybrid, table
from tests.tables.outcomes import errors, only_error, statuses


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


def test_a_hit_on_blocks_that_the_same_step_fills_is_healthy():
    engine = PaperEngine(hybrid(tables=[table(0, "full")]))
    engine.admit("a")
    engine._plan("a", 40)
    engine.admit("b", like="a", tokens=32)
    engine.step(a=40, b=3)
    assert errors(engine.report()) == []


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
