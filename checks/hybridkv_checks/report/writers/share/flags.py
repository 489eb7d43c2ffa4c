"""Declares the `vllm serve` flags that may be shared: those that shape the cache, with plain
values.
"""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from hybridkv.errors import UsageError
from hybridkv.launch.planning.engine import DRAFTS_FLAG
from hybridkv.launch.planning.flags import Flag, Flags
from hybridkv_checks.report.writers.share import rules
from hybridkv_checks.report.writers.share.rules import Rule, each, fields, keys, one_of, shaped

_amount = shaped(r"-?\d{1,15}(\.\d{1,6})?[kmgKMG]?|auto")
_backend = shaped(
    r"(?i:(auto|flash|flashinfer|flashmla|flex|triton|cutlass|cutedsl|rocm|cpu|torch|native)"
    r"(_(attn|attention|aiter|unified|fa|mla|sparse|sdpa|diffkv|flashinfer))*)"
)
_method = shaped(
    r"ngram(_gpu)?|draft_model|suffix|eagle3?|dflash"
    r"|((deepseek|nemotron_h|qwen3_next|qwen3_5|gemma4|glm4_moe|mimo|ernie)_)?mtp"
)
_SWITCHES = frozenset(
    Flag(f"--{name}").setting
    for name in (
        *("enforce-eager", "async-scheduling", "trust-remote-code", "language-model-only"),
        *("enable-prefix-caching", "enable-chunked-prefill", "enable-expert-parallel"),
        *("enable-dbo", "enable-eplb", "enable-lora", "enable-sleep-mode", "use-replayssm"),
        *("enable-mamba-cache-stochastic-rounding", "enable-mamba-shared-prefix-checkpoint"),
        *("disable-hybrid-kv-cache-manager", "disable-sliding-window", "disable-log-stats"),
        *("disable-custom-all-reduce", "kv-sharing-fast-prefill", "skip-tokenizer-init"),
        *("swa-bounded-replay", "scheduler-reserve-full-isl", "enable-extensible-kv-cache"),
    )
) | {f"-O{level}" for level in range(4)}
_VALUES: dict[str, Rule] = {
    **keys(
        "--block-size --mamba-block-size --max-model-len --max-num-seqs --max-num-batched-tokens "
        "--max-num-scheduled-tokens --long-prefill-token-threshold --num-gpu-blocks-override "
        "--gpu-memory-utilization --kv-cache-memory-bytes --kv-offloading-size --cpu-offload-gb "
        "--tensor-parallel-size --pipeline-parallel-size --data-parallel-size --api-server-count "
        "--decode-context-parallel-size --prefill-context-parallel-size --prefix-match-unit "
        "--prefix-cache-retention-interval --max-cudagraph-capture-size --cudagraph-capture-sizes "
        "--async-scheduling-depth --replayssm-buffer-len --optimization-level --spec-tokens --seed",
        _amount,
    ),
    **keys("--dtype --kv-cache-dtype --mamba-cache-dtype --mamba-ssm-cache-dtype", rules.dtype),
    **keys(
        "--attention-backend --mamba-backend --mamba-prefill-backend --gdn-prefill-backend "
        "--moe-backend",
        _backend,
    ),
    "--quantization": shaped(
        r"(auto_)?(awq|gptq)(_marlin)?|fp8|mxfp[48]|modelopt(_fp4|_mixed)?|compressed-tensors"
    ),
    "--load-format": one_of("auto dummy hf pt safetensors mistral"),
    "--mamba-cache-mode": one_of("none align all"),
    "--kv-offloading-backend": one_of("native lmcache"),
    "--prefix-caching-hash-algo": one_of("sha256 sha256_cbor xxhash xxhash_cbor"),
    "--distributed-executor-backend": one_of("mp ray uni"),
    "--scheduling-policy": one_of("fcfs priority"),
    "--per-request-spec-decode-metrics": one_of("none summary detailed"),
    "--revision": shaped("main|[0-9a-f]{40}"),
    "--spec-method": _method,
    "--spec-model": rules.model,
}
_TRANSFER: dict[str, Rule] = {
    "kv_connector": rules.connector_class,
    "kv_connector_module_path": one_of("hybridkv.connector"),
    "kv_role": one_of("kv_producer kv_consumer kv_both"),
    "kv_buffer_device": one_of("cpu cuda"),
    "kv_load_failure_policy": one_of("fail recompute"),
    "enable_permute_local_kv": rules.truth,
}
_EXTRA: dict[str, Rule] = {
    "digest": rules.truth,
    **keys(
        "lease_seconds peer_timeout_seconds read_timeout_seconds kv_lease_duration num_threads "
        "cpu_bytes_to_use block_size num_workers",
        rules.number,
    ),
    "transfer_mode": one_of("pull push"),
    "backend": one_of("UCX LIBFABRIC"),
    "backends": each(one_of("UCX LIBFABRIC")),
    "mooncake_protocol": one_of("tcp rdma"),
    "connectors": each(fields(_TRANSFER)),
}
_TRANSFER["kv_connector_extra_config"] = fields(_EXTRA)
_OBJECTS: dict[str, dict[str, Rule]] = {
    "--kv-transfer-config": _TRANSFER,
    DRAFTS_FLAG: {
        "method": _method,
        "model": rules.model,
        **keys(
            "num_speculative_tokens prompt_lookup_min prompt_lookup_max draft_tensor_parallel_size",
            rules.whole,
        ),
    },
    "--attention-config": {"backend": _backend, "flash_attn_version": rules.whole},
    "--compilation-config": {
        "mode": rules.whole,
        "cudagraph_mode": one_of("NONE PIECEWISE FULL FULL_DECODE_ONLY FULL_AND_PIECEWISE"),
        "cudagraph_capture_sizes": each(rules.whole),
    },
    "--hf-overrides": keys(
        "num_hidden_layers sliding_window max_position_embeddings chunk_size", rules.whole
    ),
}
_nameable = one_of(
    "--chat-template --tokenizer --served-model-name --host --port --download-dir --middleware "
    "--worker-cls --worker-extension-cls --scheduler-cls --kv-events-config --additional-config "
    "--model-loader-extra-config --generation-config --override-generation-config --lora-modules "
    + " ".join([*_VALUES, *_OBJECTS])
)


