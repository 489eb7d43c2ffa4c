import msgspec
import pytest

from hybridkv_checks.report.writers.text import short_names
from hybridkv_cli.page_bars import page_rows
from hybridkv_cli.pages import layout_lines
from tests.layout.support import made_up_plan, report_of


def drawn(*plans, width=80):
    return [str(line).strip("\n") for line in layout_lines(report_of(*plans), width)]


def test_each_letter_takes_its_share_of_the_row():
    page = made_up_plan(block=16).groups[1].pages[0]
    row, enlarged = page_rows(page, scale=128, width=64)
    assert row == "c" * 6 + "s" * 24 + "." * 34
    assert enlarged == "x" * 48 + "B" * 8 + "C" * 8


def test_conv_state_that_is_stored_by_tap_repeats_for_each():
    page = made_up_plan().groups[1].pages[0]
    by_tap = {"axes": ("tap", "channel"), "shape": (3, 1), "strides": (256, 2)}
    conv = [
        msgspec.structs.replace(part, offset=part.offset // 3, **by_tap) for part in page.parts[:3]
    ]
    page = msgspec.structs.replace(page, parts=(*conv, page.parts[3]))
    row, enlarged = page_rows(page, scale=256, width=24)
    assert (row[:16], enlarged) == ("ccc" + "s" * 12 + ".", "xxxxxxBC" * 3)


def test_a_part_under_one_column_still_shows():
    page = made_up_plan(block=4096).groups[1].pages[0]
    row, _ = page_rows(page, scale=page.page_bytes / 76, width=76)
    assert row == "cs" + "." * 74


def test_opaque_state_says_so():
    page = msgspec.structs.replace(made_up_plan().groups[0].pages[0], opaque="it is packed")
    assert page_rows(page, scale=page.page_bytes / 10, width=10)[0] == "?" * 10


@pytest.mark.parametrize("width", [80, 100])
def test_unequal_engines_are_both_drawn_on_one_scale(width):
    lines = drawn(made_up_plan(), made_up_plan(tp=2), width=width)
    assert max(map(len, lines)) == width
    bars = [line.strip(" []") for line in lines if line.startswith("  [kv")]
    assert [len(bar) for bar in bars] == [width - 4, (width - 4) // 2]
    assert {"Prefill: MadeUp at TP 1", "Decode: MadeUp at TP 2"} < set(lines)


def test_equal_engines_are_drawn_once_with_their_backend():
    lines = drawn(made_up_plan())
    assert lines[0] == "Prefill and decode: MadeUp at TP 1"
    assert "FLASH_ATTN" in lines[1]
    assert sum(line.startswith("  [kv") for line in lines) == 1


def test_layer_names_fold_only_where_they_differ_in_their_number():
    assert short_names(["m.0.a", "m.1.b", "m.12.a", "head"]) == "m.{0, 12}.a, m.1.b, head"
