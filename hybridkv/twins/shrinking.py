"""Rewrites a model's config as its twin's.

The rules know the words that configs use, and no model. A field that no rule knows keeps its
value. vLLM then plans the result, and `traits.py` checks that plan against the original's.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from math import gcd, lcm
from typing import Any

from hybridkv.toys import tokenizer
from hybridkv.twins.records import CannotTwin, rescaled

Config = dict[str, Any]

_LANGUAGE_SECTIONS = ("text_config", "llm_config", "language_config", "thinker_config")
_DEPTHS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers")
_LAYER_LISTS = ("layer_types", "layers_block_type", "hybrid_override_pattern")
# Through these a config makes `transformers` fetch and run code, or expect packed weights.
_DROPPED = re.compile(
    r"auto_map|custom_pipelines|_?(attn|experts)_implementation\w*|_name_or_path"
    r"|(quantization|compression)_config"
)
_MOST_LAYERS = 1024
_MOST_POSITIONS = 262_144
_HIDDEN, _MLP_WIDTH, _RANK, _SCAN_CHUNK = 128, 64, 64, 32
_EXPERTS, _EXPERTS_PER_TOKEN = 8, 2
# Counts are halved down to a multiple of these, so they divide or replicate alike up to TP 16.
# Recurrent heads stay twice as many, so that they still outnumber their groups or key heads.
_HEADS, _RECURRENT_HEADS = 16, 32
_WINDOW_BLOCKS, _WINDOW_TOKENS = 4, 128


@dataclass(frozen=True, kw_only=True)
class Target:
    """How small the twin is to be."""

    layers: Sequence[int]
    shared_layers: int = 0
    head_width: int | None = 32
    """The least width of an attention head. None keeps every head's width."""
    state_width: int = 16
    keeps_ratio: bool = False
    """Whether the hidden size stays as wide as all heads, though the config gives their width."""
    block: int
    original_block: int


def language_section(config: Mapping[str, Any]) -> Mapping[str, Any]:
    for key in _LANGUAGE_SECTIONS:
        if isinstance(config.get(key), dict):
            return language_section(config[key])
    return config


def depth_of(config: Mapping[str, Any]) -> int | None:
    section = language_section(config)
    counts = [section[key] for key in _DEPTHS if type(section.get(key)) is int]
    counts += [len(section[k]) for k in _LAYER_LISTS if isinstance(section.get(k), list | str)]
    return next(iter(counts), None)


def check_twinnable(config: Mapping[str, Any]) -> None:
    """Refuses what is plain from the config alone, before vLLM is imported."""
    names = config.get("architectures")
    if not (isinstance(names, list) and names and all(isinstance(name, str) for name in names)):
        raise CannotTwin("its config has no `architectures`, by which vLLM chooses the model.")
    if not isinstance(config.get("model_type"), str):
        raise CannotTwin("its config has no `model_type`.")
    if config.get("is_encoder_decoder"):
        raise CannotTwin("`is_encoder_decoder` is set, and cross attention cannot be checked.")
    section = language_section(config)
    for key in (*_DEPTHS, "hidden_size", "num_attention_heads", "vocab_size"):
        value = section.get(key)
        most = _MOST_LAYERS if key in _DEPTHS else 1 << 24
        if value is not None and not (type(value) is int and 0 < value <= most):
            raise CannotTwin(f"`{key}` must be a count from 1 to {most:,}, not {value!r:.40}.")


def without_code(value: Any) -> Any:
    """Returns the config less the fields that name code or quantized weights."""
    if isinstance(value, dict):
        return {k: without_code(v) for k, v in value.items() if not _DROPPED.fullmatch(k)}
    return value


def shrink(config: Mapping[str, Any], target: Target) -> Config:
    """`config` must have every field, the defaults of its class too."""
    return _Shrinker(config, target).section(config)


