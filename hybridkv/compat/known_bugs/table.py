"""The table. tests/compat/test_known_bugs.py runs each row's command on each supported release."""

from hybridkv.compat.known_bugs import conditions, nixl_handshake
from hybridkv.compat.known_bugs.facts import PairFacts
from hybridkv.compat.known_bugs.records import KnownBug, Match
from hybridkv.compat.releases import Release, is_tested

_CLASSES = {
    "nixl": "NixlConnector",
    "nixl-push": "NixlPushConnector",
    "mooncake": "MooncakeConnector",
}
_NIXL = ("nixl", "nixl-push")
_V1 = "vllm.distributed.kv_transfer.kv_connector.v1"
_NIXL_BY_CLASS = f"--connector {_V1}.nixl:NixlConnector"
_VERIFY = "hybridkv verify-transfer"
_DRAFT_COUNT = "--speculative-config.num_speculative_tokens"
_MTP = "--speculative-config.method=mtp"
# No toy's own widths divide by both 2 and 3.
_SIX_HEADS = (
    "--load-format dummy --hf-overrides "
    '\'{"num_attention_heads":6,"num_key_value_heads":6,"intermediate_size":96,"vocab_size":384}\''
)
_UNEQUAL_DRAFTS = (
    f"{_VERIFY} toy:qwen3.5 --connector nixl --lengths 40 "
    f"--prefill-args={_DRAFT_COUNT}=1 --decode-args={_DRAFT_COUNT}=2 -- {_MTP}"
)
_DELTA_PRODUCT_AT_TWO_TPS = (
    f"{_VERIFY} twin:examples/configs/nemotron4 --connector nixl --decode-tp 2 --lengths 40 "
    "-- --block-size 256"
)
_NOT_SHARDED_ALIKE = "do not shard this layer the same way"
_TAPS_REFUSED = "not a multiple of the other side"
_DRAFT_ALIKE = "Draft as many tokens on both sides, or use --connector bundled."
_NO_SHORT_PROMPTS = "Keep prompts of one or two tokens from the engines, as a chat template does."
_USE_BUNDLED = "Use --connector bundled."
_WINDOW_EDGE = (
    "At some prompt lengths {connector} leaves out the block in which D's sliding window starts, "
    "and D's answer changes."
)
_STATE_TYPE = (
    "{connector} does not compare the types of recurrent state, so D reads P's bytes as another "
    "type of the same width."
)
_TYPES_ALIKE = "Give P and D the same --mamba-ssm-cache-dtype."
_TWO_STATE_TYPES = (
    "--prefill-args=--mamba-ssm-cache-dtype=float16 --decode-args=--mamba-ssm-cache-dtype=bfloat16"
)
# A request that is too large for the memory budget is judged by its fingerprints alone.
_WITHOUT_VALUES = ("restored-mismatch",)
_OF_A_STALE_START = (
    *("restored-mismatch", "recompute-mismatch", "final-state-mismatch"),
    *("output-mismatch", "state-not-finite", "output-not-finite"),
)
_NOT_HYBRID = (
    "{connector} cannot carry this model: it does not support vLLM's hybrid cache manager, "
    "which recurrent state needs."
)
_USE_HYBRID = "Use the bundled connector, or vLLM's NIXL, Mooncake or offloading connector."

