"""EAGLE-3 and DFlash drafters, sized for a target from its config alone.

Both borrow the target's embeddings and head, and guess what that head makes of the last token's
embedding. That is right a few times in a hundred, so some drafts are accepted. Their first layer
gets that embedding by attending to one position, and by copying its values.
"""

import math
from collections.abc import Mapping
from typing import Any

from hybridkv.errors import UsageError
from hybridkv.toys import recipe as parts
from hybridkv.toys.recipe import Marked, Weight, Weights, linear
from hybridkv.toys.toy import Toy

DRAFTER_NAMES = ("eagle3", "dflash")
_THETA = 10000.0
# Scores fall by about 9 from the one position to its neighbours.
_SHARPNESS = 6.0
# The copied embedding outweighs all else in the residual stream.
_COPY_GAIN = 50.0


def get_drafter(method: str, target: Mapping[str, Any]) -> Toy:
    """`target` is the language model's config. Nothing is built until `Toy.build`."""
    pattern = target.get("layers_block_type") or target.get("hybrid_override_pattern") or ()
    sizes = {"num_hidden_layers": len(pattern), **target}
    for key in ("hidden_size", "vocab_size", "num_attention_heads", "num_hidden_layers"):
        if type(sizes.get(key)) is not int or sizes[key] < 1:
            raise UsageError(f"toy:{method} is sized from the model's config, which has no {key}.")
    hidden, heads, depth = (
        sizes[key] for key in ("hidden_size", "num_attention_heads", "num_hidden_layers")
    )
    config = {
        "dtype": "float32",
        "hidden_size": hidden,
        "intermediate_size": parts.MLP_WIDTH,
        "vocab_size": sizes["vocab_size"],
        "max_position_embeddings": sizes.get("max_position_embeddings") or parts.POSITIONS,
        # With the target's heads, a draft layer's page is as large as the others.
        "num_attention_heads": heads,
        "num_key_value_heads": sizes.get("num_key_value_heads") or heads,
        "head_dim": sizes.get("head_dim") or hidden // heads,
        "attention_bias": True,
        "rope_parameters": {"rope_type": "default", "rope_theta": _THETA},
        "tie_word_embeddings": False,
    }
    # The drafter reads what enters these layers of the target.
    taps = sorted({1, max(depth // 2, 1), max(depth - 1, 1)})
    weights = {"fc.weight": linear(hidden, len(taps) * hidden), "norm.weight": parts.norm(hidden)}
    own_config, own_weights = (_eagle3 if method == "eagle3" else _dflash)(config, taps)
    return Toy(method, parts.Recipe(config | own_config, weights | own_weights))


def _eagle3(config: dict[str, Any], taps: list[int]) -> tuple[dict[str, Any], Weights]:
    """A position's input is the next token's embedding, and then the target's hidden state."""
    hidden = config["hidden_size"]
    layer = _layer(config, inputs=2 * hidden, distance=0, copies=True)
    own = {
        "architectures": ["Eagle3LlamaForCausalLM"],
        "model_type": "llama",
        "num_hidden_layers": 1,
        "eagle_aux_hidden_state_layer_ids": taps,
        "num_aux_hidden_states": len(taps),
    }
    return own, parts.under("midlayer", layer | {"hidden_norm.weight": parts.norm(hidden)})


def _dflash(config: dict[str, Any], taps: list[int]) -> tuple[dict[str, Any], Weights]:
    """Each draft comes from a mask, and the first mask follows the last token."""
    hidden, size = config["hidden_size"], config["head_dim"]
    own = {
        "architectures": ["DFlashDraftModel"],
        "model_type": "qwen3",
        "num_hidden_layers": 2,
        "dflash_config": {"mask_token_id": 0, "target_layer_ids": [tap - 1 for tap in taps]},
    }
    weights = {"hidden_norm.weight": parts.norm(hidden)}
    for index, center in enumerate((_SHARPNESS, 1.0)):
        layer = _layer(config, inputs=hidden, distance=1, copies=index == 0)
        layer |= {f"self_attn.{side}_norm.weight": Weight((size,), 0.0, center) for side in "qk"}
        weights |= parts.under(f"layers.{index}", layer)
    return own, weights


def _layer(config: dict[str, Any], *, inputs: int, distance: int, copies: bool) -> Weights:
    """If it `copies`, its output is the start of the input that lies `distance` tokens back."""
    hidden, size = config["hidden_size"], config["head_dim"]
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    queries, keys = heads * size, kv_heads * size
    attention = {
        "q_proj.weight": linear(queries, inputs, 0.05 if copies else 1.0),
        "q_proj.bias": _pointing(heads, size, -distance, copies),
        "k_proj.weight": linear(keys, inputs, 0.05 if copies else 1.0),
        "k_proj.bias": _pointing(kv_heads, size, 0, copies),
        "v_proj.weight": linear(keys, inputs),
        "v_proj.bias": Weight((keys,), 0.0),
        "o_proj.weight": linear(hidden, queries),
        "o_proj.bias": Weight((hidden,), 0.0),
    }
    if copies:
        lanes, group = range(min(hidden, keys)), heads // kv_heads
        into = tuple((lane * inputs + lane, 1.0) for lane in lanes)
        # Of the query heads that share a KV head, the first hands its values on.
        out = tuple(
            (lane * queries + lane // size * group * size + lane % size, _COPY_GAIN)
            for lane in lanes
        )
        attention["v_proj.weight"] = Marked((keys, inputs), 0.1 / inputs**0.5, marks=into)
        attention["o_proj.weight"] = Marked((hidden, queries), 0.0, marks=out)
    return {
        "input_layernorm.weight": parts.norm(hidden),
        "post_attention_layernorm.weight": parts.norm(hidden),
        "mlp.gate_proj.weight": linear(parts.MLP_WIDTH, hidden),
        "mlp.up_proj.weight": linear(parts.MLP_WIDTH, hidden),
        "mlp.down_proj.weight": linear(hidden, parts.MLP_WIDTH),
        **parts.under("self_attn", attention),
    }


def _pointing(heads: int, size: int, shift: int, is_sharp: bool) -> Weight:
    """Returns a bias that the rotary embedding turns as if it lay `shift` positions further on."""
    angles = [shift * _THETA ** (-2 * pair / size) for pair in range(size // 2)]
    head = [*map(math.cos, angles), *map(math.sin, angles)]
    length = 2**0.5 * _SHARPNESS if is_sharp else 0.0
    # Rounding keeps the weights the same whichever library computes the cosines.
    marks = tuple(enumerate(round(length * value, 4) for value in head * heads))
    return Marked((heads * size,), 0.0, marks=marks)
