"""Mamba2 alone: no layer has K or V."""

from hybridkv.toys import recipe as parts

_LAYERS, _GROUPS, _BLOCK_SIZE = 2, 1, 64
# The other toys' SSM state is square, which would hide a mix-up of head size and state size.
_STATE = 2 * parts.MAMBA_HEAD_DIM


def recipe() -> parts.Recipe:
    config = parts.COMMON_CONFIG | {
        "architectures": ["Mamba2ForCausalLM"],
        "model_type": "mamba2",
        "num_hidden_layers": _LAYERS,
        "num_heads": parts.MAMBA_HEADS,
        "head_dim": parts.MAMBA_HEAD_DIM,
        "state_size": _STATE,
        "n_groups": _GROUPS,
        "conv_kernel": parts.CONV_WIDTH,
        "chunk_size": parts.MAMBA_CHUNK,
    }
    weights = parts.ends("backbone.embeddings", "backbone.norm_f")
    layer = {"norm.weight": parts.norm(), **parts.under("mixer", parts.mamba2(_GROUPS, _STATE))}
    for index in range(_LAYERS):
        weights |= parts.under(f"backbone.layers.{index}", layer)
    # vLLM's default for a model with no attention is one block a request, and no prefix cache.
    caching = ("--enable-prefix-caching", "--block-size", str(_BLOCK_SIZE))
    return parts.Recipe(config, weights, (*parts.COMMON_SERVE_ARGS, *caching))
