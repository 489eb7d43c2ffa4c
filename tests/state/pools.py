"""Caches in many layouts, filled by plain byte arithmetic that shares nothing with the probe."""

import itertools
import random
from dataclasses import dataclass
from types import SimpleNamespace

import torch
from hypothesis import strategies as st

from hybridkv.state.address import Shard
from hybridkv.state.families import mamba2
from hybridkv.state.layer import Layer
from hybridkv.state.paged import LayerSite
from hybridkv.state.snapshot import LocalSnapshot

KEY, VALUE, MAMBA_HEADS, MAMBA_LANES, STATE, TAPS = 3, 2, 4, 2, 3, 3


@dataclass(frozen=True)
class Model:
    tokens: int = 9
    window: int | None = None
    is_chunked: bool = False
    kv_heads: int = 2
    groups: int = 2
    dtype: torch.dtype = torch.float32
    lookahead: int = 0

    def truth(self):
        """Each part as (head, position, lane), with no two rows alike."""
        shapes = {
            "k": (self.kv_heads, self.tokens, KEY),
            "v": (self.kv_heads, self.tokens, VALUE),
            "conv.x": (MAMBA_HEADS, TAPS, MAMBA_LANES),
            "conv.B": (self.groups, TAPS, STATE),
            "conv.C": (self.groups, TAPS, STATE),
            "ssm": (MAMBA_HEADS, MAMBA_LANES, STATE),
        }
        generator = torch.Generator().manual_seed(0)
        return {n: torch.randn(s, generator=generator).to(self.dtype) for n, s in shapes.items()}


@dataclass(frozen=True)
class Layout:
    tp: int = 1
    kernel_block: int = 4
    kernel_blocks_per_block: int = 1
    head_major: bool = True
    taps_last: bool = True
    draft_taps: int = 0
    padding: int = 0
    seed: int = 0

    @property
    def block(self):
        return self.kernel_block * self.kernel_blocks_per_block


