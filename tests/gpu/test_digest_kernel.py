"""The GPU's digests are the host's. With the CPU standing in, Triton interprets the kernel."""

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from benchmarks import gpu_digest
from hybridkv.connector.failures import LoadFailure
from hybridkv.connector.layout import digest_kernel as kernel
from hybridkv.connector.layout.addresses import Extent
from hybridkv.connector.layout.digest import digest, to_manifest, warm_up
from hybridkv.connector.layout.memory import Memory
from tests.connector.caches import Cache, Model, Shape, allocate, models, shapes
from tests.connector.plain_digest import plain_digest
from tests.probe.test_orderings import never_waiting

pytestmark = pytest.mark.gpu
# On a GPU each layout is compiled anew. Under the interpreter each digest takes milliseconds.
EXAMPLES = 20 if torch.cuda.is_available() else 3


def filled(model, shape, end, rank=0):
    """Dead bytes are random too, and half of all words are negative."""
    table, num_blocks = allocate(shape, end, seed=1)
    cache = Cache(model, shape, rank, num_blocks)
    cache.pool[:] = np.random.default_rng(0).integers(0, 256, cache.pool.shape, dtype=np.uint8)
    return cache, table


def tables_of(digests):
    return [[(it.shape, it.tobytes()) for it in tables] for tables in digests.values()]


def on_host(memory):
    pool = memory.segments[0].to("cpu", copy=True)
    shift = pool.data_ptr() - memory.segments[0].data_ptr()
    layers = tuple(replace(it, address=it.address + shift) for it in memory.map.layers)
    return Memory(replace(memory.map, layers=layers), [pool])


@settings(max_examples=EXAMPLES)
@given(models, shapes, st.integers(1, 120), st.integers(0, 119), st.integers(1, 2))
# Cells of an odd size are read as bytes, and these take two tiles of words and two of rows.
@example(Model(1, 131, mamba_heads=1, head_dim=90), Shape(kernel_blocks=2), 50, 19, 2)
def test_any_layout_has_the_hosts_digests(gpu, model, shape, end, held, allocations):
    cache, table = filled(model, shape, end, rank=end % shape.tp)
    extent = cache.extent(table, held % end, end)
    found = kernel.digest_on_device(cache.copied_to(gpu, allocations), extent)
    assert tables_of(found) == tables_of(plain_digest(cache.memory(), extent))


def test_groups_that_are_alike_share_their_launches(gpu):
    sizes = gpu_digest.SMALL["small"] if gpu == "cpu" else gpu_digest.MODELS["hybrid"]
    memory, extent = gpu_digest.cache_of(sizes, 40 if gpu == "cpu" else 1000, gpu)
    assert len(kernel.launches_of(memory)) == 5
    with never_waiting():
        kernel.queue_digests(memory, extent)
    found = kernel.digest_on_device(memory, extent)
    assert tables_of(found) == tables_of(plain_digest(on_host(memory), extent))


def test_whole_blocks_count_and_a_window_may_be_empty(gpu):
    cache, table = filled(Model(1, 8, mamba_heads=1), Shape(), 40)
    full, window, state = cache.groups
    groups = replace(full, whole_blocks=True), replace(window, reach=0), state
    cache.map, extent = replace(cache.map, groups=groups), Extent(groups, table, 0, 40)
    found = kernel.digest_on_device(cache.copied_to(gpu), extent)
    assert tables_of(found) == tables_of(plain_digest(cache.memory(), extent))


def test_a_flipped_bit_shows_and_a_wild_block_is_never_read(gpu):
    cache, table = filled(Model(1, 8, mamba_heads=1), Shape(), 20)
    extent = cache.extent(table, 0, 20)
    before = to_manifest(plain_digest(cache.memory(), extent))
    cache.token(1, table, 19)[0, 7] ^= 0x80
    memory = cache.copied_to(gpu)
    assert to_manifest(kernel.digest_on_device(memory, extent)) != before
    extent.table[0][0] = cache.map.num_blocks
    with pytest.raises(LoadFailure, match="lacks a block"):
        kernel.digest_on_device(memory, extent)


def test_a_cache_over_8_gib_takes_no_memory_but_its_digests_and_no_compiling(cuda):
    """Its offsets overflow 32 bits, counted in words."""
    if torch.cuda.mem_get_info()[0] < 12 << 30:
        pytest.skip("needs 12 GiB of GPU memory")
    memory, extent = gpu_digest.cache_of((1, 8, 0, 0, 16), 9 << 18, cuda)
    warm_up(memory)
    compiled = kernel.digest_part.device_caches[0][0]
    kernels, before = len(compiled), torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    found = to_manifest(digest(memory, extent))
    assert torch.cuda.max_memory_allocated() - before < len(found) + (4 << 20)
    assert len(compiled) == kernels
    is_equal = found == to_manifest(plain_digest(on_host(memory), extent))
    assert is_equal
