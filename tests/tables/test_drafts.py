"""The rules under speculation, on a paper engine with three draft tokens and blocks of 32."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hybridkv.probe.tables.readers import AttentionReader, Batch, RecordedRows
from hybridkv.probe.tables.records import Forward, StateRead, TableRead, Verified
from hybridkv.probe.tables.state_reader import StateReader
from tests.tables.engine_model import PaperEngine, edit, hybrid, table
from tests.tables.outcomes import errors, only_error, statuses

DRAFTS, SIZE = 3, 32
FULL, STATE = range(2)


def drafting_layout():
    tables = [table(FULL, "full", SIZE, drafts=True), table(STATE, "state", SIZE)]
    return hybrid(tables=tables, draft_tokens=DRAFTS)


class DraftingEngine(PaperEngine):
    """One request, "a", whose prompt has been prefilled. It frees nothing while that runs."""

    def __init__(self, prompt):
        super().__init__(drafting_layout())
        self.admit("a")
        self.request = self.requests["a"]
        self._column, self._accepted = -1, 1
        self.step(a=prompt)[1].kept = [prompt]

    def verify(self, accepted):
        """A step of one token and three drafts, of which it keeps the first `accepted` tokens."""
        kept = self.request.computed + accepted
        _, forward = self.step(a=1 + DRAFTS)
        forward.kept = [kept]
        self.request.computed = kept
        self._accepted = 1 if kept == (self._column + 1) * SIZE else accepted
        token = kept + DRAFTS - 2
        block = self.request.owned[FULL][token // SIZE]
        forward.tables[FULL].drafted = [(token, block * SIZE + token % SIZE, block)]
        return forward

    def _plan(self, name, count):
        stop = self.request.computed + count
        widths = -(-(stop + DRAFTS) // SIZE), -(-stop // SIZE) + DRAFTS
        for group, width in enumerate(widths):
            row = self.request.owned[group]
            before = list(row)
            while len(row) < width:
                row.append(self._free.pop())
                self._next.allocated.append(row[-1])
                self._count(row[-1], 1)
            self._next.edits.append((name, group, edit(before, row)))

    def _read(self, spec, requests, stops):
        row, column = self.request.owned[spec.group], (stops[0] - 1) // SIZE
        if spec.kind != "state":
            self.request.owned[FULL] = row[: column + 1]
            read = super()._read(spec, requests, stops)
            self.request.owned[FULL] = row
            return read
        source, self._column = self._column, column
        state = StateRead([row[column]], [source], [row[source]], [column], [row[column]])
        if source >= 0:
            if source != column and self._accepted > 1:
                state.shifts = [(0, self._accepted - 1, row[source + self._accepted - 1])]
            accepted = self._accepted if source == column else 1
            state.verified = [Verified(0, accepted, row[column + 1 :][:DRAFTS], row[column - 1])]
        return TableRead(state=state)


@given(st.integers(1, 70), st.lists(st.integers(1, 1 + DRAFTS), max_size=40))
def test_no_healthy_run_of_acceptances_raises_an_error(prompt, acceptances):
    engine = DraftingEngine(prompt)
    for accepted in acceptances:
        engine.verify(accepted)
    assert errors(engine.report()) == []


@pytest.mark.parametrize(
    ("acceptances", "status"), [([1, 1], "not-checked"), ([4, 4], "not-checked"), ([4, 1], "pass")]
)
def test_a_pass_needs_accepted_and_rejected_drafts(acceptances, status):
    engine = DraftingEngine(10)
    for accepted in acceptances:
        engine.verify(accepted)
    assert statuses(engine.report())["drafts"] == status


@pytest.mark.parametrize(
    ("told", "code", "absorbed"), [(1, "accepted-drafts-lost", 11), (4, "drafts-in-state", 14)]
)
def test_kernels_that_are_told_another_count_than_was_accepted(told, code, absorbed):
    engine = DraftingEngine(10)
    engine.verify(3)
    engine.verify(1).tables[STATE].state.verified[0].accepted = told
    error = only_error(engine.report())
    assert error.code == code
    assert "after 13 tokens" in error.message and f"state after {absorbed}" in error.message


def test_placeholders_on_the_prefill_kernels_stay_in_the_state():
    engine = DraftingEngine(10)
    engine.verify(1).tables[STATE].state.verified = []
    engine.verify(1)
    error = only_error(engine.report())
    assert error.code == "drafts-in-state" and "absorbed 3 tokens" in error.text()


def test_a_copy_to_the_next_column_that_forgets_the_accepted_drafts():
    engine = DraftingEngine(27)
    engine.verify(3)
    state = engine.verify(1).tables[STATE].state
    assert state.shifts and errors(engine.report()) == []
    state.shifts = []
    assert only_error(engine.report()).code == "accepted-drafts-lost"


def test_a_scratch_block_that_is_not_the_requests():
    engine = DraftingEngine(10)
    engine.verify(1).tables[STATE].state.verified[0].scratch[2] = 150
    error = only_error(engine.report())
    assert (error.code, error.where["column"]) == ("live-entry-freed", 3)


@pytest.mark.parametrize(("accepted", "found"), [(1, []), (2, ["live-entry-null"])])
def test_the_block_before_is_needed_only_once_its_end_is_accepted(accepted, found):
    engine = DraftingEngine(30)
    engine.verify(accepted).tables[STATE].state.verified[0].boundary_block = 0
    assert errors(engine.report()) == found


@pytest.mark.parametrize(
    ("token", "slot", "entry", "code"),
    [
        (13, 9 * SIZE + 13, 1, "draft-slot-wrong"),
        (32, 0, 0, "draft-slot-wrong"),
        (13, SIZE + 13, 0, "live-entry-null"),
    ],
)
def test_a_later_draft_pass_that_strays(token, slot, entry, code):
    engine = DraftingEngine(10)
    read = engine.verify(2).tables[FULL]
    assert read.drafted == [(13, SIZE + 13, 1)]
    read.drafted = [(token, slot, entry)]
    assert only_error(engine.report()).code == code


def test_gated_delta_nets_two_kinds_of_row_are_put_in_batch_order():
    metadata = SimpleNamespace(
        spec_state_indices_tensor=torch.tensor([[2, 3, 4, 5], [6, 7, 8, 9]]),
        non_spec_state_indices_tensor=torch.tensor([10]),
        spec_sequence_masks_cpu=torch.tensor([True, False, True]),
        num_accepted_tokens=torch.tensor([3, 1]),
    )
    lasting = torch.tensor([[2, 3, 4, 5, 0], [10, 0, 0, 0, 0], [1, 6, 7, 8, 9]])
    columns = np.array([0, -1, 0]), np.array([0, 0, 1])
    batch = Batch([RecordedRows()] * 3, 0, [], [], [0, 1, 2], columns, shifts=np.array([2, 0, 1]))
    state = StateReader(drafting_layout()).read(batch, metadata, lasting)(None).state
    assert state.blocks == [2, 10, 6]
    assert state.verified == [Verified(0, 3, [3, 4, 5], -1), Verified(2, 1, [7, 8, 9], 1)]
    assert state.shifts == [(2, 1, 6)]


def test_the_last_draft_pass_is_recorded_and_a_row_of_no_request_must_not_write():
    reader = AttentionReader(FULL, drafting_layout(), None)
    forward = Forward(1, 0, ["a"], [28], [32], [], [TableRead()], kept=[31])
    reader.read_drafts(torch.tensor([[4, 5], [6, 0]]), torch.tensor([160, 200]), 2, 1023)(forward)
    assert (forward.tables[FULL].drafted, forward.tables[FULL].idle_writes) == ([(32, 160, 5)], [6])
