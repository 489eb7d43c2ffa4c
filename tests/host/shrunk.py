"""Small seeded models that `transformers` builds, for attention that no toy has."""

from pathlib import Path

from hybridkv.toys import tokenizer
from hybridkv.toys.recipe import COMMON_CONFIG, COMMON_SERVE_ARGS

WINDOW = CHUNK = 64
_SHARED = {
    **COMMON_CONFIG,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
}
_WINDOWS = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"] * 2}
_CONFIGS = {
    "gpt_oss": {**_WINDOWS, "num_local_experts": 4, "num_experts_per_tok": 2},
    # transformers and vLLM each read their own names for the same settings.
    "mimo_v2_flash": {
        **_WINDOWS,
        "hybrid_layer_pattern": [1, 0, 1, 0],
        "add_swa_attention_sink_bias": True,
        **dict.fromkeys(("head_dim", "swa_head_dim"), 48),
        **dict.fromkeys(("v_head_dim", "swa_v_head_dim"), 32),
        "num_key_value_heads": 1,
        "swa_num_key_value_heads": 2,
        "swa_num_attention_heads": 4,
        "mlp_layer_types": ["dense", "sparse"] * 2,
        "moe_layer_freq": [0, 1] * 2,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "layernorm_epsilon": 1e-5,
        "rope_theta": 5e6,
        "swa_rope_theta": 1e4,
        "partial_rotary_factor": 0.334,
    },
    "llama4_text": {
        "attention_chunk_size": CHUNK,
        "no_rope_layers": [1, 0, 1, 0],
        "num_local_experts": 4,
        "intermediate_size_mlp": 128,
        # vLLM leaves this off in a short context, whatever the config says.
        "attn_temperature_tuning": False,
    },
}


def flags(model_type):
    # Were this in the config, transformers would see one token more than vLLM does.
    window = ("--hf-overrides", f'{{"sliding_window_size": {WINDOW}}}')
    return (*COMMON_SERVE_ARGS, *(window if model_type == "mimo_v2_flash" else ()))


def build(model_type, folder, **changes):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(model_type, **_SHARED | _CONFIGS.get(model_type, {}) | changes)
    model, seed = AutoModelForCausalLM.from_config(config), torch.Generator().manual_seed(0)
    # The usual initialisation is so small that state would hardly reach the output.
    for name, weight in model.named_parameters():
        noise = torch.randn(weight.shape, generator=seed)
        if "norm" in name:
            weight.data = 1 + noise / 10
        elif "embed" in name or "sink" in name:
            weight.data = noise
        else:
            weight.data = noise * 1.3 / config.hidden_size**0.5
    model.save_pretrained(folder)
    for name, text in tokenizer.tokenizer_files().items():
        Path(folder, name).write_text(text)
    return Path(folder)
