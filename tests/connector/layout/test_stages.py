"""Either engine may be a pipeline, whose ranks each hold some of the layers."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from hybridkv.connector.control import wire
from hybridkv.connector.failures import LoadFailure
from hybridkv.connector.layout.digest import digest, to_manifest, verify
from hybridkv.connector.layout.plan import Route
from hybridkv.connector.pull.peers import Local, check_compatible
from tests.connector.caches import Cache, Model, Shape, allocate, models, prefilled, shapes
from tests.connector.layout.test_plan import play

END, LAYERS = 70, len(Model().layers)
cuts = st.sets(st.integers(1, LAYERS - 1), max_size=2).map(sorted)


def stages_of(cuts):
    return list(map(slice, [0, *cuts], [*cuts, LAYERS]))


def of_stage(cache, stage):
    cache.map = replace(cache.map, layers=cache.map.layers[stage])
    return cache


def pipeline(model, shape, cuts):
    """P's ranks and its table. Each stage's pool has all layers, but its map names only its own."""
    ranks = []
    for stage in stages_of(cuts):
        caches, table = prefilled(model, shape, model.state(END), END, seed=1)
        ranks += [of_stage(cache, stage) for cache in caches]
    return ranks, table


@settings(max_examples=40)
@given(models, shapes, shapes, cuts, cuts, st.integers(0, 7))
def test_the_stages_of_d_load_and_check_all_state(model, p_shape, d_shape, p_cuts, d_cuts, rank):
    sources, p_table = pipeline(model, p_shape, p_cuts)
    table, num_blocks = allocate(d_shape, END, seed=2)
    rank %= d_shape.tp
    cache, expected = (Cache(model, d_shape, rank, num_blocks) for _ in range(2))
    expected.put(model.state(END), table, 0, END)
    whole, extent, theirs = (
        cache.map,
        cache.extent(table, 0, END),
        sources[0].extent(p_table, 0, END),
    )
    for stage in stages_of(d_cuts):
        cache.map = replace(whole, layers=whole.layers[stage])
        route = Route([source.map for source in sources], cache.map, rank, d_shape.tp)
        manifests = {r: to_manifest(digest(sources[r].memory(), theirs)) for r in route.ranks}
        with pytest.raises(LoadFailure, match="differs from P's rank"):
            verify(route, extent, digest(cache.memory(), extent), manifests)
        play(route.plan(theirs, extent), sources, cache, extent)
        verify(route, extent, digest(cache.memory(), extent), manifests)
    assert np.array_equal(cache.pool, expected.pool)


@pytest.mark.parametrize(
    ("second_stage", "elsewhere", "refusal"),
    [
        (Model(), 3, None),
        (Model(), 2, "number of cached layers is 5 on P and 4 on D"),
        (Model(kv_cell=8), 3, "layer.4 kv shape"),
    ],
)
def test_the_handshake_covers_every_stage(second_stage, elsewhere, refusal):
    ranks = pipeline(Model(), Shape(), [3])[0][0], pipeline(second_stage, Shape(), [3])[0][1]
    engine = wire.Engine({}, True, [wire.Worker(b"", "DRAM", 0, rank.map) for rank in ranks])
    last = of_stage(Cache(Model(), Shape(), 0, 9), slice(3, None))
    local = Local(last.map, 0, 1, {}, True, elsewhere)
    if refusal is None:
        check_compatible(engine, local)
        return
    with pytest.raises(LoadFailure, match=refusal):
        check_compatible(engine, local)
