"""Each family's cuts, on tensors in which every value says where it belongs."""

from types import SimpleNamespace

import pytest
import torch

from hybridkv.state import families, open_capture
from hybridkv.state.address import Shard
from hybridkv.state.capture_file import save_capture
from hybridkv.state.diff import Differ
from hybridkv.state.layer import Layer
from hybridkv.state.paged import LayerSite
from hybridkv.state.snapshot import LocalSnapshot
from hybridkv.state.values import DTYPES, as_bits
from hybridkv_checks import diff_captures

BLOCK = 4


def layer(kind, *tensors, tp=1, rank=0, window=None, taps_last=False, **fields):
    module = type("Subclass", (type(kind, (SimpleNamespace,), {}),), {})(**fields)
    site = LayerSite(layer="layer", rank=rank, tp=tp, group=0, block_size=BLOCK, window=window)
    return Layer(site=site, module=module, tensors=tensors, kv_heads=2, taps_last=taps_last)


def attention(cache, setting, backend="TRITON_ATTN", k_scale=1.0, **site):
    sizes = {"head_size": 4, "head_size_v": 4, "kv_cache_dtype": setting}
    scales = {"_k_scale": torch.tensor(k_scale), "_v_scale": torch.tensor(1.0)}
    named = SimpleNamespace(get_name=lambda: backend)
    return layer("Attention", cache, attn_backend=named, **sizes, **scales, **site)


def state(parts, tokens=BLOCK):
    """The request's table is 1, 2, 3."""
    shards, values = [], []
    for paged in parts:
        span = paged.span(tokens, tokens)
        blocks = torch.tensor([1, 2, 3])[paged.columns(span, 0)]
        shards.append(
            Shard(part=paged.part, start=span[0], stop=span[1], blocks=(*blocks.tolist(),))
        )
        values.append(paged.read(blocks, span))
    return LocalSnapshot(tokens, shards, values.__getitem__)


def split(one):
    return state(families.split(one)[1])


def by_name(snapshot):
    return {shard.part.name: snapshot.load(i) for i, shard in enumerate(snapshot.shards)}


def numbered(*shape, dtype=torch.float32):
    return torch.arange(torch.Size(shape).numel()).reshape(shape).to(dtype)


def test_delta_net_cuts_q_k_and_v_and_leaves_out_the_taps_for_drafts():
    conv, ssm = numbered(2, 2 + 2 + 6, 5), numbered(2, 2, 3, 2)
    sizes = {"num_k_heads": 2, "head_k_dim": 2, "num_v_heads": 4, "head_v_dim": 3}
    site = {"tp": 2, "rank": 1, "taps_last": True, "conv_kernel_size": 4}
    found = split(layer("QwenGatedDeltaNetAttention", conv, ssm, **site, **sizes))
    values = by_name(found)
    assert [shard.part.first_head for shard in found.shards] == [1, 1, 2, 2]
    assert torch.equal(values["conv.k"][0], conv[1, 2:4, :3].T)
    assert torch.equal(values["conv.v"][1], conv[1, 7:, :3].T)
    assert torch.equal(values["ssm"], ssm[1])


def test_delta_product_has_each_steps_heads_at_the_same_addresses_at_any_tp():
    # Two steps' values of 2 heads of 3, then their keys and the query, of 2 heads of 1.
    conv, ssm = numbered(2, 3, 18), numbered(2, 2, 3, 1)
    sizes = {"num_householder": 2, "head_dim": 3, "key_head_dim": 1, "conv_kernel_size": 4}

    def mixer(conv, ssm, **site):
        heads = dict.fromkeys(("num_heads", "num_groups"), ssm.shape[1])
        return split(layer("NemotronShortcutGDPMixer", conv, ssm, **site, **heads, **sizes))

    whole = mixer(conv, ssm)
    assert torch.equal(by_name(whole)["conv.v1"][0], conv[1, :, 6:9])
    by_head, by_run = [3, 4, 5, 9, 10, 11, 13, 15, 17], [6, 7, 8, 9, 10, 11, 14, 15, 17]
    for channels, wrong in ((by_head, False), (by_run, True)):
        half = mixer(conv[:, :, channels], ssm[:, 1:], tp=2, rank=1)
        assert bool(Differ(whole, half).diff().differences) == wrong


def test_short_conv_has_the_same_addresses_at_any_tp():
    conv, sizes = numbered(2, 2, 16), {"conv_dim": 16, "L_cache": 3}
    whole = split(layer("ShortConv", conv, **sizes))
    for rank, wrong in ((1, False), (0, True)):
        half = split(layer("ShortConv", conv[:, :, 8:], tp=2, rank=rank, **sizes))
        assert bool(Differ(whole, half).diff().differences) == wrong


