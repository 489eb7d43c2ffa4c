"""The digests of `digest.py` on a GPU: one Triton kernel, which reads the pages where they lie.

There is one launch for each part of each shape of page, however many layers, cache groups and
tokens there are. The device holds only the live block ids and the digests. This has run under
Triton's interpreter, and never on a GPU.
"""

import math
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import msgspec
import numpy as np
import torch
import triton
import triton.language as tl

from hybridkv.connector.layout.addresses import Extent, Group, Page, check_table
from hybridkv.connector.layout.digest import RUN_TOKENS, Digests, _keys, _num_runs, _state_keys
from hybridkv.connector.layout.memory import Memory

# With Triton's four warps, each thread has four loads of 16 bytes in flight.
_TILE_WORDS = 2048
_TILE_ROWS = 256
_LOAD_BYTES = 16


# Nothing that varies with the request is specialized on, so no request waits for the compiler.
@triton.jit(do_not_specialize=["table_start", "out_start", "columns", "start", "stop", "runs"])
def digest_part(  # type: ignore[no-untyped-def]
    cache,
    layers,
    word_keys,
    row_keys,
    tables,
    out,
    table_start,
    out_start,
    columns,
    start,
    stop,
    runs,
    RUN: tl.constexpr,
    SETS: tl.constexpr,
    GRAIN: tl.constexpr,
    WORDS: tl.constexpr,
    POSITIONS: tl.constexpr,
    KERNEL_BLOCKS: tl.constexpr,
    KERNEL_STRIDE: tl.constexpr,
    POSITION_STRIDE: tl.constexpr,
    UNIT_STRIDE: tl.constexpr,
    LAYER_ALIGNMENT: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_WORDS: tl.constexpr,
):
    """Each program makes one digest, of the cells of `RUN` positions by `GRAIN` units.

    A row is one such cell. Only positions in [start, stop) count. `layers` has each layer's offset
    from `cache` and its row of `tables`, whose columns begin with the block of `start`. Offsets and
    strides are in words.
    """
    program = tl.program_id(0)
    layer = program // SETS // runs
    first_position = (start // RUN + program // SETS % runs) * RUN
    first_unit = program % SETS * GRAIN
    pages = cache + tl.multiple_of(tl.load(layers + 2 * layer), LAYER_ALIGNMENT)
    table = tables + table_start + tl.load(layers + 2 * layer + 1) * columns
    first_column = start // (POSITIONS * KERNEL_BLOCKS)

    total = tl.zeros((TILE_ROWS, TILE_WORDS), tl.int64)
    for first_row in range(0, RUN * GRAIN, TILE_ROWS):
        row = first_row + tl.arange(0, TILE_ROWS)
        position = first_position + row // GRAIN
        live = (row < RUN * GRAIN) & (position >= start) & (position < stop)
        index = position // POSITIONS
        block = tl.load(table + (index // KERNEL_BLOCKS - first_column), mask=live, other=0)
        cells = pages + (
            (block * KERNEL_BLOCKS + index % KERNEL_BLOCKS) * KERNEL_STRIDE
            + (position % POSITIONS).to(tl.int64) * POSITION_STRIDE
            + (first_unit + row % GRAIN).to(tl.int64) * UNIT_STRIDE
        )
        sums = tl.zeros((TILE_ROWS, TILE_WORDS), tl.int64)
        for first_word in range(0, WORDS, TILE_WORDS):
            word = first_word + tl.arange(0, TILE_WORDS)
            mask = live[:, None] & (word < WORDS)[None, :]
            values = tl.load(cells[:, None] + word[None, :], mask=mask, other=0)
            keys = tl.load(word_keys + word, mask=word < WORDS, other=0)
            sums += values.to(tl.int64) * keys[None, :]
        total += sums * tl.load(row_keys + row, mask=live, other=0)[:, None]
    tl.store(out + out_start + program, tl.sum(total))


@dataclass(frozen=True)
class Launch:
    """One part of all the layers whose pages are alike but for their cache group."""

    pages: list[Page]
    part: int
    num_layers: int
    tensors: tuple[torch.Tensor, ...]
    constants: dict[str, int]


_launches: WeakKeyDictionary[Memory, list[Launch]] = WeakKeyDictionary()


def launches_of(memory: Memory) -> list[Launch]:
    if memory not in _launches:
        alike: dict[tuple[Group, Page], list[Page]] = {}
        for page in memory.map.families:
            shape = memory.map.groups[page.group], msgspec.structs.replace(page, group=0)
            alike.setdefault(shape, []).append(page)
        _launches[memory] = [
            _plan(memory, pages, part)
            for pages in alike.values()
            for part in range(len(pages[0].parts))
        ]
    return _launches[memory]


def _plan(memory: Memory, pages: list[Page], index: int) -> Launch:
    page, part = pages[0], pages[0].parts[index]
    views = [
        (memory.views[layer][index], table_row)
        for table_row, one in enumerate(pages)
        for layer in memory.map.families[one]
    ]
    cache = views[0][0]
    width, words = cache.element_size(), cache.shape[-1]
    layers = [((view.data_ptr() - cache.data_ptr()) // width, row) for view, row in views]
    if memory.map.groups[page.group].recurrent:
        row_keys = _state_keys(part.positions, part.grain)
    else:
        row_keys = _keys("position", RUN_TOKENS)[:, None]
    run, grain = row_keys.shape
    tile_rows = min(triton.next_power_of_2(run * grain), _TILE_ROWS)
    constants = {
        "RUN": run,
        "SETS": part.units // grain,
        "GRAIN": grain,
        "WORDS": words,
        "POSITIONS": part.positions,
        "KERNEL_BLOCKS": page.kernel_blocks,
        "KERNEL_STRIDE": cache.stride(0),
        "POSITION_STRIDE": cache.stride(1),
        "UNIT_STRIDE": cache.stride(2),
        "LAYER_ALIGNMENT": math.gcd(_LOAD_BYTES // width, *(offset for offset, _ in layers)),
        "TILE_ROWS": tile_rows,
        "TILE_WORDS": min(triton.next_power_of_2(words), _TILE_WORDS // tile_rows),
    }
    fixed = memory.indices(np.array(layers, dtype=np.int64), _keys("word", words), row_keys)
    return Launch(pages, index, len(layers), (cache, *fixed), constants)


def queue_digests(memory: Memory, extent: Extent) -> tuple[torch.Tensor, list[tuple[int, ...]]]:
    """Returns all digests, on the device, and the shape of each launch's. It does not wait."""
    # A wild block id would be an illegal access, which ends the engine.
    check_table("this engine", extent, memory.map.num_blocks)
    tables = []
    shapes: list[tuple[int, ...]] = []
    calls: list[tuple[Launch, int, list[int]]] = []
    table_size = out_size = 0
    for launch in launches_of(memory):
        page = launch.pages[0]
        group = memory.map.groups[page.group]
        live = extent.positions(page, page.parts[launch.part])
        columns = group.live_columns(extent.held, extent.end)
        runs = _num_runs(live, group.recurrent)
        shapes.append((launch.num_layers, runs, launch.constants["SETS"]))
        if runs:
            scalars = [table_size, out_size, len(columns), live.start, live.stop, runs]
            calls.append((launch, math.prod(shapes[-1]), scalars))
            tables += [extent.table[it.group][columns.start : columns.stop] for it in launch.pages]
            table_size += len(launch.pages) * len(columns)
            out_size += math.prod(shapes[-1])
    out = torch.empty(out_size, dtype=torch.int64, device=memory.device)
    if calls:
        ids = torch.from_numpy(np.concatenate(tables))
        if memory.device.type == "cuda":
            # A copy from pageable memory would wait for the stream.
            ids = ids.pin_memory().to(memory.device, non_blocking=True)
        kernel: Any = digest_part
        for launch, programs, scalars in calls:
            kernel[(programs,)](*launch.tensors, ids, out, *scalars, **launch.constants)
    return out, shapes


def digest_on_device(memory: Memory, extent: Extent) -> Digests:
    """Runs on the current stream, and waits once, for the result."""
    out, shapes = queue_digests(memory, extent)
    on_host = out.to("cpu", non_blocking=True)
    memory.wait(memory.fence())
    values, used = on_host.numpy(), 0
    digests: Digests = {page: [] for page in memory.map.families}
    for launch, (_, runs, sets) in zip(launches_of(memory), shapes, strict=True):
        for page in launch.pages:
            layers = len(memory.map.families[page])
            start, used = used, used + layers * runs * sets
            digests[page].append(values[start:used].reshape(layers, runs, sets))
    return digests
