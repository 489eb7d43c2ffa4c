"""The part of the contract that the planted faults stand on."""

from hybridkv.compat.notation import (
    BATCH,
    CACHE_MANAGER,
    CONNECTORS,
    MANAGERS,
    POOL,
    REQUEST,
    RUNNER,
    SCHEDULER,
    SPECS,
    STATE,
    STEP,
    TABLES,
    Needs,
    either,
    of,
)

PLANTING = (
    *of(SCHEDULER, "__init__(vllm_config, *args)"),
    *of("v1.worker.worker_base:WorkerWrapperBase", "init_device(*args)", "vllm_config"),
)

_TRANSFER_ENDED = of(SCHEDULER, "_update_from_kv_xfer_finished(kv_connector_output)")
_NEXT_STEP = of(SCHEDULER, "schedule(*args)")
_PREPARE_ATTENTION = of(RUNNER, "prepare_attn(input_batch)", "attn_groups")
_UPDATE_REQUESTS = of(RUNNER, "update_requests(scheduler_output)")
_GATHER_TABLES = of(TABLES, "gather_block_tables(num_computed_tokens=, *args)")
_ATTENTION_SPEC = of(SPECS, "AttentionSpec")
_ZERO_BLOCKS = of("v1.worker.utils:KVBlockZeroer", "zero_block_ids(block_ids)")
_ZERO_A_HIT = (*_UPDATE_REQUESTS, *_ZERO_BLOCKS, *of(RUNNER, "kv_block_zeroer"))
_FOLLOW_REQUESTS = (
    *_UPDATE_REQUESTS,
    *of(STEP, "scheduled_cached_reqs", "finished_req_ids", "preempted_req_ids"),
)
_OFFLOADER = "v1.simple_kv_offload.manager:SimpleCPUOffloadScheduler"
_OFFLOADERS_LOOKUP = of(_OFFLOADER, "get_num_new_matched_tokens(request, num_computed_tokens)")
_OFFLOAD_WORKER = "v1.simple_kv_offload.worker:SimpleCPUOffloadWorker"
_OFFLOADERS_STEP = (
    *of(_OFFLOAD_WORKER, "bind_connector_metadata(metadata)"),
    *of(
        "v1.simple_kv_offload.metadata:SimpleCPUOffloadMetadata",
        *("load_cpu_blocks", "load_gpu_blocks", "store_cpu_blocks", "store_event"),
    ),
)