_WRONG_STATE = (
    KnownBug(
        name="nixl-window-edge",
        connectors=_NIXL,
        effect="wrong-state",
        condition=conditions.crosses_window_edge,
        message=_WINDOW_EDGE,
        advice=_USE_BUNDLED,
        command=f"{_VERIFY} toy:gemma3 --connector nixl --lengths 79",
        finding="live-entry-null",
        other_findings=_WITHOUT_VALUES,
    ),
    KnownBug(
        name="mooncake-window-edge",
        connectors=("mooncake",),
        effect="wrong-state",
        condition=conditions.crosses_window_edge,
        message=_WINDOW_EDGE,
        advice=_USE_BUNDLED,
        command=f"{_VERIFY} toy:gemma3 --connector mooncake --lengths 79",
        finding="live-entry-null",
        other_findings=_WITHOUT_VALUES,
    ),
    KnownBug(
        name="mooncake-unequal-tp",
        connectors=("mooncake",),
        effect="wrong-state",
        condition=conditions.splits_recurrent_state,
        message="{connector} cuts recurrent state between unequal TP sizes as if it were K/V, "
        "so D gets wrong state or its loads fail.",
        advice="Use equal TP, or --connector bundled.",
        command=f"{_VERIFY} toy:nemotron-h --connector mooncake --decode-tp 2 --lengths 40",
        finding="transfer-mismatch",
        other_findings=_WITHOUT_VALUES,
    ),
    KnownBug(
        name="nixl-copied-groups",
        connectors=_NIXL,
        last=Release(0, 35),
        effect="wrong-state",
        condition=conditions.splits_copied_groups,
        message="At unequal TP {connector} splits conv.B and conv.C evenly, also where there are "
        "fewer B/C groups than ranks and each rank needs a copy.",
        advice="Use equal TP, or --connector bundled.",
        command=f"{_VERIFY} toy:falcon-h1 --connector nixl --decode-tp 2 --lengths 40",
        finding="transfer-mismatch",
        other_findings=_WITHOUT_VALUES,
    ),
    KnownBug(
        name="nixl-delta-product",
        connectors=_NIXL,
        last=Release(0, 35),
        effect="wrong-state",
        condition=conditions.splits_a_delta_product,
        message="At unequal TP {connector} splits the conv state of Nemotron 4's Gated "
        "DeltaProduct as Gated DeltaNet's, which has other parts.",
        advice="Use equal TP, or --connector bundled.",
        command=_DELTA_PRODUCT_AT_TWO_TPS,
        finding="transfer-mismatch",
        other_findings=_WITHOUT_VALUES,
        otherwise=_NOT_SHARDED_ALIKE,
    ),
    KnownBug(
        name="nixl-state-type",
        connectors=_NIXL,
        effect="wrong-state",
        condition=conditions.state_types_differ,
        message=_STATE_TYPE,
        advice=_TYPES_ALIKE,
        command=f"{_VERIFY} toy:nemotron-h --connector nixl --lengths 40 {_TWO_STATE_TYPES}",
        finding="continuation-mismatch",
    ),
    KnownBug(
        name="mooncake-state-type",
        connectors=("mooncake",),
        effect="wrong-state",
        condition=conditions.state_types_differ,
        message=_STATE_TYPE,
        advice=_TYPES_ALIKE,
        command=f"{_VERIFY} toy:nemotron-h --connector mooncake --lengths 40 {_TWO_STATE_TYPES}",
        finding="continuation-mismatch",
    ),
    KnownBug(
        name="nixl-draft-taps-shifted",
        connectors=_NIXL,
        last=Release(0, 35),
        effect="wrong-state",
        condition=conditions.conv_widths_differ,
        message="Where P and D draft different numbers of tokens, {connector} puts conv state "
        "into the wrong taps.",
        advice=_DRAFT_ALIKE,
        command=_UNEQUAL_DRAFTS,
        finding="transfer-mismatch",
        other_findings=_WITHOUT_VALUES,
        otherwise=_TAPS_REFUSED,
    ),
    KnownBug(
        name="padded-one-token-prompt",
        connectors=(),
        effect="wrong-state",
        condition=conditions.drafts_after_one_token,
        message="Under speculation vLLM pads a one-token prompt that joins a decoding batch, and "
        "folds the placeholders into its recurrent state.",
        advice=_NO_SHORT_PROMPTS,
        command=f"{_VERIFY} toy:qwen3.5 -- {_MTP} {_DRAFT_COUNT}=2",
        finding="continuation-mismatch",
        other_findings=(
            *("state-changed", "restored-mismatch", "recompute-mismatch"),
            *("final-state-mismatch", "output-mismatch", "drafts-in-state"),
        ),
    ),
    KnownBug(
        name="linear-attention-stale-start",
        connectors=(),
        effect="wrong-state",
        condition=conditions.starts_with_one_token("linear attention"),
        message="Bailing's linear attention is cleared only for a prefill. A first step of one "
        "token counts as a decode, and so starts from what an earlier request left in the block.",
        advice=_NO_SHORT_PROMPTS,
        command=f"{_VERIFY} twin:examples/configs/bailing-linear --lengths 1",
        finding="continuation-mismatch",
        other_findings=_OF_A_STALE_START,
    ),
    KnownBug(
        name="zaya-stale-start",
        connectors=(),
        first=Release(0, 36),
        effect="wrong-state",
        condition=conditions.starts_with_one_token("compressed conv"),
        message="After a first step of one token, Zaya's convolution takes what an earlier request "
        "left in the block for the input before that token.",
        advice=_NO_SHORT_PROMPTS,
        command=f"{_VERIFY} twin:examples/configs/zaya --lengths 1",
        finding="continuation-mismatch",
        other_findings=_OF_A_STALE_START,
        otherwise="Cannot build",
    ),
    KnownBug(
        name="nixl-edited-history",
        connectors=("nixl",),
        effect="wrong-state",
        condition=conditions.takes_back_other_tokens,
        strikes="prefill",
        message="With bidirectional_kv_xfer, {connector} gives P the state of D's last turn and "
        "compares no tokens, so a history that the client has edited gets the old one's state.",
        advice="Switch bidirectional_kv_xfer off, or drop D's ticket whenever the history changes.",
        command=f"{_VERIFY} toy:nemotron-h --connector nixl "
        "-- --kv-transfer-config.kv_connector_extra_config.bidirectional_kv_xfer=true",
        finding="restored-mismatch",
        other_findings=("output-mismatch",),
    ),
)

