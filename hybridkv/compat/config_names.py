"""Configs that `transformers` saves under other names than vLLM reads."""

from collections.abc import Mapping
from typing import Any


def as_published(config: Mapping[str, Any]) -> dict[str, Any]:
    """Adds the fields of Kimi Linear's own checkpoints, without which vLLM refuses the model."""
    kinds = config.get("layer_types")
    is_renamed = config.get("model_type") == "kimi_linear" and "linear_attn_config" not in config
    if not (is_renamed and isinstance(kinds, list)):
        return dict(config)
    # These layers are counted from 1.
    linear = [place for place, kind in enumerate(kinds, 1) if kind == "linear_attention"]
    published = {
        "mla_use_nope": True,
        "first_k_dense_replace": (config.get("mlp_layer_types") or ["dense"]).count("dense"),
        "max_position_embeddings": config.get("model_max_length", 1 << 20),
        "linear_attn_config": {
            "kda_layers": linear,
            "full_attn_layers": [n for n in range(1, len(kinds) + 1) if n not in linear],
            "head_dim": config.get("linear_head_dim"),
            "num_heads": config.get("linear_num_heads"),
            "short_conv_kernel_size": config.get("linear_conv_kernel_dim"),
        },
    }
    return {**published, **config}
