"""Caches with no engine. `put` finds each cell by reshaping pages as vLLM does, never from a Part's
strides, so it is a second witness to the connector's arithmetic."""

from dataclasses import dataclass

import numpy as np
import torch
from hypothesis import strategies as st
from msgspec.structs import replace

from hybridkv.connector.layout import addresses
from hybridkv.connector.layout.addresses import Extent, Group, Layer, Page, RankMap, Segment
from hybridkv.connector.layout.memory import Memory

TAPS = 3
FULL, WINDOW, MAMBA = range(3)


@dataclass(frozen=True)
class Model:
    kv_heads: int = 2
    kv_cell: int = 64
    window: int = 40
    mamba_heads: int = 8
    head_dim: int = 4
    groups: int = 1
    state_size: int = 6
    itemsize: int = 2
    layers: tuple[int, ...] = (MAMBA, FULL, WINDOW, MAMBA, FULL)

    @property
    def ssm_cell(self):
        return self.head_dim * self.state_size * self.itemsize

    def state(self, tokens, seed=0):
        """Per layer and part, bytes by [position, unit, byte]. None is 0 or 255."""
        random = np.random.default_rng(seed)
        attention = {"kv": (tokens, self.kv_heads, self.kv_cell)}
        mamba = {
            "conv.x": (TAPS, self.mamba_heads * self.head_dim, self.itemsize),
            "conv.B": (TAPS, self.groups * self.state_size, self.itemsize),
            "conv.C": (TAPS, self.groups * self.state_size, self.itemsize),
            "ssm": (1, self.mamba_heads, self.ssm_cell),
        }
        return [
            {
                part: random.integers(1, 255, shape, dtype=np.uint8)
                for part, shape in (mamba if kind == MAMBA else attention).items()
            }
            for kind in self.layers
        ]


@dataclass(frozen=True)
class Shape:
    tp: int = 1
    block: int = 32
    kernel_blocks: int = 1
    head_major: bool = True
    channel_major: bool = True
    drafts: int = 0
    padding: int = 0


models = st.builds(
    Model,
    kv_heads=st.sampled_from([1, 2, 8]),
    kv_cell=st.sampled_from([8, 64, 512]),
    window=st.integers(2, 70),
    groups=st.sampled_from([1, 8]),
    itemsize=st.sampled_from([2, 4]),
)
shapes = st.builds(
    Shape,
    tp=st.sampled_from([1, 2, 4, 8]),
    block=st.sampled_from([16, 32, 48, 80]),
    kernel_blocks=st.sampled_from([1, 2]),
    head_major=st.booleans(),
    channel_major=st.booleans(),
    drafts=st.sampled_from([0, 2]),
    padding=st.sampled_from([0, 64]),
)