_FATAL = (
    KnownBug(
        name="nixl-cuts-image",
        connectors=_NIXL,
        effect="fatal",
        condition=conditions.stops_inside_an_image,
        strikes="prefill",
        message="With recurrent state {connector} drops the prompt's last token on P, also if that "
        "is part of an image. Under M-RoPE, P then dies.",
        advice="Refuse prompts that end in an image's own token, or use --connector bundled.",
        command=f"{_VERIFY} toy:qwen3.5-vision --connector nixl",
        finding="engine-error",
        error="broadcast shape must be non-negative",
    ),
)

_REFUSED_MODELS = (
    KnownBug(
        name="nixl-short-conv",
        connectors=_NIXL,
        last=Release(0, 35),
        effect="refused",
        condition=conditions.has_other_recurrent_family,
        message="{connector} cannot carry this model: it moves Mamba2 and Gated DeltaNet state, "
        "and not a short convolution's or any other.",
        advice=_USE_BUNDLED,
        command=f"{_VERIFY} toy:lfm2 {_NIXL_BY_CLASS} --lengths 40",
        finding="engine-error",
        error="only supports Mamba2 and GDN",
    ),
    KnownBug(
        name="nixl-no-attention",
        connectors=_NIXL,
        last=Release(0, 35),
        effect="refused",
        condition=conditions.has_no_attention,
        message="{connector} cannot carry a model that has no attention layer.",
        advice=_USE_BUNDLED,
        command=f"{_VERIFY} toy:mamba2 {_NIXL_BY_CLASS} --lengths 40",
        finding="connector-refused",
        error="StopIteration at `fa_group_idx",
    ),
    KnownBug(
        name="no-hybrid-manager",
        connectors=("ExampleConnector", "HF3FSKVConnector", "LMCacheConnectorV1"),
        effect="refused",
        condition=conditions.has_recurrent_state,
        message=_NOT_HYBRID,
        advice=_USE_HYBRID,
        command=f"{_VERIFY} toy:nemotron-h --connector {_V1}.example_connector:ExampleConnector",
        finding="engine-error",
        error="KV cache specs to one unified type",
    ),
    KnownBug(
        name="flexkv-no-hybrid-manager",
        connectors=("FlexKVConnectorV1",),
        last=Release(0, 35),
        effect="refused",
        condition=conditions.has_recurrent_state,
        message=_NOT_HYBRID,
        advice=_USE_HYBRID,
        command=f"{_VERIFY} toy:nemotron-h --connector {_V1}.flexkv_connector:FlexKVConnectorV1",
        finding="engine-error",
        error="KV cache specs to one unified type",
        otherwise="FlexKV is not installed",
    ),
)

