"""Holds vLLM's plan for a twin's cache against its plan for the original's."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from hybridkv.probe.cache_plan.records import CachePlan
from hybridkv.twins.layers import Layer, kind_of_state
from hybridkv.twins.records import Scale, Trait

KINDS = "kinds of state"
STATE_PAGE = "state page against attention page"
_TP_SIZES = range(2, 17)
_SHOWN_RUNS = 8


@dataclass(frozen=True, kw_only=True)
class Survey:
    """What vLLM makes of a config at TP 1, with no weights."""

    plan: CachePlan
    layers: Sequence[Layer]
    query_heads: int
    chunk: int | None
    """The length of the chunks of chunked local attention."""
    plain_block: int
    """The block size before vLLM grew it to cover a recurrent state."""
    experts: int
    parameters: dict[str, int]
    is_multimodal: bool

    @property
    def scale(self) -> Scale:
        paged = [g.block_size for g in self.plan.groups if g.kind != "recurrent"]
        windows = [self.chunk, *(group.window for group in self.plan.groups)]
        return Scale(max(paged, default=self.plain_block), min(filter(None, windows), default=None))

    @property
    def narrowest_head(self) -> int:
        parts = (part for _, page in self.plan.pages for part in page.parts)
        return min((part.shape[-1] for part in parts if part.name == "k"), default=0)

    @property
    def grows_blocks(self) -> bool:
        return self.scale.block > self.plain_block


def compare(original: Survey, twin: Survey, kept: Sequence[int]) -> list[Trait]:
    """Leaves out each trait that neither has."""
    same_order = [original.layers[i].state for i in kept] == [layer.state for layer in twin.layers]

    def trait(name: str, describe: Callable[[Survey], str], kept: bool | None = None) -> Trait:
        theirs, ours = describe(original), describe(twin)
        return Trait(name, theirs, ours, kept=theirs == ours if kept is None else kept)

    traits = [
        trait(KINDS, _kinds),
        trait("order of layers", _order, same_order),
        trait("cache groups", _groups),
        trait("cache types", _types),
        trait("heads at each TP", _sharding),
        trait("window against block", _window, _edge(original) == _edge(twin)),
        trait(STATE_PAGE, _state_page, original.grows_blocks == twin.grows_blocks),
        trait("shared K/V", _sharing),
        trait("experts", _experts, bool(original.experts) == bool(twin.experts)),
    ]
    return [
        Trait(trait.name, trait.original or "none", trait.twin or "none", trait.kept)
        for trait in traits
        if trait.original or trait.twin
    ]


def _experts(survey: Survey) -> str:
    return str(survey.experts or "")


def _joined(words: Iterable[str]) -> str:
    return ", ".join(sorted(set(words)))


def _kinds(survey: Survey) -> str:
    return _joined(itertools.starmap(kind_of_state, survey.plan.pages))


def _order(survey: Survey) -> str:
    states = (" + ".join(layer.state) for layer in survey.layers if layer.state)
    runs = [f"{len(list(run))} {state}" for state, run in itertools.groupby(states)]
    shown = ", ".join(runs[:_SHOWN_RUNS]) + (", ..." if len(runs) > _SHOWN_RUNS else "")
    return f"{len(survey.layers)} layers: {shown}"


def _groups(survey: Survey) -> str:
    counts = Counter(group.kind for group in survey.plan.groups)
    return _joined(f"{count} {kind}" for kind, count in counts.items())


def _types(survey: Survey) -> str:
    parts = (part for _, page in survey.plan.pages for part in page.parts)
    return _joined(f"{part.name.partition('.')[0]} {part.dtype}" for part in parts)


def _sharding(survey: Survey) -> str:
    """Names the TP sizes that fit, and the parts of which ranks then hold copies."""
    parts = (part for _, page in survey.plan.pages for part in page.parts)
    heads = {(part.name, part.total_heads) for part in parts if part.total_heads}
    sizes = [
        tp
        for tp in _TP_SIZES
        if survey.query_heads % tp == 0 and all(n % tp == 0 or tp % n == 0 for _, n in heads)
    ]
    copied: dict[int, list[str]] = {}
    for name, count in heads:
        if first := next((tp for tp in sizes if tp > count), None):
            copied.setdefault(first, []).append(name)
    copies = (f"; {_joined(names)} replicated from {tp}" for tp, names in sorted(copied.items()))
    return f"TP {', '.join(map(str, [1, *sizes]))}{''.join(copies)}"


def _window(survey: Survey) -> str:
    scale = survey.scale
    return f"{scale.window:,} tokens in blocks of {scale.block:,}" if scale.window else ""


def _edge(survey: Survey) -> tuple[int, bool, bool, bool] | None:
    """Whether the window spans no block, one or more, and ends at, after or before an edge."""
    if not survey.scale.window:
        return None
    block = survey.scale.block
    blocks, rest = divmod(survey.scale.window, block)
    return min(blocks, 2), rest == 0, rest == 1, rest == block - 1


def _state_page(survey: Survey) -> str:
    kinds = {group.kind == "recurrent" for group in survey.plan.groups}
    if kinds != {True, False}:
        return ""
    page = next(group for group in survey.plan.groups if group.kind == "recurrent")
    padding = page.padding_bytes / page.page_bytes
    return f"as large as {survey.scale.block:,} tokens, {padding:.0%} of it padding"


def _sharing(survey: Survey) -> str:
    return _joined(kind for layer in survey.layers if layer.borrows for kind in layer.state)