def _own(count, rank, tp):
    if count < tp:
        return [rank // (tp // count)]
    return np.array_split(np.arange(count), tp)[rank].tolist()


class Cache:
    """One rank's pool, in which the three groups overlay each other. It starts as all 255."""

    def __init__(self, model, shape, rank, num_blocks):
        self.model, self.shape, self.rank = model, shape, rank
        self.heads = _own(model.kv_heads, rank, shape.tp)
        self.mamba_heads = _own(model.mamba_heads, rank, shape.tp)
        self.state_groups = _own(model.groups, rank, shape.tp)
        self.channels = (
            len(self.mamba_heads) * model.head_dim + 2 * len(self.state_groups) * model.state_size
        )
        self.conv_bytes = self.channels * (TAPS + shape.drafts) * model.itemsize
        self.ssm_offset = self.conv_bytes + -self.conv_bytes % 4
        needed = max(
            self.ssm_offset + len(self.mamba_heads) * model.ssm_cell,
            shape.block * len(self.heads) * model.kv_cell,
        )
        page = needed + -needed % 8 + shape.padding
        slots = max(model.layers.count(kind) for kind in model.layers)
        self.pool = np.full((slots, num_blocks, page), 255, dtype=np.uint8)
        self.groups = (
            Group(shape.block),
            Group(shape.block, reach=model.window - 1),
            Group(shape.block, recurrent=True),
        )
        layers = tuple(
            Layer(f"layer.{index}", self._pages(index).ctypes.data, self._describe(kind, page))
            for index, kind in enumerate(model.layers)
        )
        self.map = RankMap(self.groups, num_blocks, layers)

    def memory(self):
        return Memory(self.map, [torch.from_numpy(self.pool.reshape(-1))])

    def copied_to(self, device, allocations=1):
        """vLLM's extensible cache has several allocations, and its plain one has one."""
        pieces = [it.reshape(-1) for it in np.array_split(self.pool, allocations) if it.size]
        segments = [torch.from_numpy(piece).to(device, copy=True) for piece in pieces]
        layers = tuple(
            replace(layer, address=segment.data_ptr() + offset)
            for layer in self.map.layers
            for piece, segment in zip(pieces, segments, strict=True)
            if 0 <= (offset := layer.address - piece.ctypes.data) < piece.size
        )
        return Memory(replace(self.map, layers=layers), segments)

    def extent(self, table, held, end):
        return Extent(self.groups, table, held, end)

    def _pages(self, layer):
        return self.pool[self.model.layers[:layer].count(self.model.layers[layer])]

    def _describe(self, kind, page):
        model, shape = self.model, self.shape
        if kind != MAMBA:
            tokens, cell = shape.block // shape.kernel_blocks, model.kv_cell
            part = addresses.attention_part(
                dtype="bytes",
                total_heads=model.kv_heads,
                heads=addresses.shard(model.kv_heads, self.rank, shape.tp),
                tokens=tokens,
                cell=cell,
                head_stride=tokens * cell if shape.head_major else cell,
                token_stride=cell if shape.head_major else len(self.heads) * cell,
            )
            return Page(kind, page, (part,), shape.kernel_blocks)
        place = {"rank": self.rank, "tp": shape.tp, "dtype": f"{model.itemsize} bytes"}
        conv = addresses.conv_parts(
            [
                Segment("conv.x", model.mamba_heads, model.head_dim),
                Segment("conv.B", model.groups, model.state_size),
                Segment("conv.C", model.groups, model.state_size),
            ],
            itemsize=model.itemsize,
            taps=TAPS,
            stored_taps=TAPS + shape.drafts,
            channel_major=shape.channel_major,
            **place,
        )
        ssm = addresses.ssm_part(
            total_heads=model.mamba_heads, cell=model.ssm_cell, offset=self.ssm_offset, **place
        )
        return Page(kind, page, (*conv, ssm))

    def live_tokens(self, kind, held, end):
        return range(max(held, end - self.model.window + 1 if kind == WINDOW else 0), end)

    def token(self, layer, table, token):
        """[head, byte], writable."""
        shape, heads = self.shape, len(self.heads)
        page = self._pages(layer)[table[self.model.layers[layer]][token // shape.block]]
        tokens = shape.block // shape.kernel_blocks
        kernel, slot = divmod(token % shape.block, tokens)
        cells = page.reshape(shape.kernel_blocks, -1)[kernel, : tokens * heads * self.model.kv_cell]
        if shape.head_major:
            return cells.reshape(heads, tokens, -1)[:, slot]
        return cells.reshape(tokens, heads, -1)[slot]

    def put(self, state, table, held, end):
        """Store this rank's shard of what is live, and nothing else."""
        model = self.model
        for layer, kind in enumerate(model.layers):
            parts = state[layer]
            if kind != MAMBA:
                own = parts["kv"][:, self.heads]
                for token in self.live_tokens(kind, held, end):
                    self.token(layer, table, token)[:] = own[token]
                continue
            page = self._pages(layer)[table[MAMBA][(end - 1) // self.shape.block]]
            conv = page[: self.conv_bytes]
            if self.shape.channel_major:
                conv = conv.reshape(self.channels, -1, model.itemsize).swapaxes(0, 1)
            else:
                conv = conv.reshape(-1, self.channels, model.itemsize)
            pieces = [
                parts[name].reshape(TAPS, count, -1)[:, own].reshape(TAPS, -1, model.itemsize)
                for name, count, own in (
                    ("conv.x", model.mamba_heads, self.mamba_heads),
                    ("conv.B", model.groups, self.state_groups),
                    ("conv.C", model.groups, self.state_groups),
                )
            ]
            conv[:TAPS] = np.concatenate(pieces, axis=1)
            ssm = parts["ssm"][0, self.mamba_heads].ravel()
            page[self.ssm_offset :][: len(ssm)] = ssm

    def zero_around(self, table, held, end):
        """Zero the dead slots of every attention block that holds a loaded token, but no hit."""
        block = self.shape.block
        for layer, kind in enumerate(self.model.layers):
            live = self.live_tokens(kind, held, end)
            if kind != MAMBA and live:
                before = range(max(live.start // block * block, held), live.start)
                for token in (*before, *range(end, end + -end % block)):
                    self.token(layer, table, token)[:] = 0


def allocate(shape, end, seed=None):
    """A block table, in order or shuffled, and a pool size that holds it."""
    columns = -(-end // shape.block)
    ids = np.arange(1, 3 * columns + 1)
    if seed is not None:
        np.random.default_rng(seed).shuffle(ids)
    return ids.reshape(3, columns).tolist(), 3 * columns + 2


def prefilled(model, shape, state, end, seed=None):
    table, num_blocks = allocate(shape, end, seed)
    caches = [Cache(model, shape, rank, num_blocks) for rank in range(shape.tp)]
    for cache in caches:
        cache.put(state, table, 0, end)
    return caches, table