_REFUSED_PAIRS = (
    KnownBug(
        name="nixl-same-settings",
        connectors=_NIXL,
        effect="refused",
        condition=nixl_handshake.settings_differ,
        message="{connector} refuses a peer with another vLLM, model, type, attention backend, "
        "drafter, grouping of layers or memory order.",
        advice="Give P and D the same.",
        command=f"{_VERIFY} toy:qwen3 --connector nixl --lengths 40 --decode-args=--dtype=bfloat16",
        finding="connector-refused",
        error="compatibility hash mismatch",
    ),
    KnownBug(
        name="nixl-tp-multiple",
        connectors=_NIXL,
        effect="refused",
        condition=nixl_handshake.neither_tp_divides,
        message="{connector} needs one side's TP to be a multiple of the other's.",
        advice="Choose such sizes, or use --connector bundled.",
        command=f"{_VERIFY} toy:qwen3 {_NIXL_BY_CLASS} --prefill-tp 2 --decode-tp 3 --lengths 40 "
        f"-- {_SIX_HEADS}",
        finding="connector-refused",
        error="tensor parallel size .* not divisible",
    ),
    KnownBug(
        name="nixl-block-sizes",
        connectors=("nixl",),
        effect="refused",
        condition=nixl_handshake.blocks_do_not_nest,
        message="{connector} needs P's blocks to fit evenly into D's.",
        advice="Give P and D the same --block-size, or use --connector bundled.",
        command=f"{_VERIFY} toy:qwen3 --connector nixl --lengths 40 "
        "--prefill-args=--block-size=32 --decode-args=--block-size=16",
        finding="connector-refused",
        error="not divisible by remote block size",
    ),
    KnownBug(
        name="nixl-push-block-sizes",
        connectors=("nixl-push",),
        effect="refused",
        condition=nixl_handshake.blocks_differ,
        message="{connector} does not move state between blocks of two sizes.",
        advice="Give P and D the same --block-size, or use --connector bundled-push.",
        command=f"{_VERIFY} toy:qwen3 --connector nixl-push --lengths 40 "
        "--prefill-args=--block-size=16 --decode-args=--block-size=32",
        finding="connector-refused",
        error="requires identical P/D block sizes",
    ),
    KnownBug(
        name="nixl-draft-counts",
        connectors=_NIXL,
        first=Release(0, 36),
        effect="refused",
        condition=conditions.conv_widths_differ,
        message="{connector} moves conv state only where P and D draft as many tokens.",
        advice=_DRAFT_ALIKE,
        command=_UNEQUAL_DRAFTS,
        finding="connector-refused",
        error=_TAPS_REFUSED,
        otherwise="D's state differs from P's in conv",
    ),
    KnownBug(
        name="nixl-delta-product-tp",
        connectors=_NIXL,
        first=Release(0, 36),
        effect="refused",
        condition=conditions.splits_a_delta_product,
        message="{connector} moves Nemotron 4's Gated DeltaProduct only between equal TP sizes.",
        advice="Use equal TP, or --connector bundled.",
        command=_DELTA_PRODUCT_AT_TWO_TPS,
        finding="connector-refused",
        error=_NOT_SHARDED_ALIKE,
        otherwise="known bug nixl-delta-product",
    ),
    KnownBug(
        name="nixl-head-split",
        connectors=_NIXL,
        last=Release(0, 35),
        effect="refused",
        condition=nixl_handshake.heads_do_not_pair,
        message="{connector} cannot pair a rank with several that have copies of a KV head, or "
        "smaller blocks.",
        advice="Use equal TP, or --connector bundled.",
        command=f"{_VERIFY} toy:qwen3 --connector nixl --prefill-tp 2 --lengths 40 "
        "--prefill-args=--block-size=16 --decode-args=--block-size=32",
        finding="connector-refused",
        error="block sizes are not supported when P TP > D TP",
    ),
    KnownBug(
        name="nixl-memory-order",
        connectors=_NIXL,
        last=Release(0, 35),
        effect="refused",
        condition=nixl_handshake.order_is_not_supported,
        message="{connector} moves state only in certain memory orders.",
        advice="Leave the orders to the launcher, or use --connector bundled.",
        command=f"VLLM_SSM_CONV_STATE_LAYOUT=SD {_VERIFY} toy:nemotron-h --connector nixl "
        "--lengths 40",
        finding="engine-error",
        error="requires DS conv state layout",
    ),
    KnownBug(
        name="mooncake-ipv6",
        connectors=("mooncake",),
        effect="refused",
        condition=conditions.prefill_is_on_ipv6,
        message="{connector} listens for its peers on IPv4 alone, so a P with an IPv6 address "
        "does not start.",
        advice="Give --host an IPv4 address.",
        command="hybridkv serve --role prefill --host ::1 "
        f"--connector {_V1}.mooncake.mooncake_connector:MooncakeConnector",
        error="addr='tcp://::1|sender listener exited",
    ),
)

_BYPASSED = (
    KnownBug(
        name="nixl-push-router",
        connectors=("nixl-push",),
        first=Release(0, 36),
        effect="bypassed",
        condition=conditions.is_behind_vllm_router,
        message="{connector} pairs a request's legs by a transfer_id, which vllm-router 0.1.17 "
        "does not set. D then prefills every prompt itself.",
        advice="Use --connector nixl or bundled-push, or a router that sets it.",
        server="hybridkv serve --connector nixl-push --probe --out run --port 8100 "
        "--prefill-args=--port=8101 --decode-args=--port=8102",
        command=f"{_VERIFY} --router 127.0.0.1:8100 --prefill 127.0.0.1:8101 "
        "--decode 127.0.0.1:8102 --token-file run/probe-token --lengths 40",
        finding="transfer-bypassed",
    ),
)

KNOWN_BUGS = {
    bug.name: bug for bug in (*_WRONG_STATE, *_BYPASSED, *_FATAL, *_REFUSED_MODELS, *_REFUSED_PAIRS)
}


def matches(facts: PairFacts) -> list[Match]:
    """The rows that apply to a pair, on the release of either engine."""
    found = []
    for bug in KNOWN_BUGS.values():
        versions = [side.vllm for side in (facts.prefill, facts.decode) if bug.may_be_in(side.vllm)]
        connector = next((name for name in bug.connectors if name in facts.connectors), "")
        if not versions or (bug.connectors and not connector):
            continue
        if particulars := bug.condition(facts):
            message = bug.message.format(connector=_CLASSES.get(connector, connector))
            if isinstance(particulars, str):
                message += f" {particulars}"
            found.append(Match(bug=bug, message=message, is_certain=any(map(is_tested, versions))))
    return found
