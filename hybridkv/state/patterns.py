"""Names what wrong values look like, since that usually names the mechanism too."""

from collections.abc import Iterator
from typing import Literal

import msgspec
import torch

from hybridkv.state.address import Part
from hybridkv.state.damage import Damage
from hybridkv.state.snapshot import Snapshot
from hybridkv.state.values import POISON_BYTE, START_POISON_BYTE, as_bits

_SEARCH_BYTES = 256 << 20
_MAX_CANDIDATES = 64
_MAX_SAMPLED_ROWS = 1024


class Pattern(msgspec.Struct, frozen=True):
    kind: Literal["unwritten", "zeros", "nan", "bit-flip", "shifted", "swapped", "other-address"]
    text: str


def find_pattern(damage: Damage, expected: Snapshot | None) -> Pattern | None:
    """With the `expected` snapshot, also looks for the wrong bytes at its other addresses."""
    if damage.by_row.sum() == 1:
        first = damage.first()
        changed = int(as_bits(damage.actual)[first]) ^ int(as_bits(damage.expected)[first])
        changed &= (1 << 8 * damage.actual.element_size()) - 1
        if changed.bit_count() == 1:
            return Pattern("bit-flip", f"bit {changed.bit_length() - 1} of one value is flipped")
    if damage.is_all(POISON_BYTE) or damage.is_all(START_POISON_BYTE):
        return Pattern("unwritten", "nothing wrote them: they still hold the probe's poison")
    if damage.is_all(0):
        return Pattern("zeros", "they are all zero")
    if not any(values.float().isfinite().any() for values in damage.wrong_values()):
        return Pattern("nan", "they are all NaN or infinite")
    for part, start, held in _haystacks(damage, expected):
        if pattern := _displacement(damage, part, start, as_bits(held)):
            return pattern
    return None


def _haystacks(
    damage: Damage, expected: Snapshot | None
) -> Iterator[tuple[Part, int, torch.Tensor]]:
    """Where to look, nearest first: this shard, then its layer, then the other layers."""
    ours = damage.part
    yield ours, damage.whole_start, damage.whole
    if expected is None:
        return
    alike = [
        (index, shard)
        for index, shard in enumerate(expected.shards)
        if (shard.part.lanes, shard.part.dtype) == (ours.lanes, ours.dtype)
    ]
    alike.sort(key=lambda item: (item[1].part.layer != ours.layer, item[1].part.name != ours.name))
    searched = 0
    for (_, shard), values in zip(alike, expected.values([i for i, _ in alike]), strict=True):
        yield shard.part, shard.start, values
        searched += values.nbytes
        if searched > _SEARCH_BYTES:
            return


def _displacement(damage: Damage, part: Part, start: int, held: torch.Tensor) -> Pattern | None:
    """Finds one move of (head, position) that explains at least half of the wrong rows."""
    actual = as_bits(damage.actual)
    rows = torch.from_numpy(damage.by_row).nonzero()
    rows = rows[:: -(-len(rows) // _MAX_SAMPLED_ROWS)]
    contents = actual[rows[:, 0], rows[:, 1]]
    # A shift leaves one end with no source, so try both. Zeros would match any blank row.
    anchors = [anchor for anchor in (0, len(rows) - 1) if contents[anchor].any()]
    best: tuple[int, torch.Tensor, torch.Tensor] | None = None
    for anchor in anchors:
        for found in (held == contents[anchor]).all(dim=2).nonzero()[:_MAX_CANDIDATES]:
            moved = rows + (found - rows[anchor])
            inside = ((moved >= 0) & (moved < torch.tensor(held.shape[:2]))).all(dim=1)
            matches = (held[moved[inside, 0], moved[inside, 1]] == contents[inside]).all(dim=1)
            if best is None or int(matches.sum()) > best[0]:
                best = int(matches.sum()), rows[anchor], found
    if best is None or 2 * best[0] < len(rows):
        return None
    ours = damage.part
    (row_head, row), (found_head, found_row) = best[1].tolist(), best[2].tolist()
    head, position = ours.first_head + row_head, damage.start + row
    source_head, source_position = part.first_head + found_head, start + found_row
    here = f"head {head}, {ours.axis} {position}"
    there = f"head {source_head}, {part.axis} {source_position}"
    if (part.layer, part.name) != (ours.layer, ours.name):
        layer = "" if part.layer == ours.layer else f"{part.layer} "
        return Pattern("other-address", f"{here} holds the bytes of {layer}{part.name}, {there}")
    back = (source_head - ours.first_head, source_position - damage.start)
    reachable = all(0 <= i < size for i, size in zip(back, actual.shape, strict=False))
    if reachable and torch.equal(actual[back], as_bits(damage.expected)[row_head, row]):
        return Pattern("swapped", f"{here} has changed places with {there}")
    if source_head == head:
        distance = source_position - position
        return Pattern("shifted", f"shifted by {distance:+}: {here} holds the bytes of {there}")
    return Pattern("other-address", f"{here} holds the bytes of {there}")
