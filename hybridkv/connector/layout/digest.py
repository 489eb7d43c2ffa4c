"""Digests bound to addresses: equal in any layout, and different when bytes change places.

P cannot know D's shard or prefix hit, so there is one digest per layer, part, head and run of
`RUN_TOKENS` tokens. Each is a sum, modulo 2**64, of the state's words (32 bits at most) times odd
keys chosen by the word's place in its cell, its unit and its position. So any change within one
word always shows, and being a sum it takes a few array operations on any device. It guards against
accidents, not against someone who knows the keys.
"""

import functools
import hashlib
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hybridkv.connector.failures import Cause, LoadFailure
from hybridkv.connector.layout.addresses import Extent, Ints, Page, Part, RankMap
from hybridkv.connector.layout.memory import Memory
from hybridkv.connector.layout.plan import Link, Route, Share

RUN_TOKENS = 16
# State is gathered in pieces that fit the CPU's cache.
_HOST_PIECE_BYTES = 512 << 10
# On the host, a call for each block this large costs less than the copy that gathering makes.
_HOST_IN_PLACE_BYTES = 32 << 10

# digests[page][part] is [layer of that page's family, run of positions, set of `grain` units].
Digests = dict[Page, list[Ints]]


@functools.cache
def _keys(axis: str, count: int) -> Ints:
    stream = hashlib.shake_128(f"hybridkv digest 1 {axis}".encode()).digest(8 * count)
    return np.frombuffer(stream, dtype="<i8") | 1


@functools.cache
def _state_keys(positions: int, grain: int) -> Ints:
    return _keys("position", positions)[:, None] * _keys("unit", grain)


