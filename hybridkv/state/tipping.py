"""An index's scale is a power of two, so the least rounding can double it and halve its key."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch

from hybridkv.state.address import INDEX_KEYS, INDEX_SCALES
from hybridkv.state.pairing import Pairing


class Sides(NamedTuple):
    """The values of a pairing's span, as (head, position, lane)."""

    pairing: Pairing
    expected: torch.Tensor
    actual: torch.Tensor


def untipped(shards: Iterable[Sides]) -> Iterator[Sides]:
    """Restates a token whose scale has tipped by the larger of its two scales, on both sides.

    No key times its scale changes, so all that remains to differ is what the indexer would feel.
    """
    keys = None
    for sides in shards:
        if keys is not None and _are_scales_of(sides, keys):
            yield from _at_common_scales(keys, sides)
            keys = None
            continue
        if keys is not None:
            yield keys
        keys = sides if sides.pairing.shard.part.name == INDEX_KEYS else None
        if keys is None:
            yield sides
    if keys is not None:
        yield keys


def _are_scales_of(scales: Sides, keys: Sides) -> bool:
    ours, theirs = scales.pairing.shard.part, keys.pairing.shard.part
    is_beside = (ours.layer, ours.rank) == (theirs.layer, theirs.rank)
    return ours.name == INDEX_SCALES and is_beside and scales.pairing.span == keys.pairing.span


def _at_common_scales(keys: Sides, scales: Sides) -> tuple[Sides, Sides]:
    expected = _restated(keys.expected, scales.expected, keys.actual, scales.actual)
    actual = _restated(keys.actual, scales.actual, keys.expected, scales.expected)
    return Sides(keys.pairing, expected[0], actual[0]), Sides(
        scales.pairing, expected[1], actual[1]
    )


def _restated(
    keys: torch.Tensor, scales: torch.Tensor, other_keys: torch.Tensor, other_scales: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Halves the keys that have half the other side's scale, and are nearer to twice its size."""
    ours, theirs = (side.float().abs().amax(2, keepdim=True) for side in (keys, other_keys))
    tipped = (2 * scales == other_scales) & (ours > 2**0.5 * theirs)
    halved = torch.where(tipped, keys.float() / 2, keys.float()).to(keys.dtype)
    return halved, torch.where(tipped, other_scales, scales)
