"""Digests bound to addresses: equal in any layout, and different when bytes change places.

P cannot know D's shard or prefix hit, so there is one digest per layer, part, head and run of
`RUN_TOKENS` tokens. Each is a sum, modulo 2**64, of the state's words (32 bits at most) times odd
keys chosen by the word's place in its cell, its unit and its position. So any change within one
word always shows, and being a sum it takes a few array operations on any device. It guards against
accidents, not against someone who knows the keys.
"""

import functools
import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from hybridkv.connector.failures import Cause, LoadFailure
from hybridkv.connector.layout.addresses import Extent, Ints, Page, Part, RankMap, check_table
from hybridkv.connector.layout.memory import Memory
from hybridkv.connector.layout.plan import Route, Share

RUN_TOKENS = 16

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


@dataclass(frozen=True)
class _HostPlan:
    """What the loop needs that is the same for every request. Jobs are in a manifest's order."""

    jobs: np.ndarray
    keys: tuple[Ints, Ints, Ints]


_host_plans: WeakKeyDictionary[Memory, _HostPlan] = WeakKeyDictionary()


def _plan_on_host(memory: Memory) -> _HostPlan:
    from hybridkv.connector.layout.digest_loop import JOB, in_halves

    rows = []
    for page, layers in memory.map.families.items():
        recurrent = memory.map.groups[page.group].recurrent
        for index, part in enumerate(page.parts):
            for layer in layers:
                view = memory.views[layer][index]
                cells = view.data_ptr(), view.element_size(), view.shape[-1]
                sets = part.grain, part.units // part.grain
                blocks = part.positions, page.kernel_blocks
                strides = page.kernel_stride, part.position_stride, part.unit_stride
                rows.append((layer, page.group, recurrent, *cells, *sets, *blocks, *strides))
    jobs = np.array(rows, dtype=JOB)
    taps = jobs["positions"] * jobs["recurrent"]
    return _HostPlan(
        jobs,
        (
            in_halves(_keys("word", int(jobs["words"].max()))),
            _keys("position", int(taps.max(initial=RUN_TOKENS))),
            _keys("unit", int(jobs["grain"].max())),
        ),
    )


class HostDigests:
    """The digests of state in host memory, made some layers at a time."""

    def __init__(self, memory: Memory, extent: Extent) -> None:
        # A wild block id would end the engine.
        check_table("this engine", extent, memory.map.num_blocks)
        if memory not in _host_plans:
            _host_plans[memory] = _plan_on_host(memory)
        self._memory, self._plan = memory, _host_plans[memory]
        groups, jobs = memory.map.groups, self._plan.jobs
        live = [group.live_tokens(extent.held, extent.end) for group in groups]
        self._live = np.array([(it.start, it.stop) if it else (0, 0) for it in live])
        columns = [group.live_columns(extent.held, extent.end) for group in groups]
        self._tables = np.zeros((len(groups), max(map(len, columns))), dtype=np.int64)
        for row, ids, used in zip(self._tables, extent.table, columns, strict=True):
            row[: len(used)] = ids[used.start : used.stop]
        self._runs = [
            _num_runs(it, group.recurrent) for it, group in zip(live, groups, strict=True)
        ]
        sizes = np.array(self._runs)[jobs["group"]] * jobs["sets"]
        ends = sizes.cumsum()
        self._starts, self._values = ends - sizes, np.zeros(ends[-1], dtype=np.int64)
        self._is_left = np.ones(len(memory.map.layers), dtype=bool)

    def add(self, layers: Ints) -> None:
        from hybridkv.connector.layout.digest_loop import add_sums

        is_wanted = np.zeros_like(self._is_left)
        is_wanted[layers] = True
        where = self._plan.jobs, is_wanted, self._live, self._tables
        add_sums(*where, *self._plan.keys, RUN_TOKENS, self._starts, self._values)
        self._is_left[layers] = False

    def finish(self) -> Digests:
        """Adds the layers that are left."""
        self.add(self._is_left.nonzero()[0])
        digests: Digests = {}
        used = 0
        for page, layers in self._memory.map.families.items():
            tables = digests[page] = []
            for part in page.parts:
                shape = len(layers), self._runs[page.group], part.units // part.grain
                start, used = used, used + math.prod(shape)
                tables.append(self._values[start:used].reshape(shape))
        return digests


def digest(memory: Memory, extent: Extent) -> Digests:
    if memory.on_host:
        return HostDigests(memory, extent).finish()
    # Only an engine on a GPU needs Triton, and only one on the host needs numba.
    from hybridkv.connector.layout.digest_kernel import digest_on_device

    return digest_on_device(memory, extent)


def warm_up(memory: Memory) -> None:
    """Compiles at start, where a failure stops the engine and delays no load."""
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
    tables: Sequence[Ints], family: list[int], layers: list[int], share: Share, part: Part
) -> Ints:
    """The digests of a share, out of those of one side's whole page."""
    first = (share.units.start - part.first_unit) // part.grain
    table = tables[share.part][:, :, first : first + len(share.units) // part.grain]
    return table if family == layers else table[np.searchsorted(family, layers)]


def verify(route: Route, extent: Extent, ours: Digests, manifests: Mapping[int, bytes]) -> None:
    """Raise, naming the first place, unless all that was loaded has the digest that P gave it."""
    theirs = {r: _from_manifest(manifests[r], route.sources[r], extent.end) for r in route.ranks}
    for link in route.links:
        here = ours[link.target], route.target.families[link.target]
        there = theirs[link.rank][link.source], route.sources[link.rank].families[link.source]
        for share in (*link.direct, *link.staged):
            found = _select(*here, link.layers, share, share.target)
            expected = _select(*there, link.source_layers, share, share.source)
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
