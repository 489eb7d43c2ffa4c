"""Qwen3.5: Gated DeltaNet beside gated attention, in the multimodal wrapper, with an MTP layer.

The MTP layer is a copy of the target's first attention layer, and the other layers are faint. So
about half of its drafts are right, and only while its own K/V holds the whole context.
"""

from hybridkv.toys import recipe as parts
from hybridkv.toys.recipe import HEAD_DIM, HIDDEN, Weight, Weights, linear

_HEADS, _KV_HEADS = 4, 2
_KEY_HEADS, _KEY_DIM, _VALUE_HEADS, _VALUE_DIM = 2, 16, 4, 32
_TEXT = "model.language_model"


def recipe() -> parts.Recipe:
    layers = [
        ("linear_attention", _delta_net(gain=0.12) | _mlp(0.05)),
        ("full_attention", drafted := _attention(gain=2.2, sharpness=1.1) | _mlp(1.5)),
        ("linear_attention", _delta_net(gain=0.6) | _mlp(0.1)),
        ("full_attention", _attention(gain=1.0, sharpness=0.3) | _mlp(0.1)),
    ]
    text = parts.COMMON_CONFIG | {
        "model_type": "qwen3_5_text",
        "layer_types": [kind for kind, _ in layers],
        "num_hidden_layers": len(layers),
        "mtp_num_hidden_layers": 1,
        "num_attention_heads": _HEADS,
        "num_key_value_heads": _KV_HEADS,
        "head_dim": HEAD_DIM,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 10000.0,
            "partial_rotary_factor": 0.5,
            "mrope_section": [3, 3, 2],
            "mrope_interleaved": True,
        },
        "linear_num_key_heads": _KEY_HEADS,
        "linear_key_head_dim": _KEY_DIM,
        "linear_num_value_heads": _VALUE_HEADS,
        "linear_value_head_dim": _VALUE_DIM,
        "linear_conv_kernel_dim": parts.CONV_WIDTH,
    }
    config = {
        "architectures": ["Qwen3_5ForConditionalGeneration"],
        "model_type": "qwen3_5",
        "dtype": "float32",
        "tie_word_embeddings": False,
        "text_config": text,
        "vision_config": {"model_type": "qwen3_5_vision", "depth": 1, "out_hidden_size": HIDDEN},
    }
    final_norm = {"norm.weight": _norm()}
    weights = {
        f"{_TEXT}.embed_tokens.weight": parts.embedding(),
        "lm_head.weight": parts.lm_head(),
        **parts.under(_TEXT, final_norm),
        # The draft's input is the next token's embedding, with a trace of the target's output.
        "mtp.fc.weight": Weight((HIDDEN, 2 * HIDDEN), 0.003, diagonal=1.0),
        "mtp.pre_fc_norm_embedding.weight": Weight((HIDDEN,), 0.0),
        "mtp.pre_fc_norm_hidden.weight": _norm(),
        **parts.under("mtp", parts.copy_of(_TEXT, final_norm)),
        **parts.under("mtp.layers.0", parts.copy_of(f"{_TEXT}.layers.1", drafted)),
    }
    for index, (_, layer) in enumerate(layers):
        weights |= parts.under(f"{_TEXT}.layers.{index}", layer)
    # The toy has no weights for the vision tower.
    serve_args = (*parts.COMMON_SERVE_ARGS, "--language-model-only")
    # vLLM's GPU kernel for the delta rule refuses float32.
    return parts.Recipe(config, weights, serve_args, gpu_args=("--dtype", "bfloat16"))


def _norm(width: int = HIDDEN, center: float = 0.0) -> Weight:
    """A norm's weight is centred on 0, since Qwen3.5 adds 1 to it."""
    return parts.norm(width, center)


def _mlp(gain: float) -> Weights:
    norms = {"input_layernorm.weight": _norm(), "post_attention_layernorm.weight": _norm()}
    return norms | parts.under("mlp", parts.gated_mlp(gain))


def _attention(gain: float, sharpness: float) -> Weights:
    attention = parts.attention(_HEADS, _KV_HEADS) | {
        # Each head's query, then its output gate.
        "q_proj.weight": linear(2 * _HEADS * HEAD_DIM, HIDDEN),
        "o_proj.weight": linear(HIDDEN, _HEADS * HEAD_DIM, gain),
        "q_norm.weight": _norm(HEAD_DIM, sharpness),
        "k_norm.weight": _norm(HEAD_DIM, sharpness),
    }
    return parts.under("self_attn", attention)


def _delta_net(gain: float) -> Weights:
    values = _VALUE_HEADS * _VALUE_DIM
    channels = 2 * _KEY_HEADS * _KEY_DIM + values
    delta_net = {
        "in_proj_qkv.weight": linear(channels, HIDDEN),
        "in_proj_z.weight": linear(values, HIDDEN),
        "in_proj_b.weight": linear(_VALUE_HEADS, HIDDEN),
        "in_proj_a.weight": linear(_VALUE_HEADS, HIDDEN),
        "conv1d.weight": Weight((channels, 1, parts.CONV_WIDTH), parts.CONV_WIDTH**-0.5),
        "dt_bias": Weight((_VALUE_HEADS,), 0.2, center=-2.5),
        "A_log": Weight((_VALUE_HEADS,), 2.0, center=-2.0, pattern="ramp"),
        "norm.weight": parts.norm(_VALUE_DIM),
        "out_proj.weight": linear(HIDDEN, values, gain),
    }
    return parts.under("linear_attn", delta_net)
