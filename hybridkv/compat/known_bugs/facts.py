"""What is known of a pair. The launcher, layout, doctor and a check each know another part."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from hybridkv.probe.cache_plan.records import CachePlan

_RECURRENT_LAYERS = {"mamba", "linear_attention", "conv"}
# This maps the probe's names to those of --connector.
VLLMS_OWN = {"nixl": "nixl", "NixlPushConnector": "nixl-push", "MooncakeConnector": "mooncake"}


@dataclass(frozen=True, kw_only=True)
class State:
    """What a model keeps between tokens. Each flag is False where it is not known."""

    recurrent: bool = False
    short_conv: bool = False
    families: Collection[str] = ()
    """These are those of its recurrent state. Only a plan of the cache tells them."""
    without_attention: bool = False
    windows: bool = False
    conv_groups: int | None = None
    """Mamba2's B/C groups."""

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> "State":
        """From the language model's config.json."""
        family, listed = config.get("model_type"), config.get("layer_types")
        listed = listed or config.get("layers_block_type")
        layers = set(map(str, listed)) if isinstance(listed, list) else set()
        recurrent = (
            family in ("mamba2", "falcon_h1", "lfm2", "qwen3_next")
            or "M" in str(config.get("hybrid_override_pattern"))
            or bool(config.get("linear_attn_config"))
            or bool(layers & _RECURRENT_LAYERS)
        )
        groups = config.get("mamba_n_groups", config.get("n_groups"))
        return cls(
            recurrent=recurrent,
            short_conv=family == "lfm2" or "conv" in layers,
            without_attention=family == "mamba2",
            windows="sliding_attention" in layers
            if layers
            else bool(config.get("sliding_window") and config.get("use_sliding_window", True)),
            conv_groups=groups if recurrent and isinstance(groups, int) else None,
        )

    @classmethod
    def of_plan(cls, plan: CachePlan) -> "State":
        kinds = {group.kind for group in plan.groups}
        parts = {part.name: part for _, page in plan.pages for part in page.parts}
        return cls(
            recurrent="recurrent" in kinds,
            short_conv="conv" in parts,
            families={page.family for group, page in plan.pages if group.kind == "recurrent"},
            without_attention=kinds == {"recurrent"},
            windows="sliding-window" in kinds,
            conv_groups=parts["conv.B"].total_heads if "conv.B" in parts else None,
        )


@dataclass(frozen=True, kw_only=True)
class Side:
    """One engine. None stands for what is not known."""

    vllm: str | None = None
    tp: int | None = None
    host: str | None = None
    draft_tokens: int | None = None
    checks_hash: bool | None = None
    """NIXL's enforce_handshake_compat."""
    bidirectional: bool = False
    """NIXL's bidirectional_kv_xfer."""
    settings: Mapping[str, str] = field(default_factory=dict)
    """By flag, or as MODEL, and spelled as the engine has them."""
    plan: CachePlan | None = None

    @classmethod
    def of_plan(cls, plan: CachePlan) -> "Side":
        options = plan.connector.options if plan.connector else {}
        return cls(
            vllm=plan.vllm,
            tp=plan.tp,
            draft_tokens=plan.draft_tokens,
            checks_hash=options.get("enforce_handshake_compat"),
            bidirectional=bool(options.get("bidirectional_kv_xfer")),
            plan=plan,
        )


@dataclass(frozen=True, kw_only=True)
class RequestFacts:
    prompt_tokens: int
    padded: bool = False
    """An engine began it with one token at position 0, and padded that with drafts."""
    short_start: bool = False
    """An engine began it with a step that computed only its first token."""
    ends_in_image: bool = False
    edited_history: bool = False
    """P was offered D's state of an earlier turn, whose answer the client has since changed."""


@dataclass(frozen=True, kw_only=True)
class PairFacts:
    prefill: Side
    decode: Side
    connectors: Collection[str] = ()
    """As --connector names them, or else as vLLM does. No row names a module:Class."""
    state: State = field(default_factory=State)
    request: RequestFacts | None = None
    """Set where one request is judged, and not the pair as a whole."""
    behind_vllm_router: bool = False

    @classmethod
    def of_plans(cls, prefill: CachePlan, decode: CachePlan) -> "PairFacts":
        infos = [info for info in (prefill.connector, decode.connector) if info]
        # A class of that name in another module may have mended vLLM's faults.
        names = [info.name for info in infos if not info.options.get("module")]
        is_shared = len(names) == 2 and names[0] == names[1]
        return cls(
            prefill=Side.of_plan(prefill),
            decode=Side.of_plan(decode),
            connectors=[VLLMS_OWN.get(names[0], names[0])] if is_shared else [],
            state=State.of_plan(decode),
        )

    @property
    def tps(self) -> tuple[int, int] | None:
        """P's and D's, where both are known."""
        return (self.prefill.tp, self.decode.tp) if self.prefill.tp and self.decode.tp else None

    @property
    def plans(self) -> tuple[CachePlan, CachePlan] | None:
        """P's and D's, where both are known."""
        prefill, decode = self.prefill.plan, self.decode.plan
        return (prefill, decode) if prefill and decode else None


def attention_blocks(plan: CachePlan) -> tuple[int, int]:
    """The smallest attention block, and its kernel block, in tokens."""
    groups = [group for group in plan.groups if group.kind != "recurrent"] or plan.groups
    return min(((group.block_size, group.kernel_block_size) for group in groups), default=(1, 1))
