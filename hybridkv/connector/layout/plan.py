"""The transfer plan: P's address maps intersected with one of D's, merged into runs of bytes.

A `Route` does all that depends only on the two engines, once. `Route.plan` adds a request's block
ids, in a few array operations for each distinct page however many layers and tokens there are.
"""

import copy
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hybridkv.connector.failures import Cause, LoadFailure
from hybridkv.connector.layout.addresses import Extent, Group, Ints, Page, Part, RankMap

# A read smaller than this costs more to post than to carry.
MIN_RUN_BYTES = 4096
STAGING_BYTES = 16 << 20
# A piece is worth a request to NIXL, and is still in the CPU's cache when it has landed.
MIN_PIECE_BYTES, MAX_PIECE_BYTES = 2 << 20, 8 << 20


class Runs(NamedTuple):
    source: Ints
    target: Ints
    size: Ints

    def merged(self) -> "Runs":
        """Join each run to the one before it where they touch on both sides."""
        source, target, size = self
        if len(size) < 2:
            return self
        starts = np.ones(len(size), dtype=bool)
        starts[1:] = (source[:-1] + size[:-1] != source[1:]) | (
            target[:-1] + size[:-1] != target[1:]
        )
        first = starts.nonzero()[0]
        return Runs(source[first], target[first], np.add.reduceat(size, first))

    def at_each(self, sources: Ints, targets: Ints) -> "Runs":
        """All the runs from the first pair of origins, then from the second, and so on."""
        return Runs(
            (sources[:, None] + self.source).ravel(),
            (targets[:, None] + self.target).ravel(),
            self.size[None].repeat(len(sources), axis=0).ravel(),
        )

    def shifted(self, source: int, target: int) -> "Runs":
        return Runs(self.source + source, self.target + target, self.size)

    @staticmethod
    def join(pieces: Sequence["Runs"]) -> "Runs":
        if len(pieces) == 1:
            return pieces[0]
        return Runs(*(np.concatenate(column) for column in zip(*pieces, strict=True)))


class Share(NamedTuple):
    """The units of one part that this rank of D takes from one rank of P."""

    part: int
    source: Part
    target: Part
    units: range


class Staging(NamedTuple):
    """How a share lies in staging: one page per kernel block of P, in P's order."""

    positions: int
    page_bytes: int
    unit_stride: int
    position_stride: int


class StagedRead(NamedTuple):
    """Reads into the staging buffer, and what they hold. Targets count from the first of them."""

    rank: int
    layer: int
    share: Share
    positions: range
    staging: Staging
    runs: Runs
    size: int


class Piece(NamedTuple):
    direct: dict[int, Runs]
    # The layers that are complete once this piece has landed.
    layers: Ints


