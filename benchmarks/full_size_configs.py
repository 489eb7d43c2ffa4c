"""Writes a full-size config.json for each architecture of vLLM's that has mixed state.

python benchmarks/full_size_configs.py OUT

A config holds the defaults of its class in `transformers` or vLLM. Some defaults describe no model,
as where they have one kind of layer, or lack a field that published configs have and vLLM reads.
`FILLED` supplies those. An architecture with no class of config gets an empty folder.
"""

import json
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING
from transformers.models.auto import modeling_auto
from vllm.model_executor.models import registry
from vllm.transformers_utils.config import _CONFIG_REGISTRY

from hybridkv.twins.shrinking import language_section

LINEAR, FULL, WINDOWED = "linear_attention", "full_attention", "sliding_attention"
NEMOTRON = "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME"
LFM2 = ["conv", "conv", FULL, "conv"] * 8
KIMI_FULL = [4, 8, 12, 16, 20, 24, 28, 32]
MOSTLY_WINDOWED = [WINDOWED, WINDOWED, WINDOWED, FULL]
LONG = {"max_position_embeddings": 65536}
EXPERTS = {"n_group": 1, "topk_group": 1}
# By the language model's `model_type`.
FILLED: dict[str, dict[str, Any]] = {
    "afmoe": EXPERTS | {"score_func": "sigmoid", "route_norm": True},
    "bailing_hybrid": {
        "use_bias": False,
        "moe_shared_expert_intermediate_size": 768,
        "n_group": 8,
        "norm_topk_prob": True,
        "use_qkv_bias": False,
        "num_experts_per_tok": 8,
        "max_position_embeddings": 32768,
        "no_kda_lora": True,
        "kda_lower_bound": -5.0,
        "kda_safe_gate": True,
        "gated_attention_proj_granularity_type": "head_wise",
    },
    "beam": {"layer_types": MOSTLY_WINDOWED * 6},
    "cohere_compass_text": {"tie_word_embeddings": True, "layer_types": MOSTLY_WINDOWED * 10},
    "exaone4": LONG,
    "exaone_moe": LONG,
    "gemma4_text": {"num_kv_shared_layers": 12},
    "granitemoehybrid": {
        "layer_types": ([LINEAR] * 5 + [FULL] + [LINEAR] * 4) * 4,
        "num_hidden_layers": 40,
        "num_key_value_heads": 8,
    },
    "hy_v4": {"layer_types": ["indexed_attention"] * 34},
    "kimi_linear": {
        "linear_attn_config": {
            "full_attn_layers": KIMI_FULL,
            "kda_layers": [layer for layer in range(1, 33) if layer not in KIMI_FULL],
            "head_dim": 128,
            "num_heads": 32,
            "short_conv_kernel_size": 4,
        },
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "mla_use_nope": True,
    },
    "laguna": {"layer_types": [FULL, WINDOWED, WINDOWED, WINDOWED] * 10},
    "lfm2": {"layer_types": LFM2, "full_attn_idxs": None, "conv_dim": 2560, "block_dim": 2560},
    "lfm2_moe": {"layer_types": LFM2},
    "mellum": {"layer_types": MOSTLY_WINDOWED * 7},
    "mimo_v2_flash": {
        "hybrid_layer_pattern": [0, 1, 1, 1, 1, 1] * 8,
        "moe_layer_freq": [0] + [1] * 47,
        "layernorm_epsilon": 1e-5,
        "sliding_window_size": 128,
        "swa_head_dim": 192,
        "swa_v_head_dim": 128,
        "swa_num_attention_heads": 64,
        "swa_num_key_value_heads": 8,
    },
    "minimax_m3_vl_text": {"layer_types": [FULL] * 3 + ["minimax_m3_sparse"] * 57},
    "nemotron_h": {
        "layers_block_type": [{"M": LINEAR, "*": FULL, "E": "moe"}[kind] for kind in NEMOTRON],
        "hidden_size": 2688,
        "num_key_value_heads": 2,
        "mamba_num_heads": 64,
        "n_routed_experts": 128,
        "num_nextn_predict_layers": 1,
    },
    "olmo3": LONG,
    "qwen3_5_text": {"mtp_num_hidden_layers": 1},
    "qwen3_5_moe_text": {"mtp_num_hidden_layers": 1},
    "qwen4_exp_text": {"indexer_budget": 2048, "indexer_compress_ratio": 4},
}
# The fields that vLLM reads. Its kernels fix the heads' widths, and the other sizes are guesses.
NEMOTRON4 = LONG | {
    "model_type": "nemotron4_text",
    "vocab_size": 131072,
    "hidden_size": 4096,
    "tie_word_embeddings": False,
    "rms_norm_eps": 1e-5,
    "num_hidden_layers": 32,
    "layer_types": [
        LINEAR,
        "mlp",
        *["shortcut_moe_gdp", "shortcut_moe_attn", "shortcut_moe_gdp"] * 10,
    ],
    "num_attention_heads": 32,
    "num_key_value_heads": 1,
    "head_dim": 256,
    # With a count here its attention is sparse, which needs a GPU.
    "index_topk": None,
    "gdp_num_heads": 64,
    "gdp_num_groups": 64,
    "gdp_head_dim": 64,
    "gdp_key_head_dim": 128,
    "gdp_num_householder": 3,
    "gdp_conv_kernel": 4,
    "gdp_norm_eps": 1e-5,
    "intermediate_size": 16384,
    "mlp_hidden_act": "relu2",
    "activation_clamp_value": 16.0,
    "residual_in_fp32": True,
    "wide_residual_num_streams": 3,
    "wide_residual_learned_retention": True,
    "wide_residual_retention_max_forget": 0.1,
    "n_routed_experts": 128,
    "num_experts_per_tok": 8,
    "routed_scaling_factor": 1.0,
    "moe_latent_size": 1024,
    "moe_intermediate_size": 2048,
    "moe_shared_expert_intermediate_size": 4096,
    "moe_use_norm_before_up_proj": True,
    "moe_shortcut_post_norm": False,
    "num_nextn_predict_layers": 1,
}
# The same for the outermost config, by architecture.
FILLED_OUTSIDE: dict[str, dict[str, Any]] = {
    "AliceAIForCausalLM": {
        "model_type": "alice_ai",
        "linear_num_key_heads": 32,
        "block_attn_res_block_size": 4,
        "kda_allow_negative_eigenvalues": False,
        "router_score_function": "sigmoid",
        "router_bias_correction": True,
    },
    "BailingMoeV2_5ForCausalLM": {"group_norm_size": 4, "use_qk_norm": True},
    "CohereCompassForConditionalGeneration": {"tie_word_embeddings": True},
    "Gemma4ForConditionalGeneration": {"vision_config": {"model_type": "gemma4_vision"}},
    "Gemma4UnifiedForConditionalGeneration": {
        "vision_config": {"model_type": "gemma4_unified_vision"}
    },
    "Nemotron4ForConditionalGeneration": {
        "model_type": "nemotron4",
        "text_config": NEMOTRON4,
        "image_token_id": 10,
        "projector_norm_eps": 1e-5,
        "tie_word_embeddings": False,
    },
}
# These have no class of config under their own name, and start from that of a near relative.
RELATIVES = {
    "AliceAIForCausalLM": "qwen3_next",
    "BailingMoeV2_5ForCausalLM": "bailing_hybrid",
    "BailingMoeV3ForCausalLM": "bailing_hybrid",
    "Nemotron4ForConditionalGeneration": "mistral3",
    "NemotronHPuzzleForCausalLM": "nemotron_h",
    "Qwen4MoeForConditionalGeneration": "qwen4_exp",
    "UnlimitedOCRForCausalLM": "unlimited_ocr",
}
MIXED_CLASS = re.compile(r"class \w+\([^)]*\b(IsHybrid|IsAttentionFree)\b")
MIXED_FIELD = re.compile("mamba|linear_attn|conv_|index_|state_size|sliding_window")