# What a planted fault breaks or calls in vLLM. The others break only the bundled connector.
FAULT_NEEDS: dict[str, Needs] = {
    "reused-block-race": _UPDATE_REQUESTS,
    "state-step-count": of(
        f"{CONNECTORS}.nixl.base_scheduler:NixlBaseConnectorScheduler", "_prefill_backoff()"
    ),
    "transfer-bypassed": of(SCHEDULER, "add_request(request)"),
    "state-delivered-twice": _FOLLOW_REQUESTS,
    "neighbour-cleared": _FOLLOW_REQUESTS,
    "draftless-step": (
        *_NEXT_STEP,
        *of(SCHEDULER, "running"),
        *of(REQUEST, "spec_token_ids"),
        *of(
            "v1.worker.gpu.model_states.mamba_hybrid:MambaHybridAttnMetadata",
            "get_extra_attn_kwargs(attn_metadata_builder, num_reqs)",
        ),
        *of("v1.attention.backends.gdn_attn", "GDNAttentionMetadataBuilder"),
    ),
    "hit-of-other-tokens": (
        *of(
            "v1.core.kv_cache_utils",
            "hash_block_tokens(hash_function, parent_block_hash, curr_block_token_ids, *args)",
        ),
        *of(CACHE_MANAGER, "allocate_slots(request, num_new_computed_tokens=, *args)"),
        *of(REQUEST, "block_hashes", "all_token_ids"),
    ),
    "preempted-state-wiped": (
        *_ZERO_A_HIT,
        *of("v1.core.sched.output:NewRequestData", "prefill_token_ids", "prompt_len"),
    ),
    "weights-drifted": (*_UPDATE_REQUESTS, *of(RUNNER, "get_model()")),
    "decode-position-off": (
        *_PREPARE_ATTENTION,
        *of(BATCH, "positions", "query_start_loc_np", "num_scheduled_tokens"),
    ),
    "late-logits-scaled": (
        *of(RUNNER, "sample(hidden_states, input_batch, *args)"),
        *of(BATCH, "query_start_loc_np", "num_computed_tokens_np", "prefill_len_np"),
    ),
    "store-damaged": (
        *_OFFLOADERS_STEP,
        *of(_OFFLOAD_WORKER, "build_connector_worker_meta()", "cpu_kv_caches"),
    ),
    "load-cut-short": _OFFLOADERS_STEP,
    "offloaded-blocks-swapped": (*_OFFLOADERS_LOOKUP, *of(_OFFLOADER, "_pending_cpu_hits")),
    "offloader-serves-nothing": _OFFLOADERS_LOOKUP,
    "salt-ignored": of("v1.core.kv_cache_utils", "generate_block_hash_extra_keys(request, *args)"),
    "checkpoint-not-cached": (
        *of(f"{MANAGERS}:MambaManager", "cache_blocks(request, *args)"),
        *of(POOL, "evict_blocks(block_ids, ...)"),
    ),
    "stale-window": _GATHER_TABLES,
    "window-cutoff": _GATHER_TABLES,
    "window-early-free": of(
        f"{MANAGERS}:SlidingWindowManager",
        "remove_skipped_blocks(request_id, processed_computed_tokens, num_prompt_tokens)",
        "req_to_blocks",
    ),
    "foreign-pool-ids": (*_PREPARE_ATTENTION, *_ATTENTION_SPEC),
    "rows-out-of-order": (*_PREPARE_ATTENTION, *_ATTENTION_SPEC, *of(BATCH, "idx_mapping")),
    "double-allocation": of(
        POOL,
        "get_new_blocks(num_blocks)",
        "cache_full_blocks(blocks=, num_cached_blocks=, num_full_blocks=, *args)",
        "is_block_writable(block, ...)",
        "_maybe_evict_cached_block(block, ...)",
    ),
    "null-block-nan": (*_UPDATE_REQUESTS, *_ATTENTION_SPEC),
    "block-leak": (*of(SCHEDULER, "_free_request_blocks(request)"), *_NEXT_STEP),
    "lease-leak": (*_TRANSFER_ENDED, *_NEXT_STEP, *of("v1.outputs", "KVConnectorOutput")),
    "aborted-load-leak": (*_TRANSFER_ENDED, *_NEXT_STEP, *of("v1.outputs", "KVConnectorOutput")),
    "hit-block-zeroed": _ZERO_A_HIT,
    "kernel-block-size": of(
        "v1.worker.utils:AttentionGroup", "map_to_kernel_block_table(block_table, *args)"
    ),
    "slot-block-size": (*_PREPARE_ATTENTION, *_ATTENTION_SPEC),
    "resume-column": of(STATE, "add_request(req_index, new_req_data)", "_mamba_state_idx_gpu"),
    "state-wrong-position": (
        *of(SCHEDULER, "_mamba_block_aligned_split(request, num_new_tokens, *args)"),
        either(
            of(f"{MANAGERS}:MambaManager", "prepare_prefill_checkpoint(*args)"),
            of(f"{MANAGERS}:MambaManager", "_record_mid_block_states(*args)"),
        ),
    ),
    "stale-table-row": of(TABLES, "get_dummy_block_tables(num_reqs)"),
    "leftover-nan": _ZERO_BLOCKS,
    "placeholder-in-state": (
        *of(STATE, "prepare_attn(input_batch, *args)"),
        *of(BATCH, "prefill_runs_as_decode_np", "num_scheduled_tokens"),
    ),
    "accepted-count-lost": of(STATE, "postprocess_state(*args)", "num_accepted_tokens_gpu"),
    "no-lookahead": of(
        CACHE_MANAGER,
        "allocate_slots(request, num_new_tokens, num_lookahead_tokens=, ...)",
        "kv_cache_config",
    ),
}
