"""Chooses the data-parallel replicas of a request. Idle, vLLM would keep choosing the first."""

import itertools
from collections.abc import Iterator, Sequence

Replicas = tuple[int, int]
"""The first is a replica of P, and the second one of D."""


def turns(prefill: Sequence[int], decode: Sequence[int]) -> Iterator[Replicas]:
    """Goes round every pairing, and reaches every replica as early as it can."""
    many, few = max(len(prefill), len(decode)), min(len(prefill), len(decode))
    for shift, turn in itertools.cycle(itertools.product(range(few), range(many))):
        other = (turn + shift) % few
        p, d = (turn, other) if len(prefill) == many else (other, turn)
        yield prefill[p], decode[d]