def _num_runs(positions: range, recurrent: bool) -> int:
    if recurrent:
        return 1
    return (positions[-1] // RUN_TOKENS - positions[0] // RUN_TOKENS + 1) if positions else 0


def _pieces(count: int, bytes_each: int, piece_bytes: int) -> list[slice]:
    step = max(piece_bytes // bytes_each, 1)
    return [slice(first, first + step) for first in range(0, count, step)]


def _sums_on_host(arrays: Sequence[np.ndarray], part: Part, blocks: Ints, slots: Ints) -> Ints:
    """Each cell's words times their keys, as [layer, position, unit]."""
    keys = _keys("word", arrays[0].shape[-1])
    sums = np.empty((len(arrays), len(blocks), part.units), dtype=np.int64)
    row_bytes = part.units * part.cell
    pieces: list[tuple[slice, Any]]
    if blocks[0] == blocks[-1] or part.positions * row_bytes >= _HOST_IN_PLACE_BYTES:
        cuts = [0, *range(part.positions - slots[0], len(blocks), part.positions), len(blocks)]
        pieces = [
            (slice(start, stop), (blocks[start], slice(slots[start], slots[stop - 1] + 1)))
            for start, stop in itertools.pairwise(cuts)
        ]
    else:
        pieces = [
            (piece, (blocks[piece], slots[piece]))
            for piece in _pieces(len(blocks), row_bytes, _HOST_PIECE_BYTES)
        ]
    for array, out in zip(arrays, sums, strict=True):
        for piece, where in pieces:
            np.einsum("puw,w->pu", array[where], keys, out=out[piece])
    return sums


def _fold(sums: Ints, part: Part, positions: range, recurrent: bool) -> Ints:
    layers = len(sums)
    if recurrent:
        sets = sums.reshape(layers, part.positions, -1, part.grain)
        return np.einsum("lpsg,pg->ls", sets, _state_keys(part.positions, part.grain))[:, None]
    padded = np.zeros((layers, _num_runs(positions, False) * RUN_TOKENS, part.units), np.int64)
    skipped = positions.start % RUN_TOKENS
    padded[:, skipped : skipped + len(positions)] = sums
    runs = padded.reshape(layers, -1, RUN_TOKENS, part.units)
    return np.einsum("lrpu,p->lru", runs, _keys("position", RUN_TOKENS))


def digest(memory: Memory, extent: Extent) -> Digests:
    if not memory.on_host:
        # Only an engine on a GPU needs Triton.
        from hybridkv.connector.layout.digest_kernel import digest_on_device

        return digest_on_device(memory, extent)
    digests: Digests = {}
    for page, layers in memory.map.families.items():
        recurrent = memory.map.groups[page.group].recurrent
        tables = digests[page] = []
        for index, part in enumerate(page.parts):
            positions = extent.positions(page, part)
            if not positions:
                tables.append(np.zeros((len(layers), 0, part.units), dtype=np.int64))
                continue
            where = extent.locate(page, part, np.arange(positions.start, positions.stop))
            sums = _sums_on_host([memory.arrays[i][index] for i in layers], part, *where)
            tables.append(_fold(sums, part, positions, recurrent))
    return digests


def warm_up(memory: Memory) -> None:
    """Compiles a GPU's kernels at start, where a failure stops the engine and delays no load."""
    if not memory.on_host:
        groups = memory.map.groups
        with memory.side_stream():
            digest(memory, Extent(groups, [[1]] * len(groups), 0, 1))


def to_manifest(digests: Digests) -> bytes:
    return b"".join(
        table.astype("<i8").tobytes() for tables in digests.values() for table in tables
    )


def _from_manifest(manifest: bytes, rank_map: RankMap, end: int) -> Digests:
    whole = Extent(rank_map.groups, (), 0, end)
    values = np.frombuffer(manifest, dtype="<i8", count=len(manifest) // 8)
    digests: Digests = {}
    used = 0
    for page, layers in rank_map.families.items():
        tables = digests[page] = []
        for part in page.parts:
            runs = _num_runs(whole.positions(page, part), rank_map.groups[page.group].recurrent)
            shape = (len(layers), runs, part.units // part.grain)
            start, used = used, used + math.prod(shape)
            if used > len(values):
                raise LoadFailure(Cause.DIGEST, "P's manifest covers less state than was loaded")
            tables.append(values[start:used].reshape(shape))
    if used * 8 != len(manifest):
        raise LoadFailure(Cause.DIGEST, "P's manifest covers more state than the request has")
    return digests


def _select(
    tables: Sequence[Ints], family: list[int], link: Link, share: Share, part: Part
) -> Ints:
    """The digests of a share, out of those of one side's whole page."""
    first = (share.units.start - part.first_unit) // part.grain
    table = tables[share.part][:, :, first : first + len(share.units) // part.grain]
    return table if family == link.layers else table[np.searchsorted(family, link.layers)]


def verify(route: Route, extent: Extent, ours: Digests, manifests: Mapping[int, bytes]) -> None:
    """Raise, naming the first place, unless all that was loaded has the digest that P gave it."""
    theirs = {r: _from_manifest(manifests[r], route.sources[r], extent.end) for r in route.ranks}
    for link in route.links:
        here = ours[link.target], route.target.families[link.target]
        there = theirs[link.rank][link.source], route.sources[link.rank].families[link.source]
        for share in (*link.direct, *link.staged):
            found = _select(*here, link, share, share.target)
            expected = _select(*there, link, share, share.source)
            # P's runs start at token 0 or at the window, and ours after the prefix hit.
            expected = expected[:, expected.shape[1] - found.shape[1] :]
            if found.tobytes() == expected.tobytes():
                continue
            row, run, unit_set = np.argwhere(found != expected)[0]
            place = f"{route.target.layers[link.layers[row]].name} {share.target.name}"
            place += f", head or group {share.units.start // share.target.grain + unit_set}"
            if not extent.groups[link.target.group].recurrent:
                live = extent.positions(link.target, share.target)
                first = (live.start // RUN_TOKENS + run) * RUN_TOKENS
                place += f", tokens {max(first, live.start)}"
                place += f" to {min(first + RUN_TOKENS, live.stop) - 1}"
            raise LoadFailure(Cause.DIGEST, f"{place} differs from P's rank {link.rank}")
