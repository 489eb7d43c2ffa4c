import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from hybridkv.connector.failures import Cause, LoadFailure
from hybridkv.connector.layout.digest import digest, to_manifest, verify
from hybridkv.connector.layout.plan import Route
from tests.connector.caches import Cache, Model, Shape, allocate, models, prefilled, shapes
from tests.connector.plain_digest import plain_digest


class Arrival:
    """One rank of D holding `state` as if it had loaded it, and P's manifests."""

    def __init__(self, model, p_shape, d_shape, end, held=0, rank=0):
        self.state = model.state(end)
        sources, p_table = prefilled(model, p_shape, self.state, end, seed=1)
        self.table, num_blocks = allocate(d_shape, end, seed=2)
        self.cache = Cache(model, d_shape, rank, num_blocks)
        self.extent = self.cache.extent(self.table, held, end)
        self.route = Route([source.map for source in sources], self.cache.map, rank, d_shape.tp)
        self.manifests = {
            r: to_manifest(digest(sources[r].memory(), sources[r].extent(p_table, 0, end)))
            for r in self.route.ranks
        }
        self.store()

    def store(self):
        self.cache.put(self.state, self.table, self.extent.held, self.extent.end)

    def verify(self):
        verify(self.route, self.extent, digest(self.cache.memory(), self.extent), self.manifests)


@settings(max_examples=60)
@given(models, shapes, shapes, st.integers(1, 120), st.integers(0, 2), st.integers(0, 2**32))
def test_any_live_bit_counts_and_no_dead_byte_does(model, p_shape, d_shape, end, hit, pick):
    held = min(hit, (end - 1) // d_shape.block) * d_shape.block
    arrival = Arrival(model, p_shape, d_shape, end, held, pick % d_shape.tp)
    pool = arrival.cache.pool.reshape(-1)
    live = np.flatnonzero(pool != 255)
    pool[pool == 255] = pick % 255
    arrival.verify()
    pool[live[pick % len(live)]] ^= 1 << pick % 8
    with pytest.raises(LoadFailure) as raised:
        arrival.verify()
    assert raised.value.cause is Cause.DIGEST


@settings(max_examples=40)
@given(models, shapes, st.integers(1, 120), st.integers(0, 119))
# Cells of an odd size are read as bytes.
@example(Model(1, 131, mamba_heads=1, head_dim=90), Shape(kernel_blocks=2), 50, 19)
def test_the_compiled_loop_follows_the_definition(model, shape, end, held):
    table, num_blocks = allocate(shape, end, seed=1)
    cache = Cache(model, shape, end % shape.tp, num_blocks)
    cache.pool[:] = np.random.default_rng(0).integers(0, 256, cache.pool.shape, dtype=np.uint8)
    state = cache.memory(), cache.extent(table, held % end, end)
    assert to_manifest(digest(*state)) == to_manifest(plain_digest(*state))


def test_a_wild_block_is_never_read():
    arrival = Arrival(Model(), Shape(), Shape(), 50)
    arrival.extent.table[0][0] = arrival.cache.map.num_blocks
    with pytest.raises(LoadFailure, match="lacks a block"):
        arrival.verify()


@pytest.mark.parametrize(
    ("layer", "part", "one", "other", "named"),
    [
        (1, "kv", (17, 0), (18, 0), "layer.1 kv, head or group 0, tokens 16 to 31"),
        (1, "kv", (1, 1), (17, 1), "layer.1 kv, head or group 1, tokens 0 to 15"),
        (2, "kv", (49, 0), (49, 1), "layer.2 kv, head or group 0, tokens 48 to 49"),
        (0, "conv.x", (0, 5), (1, 5), "layer.0 conv.x, head or group 1"),
        (3, "conv.C", (2, 0), (2, 1), "layer.3 conv.C, head or group 0"),
        (3, "ssm", (0, 6), (0, 7), "layer.3 ssm, head or group 6"),
    ],
)
def test_swapped_cells_are_found_and_named(layer, part, one, other, named):
    arrival = Arrival(Model(), Shape(tp=2), Shape(head_major=False), 50)
    cells = arrival.state[layer][part]
    cells[one], cells[other] = cells[other].copy(), cells[one].copy()
    arrival.store()
    with pytest.raises(LoadFailure, match=named):
        arrival.verify()


def test_sign_flips_do_not_cancel():
    arrival = Arrival(Model(), Shape(), Shape(), 50)
    arrival.state[0]["ssm"][0, 0, 7::8] ^= 0x80
    arrival.store()
    with pytest.raises(LoadFailure):
        arrival.verify()


@pytest.mark.parametrize("change", [lambda m: b"", lambda m: m[:-8], lambda m: m + bytes(8)])
def test_a_manifest_of_another_size_is_no_pass(change):
    arrival = Arrival(Model(), Shape(), Shape(), 50)
    arrival.manifests[0] = change(arrival.manifests[0])
    with pytest.raises(LoadFailure, match="manifest"):
        arrival.verify()
