"""Address maps: where one rank stores each value of a request's state.

Every part of every layer is an array `[position, unit]` of cells, and a cell is contiguous in
any layout. A state family is only a choice of these three:

    part        position    unit            cell
    kv          token       KV head         one K and one V vector
    latent      token       (one)           MLA's vector, the same on every rank
    index*      token       (one)           a sparse indexer's key, or its scale; likewise
    ssm         (one)       head            that head's whole state
    conv*       tap         channel         one value
    opaque      slice       rank            an equal slice of an attention block
    opaque.*    (one)       rank            a whole tensor of recurrent state

Units are numbered across all ranks. Nothing downstream knows more about a family than this.
"""

import functools
from collections.abc import Sequence

import msgspec
import numpy as np
from numpy.typing import NDArray

from hybridkv.connector.failures import Cause, LoadFailure

Ints = NDArray[np.int64]
# A request's block ids, per cache group. Id 0 is vLLM's null block.
BlockTable = Sequence[Sequence[int]]
# Planning lists the tokens of one block. Hybrid models' blocks reach a few thousand.
MAX_BLOCK_TOKENS = 1 << 16
_MAX_ADDRESS = 1 << 57
LAYER_COUNT = "number of cached layers"


class Group(msgspec.Struct, frozen=True):
    """Layers that share a block table."""

    block_size: int
    recurrent: bool = False
    # How many earlier tokens a query sees. None: all of them.
    reach: int | None = None
    # Some layer packs its blocks in a way of its own, so no token moves without its block.
    whole_blocks: bool = False
    # A query sees no token before the last multiple of this.
    chunk: int | None = None

    @property
    def forgets(self) -> bool:
        return self.reach is not None or self.chunk is not None

    def live_tokens(self, held: int, end: int) -> range:
        """The tokens that a query at `end` reads, less the first `held`, which the reader has."""
        first = held if self.reach is None else max(held, end - self.reach)
        if self.chunk:
            first = max(first, end // self.chunk * self.chunk)
        if self.whole_blocks and first < end:
            return range(first - first % self.block_size, end + -end % self.block_size)
        return range(first, end)

    def live_columns(self, held: int, end: int) -> range:
        """The columns of the block table that hold the state which is live at `end`."""
        first = end - 1 if self.recurrent else self.live_tokens(held, end).start
        if first >= end:
            return range(0)
        return range(first // self.block_size, (end - 1) // self.block_size + 1)


class Part(msgspec.Struct, frozen=True):
    """One rank's shard of a part, within one kernel block. Sizes and strides are in bytes."""

    name: str
    dtype: str
    total_units: int
    first_unit: int
    units: int
    # Units that no TP size separates, and which therefore share a digest.
    grain: int
    positions: int
    cell: int
    offset: int
    unit_stride: int
    position_stride: int

    @property
    def unit_range(self) -> range:
        return range(self.first_unit, self.first_unit + self.units)

    def unit_offset(self, unit: int) -> int:
        return self.offset + (unit - self.first_unit) * self.unit_stride


class Page(msgspec.Struct, frozen=True):
    """The shape of a layer's blocks. Layers with equal pages are planned together."""

    group: int
    block_stride: int
    parts: tuple[Part, ...]
    kernel_blocks: int = 1

    @property
    def kernel_stride(self) -> int:
        return self.block_stride // self.kernel_blocks


class Layer(msgspec.Struct, frozen=True):
    name: str
    address: int
    page: Page


class RankMap(msgspec.Struct, frozen=True, dict=True):
    """Layers are sorted by name, and one that borrows another's cache is not listed."""

    groups: tuple[Group, ...]
    num_blocks: int
    layers: tuple[Layer, ...]

    @functools.cached_property
    def families(self) -> dict[Page, list[int]]:
        """The layers that have each page, by index."""
        families: dict[Page, list[int]] = {}
        for index, layer in enumerate(self.layers):
            families.setdefault(layer.page, []).append(index)
        return families

    @functools.cached_property
    def indices(self) -> dict[str, int]:
        """Each layer's index, by its name. A stage of a pipeline has only some of the layers."""
        return {layer.name: index for index, layer in enumerate(self.layers)}


class Extent:
    """The state to move, as one engine stores it: all that is live at `end` but `held` tokens."""

    def __init__(self, groups: Sequence[Group], table: BlockTable, held: int, end: int) -> None:
        self.groups = groups
        self.table = [np.asarray(ids, dtype=np.int64) for ids in table]
        self.held = held
        self.end = end

    def positions(self, page: Page, part: Part) -> range:
        group = self.groups[page.group]
        return range(part.positions) if group.recurrent else group.live_tokens(self.held, self.end)

    def state_block(self, page: Page) -> int:
        return int(self.table[page.group][(self.end - 1) // self.groups[page.group].block_size])

    def locate(self, page: Page, part: Part, positions: Ints) -> tuple[Ints, Ints]:
        """The kernel block of each position, and its place in that block."""
        if self.groups[page.group].recurrent:
            return np.full_like(positions, self.state_block(page)), positions
        index = positions // part.positions
        column = index // page.kernel_blocks
        blocks = (self.table[page.group][column] - column) * page.kernel_blocks + index
        return blocks, positions - index * part.positions

    def offsets(self, page: Page, part: Part, positions: Ints, unit: int) -> Ints:
        """Bytes from the layer's address to the cells of one unit."""
        blocks, slots = self.locate(page, part, positions)
        return blocks * page.kernel_stride + slots * part.position_stride + part.unit_offset(unit)


def live_table(groups: Sequence[Group], table: BlockTable, held: int, end: int) -> list[list[int]]:
    """`table`, cut after the last live entry and with the dead ones before it made null."""
    live = []
    for group, ids in zip(groups, table, strict=True):
        columns = group.live_columns(held, end)
        live.append([0] * columns.start + list(ids[columns.start : columns.stop]))
    return live


def shard(total: int, rank: int, tp: int) -> range:
    """The heads or groups on `rank`. Neighbouring ranks share one where there are too few."""
    first = rank * total // tp
    return range(first, first + max(total // tp, 1))


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def attention_part(
    *,
    name: str = "kv",
    dtype: str,
    total_heads: int,
    heads: range,
    tokens: int,
    cell: int,
    head_stride: int,
    token_stride: int,
) -> Part:
    return Part(
        name=name,
        dtype=dtype,
        total_units=total_heads,
        first_unit=heads.start,
        units=len(heads),
        grain=1,
        positions=tokens,
        cell=cell,
        offset=0,
        unit_stride=head_stride,
        position_stride=token_stride,
    )


class Segment(msgspec.Struct, frozen=True):
    """A stretch of conv channels that is sharded by itself: `count` heads or groups of `width`."""

    name: str
    count: int
    width: int


def conv_parts(
    segments: Sequence[Segment],
    *,
    rank: int,
    tp: int,
    dtype: str,
    itemsize: int,
    taps: int,
    stored_taps: int,
    channel_major: bool,
) -> list[Part]:
    """The conv state, which opens its page. Speculation stores more taps than are live."""
    shards = [shard(segment.count, rank, tp) for segment in segments]
    channels = sum(len(own) * segment.width for own, segment in zip(shards, segments, strict=True))
    unit_stride = itemsize * (stored_taps if channel_major else 1)
    parts: list[Part] = []
    for own, segment in zip(shards, segments, strict=True):
        parts.append(
            Part(
                name=segment.name,
                dtype=dtype,
                total_units=segment.count * segment.width,
                first_unit=own.start * segment.width,
                units=len(own) * segment.width,
                grain=segment.width,
                positions=taps,
                cell=itemsize,
                offset=sum(part.units for part in parts) * unit_stride,
                unit_stride=unit_stride,
                position_stride=itemsize * (1 if channel_major else channels),
            )
        )
    return parts


def ssm_part(
    *, name: str = "ssm", rank: int, tp: int, dtype: str, total_heads: int, cell: int, offset: int
) -> Part:
    heads = shard(total_heads, rank, tp)
    return Part(
        name=name,
        dtype=dtype,
        total_units=total_heads,
        first_unit=heads.start,
        units=len(heads),
        grain=1,
        positions=1,
        cell=cell,
        offset=offset,
        unit_stride=cell,
        position_stride=cell,
    )


def check_map(rank_map: RankMap) -> None:
    """Refuse a peer's map that no engine could have, before anything is computed from it."""
    for layer in rank_map.layers:
        page = layer.page
        sound = (
            0 <= page.group < len(rank_map.groups)
            and 0 < page.kernel_blocks <= page.block_stride
            and layer.address > 0
            and 0 < rank_map.num_blocks * page.block_stride < _MAX_ADDRESS - layer.address
            and all(_is_sound(part, page, rank_map.groups[page.group]) for part in page.parts)
        )
        if not sound:
            raise LoadFailure(Cause.INCOMPATIBLE, f"the peer's map of {layer.name:.200} is unsound")


def _is_sound(part: Part, page: Page, group: Group) -> bool:
    tokens = part.positions * page.kernel_blocks
    return (
        0 < group.block_size < 2**31
        and (group.recurrent or tokens == group.block_size <= MAX_BLOCK_TOKENS)
        and 0 <= part.first_unit < part.first_unit + part.units <= part.total_units
        and all(0 <= step < 2**40 for step in (part.offset, part.unit_stride, part.position_stride))
    )


def check_table(side: str, extent: Extent, num_blocks: int) -> None:
    """A null or missing block where state is live would be read, or written, without complaint."""
    if len(extent.table) != len(extent.groups):
        raise LoadFailure(Cause.INTERNAL, f"{side}'s block table has another number of groups")
    for index, (group, ids) in enumerate(zip(extent.groups, extent.table, strict=True)):
        check_blocks(side, index, ids, group.live_columns(extent.held, extent.end), num_blocks)


def check_blocks(side: str, group: int, ids: Ints, columns: range, num_blocks: int) -> None:
    live = ids[columns.start : columns.stop].tolist()
    if len(live) < len(columns) or (live and not 0 < min(live) <= max(live) < num_blocks):
        raise LoadFailure(
            Cause.INTERNAL, f"{side} lacks a block for live state in cache group {group}"
        )


def state_facts(rank_map: RankMap) -> dict[str, str]:
    """What two engines must agree on for their addresses to mean the same, by name."""
    facts = {LAYER_COUNT: str(len(rank_map.layers))}
    for layer in rank_map.layers:
        group = rank_map.groups[layer.page.group]
        facts[f"{layer.name} parts"] = ", ".join(part.name for part in layer.page.parts)
        facts[f"{layer.name} window"] = "none" if group.reach is None else str(group.reach + 1)
        facts[f"{layer.name} attention chunk"] = str(group.chunk or "none")
        facts[f"{layer.name} unit of transfer"] = (
            f"blocks of {group.block_size}" if group.whole_blocks else "tokens"
        )
        for part in layer.page.parts:
            taps = f" x {part.positions}" if group.recurrent else ""
            facts[f"{layer.name} {part.name} dtype"] = part.dtype
            facts[f"{layer.name} {part.name} shape"] = (
                f"{part.total_units}{taps} x {part.cell} bytes, in sets of {part.grain}"
            )
    return facts
