"""Recurrent pages against the shapes that vLLM plans, and the fallback to opaque bytes."""

from types import SimpleNamespace

import pytest
import torch

pytestmark = pytest.mark.slow


def mixer(name, **attributes):
    return type(name, (SimpleNamespace,), {})(**attributes)


def delta_net(name="QwenGatedDeltaNetAttention", **changes):
    counts = {"num_k_heads": 4, "head_k_dim": 8, "num_v_heads": 8, "head_v_dim": 16}
    return mixer(name, conv_kernel_size=4, **counts | changes)


def spec_of(tp, drafts=0, **fields):
    from vllm.model_executor.layers.mamba.mamba_utils import MambaStateShapeCalculator
    from vllm.v1.kv_cache_interface import MambaSpec

    shapes = MambaStateShapeCalculator.gated_delta_net_state_shape(tp, 4, 8, 8, 16, 4, drafts)
    return MambaSpec(16, shapes=shapes, dtypes=(torch.bfloat16, torch.float32), **fields)


@pytest.fixture
def recurrent():
    from hybridkv.connector.layout import recurrent

    return recurrent


def test_a_rank_has_its_share_of_each_segment_and_no_draft_column(recurrent):
    spec = spec_of(tp=2, drafts=2)
    parts = recurrent.parts(delta_net(), spec, rank=1, tp=2)
    assert [(part.name, part.unit_range, part.positions) for part in parts] == [
        ("conv.q", range(16, 32), 3),
        ("conv.k", range(16, 32), 3),
        ("conv.v", range(64, 128), 3),
        ("ssm", range(4, 8), 1),
    ]
    assert parts[-1].offset + 4 * parts[-1].cell == spec.page_size_bytes
    assert recurrent.opaque_terms(delta_net(), spec, tp=2) is None


@pytest.mark.parametrize(
    "layer", [delta_net("KimiDeltaAttention"), delta_net(head_k_dim=4), delta_net(num_v_heads=4)]
)
def test_state_that_no_family_accounts_for_is_opaque_and_bound_to_its_tp(recurrent, layer):
    parts = recurrent.parts(layer, spec_of(tp=2), rank=1, tp=2)
    assert [(part.name, part.unit_range) for part in parts] == [
        ("opaque.0", range(1, 2)),
        ("opaque.1", range(1, 2)),
    ]
    assert sum(part.cell for part in parts) == spec_of(tp=2).page_size_bytes
    assert "at TP 2" in recurrent.opaque_terms(layer, spec_of(tp=2), tp=2)


def test_replicated_state_moves_between_any_tp(recurrent):
    spec = spec_of(tp=1, tp_replicated=True)
    assert recurrent.parts(delta_net(), spec, 3, 4) == recurrent.parts(delta_net(), spec, 0, 1)
    assert recurrent.opaque_terms(delta_net(), spec, 4) == recurrent.opaque_terms(
        delta_net(), spec, 1
    )


def declaring(spec, **parts):
    from vllm.model_executor.layers.mamba import mamba_utils

    if not hasattr(mamba_utils, "create_conv_temporal_state_spec"):
        pytest.skip("layers declare their state from vLLM 0.36 on")
    return lambda **options: mamba_utils.create_conv_temporal_state_spec(spec, parts, **options)


@pytest.mark.parametrize("order", ["SD", "DS"])
@pytest.mark.parametrize(("rank", "tp", "drafts"), [(0, 1, 0), (1, 2, 2), (3, 4, 1)])
def test_declared_state_lies_where_its_family_puts_it(
    recurrent, monkeypatch, order, rank, tp, drafts
):
    monkeypatch.setattr(
        "vllm.model_executor.layers.mamba.mamba_utils.get_conv_state_layout", lambda: order
    )
    spec, layer = spec_of(tp, drafts), delta_net(num_spec=drafts)
    declared = declaring(spec, q=32 // tp, k=32 // tp, v=128 // tp)()
    by_family = recurrent.parts(layer, spec, rank, tp)
    monkeypatch.setattr(recurrent, "_by_family", None)
    assert recurrent.parts(layer, declared, rank, tp) == by_family


def test_declared_state_of_an_unknown_class_is_split_alike_at_any_tp(recurrent):
    def parts(rank, tp, **attributes):
        # Two ranks hold different halves of `b`, and four hold each half twice.
        spec = declaring(spec_of(tp, drafts=2), a=192 // tp - 32 // min(tp, 2), b=32 // min(tp, 2))
        layer = mixer("Unheard", **attributes)
        return recurrent.parts(layer, spec(conv_part_max_tp_shards={"b": 2}), rank, tp)

    whole, half = parts(0, 1, num_spec=2), parts(1, 2, num_spec=2)
    assert [(part.name, part.unit_range, part.positions) for part in half] == [
        ("conv.a", range(80, 160), 3),
        ("conv.b", range(16, 32), 3),
        ("ssm", range(4, 8), 1),
    ]
    assert [(p.total_units, p.grain) for p in half] == [(p.total_units, p.grain) for p in whole]
    assert [parts(rank, 4)[1].unit_range.start for rank in range(4)] == [0, 0, 16, 16]
    # A layer that does not count its drafts may keep anything in the further taps.
    assert parts(0, 1)[0].positions == 5