class Plan(NamedTuple):
    # The direct runs by rank of P, with absolute addresses on both sides.
    direct: dict[int, Runs]
    staged_reads: list[StagedRead]
    # The layer of each direct run.
    layers: dict[int, Ints]

    def in_pieces(self, num_layers: int) -> list[Piece]:
        """The direct runs, some whole layers at a time.

        What is left to digest after the last piece has landed is little, since pieces shrink.
        """
        sizes = np.zeros(num_layers, dtype=np.int64)
        for rank, runs in self.direct.items():
            np.add.at(sizes, self.layers[rank], runs.size)
        order = (-sizes).argsort(kind="stable")
        piece_of = np.empty(num_layers, dtype=np.int64)
        left, room, count = int(sizes.sum()), 0, 0
        for layer, size in zip(order.tolist(), sizes[order].tolist(), strict=True):
            if not count or size > room:
                room, count = min(max(left // 3, MIN_PIECE_BYTES), MAX_PIECE_BYTES), count + 1
            piece_of[layer], room, left = count - 1, max(room - size, 0), left - size
        is_whole = np.ones(num_layers, dtype=bool)
        is_whole[[staged_read.layer for staged_read in self.staged_reads]] = False
        pieces = [Piece({}, (is_whole & (piece_of == at)).nonzero()[0]) for at in range(count)]
        for rank, runs in self.direct.items():
            numbers = piece_of[self.layers[rank]]
            order = numbers.argsort(kind="stable")
            source, target, size = (column[order] for column in runs)
            cuts = numbers[order].searchsorted(np.arange(count + 1)).tolist()
            for piece, (a, b) in zip(pieces, itertools.pairwise(cuts), strict=True):
                if a < b:
                    piece.direct[rank] = Runs(source[a:b], target[a:b], size[a:b])
        return pieces

    def _all_runs(self) -> list[Runs]:
        return [*self.direct.values(), *(staged_read.runs for staged_read in self.staged_reads)]

    @property
    def num_bytes(self) -> int:
        return sum(int(runs.size.sum()) for runs in self._all_runs())

    @property
    def num_descriptors(self) -> int:
        return sum(len(runs.size) for runs in self._all_runs())


@dataclass
class Link:
    """The layers that have one page on a rank of P and one page here."""

    rank: int
    source: Page
    target: Page
    layers: list[int]
    sources: Ints
    targets: Ints
    direct: list[Share]
    staged: list[Share]
    # The same layers by their indices on P's rank, which differ if either side is a pipeline.
    source_layers: list[int]
    # Recurrent state has the same runs for every request: these are for block 0 on both sides.
    template: Runs | None = None


class Route:
    """From every rank of P to one rank of D. A layer must have equal `state_facts` on all."""

    def __init__(self, sources: Sequence[RankMap], target: RankMap, rank: int, tp: int) -> None:
        self.sources = sources
        self.target = target
        self.rank, self.tp = rank, tp
        alike = defaultdict(list)
        for index, layer in enumerate(target.layers):
            holders = tuple(
                (source_rank, source.layers[source.indices[layer.name]].page)
                for source_rank, source in enumerate(sources)
                if layer.name in source.indices
            )
            alike[layer.page, holders].append(index)
        self.links = [
            self._link(source_rank, pages[source_rank], page, layers, shares)
            for (page, holders), layers in alike.items()
            for pages in [dict(holders)]
            for source_rank, shares in self._divide(page, pages).items()
        ]
        self.ranks = sorted({link.rank for link in self.links})

    def _divide(self, page: Page, source_pages: Mapping[int, Page]) -> dict[int, list[Share]]:
        # Of P's ranks that hold a copy, the nearest is read, which spreads D's ranks over P's.
        opposite = min(source_pages, default=0) + self.rank * len(source_pages) // self.tp
        nearest_first = sorted(source_pages, key=lambda r: abs(r - opposite))
        shares = defaultdict(list)
        for index, part in enumerate(page.parts):
            held = {r: other.parts[index].unit_range for r, other in source_pages.items()}
            unit, stop = part.unit_range.start, part.unit_range.stop
            while unit < stop:
                rank = next((r for r in nearest_first if unit in held[r]), None)
                if rank is None:
                    raise LoadFailure(Cause.INCOMPATIBLE, f"no rank of P has {part.name} {unit}")
                source = source_pages[rank].parts[index]
                units = range(unit, min(stop, held[rank].stop))
                shares[rank].append(Share(index, source, part, units))
                unit = units.stop
        return shares

    def _link(
        self, rank: int, source: Page, target: Page, layers: list[int], shares: list[Share]
    ) -> Link:
        on_p = [self.sources[rank].indices[self.target.layers[index].name] for index in layers]
        origins = [
            np.array([side.layers[index].address for index in indices], dtype=np.int64)
            for side, indices in ((self.sources[rank], on_p), (self.target, layers))
        ]
        link = Link(rank, source, target, layers, origins[0], origins[1], shares, [], on_p)
        theirs, ours = _sample(link, self.sources[rank].groups, self.target.groups)
        recurrent = self.target.groups[target.group].recurrent

        def direct_runs(of: list[Share]) -> Runs:
            runs = Runs.join([_direct_runs(link, share, theirs, ours) for share in of])
            order = runs.target.argsort()
            return Runs(*(column[order] for column in runs)).merged()

        # Parts that are scattered one by one can still make one run together, as SD conv does.
        if len(direct_runs(shares).size) > len(shares):
            for share in shares:
                sizes = direct_runs([share]).size
                spans = _spans(link, share, theirs, theirs.positions(source, share.source))
                if sizes.mean() < MIN_RUN_BYTES and len(spans.size) < len(sizes):
                    link.staged.append(share)
            link.direct = [share for share in shares if share not in link.staged]
        if recurrent and link.direct:
            link.template = direct_runs(link.direct).at_each(link.sources, link.targets)
        return link

    def narrowed(self, links: list[Link]) -> "Route":
        """The route of a part of the state."""
        route = copy.copy(self)
        route.links = links
        return route

    def plan(self, theirs: Extent, ours: Extent, staging_bytes: int = STAGING_BYTES) -> Plan:
        direct, layers = defaultdict(list), defaultdict(list)
        staged_reads: list[StagedRead] = []
        for link in self.links:
            if not ours.positions(link.target, link.target.parts[0]):
                continue
            for runs in _direct_runs_of_layers(link, theirs, ours):
                direct[link.rank].append(runs)
                layers[link.rank].append(np.repeat(link.layers, len(runs.size) // len(link.layers)))
            for share in link.staged:
                staged_reads.extend(_staged_reads(link, share, theirs, staging_bytes))
        return Plan(
            {rank: Runs.join(runs) for rank, runs in direct.items()},
            staged_reads,
            {rank: np.concatenate(indices) for rank, indices in layers.items()},
        )


def _direct_runs_of_layers(link: Link, theirs: Extent, ours: Extent) -> Iterator[Runs]:
    """Each has the runs of the link's first layer, then as many of the second, and so on."""
    if link.template is not None:
        yield link.template.shifted(
            theirs.state_block(link.source) * link.source.block_stride,
            ours.state_block(link.target) * link.target.block_stride,
        )
        return
    for share in link.direct:
        yield _direct_runs(link, share, theirs, ours).merged().at_each(link.sources, link.targets)


def _sample(link: Link, *sides: Sequence[Group]) -> list[Extent]:
    """A request of one whole block, with no two blocks adjacent, on which to count runs."""
    groups = [
        side[page.group] for side, page in zip(sides, (link.source, link.target), strict=True)
    ]
    end = 1 if groups[0].recurrent else max(group.block_size for group in groups)
    return [
        Extent(
            [Group(group.block_size, group.recurrent)] * len(side),
            [range(0, 2 * (end // group.block_size + 1), 2)] * len(side),
            0,
            end,
        )
        for side, group in zip(sides, groups, strict=True)
    ]


def _segments(positions: range, *periods: int) -> tuple[Ints, Ints]:
    """Starts and lengths of `positions`, cut at every multiple of each period."""
    start, stop = positions.start, positions.stop
    finest = min(periods)
    cuts = np.arange(start - start % finest, stop + finest, finest)
    for period in periods:
        if period % finest:
            cuts = np.union1d(cuts, np.arange(start + -start % period, stop, period))
    cuts[0], cuts[-1] = start, stop
    return cuts[:-1], cuts[1:] - cuts[:-1]


def _per_unit(runs: Runs, units: int, source_stride: int, target_stride: int) -> Runs:
    steps = np.arange(units)
    return Runs(
        (runs.source[:, None] + steps * source_stride).ravel(),
        (runs.target[:, None] + steps * target_stride).ravel(),
        runs.size.repeat(units),
    )


def _direct_runs(link: Link, share: Share, theirs: Extent, ours: Extent) -> Runs:
    """One layer's runs, from its address on each side."""
    _, source, target, units = share
    positions = ours.positions(link.target, target)
    # A row is as much of one position as is contiguous on both sides.
    whole_rows = source.unit_stride == target.unit_stride == target.cell
    row = target.cell * (len(units) if whole_rows else 1)
    if source.position_stride == target.position_stride == row:
        starts, lengths = _segments(positions, source.positions, target.positions)
    else:
        starts, lengths = _segments(positions, 1)
    runs = Runs(
        theirs.offsets(link.source, source, starts, units.start),
        ours.offsets(link.target, target, starts, units.start),
        lengths * row,
    )
    if whole_rows:
        return runs
    return _per_unit(runs, len(units), source.unit_stride, target.unit_stride)


def _reads_by_unit(link: Link, share: Share, theirs: Extent) -> bool:
    """Head-major heads are read one by one, which leaves out the dead tokens between them."""
    head_major = share.source.position_stride == share.source.cell
    return head_major and not theirs.groups[link.source.group].recurrent


def _staging(link: Link, share: Share, theirs: Extent) -> Staging:
    part, units = share.source, len(share.units)
    if _reads_by_unit(link, share, theirs):
        unit_stride = part.positions * part.cell
        return Staging(part.positions, units * unit_stride, unit_stride, part.cell)
    span = (part.positions - 1) * part.position_stride + (units - 1) * part.unit_stride + part.cell
    return Staging(part.positions, span, part.unit_stride, part.position_stride)


def _spans(link: Link, share: Share, theirs: Extent, positions: range) -> Runs:
    """The spans of P that enclose the share's cells, and their places in staging."""
    part, units = share.source, len(share.units)
    staging = _staging(link, share, theirs)
    starts, lengths = _segments(positions, part.positions)
    runs = Runs(
        theirs.offsets(link.source, part, starts, share.units.start),
        np.arange(len(starts)) * staging.page_bytes
        + starts % part.positions * staging.position_stride,
        (lengths - 1) * part.position_stride + part.cell,
    )
    if _reads_by_unit(link, share, theirs):
        return _per_unit(runs, units, part.unit_stride, staging.unit_stride).merged()
    return runs._replace(size=runs.size + (units - 1) * part.unit_stride).merged()


def _staged_reads(
    link: Link, share: Share, theirs: Extent, staging_bytes: int
) -> Iterator[StagedRead]:
    staging = _staging(link, share, theirs)
    live = theirs.positions(link.source, share.source)
    step = max(staging_bytes // staging.page_bytes, 1) * staging.positions
    for first in range(live.start - live.start % staging.positions, live.stop, step):
        positions = range(max(first, live.start), min(first + step, live.stop))
        runs = _spans(link, share, theirs, positions)
        size = -((first - positions.stop) // staging.positions) * staging.page_bytes
        for layer, address in zip(link.layers, link.sources.tolist(), strict=True):
            reads = runs._replace(source=runs.source + address)
            yield StagedRead(link.rank, layer, share, positions, staging, reads, size)
