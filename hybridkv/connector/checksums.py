"""Fits vLLM's own KV checksums (`enable_kv_checksum`) to loads that move only live bytes.

vLLM sums whole blocks on both sides, and fails every load that it cannot compare. So D has it
compare just the blocks that a load fills as P summed them. The digest covers the rest.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from hybridkv.connector.control.metadata import LoadReport
from hybridkv.connector.failures import Cause, LoadFailure, Unsupported
from hybridkv.connector.layout.addresses import Group

# vLLM's key in `kv_transfer_params`.
PARAMETER = "kv_checksums"
_NEEDS_DIGEST = "enable_kv_checksum with the digest off"


class Coverage(NamedTuple):
    """What vLLM can compare of one load."""

    # By cache group, the first column of D's table to compare. A group with none is left out.
    first_columns: dict[int, int]
    is_complete: bool


class VllmChecksums:
    """Lives in the scheduler, on P and on D. It imports no vLLM."""

    def __init__(
        self,
        groups: Sequence[Group],
        windows: Sequence[int | None],
        *,
        is_on: bool,
        has_drafts: bool,
        has_digest: bool,
    ) -> None:
        self._groups, self._windows = groups, windows
        self._is_on, self._has_digest = is_on, has_digest
        # With drafts, a conv state has spare taps, which vLLM sums and no load moves.
        self._sizes = tuple(int(not has_drafts) if it.recurrent else it.block_size for it in groups)
        self._loads: dict[str, Coverage] = {}
        if is_on and not has_digest and (any(windows) or not all(self._sizes)):
            raise Unsupported(
                f"{_NEEDS_DIGEST}, for sliding windows or for recurrent state with drafts: "
                "some loaded bytes would go unchecked"
            )

    @property
    def sum_sizes(self) -> tuple[int, ...]:
        """By group, the tokens in each sum: 1 for recurrent state, and 0 where none is of use.

        It is empty while the checksums are off.
        """
        return self._sizes if self._is_on else ()

    def expect(
        self, request_id: str, on_p: Sequence[int], held: int, end: int
    ) -> LoadFailure | None:
        """Notes what can be compared of a load from a P whose `sum_sizes` are `on_p`."""
        self._loads.pop(request_id, None)
        if len(on_p) != len(self._sizes):
            why = "enable_kv_checksum is off on P and on on D"
            return LoadFailure(Cause.INCOMPATIBLE, why) if self._is_on else None
        coverage = self._coverage(on_p, held, end)
        if coverage.is_complete or self._has_digest:
            self._loads[request_id] = coverage
        elif self._is_on:
            why = f"{_NEEDS_DIGEST} cannot check all of this load: P's blocks or drafts differ"
            return LoadFailure(Cause.INCOMPATIBLE, why)
        return None

    def _coverage(self, on_p: Sequence[int], held: int, end: int) -> Coverage:
        columns, is_complete = {}, True
        for index, (group, theirs, ours) in enumerate(
            zip(self._groups, on_p, self._sizes, strict=True)
        ):
            # vLLM adds up the sums of the smaller blocks to compare them with the larger.
            span = max(theirs, ours)
            if not theirs or not ours or span % min(theirs, ours):
                is_complete = False
            elif group.recurrent:
                columns[index] = 0
            else:
                loaded = group.live_tokens(held, end).start
                # A drafter can make the load reach further back than vLLM's sums do.
                first = max(loaded, end - (self._windows[index] or end))
                first += -first % span
                is_complete &= first == loaded
                if first < end:
                    columns[index] = first // ours
        return Coverage(columns, is_complete)

    def has_nothing_to_compare(self, request_id: str) -> bool:
        return request_id in self._loads and not self._loads[request_id].first_columns

    def step(
        self, scheduler_output: Any, length_of: Callable[[str], int | None]
    ) -> dict[str, bytes]:
        """Edits what vLLM has scheduled, and returns the sums of P's newly finished requests.

        `length_of` gives the length of a request that P hands over, and None for any other.
        vLLM's scheduler keeps the very records that it sends to the workers, so both see an edit.
        """
        finished = getattr(scheduler_output, "kv_checksums_to_send", None)
        # Inside a MultiConnector only this shows the engine's setting, as our config lacks it.
        self._is_on = finished is not None
        if scheduled := getattr(scheduler_output, "kv_checksum_scheduled", None):
            for request_id, blocks in scheduled.reqs_to_send.items():
                # vLLM counts the placeholder drafts with which it pads a step.
                blocks.num_tokens = length_of(request_id) or blocks.num_tokens
            for request_id, blocks in scheduled.reqs_to_recv.items():
                if coverage := self._loads.get(request_id):
                    blocks.groups = _narrowed(blocks.groups, coverage.first_columns)
        return finished or {}

    def refusals(self, failed: Iterable[str]) -> list[LoadReport]:
        """A report for each failed load. It counts only where no rank has reported a failure."""
        why = "vLLM's KV checksums differ or could not be compared, as it has logged"
        return [LoadReport(it, LoadFailure(Cause.CHECKSUM, why)) for it in failed if self._is_on]

    def forget(self, request_id: str) -> None:
        self._loads.pop(request_id, None)


def _narrowed(
    groups: dict[int, tuple[int, list[int]]], first_columns: dict[int, int]
) -> dict[int, tuple[int, list[int]]]:
    narrowed = {}
    for index, (start, ids) in groups.items():
        if index in first_columns:
            skipped = max(first_columns[index] - start, 0)
            narrowed[index] = start + skipped, ids[skipped:]
    return narrowed
