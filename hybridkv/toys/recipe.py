"""What a toy is made from, as plain data, and the parts that the families share.

Weights are scaled so that every branch adds about as much to the residual stream as the
embedding does. With the usual small initialisation, state would hardly reach the output.
"""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from hybridkv.toys import tokenizer

HIDDEN = 64
MLP_WIDTH = 128
HEAD_DIM = 32
MAMBA_HEADS = 8
MAMBA_HEAD_DIM = 16
MAMBA_STATE = 16
MAMBA_CHUNK = 32
CONV_WIDTH = 4
EXPERTS, EXPERTS_PER_TOKEN, EXPERT_WIDTH = 4, 2, 32
MAX_MODEL_LEN = 1024
POSITIONS = 8192

COMMON_CONFIG = {
    "dtype": "float32",
    "hidden_size": HIDDEN,
    "intermediate_size": MLP_WIDTH,
    "vocab_size": tokenizer.VOCAB_SIZE,
    "max_position_embeddings": POSITIONS,
    "tie_word_embeddings": False,
    "pad_token_id": tokenizer.PAD_ID,
    "bos_token_id": tokenizer.BOS_ID,
    "eos_token_id": tokenizer.EOS_ID,
}
COMMON_SERVE_ARGS = (
    *("--dtype", "float32"),
    *("--max-model-len", str(MAX_MODEL_LEN)),
    *("--max-num-batched-tokens", "128"),
    *("--max-num-seqs", "16"),
)


@dataclass(frozen=True)
class Weight:
    """One tensor: `center` plus `spread` times noise, or times a ramp from -1 to 1.

    The noise is seeded by the tensor's name, or by `seed`, which makes a copy of another tensor.
    """

    shape: tuple[int, ...]
    spread: float
    center: float = 0.0
    pattern: Literal["normal", "ramp"] = "normal"
    zero_rows: tuple[int, ...] = ()
    faint_rows: tuple[int, ...] = ()
    diagonal: float = 0.0
    seed: str | None = None


@dataclass(frozen=True)
class Marked(Weight):
    """A tensor with some values added, each at its index in the flat tensor."""

    marks: tuple[tuple[int, float], ...] = ()


Weights = dict[str, Weight]


@dataclass(frozen=True)
class Recipe:
    config: dict[str, Any]
    weights: Weights
    serve_args: tuple[str, ...] = COMMON_SERVE_ARGS
    gpu_args: tuple[str, ...] = ()
    files: dict[str, str] = field(default_factory=dict)
    """These join the tokenizer's files, or replace them."""


def under(prefix: str, weights: Weights) -> Weights:
    return {f"{prefix}.{name}": weight for name, weight in weights.items()}


def copy_of(prefix: str, weights: Weights) -> Weights:
    """The same numbers as `under(prefix, weights)` gets, wherever these are put."""
    return {name: replace(weight, seed=f"{prefix}.{name}") for name, weight in weights.items()}


def linear(outputs: int, inputs: int, gain: float = 1.0) -> Weight:
    return Weight((outputs, inputs), gain / inputs**0.5)


def norm(width: int = HIDDEN, center: float = 1.0) -> Weight:
    return Weight((width,), 0.1, center)


def embedding(spread: float = 1.0) -> Weight:
    return Weight((tokenizer.VOCAB_SIZE, HIDDEN), spread)


def lm_head() -> Weight:
    """Unprintable and special tokens score 0, so greedy text is readable and never stops early."""
    shape = (tokenizer.VOCAB_SIZE, HIDDEN)
    return Weight(shape, 2.0 / HIDDEN**0.5, zero_rows=tokenizer.UNPRINTABLE_IDS)


def ends(embedding_name: str, norm_name: str) -> Weights:
    """What comes before and after the layers."""
    return {
        f"{embedding_name}.weight": embedding(),
        f"{norm_name}.weight": norm(),
        "lm_head.weight": lm_head(),
    }


def attention(heads: int, kv_heads: int, gain: float = 1.5) -> Weights:
    """Scores spread by about 2: sharp enough that values do not average away."""
    return {
        "q_proj.weight": linear(heads * HEAD_DIM, HIDDEN, gain=1.4),
        "k_proj.weight": linear(kv_heads * HEAD_DIM, HIDDEN, gain=1.4),
        "v_proj.weight": linear(kv_heads * HEAD_DIM, HIDDEN),
        "o_proj.weight": linear(HIDDEN, heads * HEAD_DIM, gain),
    }


def gated_mlp(gain: float = 1.0) -> Weights:
    return {
        "gate_proj.weight": linear(MLP_WIDTH, HIDDEN),
        "up_proj.weight": linear(MLP_WIDTH, HIDDEN),
        "down_proj.weight": linear(HIDDEN, MLP_WIDTH, gain),
    }


def mamba2(groups: int, state: int = MAMBA_STATE) -> Weights:
    """Steps of about 0.1 and rates from 0.02 to 1: heads remember 10 to 500 tokens."""
    inner = MAMBA_HEADS * MAMBA_HEAD_DIM
    channels = inner + 2 * groups * state
    return {
        "in_proj.weight": linear(inner + channels + MAMBA_HEADS, HIDDEN),
        "conv1d.weight": Weight((channels, 1, CONV_WIDTH), CONV_WIDTH**-0.5),
        # SiLU has a positive mean, which the slow heads would add up into a constant.
        "conv1d.bias": Weight((channels,), 0.1, center=-0.5),
        "dt_bias": Weight((MAMBA_HEADS,), 0.2, center=-2.5),
        "A_log": Weight((MAMBA_HEADS,), 2.0, center=-2.0, pattern="ramp"),
        "D": Weight((MAMBA_HEADS,), 0.1, center=0.5),
        "norm.weight": norm(inner),
        "out_proj.weight": linear(HIDDEN, inner),
    }
