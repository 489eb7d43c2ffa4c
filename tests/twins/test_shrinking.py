import pytest
from hypothesis import given
from hypothesis import strategies as st

from hybridkv.twins.layers import Layer, choose_layers
from hybridkv.twins.records import Scale, Twin
from hybridkv.twins.shrinking import Target, shrink, without_code
from tests.layout.configs import NANO

BASE = {"hidden_size": 4096, "num_attention_heads": 32, "num_hidden_layers": 8}


def shrunk(fields, layers=range(4), block=16, original_block=16, **target):
    return shrink(
        fields, Target(layers=layers, block=block, original_block=original_block, **target)
    )


def layers_of(pattern):
    """A capital keeps state, a small letter reads another layer's, and a digit has none."""
    return [
        Layer(() if kind.isdigit() else (kind.upper(),), kind.islower(), frozenset(kind))
        for kind in pattern
    ]


@pytest.mark.parametrize(
    ("pattern", "kept"),
    [
        ("GGGA" * 12, "GGGAGGGA"),
        ("WA" * 18, "WAWA"),
        ("MMMMMAMMMM" * 4, "MMMMMAMMMM"),
        ("M0M0MA0M0M0MA0" + "M0M0MA0" * 2 + "M0M0M0MA0" * 2, "M0M0MA0M0M0MA0M"),
        ("A0A0A0A1" * 8, "A0A0A0A1"),
        ("WWWA" * 4 + "wwwa" * 2, "WWWAWWWAwwwa"),
        ("M" * 40 + "A", "M" * 40 + "A"),
    ],
)
def test_each_kind_of_layer_is_kept_in_its_order(pattern, kept):
    assert "".join(pattern[index] for index in choose_layers(layers_of(pattern))) == kept


@given(kv=st.sampled_from([1, 2, 3, 4, 5, 8, 16, 32]), group=st.sampled_from([1, 2, 3, 5, 8, 16]))
def test_heads_divide_or_replicate_alike_at_each_tp(kv, group):
    def at(config, tp):
        heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
        return heads % tp == 0, kv_heads % tp == 0, tp % kv_heads == 0 and tp > kv_heads

    original = BASE | {
        "num_attention_heads": kv * group,
        "num_key_value_heads": kv,
        "head_dim": 128,
    }
    twin = shrunk(original)
    assert twin["num_attention_heads"] % twin["num_key_value_heads"] == 0
    assert [at(twin, tp) for tp in range(1, 17)] == [at(original, tp) for tp in range(1, 17)]


def test_widths_that_a_model_derives_from_each_other_still_agree():
    mamba = {"mamba_n_heads": 128, "mamba_d_head": 64, "mamba_expand": 2}
    twin = shrunk(BASE | mamba)
    assert twin["hidden_size"] == twin["num_attention_heads"] * 32
    assert twin["mamba_n_heads"] * twin["mamba_d_head"] == 2 * twin["hidden_size"]


@pytest.mark.parametrize(
    ("window", "original_block", "block", "expected"),
    [
        (4096, 16, 16, 64),
        (4097, 16, 16, 65),
        (4095, 16, 16, 79),
        (32, 16, 16, 32),
        (512, 1024, 128, 64),
        (2048, 1024, 128, 256),
        (1 << 20, 16, 16, 1 << 20),
    ],
)
def test_a_window_lies_against_the_block_as_it_did(window, original_block, block, expected):
    config = BASE | {"sliding_window": window, "max_position_embeddings": 1 << 17}
    assert shrunk(config, block=block, original_block=original_block)["sliding_window"] == expected


def test_each_way_of_naming_layers_follows_the_kept_ones():
    original = BASE | {
        "layer_types": list("abcdefgh"),
        "hybrid_override_pattern": "M*M*M-M*",
        "moe_layers": [1, 3, 6],
        "linear_attn_config": {"kda_layers": [1, 2, 3, 7], "head_dim": 128},
        "per_layer_config": {"01": {"head_dim": 256}, "06": {}, "07": {}},
        "hidden_act": "quickgel",
    }
    twin = shrunk(original, layers=[0, 1, 6])
    assert twin["num_hidden_layers"] == 3
    assert (twin["layer_types"], twin["hybrid_override_pattern"]) == (list("abg"), "M*M")
    assert twin["moe_layers"] == [1, 2]
    assert twin["linear_attn_config"] == {"kda_layers": [1, 2, 3], "head_dim": 16}
    assert twin["per_layer_config"] == {"1": {"head_dim": 64}, "2": {}}
    assert twin["hidden_act"] == "quickgel"


def test_a_wrappers_language_model_shrinks_and_its_tower_is_left():
    tower = {"hidden_size": 1152, "num_hidden_layers": 52}
    twin = shrunk({"text_config": NANO, "vision_config": tower})
    assert twin == {"text_config": shrunk(NANO), "vision_config": tower}
    assert twin["text_config"]["n_routed_experts"] == 8


def test_nothing_that_names_code_is_left():
    inner = {"auto_map": {"AutoConfig": "x.Y"}, "_attn_implementation": "some/kernel", "a": 1}
    assert without_code({"text_config": inner, **inner}) == {"text_config": {"a": 1}, "a": 1}


@pytest.mark.parametrize(
    ("ours", "theirs", "length", "expected"),
    [
        (Scale(128, None), Scale(1088, None), 257, 2177),
        (Scale(128, None), Scale(1088, None), 127, 1087),
        (Scale(128, None), Scale(1088, None), 64, 544),
        (Scale(128, None), Scale(1088, None), 1, 1),
        (Scale(16, 64), Scale(16, 1024), 79, 1039),
        (Scale(16, 64), Scale(16, 1024), 33, 33),
    ],
)
def test_a_length_keeps_its_place_against_the_originals_edges(ours, theirs, length, expected):
    twin = Twin(serve_args=(), traits=(), scale=ours, original_scale=theirs, effects={})
    assert twin.original_length(length) == expected