def architectures() -> Iterator[tuple[str, dict[str, Any] | None]]:
    """Yields those whose default config, or else whose class in vLLM, shows mixed state."""
    own = registry._TEXT_GENERATION_MODELS | registry._MULTIMODAL_MODELS
    for name, (module, _) in (own | registry._TRANSFORMERS_SUPPORTED_MODELS).items():
        if not name.endswith(("ForCausalLM", "ForConditionalGeneration")):
            continue
        if (config := default_config(name)) is None:
            if is_hybrid_class(module):
                yield name, None
            continue
        text = language_section(config)
        kinds = set(map(str, text.get("layer_types") or ())) - {FULL}
        fields = (key for key, value in text.items() if value and key != "use_sliding_window")
        if (name in RELATIVES or kinds or any(map(MIXED_FIELD.match, fields))) and not config[
            "is_encoder_decoder"
        ]:
            yield name, config


def default_config(name: str) -> dict[str, Any] | None:
    def flat(words: str) -> str:
        return re.sub("[^a-z0-9]", "", words.lower())

    known = sorted({*_CONFIG_REGISTRY, *CONFIG_MAPPING.keys()})
    stem = flat(name.rpartition("For")[0])
    tables = (getattr(modeling_auto, n) for n in dir(modeling_auto) if n.endswith("MAPPING_NAMES"))
    types = [RELATIVES[name]] if name in RELATIVES else []
    types += [kind for kind in known if flat(kind) == f"{stem}text" and "Causal" in name]
    types += [kind for table in tables for kind, model in table.items() if model == name]
    types += [kind for kind in known if flat(kind) == stem]
    # Some classes have no defaults, and say so in their own ways.
    with suppress(Exception):
        classes = _CONFIG_REGISTRY if types[0] in _CONFIG_REGISTRY else CONFIG_MAPPING
        config: dict[str, Any] = json.loads(classes[types[0]]().to_json_string(use_diff=False))
        text: Any = language_section(config)
        text.update(FILLED.get(text["model_type"], {}))
        return (
            config | FILLED_OUTSIDE.get(name, {}) | {"architectures": [name], "dtype": "bfloat16"}
        )
    return None


def is_hybrid_class(module: str) -> bool:
    if not module.startswith("vllm."):
        module = f"vllm.model_executor.models.{module}"
    spec = find_spec("vllm")
    assert spec and spec.origin
    stem = Path(spec.origin).parents[1] / module.replace(".", "/")
    files = stem.rglob("*.py") if stem.is_dir() else [stem.with_suffix(".py")]
    return any(MIXED_CLASS.search(file.read_text()) for file in files)


def main() -> None:
    for name, config in architectures():
        folder = Path(sys.argv[1], name)
        folder.mkdir(parents=True, exist_ok=True)
        if config:
            (folder / "config.json").write_text(json.dumps(config, indent=2))


if __name__ == "__main__":
    main()
