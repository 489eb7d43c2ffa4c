"""Adds up how large a fault is over all the requests that it struck, for `where["sizes"]`."""

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING

from hybridkv_checks.report.where import DamageSize

if TYPE_CHECKING:
    from hybridkv.state.diff import Diff


def sizes_of(diff: "Diff") -> list[DamageSize]:
    """Returns the sizes of one request's differences."""
    return [
        DamageSize(
            layer=found.part.layer,
            part=found.part.name,
            rank=found.part.rank,
            requests=1,
            values=found.values,
            values_compared=found.values_compared,
            largest_error=found.largest_error if math.isfinite(found.largest_error) else None,
        )
        for found in diff.differences
    ]


def added_up(sizes: Iterable[DamageSize]) -> list[DamageSize]:
    """Returns one size for each layer, part and rank."""
    totals: dict[tuple[str, str, int], DamageSize] = {}
    for size in sizes:
        key = size["layer"], size["part"], size["rank"]
        if (total := totals.get(key)) is None:
            totals[key] = size.copy()
            continue
        total["requests"] += size["requests"]
        total["values"] += size["values"]
        total["values_compared"] += size["values_compared"]
        one, other = total["largest_error"], size["largest_error"]
        total["largest_error"] = None if one is None or other is None else max(one, other)
    return list(totals.values())
