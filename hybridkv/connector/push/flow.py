"""How much of a stream is final on one rank of P, and the runs that bring a receiver up to that."""

from dataclasses import dataclass, replace

import numpy as np

from hybridkv.connector.control.metadata import PushOrder
from hybridkv.connector.layout.addresses import Extent, Ints, Page, Part, RankMap, check_blocks
from hybridkv.connector.layout.plan import Route, Runs


@dataclass(frozen=True, eq=False)
class Flow:
    order: PushOrder
    # For each layer, how many of the first tokens are final.
    final: Ints

    @property
    def is_complete(self) -> bool:
        return bool((self.final == self.order.num_tokens).all())


def advanced(flow: Flow | None, order: PushOrder, rank_map: RankMap, layer: int | None) -> Flow:
    """`flow` once `order`'s step has passed that layer, or with None, all of them.

    If nothing more is final it is the same object, so that no writer is woken for nothing.
    """
    if flow and flow.order.attempt != order.attempt:
        flow = None
    final = flow.final.copy() if flow else np.zeros(len(rank_map.layers), dtype=np.int64)
    for index in range(len(final)) if layer is None else [layer]:
        group = rank_map.groups[rank_map.layers[index].page.group]
        if order.final == order.num_tokens:
            final[index] = order.final
        elif group.whole_blocks:
            final[index] = order.final - order.final % group.block_size
        elif not group.recurrent:
            final[index] = order.final
    return flow if flow and np.array_equal(final, flow.final) else Flow(order, final)


class _Slice(Extent):
    """The part of an extent that became final between two counts of tokens."""

    def __init__(self, whole: Extent, start: int, stop: int) -> None:
        super().__init__(whole.groups, (), whole.held, whole.end)
        self.table = whole.table
        self._start, self._stop = start, stop

    def positions(self, page: Page, part: Part) -> range:
        live = super().positions(page, part)
        if self.groups[page.group].recurrent:
            return live
        # Opaque blocks move whole, so what is live can reach past the last token.
        stop = live.stop if self._stop == self.end else self._stop
        return range(max(live.start, self._start), stop)


def runs_between(route: Route, rank: int, sent: Ints, flow: Flow, target: Extent) -> Runs | None:
    """What that rank of P must write to a receiver that has each layer's first `sent` tokens."""
    source_map = route.sources[rank]
    source = Extent(source_map.groups, flow.order.blocks, target.held, target.end)
    pieces: list[Runs] = []
    for link in route.links:
        if link.rank != rank or not link.direct:
            continue
        starts, stops = sent[link.source_layers], flow.final[link.source_layers]
        for start, stop in sorted(set(zip(starts.tolist(), stops.tolist(), strict=True))):
            ours = _Slice(target, start, stop)
            positions = ours.positions(link.target, link.target.parts[0])
            if start >= stop or not positions:
                continue
            index = link.source.group
            group = source.groups[index]
            first, last = (stop - 1, stop - 1) if group.recurrent else (positions[0], positions[-1])
            columns = range(first // group.block_size, last // group.block_size + 1)
            check_blocks("P", index, source.table[index], columns, source_map.num_blocks)
            # Recurrent layers become final together, so a link's template is never split.
            chosen = (starts == start) & (stops == stop)
            layers = np.array(link.layers)[chosen].tolist()
            sources, targets = link.sources[chosen], link.targets[chosen]
            narrow = replace(link, layers=layers, sources=sources, targets=targets, staged=[])
            pieces += route.narrowed([narrow]).plan(source, ours).direct.values()
    return Runs.join(pieces) if pieces else None
