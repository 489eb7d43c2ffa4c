"""The wrong values of one shard, and how wrong they are."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from hybridkv.state.address import Part
from hybridkv.state.values import as_bits

_STRETCH_VALUES = 1 << 17


@dataclass(frozen=True)
class Damage:
    """The stretch of a shard, from position `start`, outside of which nothing differs.

    All tensors are (head, position, lane).
    """

    part: Part
    start: int
    expected: torch.Tensor
    actual: torch.Tensor
    wrong: torch.Tensor
    whole_start: int
    whole: torch.Tensor
    """All the expected values that were compared."""

    @cached_property
    def by_row(self) -> np.ndarray:
        """How many values are wrong, by head and position."""
        # A true value is one set bit, so a word's bits count several lanes at once.
        counts = np.empty(self.wrong.shape[:2], dtype=np.int64)
        words = _wide(self.wrong.numpy().view(np.uint8))
        for rows in _stretches(self.wrong):
            counts[:, rows] = np.einsum("hrl->hr", np.bitwise_count(words[:, rows]), dtype=np.int32)
        return counts

    def first(self) -> tuple[int, int, int]:
        """The index of the first wrong value."""
        head, row = divmod(int((self.by_row > 0).argmax()), self.by_row.shape[1])
        return head, row, int(self.wrong.numpy()[head, row].argmax())

    def wrong_lanes(self) -> np.ndarray:
        return self.wrong.view(torch.uint8).amax(dim=(0, 1)).numpy()

    def wrong_values(self) -> Iterator[torch.Tensor]:
        """Yields the actual side's wrong values, a stretch at a time."""
        # torch would turn the mask into indices, which take many times the memory of the values.
        bits, wrong = as_bits(self.actual).numpy(), self.wrong.numpy()
        for rows in self._damaged_stretches():
            yield torch.from_numpy(bits[:, rows][wrong[:, rows]]).view(self.actual.dtype)

    def is_all(self, byte: int) -> bool:
        """Whether every wrong value is made of this byte alone."""
        bits, wrong = as_bits(self.actual).numpy(), self.wrong.numpy()
        (value,) = np.full(bits.itemsize, byte, dtype=np.uint8).view(bits.dtype)
        return not any(((bits[:, s] != value) & wrong[:, s]).any() for s in _stretches(self.wrong))

    def wrong_bytes(self) -> int:
        ours, theirs = as_bits(self.actual).numpy(), as_bits(self.expected).numpy()
        wrong = self.wrong.numpy()
        changes = ((ours[:, s] ^ theirs[:, s]) * wrong[:, s] for s in self._damaged_stretches())
        return sum(int(np.count_nonzero(change.ravel().view(np.uint8))) for change in changes)

    def largest_error(self) -> float:
        """The largest absolute error: infinite if either side of a wrong value is not finite."""
        largest = 0.0
        for rows in self._damaged_stretches():
            # No wrong value lies further out than any value, which is far cheaper to find.
            low, high = (self.expected[:, rows].float() - self.actual[:, rows].float()).aminmax()
            if not -largest <= low <= high <= largest:
                largest = max(largest, float(self._errors(rows).max()))
        return largest

    def largest_relative_error(self) -> float:
        largest = self._largest()
        errors = (self._errors(rows) / largest for rows in self._damaged_stretches())
        return max((float(error.max()) for error in errors), default=0.0)

    def beyond(self, limit: float) -> "Damage":
        """The values whose relative error exceeds `limit`."""
        largest, wrong = self._largest(), torch.zeros_like(self.wrong)
        for rows in self._damaged_stretches():
            wrong[:, rows] = self._errors(rows) / largest > limit
        return replace(self, wrong=wrong)

    def _damaged_stretches(self) -> list[slice]:
        return [rows for rows in _stretches(self.wrong) if self.by_row[:, rows].any()]

    def _errors(self, rows: slice) -> torch.Tensor:
        error = (self.expected[:, rows].float() - self.actual[:, rows].float()).abs_()
        return error.nan_to_num_(math.inf, math.inf).masked_fill_(~self.wrong[:, rows], 0)

    def _largest(self) -> torch.Tensor:
        """Each head's largest value. Errors are relative to it, so no loud head hides another."""
        sizes = (self.whole[:, s].float().abs().nan_to_num_(0, 0) for s in _stretches(self.whole))
        largest = torch.stack([size.amax(dim=(1, 2), keepdim=True) for size in sizes]).amax(dim=0)
        # Below the smallest normal number, a rounding step is no longer a share of the value.
        kind = self.whole.dtype
        return largest.clamp_(min=torch.finfo(kind).tiny if kind.is_floating_point else 1)


def _stretches(values: torch.Tensor) -> list[slice]:
    """Slices of positions, each small enough for its temporaries to stay in the CPU's cache."""
    heads, rows, lanes = values.shape
    step = max(_STRETCH_VALUES // (heads * lanes), 1)
    return [slice(start, start + step) for start in range(0, rows, step)]


def _wide(bits: np.ndarray) -> np.ndarray:
    """Views the bits as 8-byte words where the lanes allow it, which compare much faster."""
    fits = bits.strides[2] == bits.itemsize and bits.shape[2] * bits.itemsize % 8 == 0
    return bits.view(np.uint64) if fits else bits


def find_damage(
    part: Part,
    start: int,
    expected: torch.Tensor,
    actual: torch.Tensor,
    stored: torch.Tensor,
    heads: slice,
) -> Damage:
    """Only positions at which `stored` holds can be wrong, and only `heads` differ."""
    ours, theirs = as_bits(actual).numpy(), as_bits(expected).numpy()
    stretches = _stretches(actual)

    def first_unequal(order: list[slice]) -> slice:
        a, b = _wide(ours[heads]), _wide(theirs[heads])
        unequal = (s for s in order if (a[:, s] != b[:, s]).any())
        return next(unequal, stretches[0])

    # Measuring errors takes many passes, and a rare fault touches little of a long prompt.
    rows = stretches[0]
    if len(stretches) > 1:
        rows = slice(first_unequal(stretches).start, first_unequal(stretches[::-1]).stop)
    wrong = torch.from_numpy(ours[:, rows] != theirs[:, rows])
    if not stored.all():
        wrong &= stored[rows, None]
    return Damage(
        part, start + rows.start, expected[:, rows], actual[:, rows], wrong, start, expected
    )