class SharedFlags(NamedTuple):
    flags: Flags
    withheld: list[str]
    """These flags are left out, wholly or in part. An unlisted name is given as "others"."""


def shared_flags(words: Any, draft_model: Any = None) -> SharedFlags:
    try:
        is_words = isinstance(words, list) and all(isinstance(word, str) for word in words)
        given = Flags.of_words(words if is_words else [])
        if draft_model:
            drafts = given.json_object(DRAFTS_FLAG) | {"model": draft_model}
            given |= Flags.of_words([DRAFTS_FLAG, json.dumps(drafts)])
    except UsageError:
        return SharedFlags(Flags(), ["others"])
    kept, withheld = [], []
    for name, flag, is_whole in _judged(given):
        kept += [flag] if flag else []
        withheld += [] if is_whole else [_nameable(name) or "others"]
    return SharedFlags(Flags(kept), sorted(set(withheld)))


def _judged(given: Flags) -> Iterator[tuple[str, Flag | None, bool]]:
    for flag in given:
        name = flag.name.partition(".")[0]
        if name in _OBJECTS:
            value, shown = None, {}
            with suppress(UsageError):
                shown = rules.picked(value := given.json_object(name), _OBJECTS[name])
            yield name, Flag(name, (json.dumps(shown),)) if shown else None, shown == value
            continue
        if flag.values:
            is_plain = flag.name in _VALUES and all(map(_VALUES[flag.name], flag.values))
        else:
            is_plain = flag.setting in _SWITCHES
        yield name, flag if is_plain else None, is_plain
