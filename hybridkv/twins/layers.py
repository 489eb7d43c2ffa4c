"""Chooses the layers that a twin keeps.

They are the original's first layers, so that every rule in a config about "each fourth layer" or
"the first three" holds unchanged. Layers that read another's K/V come last in a model, and the
first of those follow.
"""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import ceil

from hybridkv.probe.cache_plan.records import CachePlan, Group, Page

# A twin grows to so many layers with state to have two of each kind, and as many cache groups.
_USUAL_DEPTH = 12
# Past this depth, it forgoes layers that differ in nothing but their other modules.
_GREATEST_DEPTH = 24


@dataclass(frozen=True)
class Layer:
    state: tuple[str, ...]
    """The kinds of state that it keeps, or reads from another layer."""
    borrows: bool
    modules: frozenset[str]
    """The classes that it is made of, which tell experts from a plain MLP."""


def layer_index(name: str) -> int | None:
    found = re.search(r"(?:^|\.)(\d+)(?:\.|$)", name)
    return int(found[1]) if found else None


def kind_of_state(group: Group, page: Page) -> str:
    if group.kind == "sliding-window":
        return f"windowed {page.family}"
    if group.kind in ("full-attention", "recurrent"):
        return page.family
    return f"{page.family} ({group.manager})"


def layers_of(
    plan: CachePlan, indices: Mapping[str, int | None], modules: Mapping[int, set[str]], depth: int
) -> list[Layer]:
    """`indices` says in which layer each cache lies. Its name may hold another number."""
    kinds = {name: kind_of_state(group, page) for group, page in plan.pages for name in page.layers}
    kinds |= {name: kinds.get(owner, "") for name, owner in plan.borrowed.items()}
    borrowers = set(map(indices.get, plan.borrowed))
    return [
        Layer(
            state=tuple(sorted({kinds[name] for name in kinds if indices.get(name) == index})),
            borrows=index in borrowers,
            modules=frozenset(modules.get(index, ())),
        )
        for index in range(depth)
    ]


def choose_layers(layers: Sequence[Layer]) -> list[int]:
    """Returns the indices of the layers to keep."""
    tail = len(layers)
    while tail and layers[tail - 1].borrows:
        tail -= 1
    owners, borrowers = layers[:tail], layers[tail:]
    least = _shortest_with_each_kind(owners)
    stateful = [at + 1 for at, layer in enumerate(owners[:_GREATEST_DEPTH]) if layer.state]
    depths = range(least, max([least, *stateful[: _USUAL_DEPTH - bool(borrowers) * 4]]) + 1)
    depth = min(depths, key=lambda depth: _unlikeness(owners[:depth], owners))
    return [*range(depth), *range(tail, tail + _shortest_with_each_kind(borrowers))]


def _shortest_with_each_kind(layers: Sequence[Layer]) -> int:
    states = [(layer.state, layer.borrows) for layer in layers]
    needed = [states.index(state) for state in states]
    wanted = [first for first in map(layers.index, layers) if first < _GREATEST_DEPTH]
    return max([-1, *needed, *wanted]) + 1


def _unlikeness(some: Sequence[Layer], whole: Sequence[Layer]) -> tuple[int, bool]:
    """With one layer in a group, a wrong stride between layers would not show."""
    ours, theirs = _counts(some), _counts(whole)
    groups = sum(abs(_groups(ours, kind) - _groups(theirs, kind)) for kind in theirs)
    return groups, any(ours[kind] < min(2, count) for kind, count in theirs.items())


def _counts(layers: Sequence[Layer]) -> Counter[str]:
    return Counter(kind for layer in layers for kind in layer.state)


def _groups(counts: Counter[str], kind: str) -> int:
    """vLLM cuts each kind into groups of about as many layers as the rarest kind has."""
    return ceil(counts[kind] / min(counts.values()))
