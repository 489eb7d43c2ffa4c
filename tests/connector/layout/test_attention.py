"""Attention pages over vLLM's own views, for backends and formats that the host cannot run."""

from types import SimpleNamespace as Bag

import pytest
import torch

from hybridkv.connector.failures import LoadFailure
from hybridkv.errors import UsageError

pytestmark = pytest.mark.slow

NAME, BLOCKS, BLOCK = "model.layers.0.attn", 3, 32


def rank_of(
    backend="FLASH_ATTN",
    *,
    tp=1,
    rank=0,
    heads=2,
    cache="auto",
    layout="LBHNC",
    scale=1.0,
    head_size=8,
    layer_class=Bag,
    **spec,
):
    """One rank's memory and facts. `heads` is the whole model's, and None stands for MLA."""
    from vllm.v1 import kv_cache_interface as kv
    from vllm.v1.kv_cache_layout import KVCacheLayout

    from hybridkv.connector.layout import geometry
    from hybridkv.connector.layout.addresses import Group
    from hybridkv.connector.pull.peers import Local

    kind = kv.AttentionSpec if heads else kv.MLAAttentionSpec
    spec = kind(
        BLOCK,
        num_kv_heads=max((heads or 1) // tp, 1),
        max_tp_shards=None if heads else 1,
        head_size=head_size,
        dtype=torch.bfloat16 if cache == "auto" else torch.uint8,
        kv_quant_mode=kv.get_kv_quant_mode(cache),
        **spec,
    )
    size = BLOCKS * spec.page_size_bytes
    placement = kv.KVCacheTensor(size, [NAME], size, spec.page_size_bytes)
    raw = torch.zeros(size, dtype=torch.int8)
    (view,) = kv.create_kv_cache_views(raw, spec, BLOCKS, KVCacheLayout[layout], placement, 16)
    module = layer_class(
        get_attn_backend=lambda: Bag(get_name=lambda: backend),
        is_draft_layer=False,
        kv_cache_dtype=cache,
        _k_scale=torch.tensor(scale),
    )
    config = Bag(
        compilation_config=Bag(static_forward_context={NAME: module}),
        parallel_config=Bag(tensor_parallel_size=tp, pipeline_parallel_size=1),
        model_config=Bag(
            hf_text_config=Bag(model_type="llama"),
            model_arch_config=Bag(per_layer_overrides=None, total_num_kv_heads=heads),
        ),
        kv_transfer_config=Bag(kv_buffer_device="cpu"),
    )
    plan = Bag(
        num_blocks=BLOCKS,
        kv_cache_layout=layout,
        kv_cache_tensors=[placement],
        kv_cache_groups=[Bag(kv_cache_specs={NAME: spec})],
    )
    memory = geometry.map_memory(config, plan, (Group(BLOCK),), {NAME: view}, rank)
    facts = geometry.opaque_facts(config, plan) | geometry.weight_facts(config, plan, rank)
    return Local(memory.map, rank, tp, facts, digest=True)


def refusal(prefill, decode):
    from hybridkv.connector.control import wire
    from hybridkv.connector.failures import LoadFailure
    from hybridkv.connector.pull.peers import check_compatible

    engine = wire.Engine(prefill.facts, True, [wire.Worker(b"", "DRAM", 0, prefill.map)])
    try:
        check_compatible(engine, decode)
    except LoadFailure as failure:
        return failure.message
    return None


NVFP4 = {"cache": "nvfp4", "state_content_bytes": 8}


@pytest.mark.parametrize(
    ("prefill", "decode"),
    [
        ({}, {"backend": "FLASHINFER", "layout": "LBNHC", "tp": 4, "rank": 3}),
        ({"cache": "fp8"}, {"backend": "FLASHINFER", "cache": "fp8_e4m3", "tp": 2, "rank": 1}),
        ({"backend": "FLASHMLA", "heads": None}, {"backend": "TRITON_MLA", "heads": None, "tp": 4}),
        (
            {"backend": "FLASHMLA_SPARSE", "heads": None},
            {"backend": "FLASHMLA_SPARSE", "heads": None, "tp": 2},
        ),
        (NVFP4 | {"num_head_slots": 4}, NVFP4 | {"num_head_slots": 4}),
    ],
)
def test_engines_that_mean_the_same_by_their_bytes_are_accepted(prefill, decode):
    assert refusal(rank_of(**prefill), rank_of(**decode)) is None


@pytest.mark.parametrize(
    ("prefill", "decode", "reason"),
    [
        ({"cache": "fp8"}, {"cache": "fp8_e5m2"}, "kv dtype is fp8_e4m3 on P and fp8_e5m2 on D"),
        ({"cache": "fp8"}, {"cache": "fp8", "scale": 0.5}, "K scale of head 0 is 1 on P and 0.5"),
        (NVFP4 | {"num_head_slots": 4}, NVFP4 | {"num_head_slots": 2, "tp": 2}, "TP 1 on P and"),
        ({"backend": "CUSTOM"}, {"backend": "CUSTOM", "layout": "LBNHC"}, "token-major blocks"),
        ({"backend": "CUSTOM"}, {}, "parts is opaque on P and kv on D"),
        ({}, {"backend": "CUSTOM"}, "opaque bytes, is absent on P"),
    ],
)
def test_any_other_pair_is_refused_with_the_reason(prefill, decode, reason):
    assert reason in refusal(rank_of(**prefill), rank_of(**decode))


def test_other_scales_are_other_weights_and_so_fail_no_request():
    from hybridkv.connector.pull.peers import compare

    with pytest.raises(LoadFailure) as refused:
        compare(rank_of(cache="fp8").facts, rank_of(cache="fp8", scale=0.5).facts)
    assert refused.value.befalls_healthy_requests(was_granted=True)


def test_an_opaque_block_is_covered_whole():
    local = rank_of(**NVFP4, num_head_slots=4)
    page = local.map.layers[0].page
    (part,) = page.parts
    assert local.map.groups[0].live_tokens(0, BLOCK + 1) == range(2 * BLOCK)
    assert page.kernel_blocks * part.positions * part.cell == page.block_stride


def test_an_indexers_scales_follow_its_keys_and_mean_something_else_on_blackwell(monkeypatch):
    from vllm.platforms import current_platform

    index = {"backend": "DEEPSEEK_V32_INDEXER", "heads": None, "head_size": 66}
    ours = rank_of(**index)
    parts = [(p.name, p.offset, p.position_stride) for p in ours.map.layers[0].page.parts]
    assert parts == [("index", 0, 128), ("index.scale", 16 * 128, 4)]
    assert refusal(ours, rank_of(**index, tp=2, rank=1)) is None
    monkeypatch.setattr(current_platform, "is_device_capability_family", lambda family: True)
    assert "index.scale dtype is float32 on P" in refusal(ours, rank_of(**index))


def test_an_fp8_cache_whose_scales_vllm_has_renamed_is_refused():
    with pytest.raises(UsageError, match="scales it cannot find"):
        rank_of(cache="fp8", layer_class=type("Attention", (Bag,), {}))
