"""A sparse indexer's page, and the scales that rounding can tip."""

from types import SimpleNamespace

import pytest
import torch

from hybridkv.state import families
from hybridkv.state.diff import Differ
from tests.state.test_families import BLOCK, by_name, layer, state

KERNEL_BLOCK, LANES = BLOCK // 2, 128
FP8 = torch.float8_e4m3fn


def indexer(cache, backend="DEEPSEEK_V32_INDEXER", **site):
    named = SimpleNamespace(get_name=lambda: backend)
    return layer("DeepseekV32IndexerCache", cache, get_attn_backend=lambda: named, **site)


def index(keys, scales, **site):
    """The state of one block, whose tokens have these keys and scales."""
    pages = torch.zeros(4, KERNEL_BLOCK * (LANES + 4), dtype=torch.uint8)
    planes = keys.to(FP8).view(torch.uint8), torch.tensor(scales).view(torch.uint8)
    pages[2:] = torch.cat([plane.view(2, -1) for plane in planes], dim=1)
    return state(families.split(indexer(pages.view(4, 1, KERNEL_BLOCK, -1), **site))[1])


def keys_of(*sizes):
    return torch.tensor(sizes)[:, None] * torch.linspace(-1, 1, LANES)


def test_each_kernel_block_has_its_keys_and_then_its_scales():
    keys = keys_of(448, 300, 256, 240)
    found = index(keys, [1.0, 2.0, 4.0, 8.0], tp=2, rank=1)
    assert torch.equal(by_name(found)["index"][0].float(), keys.to(FP8).float())
    assert by_name(found)["index.scale"].flatten().tolist() == [1, 2, 4, 8]
    assert [shard.part.head_range for shard in found.shards] == [range(1)] * 2
    assert found.shards[1].locate(0, 3, 0).byte_offset == 2 * 132 + 2 * 128 + 4


@pytest.mark.parametrize(("width", "backend"), [(68, "DEEPSEEK_V32_INDEXER"), (132, "CUSTOM")])
def test_another_format_has_no_parts(width, backend):
    with pytest.raises(ValueError):
        families.split(indexer(torch.zeros(2, 1, BLOCK, width, dtype=torch.uint8), backend))


HEALTHY = keys_of(448, 300, 256, 232), [1.0, 1.0, 1.0, 2.0]


def test_a_tipped_scale_is_rounding_and_still_no_equal_bytes():
    differ = Differ(index(*HEALTHY), index(keys_of(232, 300, 256, 448), [2.0, 1.0, 1.0, 1.0]))
    assert differ.diff(lambda part: 0.125).differences == []
    assert 0 < differ.errors()["layer"] < 0.125
    assert [one.part.name for one in differ.diff().differences] == ["index", "index.scale"]


@pytest.mark.parametrize(
    ("first_key", "first_scale", "wrong"),
    [
        (448, 2.0, ["index.scale"]),
        (416, 2.0, ["index.scale"]),
        (232, 1.0, ["index"]),
        (-232, 2.0, ["index"]),
        (232, 4.0, ["index", "index.scale"]),
    ],
)
def test_a_key_that_stands_for_other_values_is_wrong(first_key, first_scale, wrong):
    other = index(keys_of(first_key, 300, 256, 232), [first_scale, 1.0, 1.0, 2.0])
    differences = Differ(index(*HEALTHY), other).diff(lambda part: 0.25).differences
    assert [one.part.name for one in differences] == wrong