def test_mla_is_one_head_that_every_rank_holds():
    cache = numbered(2, 1, BLOCK, 5)
    sizes = {"kv_lora_rank": 3, "qk_rope_head_dim": 2, "kv_cache_dtype": "auto"}
    found = split(layer("MLAAttention", cache, tp=2, rank=1, **sizes))
    assert [shard.part.first_head for shard in found.shards] == [0, 0]
    assert torch.equal(by_name(found)["rope"], cache[1, :, :, 3:])


def test_a_tokens_own_scale_is_a_part_with_its_own_place():
    cache = numbered(2, 2, BLOCK, 16, dtype=torch.int8)
    before = split(attention(cache, "int8_per_token_head"))
    assert torch.equal(by_name(before)["v"], cache[1, :, :, 8:12])
    cache[1, 1, 2, 12] ^= 1
    (found,) = Differ(before, split(attention(cache, "int8_per_token_head"))).diff().differences
    assert (found.part.name, found.first) == ("v.scale", (1, 2, 0))
    assert found.actual_at.byte_offset == (BLOCK + 2) * 16 + 12


def test_fp8_is_read_as_numbers_and_other_scales_fail_equal_bytes(tmp_path):
    cache = torch.full((2, 2, BLOCK, 8), 2.0).to(torch.float8_e4m3fn).view(torch.uint8)
    ours = split(attention(cache, "fp8"))
    save_capture(tmp_path / "a", ours)
    save_capture(tmp_path / "b", split(attention(cache, "fp8", k_scale=[1.0, 0.5])))
    assert Differ(ours, open_capture(tmp_path / "a").snapshot).diff().rescaled == []
    (finding,) = diff_captures(tmp_path / "a", tmp_path / "b").findings
    assert (finding.code, finding.where["part"]) == ("kv-scales-differ", "k")
    cache[1, 0, 0, 0] += 1
    assert Differ(ours, split(attention(cache, "fp8"))).errors() == {"layer": 0.125}


@pytest.mark.parametrize("dtype", [name for name in DTYPES if "float" in name])
def test_finiteness_is_read_from_the_bits(dtype):
    kind = DTYPES[dtype]
    largest = torch.finfo(kind).max
    infinite = [] if dtype == "float8_e4m3fn" else [torch.inf, -torch.inf]
    for value in (largest, -largest, torch.nan, -torch.nan, *infinite):
        # Long enough to be hashed in pieces, with the value in the last.
        ssm = torch.zeros(2, 300, 1024, dtype=kind)
        as_bits(ssm)[1, -1, -1] = as_bits(torch.tensor([value]).to(kind))[0]
        found = state(layer("Unknown", ssm).opaque_states())
        assert bool(Differ(found, found).diff().non_finite) == (abs(value) != largest)


@pytest.mark.parametrize(
    ("one", "words"),
    [
        (layer("Unknown"), "no family describes"),
        (layer("ShortConv", numbered(2, 2, 9), conv_dim=8, L_cache=3), "9 channels here, not 8"),
        (layer("MambaMixer2", *[numbered(2, 2)] * 3), "keeps 3 tensors"),
        (attention(numbered(2, 2, BLOCK, 8), "auto", "ROCM_ATTN"), "order in which ROCM_ATTN"),
        (attention(numbered(2, 2, BLOCK, 9), "auto"), "36 bytes of a head, not 32"),
        (attention(numbered(2, 2, BLOCK, 8, dtype=torch.uint8), "nvfp4"), "packs its values"),
    ],
)
def test_a_layer_that_does_not_add_up_is_not_split(one, words):
    with pytest.raises(ValueError, match=words):
        families.split(one)


def test_opaque_state_is_not_compared_across_tp():
    ssm = numbered(2, 4, 3)
    whole = state(layer("Unknown", ssm).opaque_states())
    diff = Differ(whole, state(layer("Unknown", ssm, tp=2, rank=1).opaque_states())).diff()
    assert (diff.bytes_compared, diff.differences) == (0, [])
    assert "opaque" in diff.uncovered[0]


def test_opaque_attention_counts_whole_live_blocks_and_has_no_tolerance():
    cache = numbered(4, 2, BLOCK, 3)
    parts = layer("Unknown", cache, window=10).opaque_blocks("backend")
    before = state(parts, 11)
    cache[[1, 3]] += 1
    assert Differ(before, state(parts, 11)).identical
    cache[2, 1, 3, 2] += 1
    differ = Differ(before, state(parts, 11))
    assert differ.diff().differences[0].positions == (7, 8)
    assert (differ.errors(), differ.diff(lambda part: 0).bytes_compared) == ({}, 0)