models = st.builds(
    Model,
    tokens=st.integers(1, 14),
    window=st.none() | st.integers(2, 9),
    kv_heads=st.sampled_from([1, 2, 4]),
    groups=st.sampled_from([1, 4]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
)
layouts = st.builds(
    Layout,
    tp=st.sampled_from([1, 2, 4]),
    kernel_block=st.integers(1, 4),
    kernel_blocks_per_block=st.integers(1, 3),
    head_major=st.booleans(),
    taps_last=st.booleans(),
    draft_taps=st.integers(0, 2),
    padding=st.integers(0, 3),
    seed=st.integers(0, 99),
)


class Rank:
    """One pool, in which an attention layer and a Mamba2 layer overlay the same pages."""

    def __init__(self, model, layout, rank, truth, device="cpu"):
        self.model, self.layout, self.rank = model, layout, rank
        kv_heads = _held(model.kv_heads, layout.tp, rank)
        groups = _held(model.groups, layout.tp, rank)
        heads = _held(MAMBA_HEADS, layout.tp, rank)
        cell, taps = KEY + VALUE, TAPS + layout.draft_taps
        channels = len(heads) * MAMBA_LANES + 2 * len(groups) * STATE
        state_size = channels * taps + len(heads) * MAMBA_LANES * STATE
        ratio = layout.kernel_blocks_per_block
        kernel_page = max(len(kv_heads) * layout.kernel_block * cell, -(-state_size // ratio))
        kernel_page += layout.padding
        self.page = page = kernel_page * ratio

        columns = -(-model.tokens // layout.block)
        ids = list(range(1, columns + 3))
        random.Random(layout.seed).shuffle(ids)
        self.tables = [ids[:columns], [ids[columns]]]
        generator = torch.Generator().manual_seed(layout.seed + rank)
        self.pool = torch.randn((columns + 3) * page, generator=generator).to(model.dtype)

        head_step, token_step = (layout.kernel_block * cell, cell)
        if not layout.head_major:
            head_step, token_step = cell, len(kv_heads) * cell
        channel_step, tap_step = (taps, 1) if layout.taps_last else (1, channels)

        self.live = {}
        """From an index into the pool to (part, head, position, lane)."""
        first = max(model.tokens - model.window + 1, 0) if model.window else 0
        for (local, head), token, lane in itertools.product(
            enumerate(kv_heads), range(first, model.tokens), range(cell)
        ):
            kernel_block, slot = divmod(token % layout.block, layout.kernel_block)
            index = self.tables[0][token // layout.block] * page + kernel_block * kernel_page
            index += local * head_step + slot * token_step + lane
            self.live[index] = (
                ("k", head, token, lane) if lane < KEY else ("v", head, token, lane - KEY)
            )
        base = self.tables[1][0] * page
        conv = [("conv.x", head, lane) for head in heads for lane in range(MAMBA_LANES)]
        conv += [(f"conv.{s}", g, lane) for s in "BC" for g in groups for lane in range(STATE)]
        for (channel, (name, head, lane)), tap in itertools.product(enumerate(conv), range(TAPS)):
            self.live[base + channel * channel_step + tap * tap_step] = (name, head, tap, lane)
        ssm = itertools.product(heads, range(MAMBA_LANES), range(STATE))
        for index, address in enumerate(ssm, base + channels * taps):
            self.live[index] = ("ssm", *address)
        lists = {name: values.tolist() for name, values in truth.items()}
        values = [lists[name][head][row][lane] for name, head, row, lane in self.live.values()]
        self.pool[list(self.live)] = torch.tensor(values).to(model.dtype)
        self.pool = self.pool.to(device)

        blocks = columns + 3
        cache = self.pool.as_strided(
            (blocks * ratio, len(kv_heads), layout.kernel_block, cell),
            (kernel_page, head_step, token_step, 1),
        )
        conv_view = self.pool.as_strided((blocks, taps, channels), (page, tap_step, channel_step))
        ssm_view = self.pool.as_strided(
            (blocks, len(heads), MAMBA_LANES, STATE),
            (page, MAMBA_LANES * STATE, STATE, 1),
            channels * taps,
        )
        site = {"rank": rank, "tp": layout.tp, "block_size": layout.block}
        attention = Layer(
            site=LayerSite(
                layer="attention",
                group=0,
                window=model.window,
                is_chunked=model.is_chunked,
                lookahead=model.lookahead,
                **site,
            ),
            module=None,
            tensors=(cache,),
        )
        mixer = Layer(
            site=LayerSite(layer="mamba", group=1, **site),
            module=SimpleNamespace(
                conv_kernel_size=TAPS + 1, norm=SimpleNamespace(n_groups=model.groups)
            ),
            tensors=(conv_view, ssm_view),
        )
        fields = {"k": (KEY, model.dtype), "v": (VALUE, model.dtype)}
        self.parts = attention.token_parts(fields, model.kv_heads, {}) + mamba2.split(mixer)

    def reads(self):
        for paged in self.parts:
            span = paged.span(self.model.tokens, self.model.tokens)
            yield paged, span, self.tables[paged.placement.group][paged.columns(span, 0)]


def _held(total, tp, rank):
    if total >= tp:
        return range(rank * (total // tp), (rank + 1) * (total // tp))
    return [rank // (tp // total)]


def engine(model, layout, truth=None):
    return [Rank(model, layout, rank, truth or model.truth()) for rank in range(layout.tp)]


def snapshot(ranks):
    shards, values = [], []
    for paged, span, blocks in itertools.chain(*(rank.reads() for rank in ranks)):
        shards.append(Shard(part=paged.part, start=span[0], stop=span[1], blocks=tuple(blocks)))
        values.append(paged.read(torch.tensor(blocks), span))
    return LocalSnapshot(ranks[0].model.tokens, shards, values.__getitem__)


def damaged(change, model=Model(), layout=Layout()):
    """A snapshot of the model's state after `change` has edited it by address."""
    truth = model.truth()
    change(truth)
    return snapshot(engine(model, layout, truth))


def healthy(model=Model(), layout=Layout()):
    return snapshot(engine(model, layout))