class _Shrinker:
    def __init__(self, config: Mapping[str, Any], target: Target) -> None:
        self._target = target
        self._text = text = language_section(config)
        self._depth = depth_of(config) or 0
        self._hidden = self._field("hidden_size|d_model|n_embd")
        self._heads = self._field("num_attention_heads|n_head")
        self._is_latent = bool(text.get("kv_lora_rank"))
        implied = self._hidden // self._heads if self._heads else 0
        self._head = self._field("v_head_dim" if self._is_latent else "head_dim") or implied
        # One kernel may take an indexer's heads, which keep their width, beside the others.
        is_fused = not self._is_latent and self._field("index_head_dim") == self._head
        self._narrowing = 1 if is_fused else _halvings(self._head, target.head_width)
        self._mamba_heads = self._field("mamba_(n|num)_heads|n_mamba_heads|num_heads")
        self._mamba_head = self._field("mamba_(d_head|head_?dim)") or self._head
        self._new_hidden, self._new_mamba_head = self._widths()
        self._rules = [(re.compile(pattern), rule) for pattern, rule in self._rule_table()]

    def _field(self, pattern: str) -> int:
        found = (v for k, v in self._text.items() if type(v) is int and re.fullmatch(pattern, k))
        return next(found, 0)

    def _widths(self) -> tuple[int, int]:
        """Many models derive a head's width from the hidden size, so those products must hold."""
        target, hidden = self._target, self._hidden
        mamba_heads = self._fewer(self._mamba_heads, _RECURRENT_HEADS)
        mamba_head = self._mamba_head // self._state_narrowing(self._mamba_head, 16)
        expand = self._field("(mamba_)?expand")
        expands = expand and self._mamba_heads * self._mamba_head == expand * hidden
        is_implied = target.keeps_ratio or not self._field("head_dim")
        if is_implied and self._heads * self._head == hidden and not self._is_latent:
            hidden = self._fewer(self._heads, _HEADS) * self._head // self._narrowing
            return hidden, expand * hidden // mamba_heads if expands else mamba_head
        if expands:
            return mamba_heads * mamba_head // expand, mamba_head
        if self._heads and hidden % self._heads == 0:
            # Some classes of config insist on this, though they have a `head_dim`.
            unit = lcm(self._fewer(self._heads, _HEADS), 16)
            return min(hidden, -(-_HIDDEN // unit) * unit), mamba_head
        return min(hidden, _HIDDEN), mamba_head

    def _rule_table(self) -> list[tuple[str, Callable[[Any], Any]]]:
        """Each rule takes a number, or each number of a list. The first that matches applies."""
        target, narrowing = self._target, self._narrowing
        rules: dict[str, Callable[[Any], Any]] = {
            r"num_kv_shared_layers": lambda _: target.shared_layers,
            r"n(um)?_(\w+_)?layers?|max_window_layers": self._layer_count,
            # Kernels take a latent, its rotary part and an indexer's key at fixed widths only.
            r"kv_lora_rank|\w*qk_rope_head_dim|\w*index(er)?_head_dim": lambda width: width,
            r"qk_head_dim": lambda width: self._with_rope(width),
            r"mamba_(d_head|head_?dim)": lambda _: self._new_mamba_head,
            r"mamba_d_ssm": lambda _: (
                self._fewer(self._mamba_heads, _RECURRENT_HEADS) * self._new_mamba_head
            ),
            r"mamba_d_state|(ssm_)?state_size": lambda width: (
                min(width, target.state_width) if target.head_width else width
            ),
            r"(linear|gdp)_\w*head_dim": lambda width: width // self._linear_narrowing(),
            r"gdp_num_(heads|groups)": lambda count: self._fewer(count, _HEADS),
            r"head_dim": self._head_width,
            r"\w*(head_dim|head_size)|kv_channels|rotary_dim": lambda width: width // narrowing,
            r"query_pre_attn_scalar": lambda _: self._head // narrowing,
            r"mamba_(n|num)_heads|n_mamba_heads|(linear_)?num_heads|linear_num_value_heads": (
                lambda count: self._fewer(count, _RECURRENT_HEADS)
            ),
            r"linear_num_key_heads": self._key_heads,
            r"\w*_heads(_per_layer)?|n_head|num_query_groups|n_groups|mamba_n_?groups": (
                lambda count: self._fewer(count, _HEADS)
            ),
            r"\w*intermediate_size\w*|\w*ff_dim|\w*ffn_(hidden_)?(size|dim)|n_inner": self._mlp,
            r"\w*(_rank|lowrank)|moe_latent_size|router_hidden_size|hidden_size_per_layer_input": (
                lambda width: min(width, _RANK) if target.head_width else width
            ),
            r"\w*hidden_size|d_model|n_embd|(block|conv|\w*embed)_dim\w*": self._hidden_width,
            r"\w*experts_per_tok(en)?|(moe_)?top_?k(_experts)?|moe_k": (
                lambda count: min(count, _EXPERTS_PER_TOKEN)
            ),
            r"(moe_)?num_(local_)?experts|n_routed_experts": lambda count: min(count, _EXPERTS),
            r"n_group|num_expert_group": lambda count: min(count, 2),
            r"index_topk_blocks": lambda count: min(count, 2),
            r"topk_group": lambda count: min(count, 1),
            r"(?!make)\w*vocab_size\w*": lambda size: size and tokenizer.VOCAB_SIZE,
            r"\w*pad_(token_)?id": lambda _: tokenizer.PAD_ID,
            r"bos_token_id": lambda _: tokenizer.BOS_ID,
            r"eos_token_id": lambda _: tokenizer.EOS_ID,
            r"max_position_embeddings|model_max_length": lambda n: min(n, _MOST_POSITIONS),
            r"(mamba_)?chunk_size": lambda size: min(size, _SCAN_CHUNK),
            r"(\w+_)?sliding_window(_size)?|window_size|attention_chunk_size|index_topk": (
                self._window
            ),
            # These suit trained weights, and would drown or mute a branch of seeded ones.
            r"attention_multiplier": lambda _: (self._head // narrowing) ** -0.5,
            r"\w*_multipliers?|logits?_scal(e|ing)": lambda value: type(value)(1),
        }
        return list(rules.items())

    def section(self, section: Mapping[str, Any], prefix: str = "") -> Config:
        return {key: self._value(key, value, prefix) for key, value in section.items()}

    def _value(self, key: str, value: Any, prefix: str) -> Any:
        if isinstance(value, dict):
            return self._subsection(key, value)
        if key == "mrope_section" and value and not self._is_latent:
            return _apportioned(value, sum(value) // self._narrowing)
        if key in ("short_factor", "long_factor") and value:
            return value[: len(value) // self._narrowing]
        if isinstance(value, list | str):
            value = self._of_kept_layers(key, value, counts_from=int(prefix == "linear_"))
        names = (prefix + key, key)
        rule = next((r for name in names for p, r in self._rules if p.fullmatch(name)), None)
        return _each_number(rule, value) if rule else value

    def _subsection(self, key: str, section: Config) -> Config:
        if key == "per_layer_config":
            places = {old: new for new, old in enumerate(self._target.layers)}
            return {
                str(places[int(index)]): self.section(fields)
                for index, fields in section.items()
                if int(index) in places
            }
        if key.endswith("_config") and re.search("vision|visual|vit|audio|sound|speech", key):
            # The towers are not built.
            return section
        return self.section(section, "linear_" if key.startswith("linear_") else "")

    def _of_kept_layers(self, key: str, value: Sequence[Any], counts_from: int) -> Any:
        """Takes a list with an entry for each layer, or a list of layers' numbers."""
        kept = self._target.layers
        is_numbers = all(type(item) is int for item in value) and len(set(value)) == len(value)
        if is_numbers and re.search(r"layers$|layer_(ids|idx|indices)$|_idxs$", key):
            return [new + counts_from for new, old in enumerate(kept) if old + counts_from in value]
        if isinstance(value, str):
            is_pattern = key.endswith("pattern") and len(value) == self._depth
            return "".join(value[index] for index in kept) if is_pattern else value
        # Entries for the drafter's layers may follow.
        drafts = self._field("num_nextn_predict_layers|mtp_num_hidden_layers")
        if len(value) in (self._depth, self._depth + drafts) and self._is_by_layer(key):
            return [*(value[index] for index in kept), *value[self._depth :]]
        return value

    def _is_by_layer(self, key: str) -> bool:
        return not re.search("^(architectures|mtp_)|token_id|_multipliers$|_limit$", key)

    def _layer_count(self, count: int) -> int:
        return len(self._target.layers) if count == self._depth else count

    def _fewer(self, count: int, multiple: int) -> int:
        while count and count % (2 * multiple) == 0:
            count //= 2
        return count

    def _key_heads(self, count: int) -> int:
        has_one_for_each = count == self._field("linear_num_value_heads")
        return self._fewer(count, _RECURRENT_HEADS if has_one_for_each else _HEADS)

    def _head_width(self, width: int) -> int:
        if not self._heads:
            return self._new_mamba_head
        if self._is_latent and width == self._field("qk_rope_head_dim"):
            return width
        return width // self._narrowing

    def _with_rope(self, width: int) -> int:
        rope = self._field("qk_rope_head_dim")
        return (width - rope) // self._narrowing + rope

    def _state_narrowing(self, width: int, least: int) -> int:
        return _halvings(width, self._target.head_width and least)

    def _linear_narrowing(self) -> int:
        nested = self._text.get("linear_attn_config") or {}
        width = self._field("linear_(key_)?head_dim|gdp_head_dim") or nested.get("head_dim", 0)
        return self._state_narrowing(width, self._target.state_width)

    def _hidden_width(self, width: int) -> int:
        is_multiple = self._hidden and width % self._hidden == 0
        return width // self._hidden * self._new_hidden if is_multiple else width

    def _mlp(self, width: int) -> int:
        """A TP of 3 or 5 that divides the heads and this width must still do so."""
        return min(width, lcm(_MLP_WIDTH, gcd(width, self._heads, 3 * 5 * 7)))

    def _window(self, tokens: int) -> int:
        """A window still spans several blocks or less than one, and ends where it did in one."""
        block, original = self._target.block, self._target.original_block
        # No request of the original leaves a window that is as long as its context.
        if not 0 < tokens < self._text.get("max_position_embeddings", tokens + 1):
            return tokens
        blocks, rest = divmod(tokens, original)
        most = max(2, min(_WINDOW_BLOCKS, _WINDOW_TOKENS // block))
        return min(tokens, min(blocks, most) * block + rescaled(rest, original, block))


def _halvings(width: int, least: int | None) -> int:
    """Returns the power of two that brings a width nearest to `least`, as a multiple of 8."""
    factor = 1
    while least and width // (2 * factor) >= least and width % (16 * factor) == 0:
        factor *= 2
    return factor


def _each_number(rule: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, list):
        return [_each_number(rule, item) for item in value]
    return rule(value) if type(value) in (int, float) else value


def _apportioned(shares: Sequence[int], total: int) -> list[int]:
    smaller = [share * total // sum(shares) for share in shares]
    for index in range(total - sum(smaller)):
        smaller[index] += 1
    return smaller
