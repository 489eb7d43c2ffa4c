"""The probe's parts that need no engine."""

from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hybridkv.probe.tables.deltas import edit_of_blocks, edit_of_row, runs_of
from hybridkv.probe.tables.pages import NAN_BYTE, Blocks, Pages, first_mark
from hybridkv.probe.tables.readers import AttentionReader, Batch, RecordedRows
from hybridkv.probe.tables.records import Forward, NotFinite
from hybridkv.probe.tables.state_reader import StateReader
from hybridkv.state.values import NOT_FINITE_BITS
from tests.tables.engine_model import WINDOW, hybrid

rows = st.lists(st.integers(0, 3), max_size=40)


@dataclass
class Block:
    block_id: int


def applied(row, edit):
    row = (row + [0] * edit.length)[: edit.length]
    for column, block in zip(edit.columns, edit.blocks, strict=True):
        assert row[column] != block
        row[column] = block
    return row


@given(rows, rows)
def test_an_edit_holds_exactly_what_changed(old, new):
    for after in (new, old + new, new * 20):
        assert applied(old, edit_of_blocks([*map(Block, old)], [*map(Block, after)])) == after
        as_bytes = np.array(old, np.int32).tobytes()
        assert applied(old, edit_of_row(as_bytes, np.array(after, np.int32))) == after


@given(rows)
def test_runs_spell_out_the_slots(slots):
    for values in (slots, slots * 20):
        runs = runs_of(np.array(values, np.int64))
        assert [
            at + i for at, n in zip(runs[::2], runs[1::2], strict=True) for i in range(n)
        ] == values


def pool(dtype, blocks=4, split=2):
    """Two layers of (kernel block, head, token, lane), stored token-major."""
    largest = torch.full((2, blocks * split, 16, 2, 8), torch.finfo(dtype).max).to(dtype)
    return list(largest.transpose(2, 3))


@pytest.mark.parametrize("dtype", NOT_FINITE_BITS)
@pytest.mark.parametrize("evenly_spaced", [True, False])
@pytest.mark.parametrize("nan", [torch.nan, -torch.nan])
def test_one_nan_is_located_and_the_largest_finite_value_is_none(dtype, evenly_spaced, nan):
    caches = [cache if evenly_spaced else cache.clone() for cache in pool(dtype)]
    caches[1][7, 0, 0, 0] = torch.finfo(dtype).min
    pages = Pages(caches, split=2)
    assert first_mark(pages.marks(3)) is None
    caches[1][7, 1, 5, 2] = nan
    assert first_mark(pages.marks(np.array([3])), 20) == NotFinite(layer=1, slot=21)
    assert first_mark(pages.marks(3), 22) is first_mark(pages.marks(2)) is None


def test_nan_in_a_scale_is_located_in_its_own_layer():
    values, scales = pool(torch.float8_e4m3fn), pool(torch.float32)
    pages = Pages(values, 2, scales)
    assert first_mark(pages.marks(3)) is None
    scales[1][6, 1, 4, 0] = torch.nan
    assert first_mark(pages.marks(3)) == NotFinite(layer=1, slot=4)


@pytest.mark.parametrize("dtype", NOT_FINITE_BITS)
def test_poison_is_nan_and_stays_in_its_blocks(dtype):
    caches = pool(dtype)
    Blocks(caches, 4).fill([2], NAN_BYTE)
    for cache in caches:
        assert cache.float().isnan().flatten(1).all(1).tolist() == [0, 0, 0, 0, 1, 1, 0, 0]
        assert cache.float().isnan().sum() == cache[4:6].numel()


def read_window_step(table, slots, caches, upper_bound=101):
    reader = AttentionReader(WINDOW, hybrid(num_blocks=8), Pages(caches, split=1))
    batch = Batch(
        [RecordedRows()], 1, stops=[upper_bound], counts=[1], request_slots=[0], columns=None
    )
    return reader.read(batch, table, table, [slots])(Forward(1, 0, ["a"], [100], [101], [0], []))


def test_a_step_records_stale_nan_unwritten_nan_and_padding_that_writes():
    caches = pool(torch.float32, blocks=8, split=1)
    caches[0][2, 0, 9, 0] = caches[0][7, 0, 4, 0] = caches[1][7, 0, 5, 0] = torch.inf
    table = torch.tensor([[1, 2, 3, 4, 5, 6, 7, 99]], dtype=torch.int32)
    read = read_window_step(table, torch.tensor([116, -1, 50]), caches)
    assert (read.stale_not_finite, read.idle_writes, read.slots) == ([2], [3], [[116, 1]])
    assert read.unwritten == [(0, 6, NotFinite(layer=1, slot=5)), (0, 2, None)]


def test_a_page_that_only_rejected_drafts_would_reach_is_not_reported():
    table = torch.tensor([[0, 0, 3, 4, 5, 6, 7, 1]], dtype=torch.int32)
    read = read_window_step(table, torch.tensor([116]), pool(torch.float32, 8, 1), upper_bound=113)
    assert 7 not in [column for _, column, _ in read.unwritten]


def test_nan_that_comes_to_a_page_later_is_found_within_eight_tokens():
    caches, memory = pool(torch.float32, blocks=8, split=1), RecordedRows()
    reader = AttentionReader(WINDOW, hybrid(num_blocks=8), Pages(caches, split=1))
    table, found = torch.tensor([[3]], dtype=torch.int32), []
    for stop in range(1, 9):
        batch = Batch([memory], 1, stops=[stop], counts=[1], request_slots=[0], columns=None)
        read = reader.read(batch, table, table, [])(
            Forward(1, 0, ["a"], [stop - 1], [stop], [], [])
        )
        found += [mark for _, _, mark in read.unwritten]
        caches[0][3, 0, 12, 0] = torch.nan
    assert found == [None, NotFinite(layer=0, slot=12)]


def test_an_id_outside_the_pool_is_recorded_and_then_disarmed():
    table, slots = torch.tensor([[0, 0, 3, 4, 5, 6, 8]], dtype=torch.int32), torch.tensor([132])
    read = read_window_step(table, slots, pool(torch.float32, blocks=8, split=1))
    assert (read.edits[0][1].blocks[-1], read.slots) == (8, [[132, 1]])
    assert (table[0, -1], slots[0]) == (0, -1)


def test_state_indices_beyond_the_requests_are_idle_writes():
    indices = torch.tensor([[5], [0], [7]], dtype=torch.int32)
    metadata = SimpleNamespace(
        state_indices_tensor_d=indices, state_indices_tensor_p=None, num_accepted_tokens=None
    )
    columns = np.array([0, 6709]), np.array([0, 1])
    batch = Batch([RecordedRows()], 1, stops=[33], counts=[1], request_slots=[1], columns=columns)
    lasting = torch.tensor([[1, 2], [4, 5]], dtype=torch.int32)
    read = StateReader(hybrid()).read(batch, metadata, lasting)(None)
    assert read.idle_writes == [7]
    assert (read.state.source_blocks, read.state.target_blocks, read.state.blocks) == (
        [-1],
        [5],
        [5],
    )
