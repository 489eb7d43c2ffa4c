"""A small seeded Nemotron 4, which transformers lacks, with each of its five kinds of layer."""

import json

from hybridkv.toys.recipe import COMMON_CONFIG, HIDDEN

LAYERS = ["linear_attention", "full_attention", "shortcut_moe_gdp", "shortcut_moe_attn", "mlp"]
HEADS, STEPS, KEY, VALUE, TAPS = 4, 3, 32, 16, 4
STREAMS, EXPERTS, WIDTH = 3, 4, 32
_TEXT = {
    **COMMON_CONFIG,
    # The real classes of config are remote code. These keep any field that they are given.
    "model_type": "llama",
    "num_hidden_layers": len(LAYERS),
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": WIDTH,
    "index_topk": None,
    "gdp_num_heads": HEADS,
    "gdp_num_groups": HEADS,
    "gdp_head_dim": VALUE,
    "gdp_key_head_dim": KEY,
    "gdp_num_householder": STEPS,
    "gdp_conv_kernel": TAPS,
    "gdp_norm_eps": 1e-5,
    "intermediate_size": WIDTH,
    "mlp_hidden_act": "relu2",
    "activation_clamp_value": 8.0,
    "residual_in_fp32": True,
    "wide_residual_num_streams": STREAMS,
    "wide_residual_learned_retention": False,
    "wide_residual_retention_max_forget": 0.1,
    "n_routed_experts": EXPERTS,
    "num_experts_per_tok": 2,
    "routed_scaling_factor": 1.0,
    "moe_router_bias_space": "logit",
    "moe_latent_size": WIDTH,
    "moe_intermediate_size": WIDTH,
    "moe_shared_expert_intermediate_size": None,
    "moe_use_norm_before_up_proj": False,
    "moe_shortcut_post_norm": False,
}
CONFIG = {
    "architectures": ["Nemotron4ForConditionalGeneration"],
    "model_type": "mistral3",
    "dtype": "float32",
    "tie_word_embeddings": False,
    "projector_norm_eps": 1e-5,
    "text_config": _TEXT,
    "vision_config": {"model_type": "pixtral", "num_hidden_layers": 1},
}
# transformers would refuse these kinds of layer in a config.json.
FLAGS = (
    *("--hf-overrides", json.dumps({"text_config": {"layer_types": LAYERS}})),
    "--language-model-only",
)


def shapes():
    """Each weight's shape, by its name in a checkpoint."""
    channels = HEADS * (STEPS * (VALUE + KEY) + KEY)
    mixer = {
        "mixer.in_proj.weight": (HEADS * (VALUE + STEPS + 1) + channels, HIDDEN),
        "mixer.conv1d.weight": (channels, 1, TAPS),
        "mixer.A_log": (HEADS,),
        "mixer.dt_bias": (HEADS,),
        "mixer.norm.weight": (HEADS * VALUE,),
        "mixer.out_proj.weight": (HIDDEN, HEADS * VALUE),
    }
    queries, keys = (_TEXT[f"num_{kind}_heads"] * WIDTH for kind in ("attention", "key_value"))
    attention = {
        "self_attn.q_proj.weight": (queries, HIDDEN),
        "self_attn.k_proj.weight": (keys, HIDDEN),
        "self_attn.v_proj.weight": (keys, HIDDEN),
        "self_attn.o_proj.weight": (HIDDEN, queries),
    }
    mlp = {"mlp.up_proj.weight": (WIDTH, HIDDEN), "mlp.down_proj.weight": (HIDDEN, WIDTH)}
    experts = {
        **_ports("mixer_residual_connection"),
        **_ports("moe_residual_connection"),
        "shortcut_read.logit": (STREAMS,),
        "shortcut_input_layernorm.weight": (HIDDEN,),
        "pre_moe_layernorm.weight": (HIDDEN,),
        "moe.gate.weight": (EXPERTS, HIDDEN),
        "moe.gate.e_score_correction_bias": (EXPERTS,),
        "moe.fc1_latent_proj.weight": (WIDTH, HIDDEN),
        "moe.fc2_latent_proj.weight": (HIDDEN, WIDTH),
        "moe.experts.up_proj": (EXPERTS, WIDTH, WIDTH),
        "moe.experts.down_proj": (EXPERTS, WIDTH, WIDTH),
    }
    plain = _ports("residual_connection")
    layers = (mixer | plain, attention | plain, mixer | experts, attention | experts, mlp | plain)
    table = (_TEXT["vocab_size"], HIDDEN)
    inner = {
        "embed_tokens.weight": table,
        "norm.weight": (HIDDEN,),
        "residual_readout.logit": (STREAMS,),
    }
    for index, layer in enumerate(layers):
        layer["input_layernorm.weight"] = (HIDDEN,)
        inner |= {f"layers.{index}.{key}": shape for key, shape in layer.items()}
    named = {f"model.language_model.{key}": shape for key, shape in inner.items()}
    return named | {"lm_head.weight": table}


def _ports(name):
    return {f"{name}.{port}_logit": (STREAMS,) for port in ("read", "write")}
