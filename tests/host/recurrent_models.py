"""Small seeded models with the recurrent layers that no toy has. Layers 0 and 2 are recurrent."""

import json
import re
from pathlib import Path

from hybridkv.toys import tokenizer
from hybridkv.toys.recipe import COMMON_CONFIG, COMMON_SERVE_ARGS, HIDDEN
from tests.host import nemotron4

FLAGS = COMMON_SERVE_ARGS
_SHARED = {**COMMON_CONFIG, "num_hidden_layers": 4, "num_attention_heads": 4}
# vLLM takes only a few widths of latent and rope together, of which 320 is the least.
_LATENT = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 256,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 32,
    "v_head_dim": 32,
    "first_k_dense_replace": 4,
}
_KIMI_LAYERS = {
    "head_dim": 32,
    "num_heads": 4,
    "short_conv_kernel_size": 4,
    "kda_layers": [1, 3],
    "full_attn_layers": [2, 4],
}
_KIMI = {
    **_LATENT,
    "model_type": "kimi_linear",
    "mla_use_nope": True,
    "linear_attn_config": _KIMI_LAYERS,
}
_BAILING = {
    **_LATENT,
    "model_type": "bailing_hybrid",
    # transformers overwrites this with the width of the rope.
    "head_dim": 64,
    "layer_group_size": 2,
    "use_bias": False,
    "use_qkv_bias": False,
    "num_mtp_layers": 0,
}
_DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
CONFIGS = {
    "kimi-linear": _KIMI,
    # It computes what kimi-linear does, through other classes of vLLM.
    "kimi-k3": {**_KIMI, "linear_attn_config": {**_KIMI_LAYERS, "use_full_rank_gate": True}},
    "bailing-v3": {
        **_BAILING,
        "architectures": ["BailingMoeV3ForCausalLM"],
        "no_kda_lora": True,
        "gated_attention_proj_granularity_type": "head_wise",
    },
    # transformers has no such model, and only lends it the layers that are not recurrent.
    "bailing-linear": {
        **_BAILING,
        "architectures": ["BailingMoeV2_5ForCausalLM"],
        "use_qk_norm": True,
        "group_norm_size": 2,
    },
    "olmo-hybrid": {**_DELTA_NET, "model_type": "olmo_hybrid", "num_key_value_heads": 4},
    "lfm3": {
        "model_type": "lfm3",
        "layer_types": ["conv", "sliding_attention", "conv", "full_attention"],
        "num_key_value_heads": 2,
        "head_dim": 32,
        "sliding_window": 64,
    },
    "zaya": {
        "model_type": "zaya",
        "num_hidden_layers": 2,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "num_experts": 4,
        "moe_intermediate_size": 32,
        "router_hidden_size": 32,
        "tie_word_embeddings": True,
    },
    "qwen4": {
        **_DELTA_NET,
        "model_type": "qwen4_exp_text",
        "num_key_value_heads": 2,
        "head_dim": 32,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 32,
        "hc_lowrank": 16,
        "output_gate_type": "sigmoid",
        # Its attention keeps compressed tokens, which are no concern of these tests.
        "layer_types": ["linear_attention"] * 4,
        "ple_layer_ids": [1],
        "ple_embed_dim": 64,
        "heads_per_ngram": 2,
        "ngram_vocab_size_base": 500,
        "split_ngram_parts": 1,
    },
}


def flags(name):
    return (*FLAGS, *nemotron4.FLAGS) if name == "nemotron4" else FLAGS


def build(name, folder):
    import torch
    from safetensors.torch import load_file
    from transformers import AutoConfig, AutoModelForCausalLM

    folder = Path(folder)
    if name == "nemotron4":
        torch.manual_seed(0)
        weights = {key: _noise(key, *shape) for key, shape in nemotron4.shapes().items()}
        return _write(folder, nemotron4.CONFIG, weights)

    settings = _SHARED | CONFIGS[name]
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**settings))
    torch.manual_seed(0)
    for key, weight in model.named_parameters():
        weight.data = _noise(key, *weight.shape)
    # For OLMo alone, vLLM expects the names that transformers gives the weights.
    model.save_pretrained(folder, save_original_format=name != "olmo-hybrid")

    saved = load_file(folder / "model.safetensors")
    weights = {_as_published(key): weight.clone() for key, weight in saved.items()}
    for layer in ("model.layers.0", "model.layers.2"):
        if name == "kimi-k3":
            _merge_the_gate(weights, f"{layer}.self_attn")
        elif name == "bailing-linear":
            _use_linear_attention(weights, f"{layer}.attention")
    # vLLM reads the keys of the published configs, some of which transformers renames.
    config = json.loads((folder / "config.json").read_text()) | settings
    return _write(folder, config, weights)


def _write(folder, config, weights):
    from safetensors.torch import save_file

    folder.mkdir(exist_ok=True)
    save_file(weights, folder / "model.safetensors")
    for file, text in {"config.json": json.dumps(config), **tokenizer.tokenizer_files()}.items():
        (folder / file).write_text(text)
    return folder


def _noise(key, *shape):
    """The usual initialisation is so small that state would hardly reach the output."""
    import torch

    noise = torch.randn(shape)
    if "norm" in key:
        return 1 + noise / 10
    if key.endswith(("A_log", "dt_bias")):
        # A slow decay lets early tokens reach the last state.
        return noise / 2 - (4 if "bias" in key else 0)
    return noise if "embed" in key or not shape else noise / shape[-1] ** 0.5


def _as_published(key):
    """transformers undoes two of its renamings in layers to which it never applied them."""
    key = key.replace("block_sparse_moe", "mlp")
    return re.sub(r"([02]\.attention)\.dense", r"\1.o_proj", key)


def _merge_the_gate(weights, layer):
    first, second = (weights.pop(f"{layer}.g_{half}_proj.weight") for half in "ab")
    weights[f"{layer}.g_proj.weight"] = second @ first


def _use_linear_attention(weights, layer):
    for key in [key for key in weights if key.startswith(layer)]:
        del weights[key]
    lanes = _BAILING["head_dim"]
    width = _SHARED["num_attention_heads"] * lanes
    shapes = {
        "query_key_value": (3 * width, HIDDEN),
        "g_proj": (width, HIDDEN),
        "dense": (HIDDEN, width),
        "g_norm": (width,),
        "query_layernorm": (lanes,),
        "key_layernorm": (lanes,),
    }
    weights |= {f"{layer}.{key}.weight": _noise(key, *shape) for key, shape in shapes.items()}
