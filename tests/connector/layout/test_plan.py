import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from hybridkv.connector.layout.digest import digest, to_manifest, verify
from hybridkv.connector.layout.plan import MIN_RUN_BYTES, Route
from tests.connector.caches import (
    FULL,
    MAMBA,
    WINDOW,
    Cache,
    Model,
    Shape,
    allocate,
    models,
    prefilled,
    shapes,
)


def copy_runs(runs, source, target):
    """Play the reads, and count the writes to each byte. A stray address raises."""
    sources, targets = source.reshape(-1), target.reshape(-1)
    writes = np.zeros(len(targets), dtype=np.int32)
    for start, to, size in zip(*(column.tolist() for column in runs), strict=True):
        start, to = start - source.ctypes.data, to - target.ctypes.data
        assert size > 0
        assert 0 <= start <= len(sources) - size
        assert 0 <= to <= len(targets) - size
        targets[to : to + size] = sources[start : start + size]
        writes[to : to + size] += 1
    return writes


def play(plan, sources, cache, extent):
    """Returns how many bytes were written to the cache, each at most once by the direct reads."""
    writes = np.zeros(cache.pool.size, dtype=np.int32)
    for rank, runs in plan.direct.items():
        writes += copy_runs(runs, sources[rank].pool, cache.pool)
    assert writes.max() <= 1
    written, memory = int(writes.sum()), cache.memory()
    for staged_read in plan.staged_reads:
        staging = np.full(staged_read.size, 255, dtype=np.uint8)
        reads = staged_read.runs.shifted(0, staging.ctypes.data)
        assert copy_runs(reads, sources[staged_read.rank].pool, staging).max() == 1
        memory.unpack(staged_read, torch.from_numpy(staging), extent)
        written += (
            len(staged_read.positions)
            * len(staged_read.share.units)
            * staged_read.share.target.cell
        )
    return written


def plan_for(model, p_shape, d_shape, end, held=0, rank=0, seed=None, **options):
    state = model.state(end)
    sources, p_table = prefilled(model, p_shape, state, end, seed)
    table, num_blocks = allocate(d_shape, end, None if seed is None else seed + 1)
    cache, expected = (Cache(model, d_shape, rank, num_blocks) for _ in range(2))
    expected.put(state, table, held, end)
    route = Route([source.map for source in sources], cache.map, rank, d_shape.tp)
    extent = cache.extent(table, held, end)
    plan = route.plan(sources[0].extent(p_table, held, end), extent, **options)
    return plan, sources, cache, extent, expected


@settings(max_examples=250)
@given(
    models,
    shapes,
    shapes,
    st.integers(1, 170),
    st.integers(0, 3),
    st.integers(0, 7),
    st.none() | st.integers(0, 99),
    st.sampled_from([1, 1 << 20]),
)
@example(Model(groups=1), Shape(tp=1), Shape(tp=2), 64, 0, 1, None, 1 << 20)
@example(Model(kv_heads=8), Shape(tp=8, block=80), Shape(block=48), 161, 1, 0, 3, 1)
def test_every_live_byte_is_written_once_from_its_address_and_no_other(
    model, p_shape, d_shape, end, hit_blocks, rank, seed, staging_bytes
):
    held = min(hit_blocks, (end - 1) // d_shape.block) * d_shape.block
    plan, sources, cache, extent, expected = plan_for(
        model, p_shape, d_shape, end, held, rank % d_shape.tp, seed, staging_bytes=staging_bytes
    )
    written = play(plan, sources, cache, extent)
    assert np.array_equal(cache.pool, expected.pool)
    # All of the live bytes changed, so with no more writes than that none was written twice.
    assert written == np.count_nonzero(expected.pool != 255)

    cache.memory().zero_unwritten(extent)
    expected.zero_around(extent.table, held, end)
    assert np.array_equal(cache.pool, expected.pool)


@settings(max_examples=40)
@given(models, shapes.filter(lambda shape: not shape.drafts), st.integers(1, 170))
def test_equal_engines_move_exactly_the_live_bytes_with_no_staging(model, shape, end):
    plan, *_, expected = plan_for(model, shape, shape, end, seed=1)
    assert plan.num_bytes == np.count_nonzero(expected.pool != 255)
    assert not plan.staged_reads


@pytest.mark.parametrize("channel_major", [True, False])
def test_a_recurrent_page_is_one_read(channel_major):
    shape = Shape(channel_major=channel_major, padding=64)
    plan, *_ = plan_for(Model(layers=(MAMBA, MAMBA)), shape, shape, 50)
    assert plan.num_descriptors == 2


@pytest.mark.parametrize(
    ("p_shape", "d_shape"),
    [
        (Shape(head_major=False), Shape(head_major=True)),
        (Shape(head_major=True), Shape(head_major=False)),
        (Shape(head_major=False), Shape(head_major=False, tp=2)),
    ],
)
def test_short_runs_are_staged(p_shape, d_shape):
    model = Model(kv_heads=2, kv_cell=512, layers=(FULL,))
    plan, *_ = plan_for(model, p_shape, d_shape, 160, seed=1)
    assert not plan.direct
    assert plan.num_descriptors <= 5
    assert min(staged_read.runs.size.min() for staged_read in plan.staged_reads) >= MIN_RUN_BYTES


def test_a_transposed_conv_state_takes_one_read_a_part():
    plan, *_ = plan_for(Model(layers=(MAMBA,)), Shape(channel_major=False), Shape(), 5)
    assert plan.num_descriptors == 4


@settings(max_examples=30)
@given(st.integers(1, 170), st.integers(0, 3))
def test_blocks_that_cannot_be_split_move_whole_and_are_not_zeroed(end, hit_blocks):
    model, shape = Model(layers=(FULL, WINDOW)), Shape(kernel_blocks=2)
    held = min(hit_blocks, (end - 1) // shape.block) * shape.block
    (p_table, num_blocks), (table, _) = allocate(shape, end, 1), allocate(shape, end, 2)
    source, cache, expected = (Cache(model, shape, 0, num_blocks) for _ in range(3))
    source.pool[:] = np.random.default_rng(0).integers(1, 255, source.pool.shape)
    for side in (source, cache):
        side.groups = tuple(replace(group, whole_blocks=True) for group in side.groups)
        side.map = replace(side.map, groups=side.groups)
    for kind in model.layers:
        for column in {token // shape.block for token in cache.live_tokens(kind, held, end)}:
            expected.pool[0, table[kind][column]] = source.pool[0, p_table[kind][column]]

    route, extent = Route([source.map], cache.map, 0, 1), cache.extent(table, held, end)
    play(route.plan(source.extent(p_table, held, end), extent), [source], cache, extent)
    cache.memory().zero_unwritten(extent)
    assert np.array_equal(cache.pool, expected.pool)
    manifest = to_manifest(digest(source.memory(), source.extent(p_table, 0, end)))
    verify(route, extent, digest(cache.memory(), extent), {0: manifest})


def test_replicas_share_the_load():
    model, shape = Model(kv_heads=1, layers=(FULL,)), Shape(tp=4)
    ranks = [list(plan_for(model, shape, shape, 9, rank=rank)[0].direct) for rank in range(4)]
    assert ranks == [[0], [1], [2], [3]]
