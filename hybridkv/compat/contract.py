"""What each feature needs of vLLM. `doctor`, the launcher, the probe and the faults read this.

A missing piece costs the features that list it, and no other. `pieces.Piece` has the notation.
"""

from typing import NamedTuple

from hybridkv.compat.fault_needs import FAULT_NEEDS, PLANTING
from hybridkv.compat.host_needs import (
    HOST,
    HOST_MLA,
    HOST_OFFLOADING,
    HOST_SIMPLE_OFFLOADING,
    HOST_SPARSE_MLA,
)
from hybridkv.compat.notation import (
    BASE_CONNECTOR,
    BATCH,
    CACHE_MANAGER,
    CONNECTORS,
    CORE,
    LAYERS,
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
from hybridkv.compat.twin_needs import TWINS


class Feature(NamedTuple):
    title: str
    """The subject of a sentence about it."""
    needs: Needs
    essential: bool = False
    """Whether the default check stands on it."""


_CACHE_CONFIG = (
    *of(SPECS, "AttentionSpec", "KVCacheConfig", "MambaSpec"),
    *of(f"{SPECS}:KVCacheConfig", "num_blocks", "kv_cache_groups", "kv_cache_layout"),
    *of(f"{SPECS}:KVCacheGroup", "kv_cache_specs", "manager_cls", "manager_config", "block_size"),
    *of(MANAGERS, "FullAttentionManager", "MambaManager", "SlidingWindowManager"),
    *of(MANAGERS, "ChunkedLocalAttentionManager"),
    *of(f"{LAYERS}.mamba.mamba_utils", "is_conv_state_dim_first(...)"),
)
_PAGE_LAYOUT: Needs = (
    *of(
        SPECS,
        "MLAAttentionSpec",
        "compute_layout_strides(spec, num_blocks, num_layers, layout, kernel_block_size, ...)",
    ),
    *of(f"{SPECS}:KVCacheConfig", "kv_cache_tensors"),
    *of(f"{SPECS}:KVCacheTensor", "layers", "offset", "layer_stride", "block_stride"),
    *of("v1.kv_cache_layout", "KVCacheLayout"),
    *of("model_executor.models.utils", "extract_layer_index(layer_name, ...)"),
    either(
        of(f"{SPECS}:MambaSpec", "split(cache, ...)"),
        of(f"{SPECS}:MambaSpec", "state_alignment"),
    ),
)
_FORWARD_HOOKS = (
    *of(
        RUNNER,
        "execute_model(scheduler_output, *args)",
        "sample_tokens(*args)",
        *("kv_connector", "execute_model_state", "block_tables", "kv_caches_by_layer"),
        *("kv_cache_config", "speculator"),
    ),
    *of(
        "v1.worker.gpu.kv_connector:KVConnector",
        "pre_forward(scheduler_output, input_batch, *args)",
    ),
    *of("v1.worker.gpu.model_runner:ExecuteModelState", "hidden_states"),
    *of(BATCH, "req_ids", "num_tokens", "num_computed_tokens_np", "num_scheduled_tokens"),
    *of(TABLES, "input_block_tables"),
)

_WEIGHT_UPDATES = (
    *of("v1.worker.worker_base:WorkerWrapperBase", "init_device(*args)", "vllm_config", "worker"),
    *of(
        "v1.worker.gpu_worker:Worker",
        "load_model(load_dummy_weights=)",
        "reload_weights(weights_iterator, weights_path, is_checkpoint_format)",
        *("reset_weights()", "start_weight_update()", "start_draft_weight_update()"),
        *("finish_weight_update()", "has_incomplete_weight_update()"),
        *("get_model()", "get_draft_model()", "get_kv_connector_handshake_metadata()"),
    ),
    *of("model_executor.model_loader.base_loader:BaseModelLoader", "create_model(*args)"),
    *of("model_executor.model_loader.weight_checksum", "compute_tensor_digests(model, ...)"),
    *of("config.parallel:ParallelConfig", "enable_ep_weight_filter"),
    *of("lora.worker_manager:WorkerLoRAManager", "_load_adapter(lora_request)"),
    *of("lora.request", "LoRARequest"),
    *of("lora.utils", "get_adapter_absolute_path(lora_path, ...)"),
    *of(f"{CORE}:EngineCore", "collective_rpc(*args)", "add_lora(*args)", "model_executor"),
    *of(SCHEDULER, "reset_connector_cache(...)"),
    *of(POOL, "evict_blocks(block_ids, ...)", "blocks"),
    *of(CACHE_MANAGER, "free(request, ...)"),
    *of(REQUEST, "block_hashes", "cache_salt", "num_computed_tokens"),
    *of("multimodal.inputs:MultiModalFeatureSpec", "data", "is_metadata_only"),
)

_CONNECTOR: Needs = (
    *_WEIGHT_UPDATES,
    *_CACHE_CONFIG,
    *_PAGE_LAYOUT,
    *of("config", "VllmConfig"),
    *of("config.kv_transfer", "KVCacheAccess"),
    *of("platforms", "current_platform"),
    *of("distributed.kv_transfer.kv_connector.factory", "KVConnectorFactory"),
    *of("distributed.parallel_state", "get_tensor_model_parallel_rank(...)", "get_pp_group(...)"),
    *of(SPECS, "KVCacheConfig.pipeline_stages"),
    *of(
        f"{CONNECTORS}.base",
        *("KVConnectorHandshakeMetadata", "KVConnectorMetadata", "KVConnectorRole"),
        *("KVConnectorTransferResults", "KVConnectorWorkerMetadata"),
        "SupportsHMA.request_finished_all_groups(request, block_ids)",
    ),
    *of(
        BASE_CONNECTOR,
        "__init__(vllm_config, role, kv_cache_config)",
        "bind_kv_cache_manager(kv_cache_manager)",
        "set_xfer_handshake_metadata(metadata)",
        "set_xfer_handshake_metadata_pp_aware(metadata)",
        "on_new_request(request)",
        "may_load_async(request)",
        "get_num_new_matched_tokens(request, num_computed_tokens)",
        "get_loaded_kv_cache_group_ids(request)",
        "update_state_after_alloc(request, blocks, num_external_tokens)",
        "build_connector_meta(scheduler_output)",
        "update_connector_output(connector_output)",
        "has_pending_push_work()",
        "register_kv_caches(kv_caches)",
        "get_handshake_metadata()",
        "bind_connector_metadata(connector_metadata)",
        "start_load_kv(forward_context, *args)",
        "save_kv_layer(layer_name, kv_layer, attn_metadata, *args)",
        "wait_for_save()",
        "get_transfer_results(finished_req_ids)",
        "build_connector_worker_meta()",
    ),
    *of(f"{CONNECTORS}.metrics", "KVConnectorPromMetrics", "KVConnectorStats"),
    *of(f"{LAYERS}.mamba.mamba_utils", "get_conv_state_layout(...)"),
    *of("v1.core.kv_cache_manager", "KVCacheBlocks", "KVCacheManager.coordinator"),
    *of("v1.core.sched.output", "SchedulerOutput"),
    *of("v1.metrics.cache_hit_source", "CacheHitSource"),
    *of("v1.outputs", "KVConnectorOutput"),
    *of("v1.request", "RequestStatus"),
    # The connector writes to these, since vLLM has no call that cuts a prompt or withholds a block.
    *of(
        REQUEST,
        *("prompt_token_ids", "prompt_is_token_ids", "_all_token_ids", "num_prompt_tokens"),
        "max_tokens",
        "truncate_block_hashes",
    ),
    *of(f"{MANAGERS}:SingleTypeKVCacheManager", "num_cached_block"),
)

_PROBE: Needs = (
    *_CACHE_CONFIG,
    *_FORWARD_HOOKS,
    *of("config.scheduler:SchedulerConfig", "get_scheduler_cls(...)", "scheduler_cls"),
    *of("platforms", "current_platform"),
    *of("distributed", "get_tensor_model_parallel_rank(...)", "get_tp_group(...)"),
    *of("distributed", "get_pp_group(...)"),
    *of("distributed.kv_transfer", "get_kv_transfer_group(...)", "has_kv_transfer_group(...)"),
    *of(f"{CORE}:EngineCore", "collective_rpc(method, args=, ...)", "scheduler"),
    *of("v1.engine.core_client:AsyncMPClient", "call_utility_all_async(method, *args)"),
    *of(SCHEDULER, "schedule(*args)", "requests", "connector", "kv_cache_manager"),
    either(
        of(
            SCHEDULER,
            "_clip_prefill_chunk_end(request, num_computed_tokens, num_new_tokens, *args)",
        ),
        of(
            SCHEDULER,
            "_reserve_prefill_lookahead(request, num_computed_tokens, num_new_tokens, *args)",
        ),
    ),
    *of(CACHE_MANAGER, "get_blocks(request_id, ...)"),
    *of(STEP, "scheduled_new_reqs", "finished_req_ids", "num_scheduled_tokens"),
    *of("v1.request:RequestStatus", "WAITING_FOR_REMOTE_KVS"),
    *of(RUNNER, "get_model(...)", "get_draft_model(...)"),
    *of(BATCH, "query_start_loc_np", "seq_lens", "idx_mapping_np"),
    *of(BATCH, "is_prefilling_np", "num_draft_tokens_per_req"),
    *of(RUNNER, "req_states", "attn_groups"),
    *of("config.compilation:CompilationConfig", "static_all_moe_layers"),
    *of("v1.worker.gpu.states:RequestState", "all_token_ids", "num_computed_tokens"),
    *of("v1.worker.gpu.kv_connector:KVConnector", "finish_forward(*args)"),
    *of("v1.core.sched.output:NewRequestData", "prefill_token_ids", "block_ids"),
    *of("v1.core.sched.output:SchedulerOutput", "new_block_ids_to_zero"),
    *of(CACHE_MANAGER, "allocate_slots(request, *args)"),
    *of(SCHEDULER, "running", "policy", "waiting", "async_kv_waiting"),
    *of(SCHEDULER, "add_request(request, *args)", "_enqueue_waiting_request(request)"),
    *of(REQUEST, "num_preemptions", "num_output_tokens", "num_output_placeholders"),
    *of(
        BASE_CONNECTOR,
        "get_num_new_matched_tokens(request, num_computed_tokens, *args)",
        "update_state_after_alloc(request, blocks, num_external_tokens, *args)",
        "get_transfer_results(*args)",
        "handle_preemptions(*args)",
        "bind_connector_metadata(*args)",
    ),
    *of(f"{CONNECTORS}.base:KVConnectorTransferResults", "finished_recving", "failed_recving"),
    *of("sampling_params:SamplingParams", "extra_args"),
    *of("v1.worker.gpu.spec_decode.speculator:DraftModelSpeculator", "draft_attn_layer_names"),
)
_PROBE_MEMBERS = of(
    f"{CONNECTORS}.multi_connector:MultiConnector", "_requests_to_connector", "sub_connectors"
)

_PROBE_PORT = (
    *of("v1.engine:EngineCoreRequestType", "WAKEUP"),
    *of(
        f"{CORE}:EngineCoreProc",
        *("run_busy_loop(*args)", "_handle_client_request(*args)", "input_queue"),
    ),
    *of(f"{CORE}:DPEngineCoreProc", "run_busy_loop(*args)"),
)

_WATCH = (
    *of(
        SCHEDULER,
        "add_request(request, *args)",
        "_connector_finished(request, *args)",
        "_update_from_kv_xfer_finished(kv_connector_output, *args)",
    ),
    *of(REQUEST, "_all_token_ids", "resumable", "skip_reading_external_kv"),
)

_PRESSURE = (
    *of(f"{CORE}:EngineCoreProc", "_send_abort_outputs(aborted_reqs, ...)", "aborts_queue"),
    *of(
        POOL,
        "get_new_blocks(num_blocks, ...)",
        "free_blocks(ordered_blocks, ...)",
        "evict_blocks(block_ids, ...)",
        "get_num_free_blocks(...)",
    ),
)

_VERIFY_CACHE = (
    *_PRESSURE,
    *of(POOL, "get_cached_block(block_hash, kv_cache_group_ids, ...)", "hash_block_size"),
    *of(
        CACHE_MANAGER,
        "get_computed_blocks(request, *args)",
        "get_computed_blocks_for_connector(request, *args)",
    ),
    *of(CACHE_MANAGER, "free(request, *args)"),
    *of(SCHEDULER, "block_size", "vllm_config", "needs_kv_cache_zeroing"),
    *of(STEP, "new_block_ids_to_zero", "preempted_req_ids"),
    *of("config.cache:CacheConfig", "prefix_match_unit", "prefix_cache_retention_interval"),
    *of("config.vllm:VllmConfig", "num_hash_lookahead_tokens"),
)

_SCAN_TABLES: Needs = (
    *of("distributed", "get_pp_group(...)"),
    *_PRESSURE,
    *_CACHE_CONFIG,
    *_FORWARD_HOOKS,
    *of(
        SCHEDULER,
        "finish_requests(request_ids, finished_status, *args)",
        *("deferred_frees", "finished_recving_kv_req_ids", "needs_kv_cache_zeroing", "running"),
    ),
    *of(STEP, "total_num_scheduled_tokens", "preempted_req_ids", "kv_cache_block_copies"),
    *of(POOL, "touch(blocks, *args)", "unpin_blocks(blocks, *args)", "blocks", "null_block"),
    *of(
        "v1.core.kv_cache_coordinator:KVCacheCoordinator",
        "allocate_new_computed_blocks(request_id, new_computed_blocks, "
        "num_local_computed_tokens, num_external_computed_tokens, *args)",
        "single_type_managers",
    ),
    *of(f"{MANAGERS}:SingleTypeKVCacheManager", "req_to_blocks"),
    *of(SPECS, "KVQuantMode"),
    *of("v1.worker.gpu_worker:Worker", "execute_dummy_batch(...)"),
    *of(RUNNER, "execute_model(scheduler_output, dummy_run=, *args)", "attn_groups", "req_states"),
    *of("v1.worker.gpu.kv_connector:KVConnector", "pre_forward(attn_metadata=, *args)"),
    *of(BATCH, "seq_lens", "query_start_loc", "idx_mapping_np"),
    *of(TABLES, "block_tables", "slot_mappings"),
    *of("forward_context", "get_forward_context(...)", "is_forward_context_available(...)"),
    *of(f"{LAYERS}.attention.attention", "Attention"),
    *of(f"{LAYERS}.attention.chunked_local_attention", "ChunkedLocalAttention"),
    *of(f"{LAYERS}.attention.mla_attention", "MLAAttention"),
    *of(
        "v1.worker.gpu.spec_decode.target_dependent_ar.speculator:TargetDependentARSpeculator",
        "propose(input_batch, num_speculative_tokens=, *args)",
    ),
    # For recurrent layers.
    *of("v1.attention.backends.short_conv_attn:ShortConvAttentionMetadata", "checkpoint"),
    *of(STATE, "_mamba_src_col_gpu", "_mamba_src_off_gpu", "_mamba_state_idx_gpu"),
    *of(
        "v1.attention.backends.mamba2_attn:Mamba2AttentionMetadata",
        *("state_indices_tensor_d", "state_indices_tensor_p", "checkpoint_meta"),
    ),
    *of(
        "v1.attention.backends.gdn_attn:GDNAttentionMetadata",
        *("spec_state_indices_tensor", "non_spec_state_indices_tensor", "checkpoint"),
    ),
    *of(
        f"{LAYERS}.mamba.checkpoint:MambaPrefillCheckpointMetadata",
        *("checkpoint_offsets", "state_indices"),
    ),
    either(
        of(STEP, "mamba_prefill_checkpoints"),
        of(f"{LAYERS}.mamba.checkpoint:MambaPrefillCheckpointMetadata", "block_cols"),
    ),
)

_LAYOUT: Needs = (
    *of("distributed", "get_pp_group(...)"),
    *_CACHE_CONFIG,
    *_PAGE_LAYOUT,
    *of(SPECS, "KVQuantMode", "KVCacheConfig.pipeline_stages"),
    *of("platforms", "current_platform"),
    *of(
        "v1.worker.utils",
        "select_common_block_size"
        "(kv_manager_block_size, backends, kv_cache_specs, layer_names, ...)",
    ),
)
_LAYOUT_OF_NIXL = of(f"{CONNECTORS}.nixl.metadata", "_get_speculative_compatibility_factors")

_PLANNER = (
    *of("config", "CompilationMode", "set_current_vllm_config"),
    *of("engine.arg_utils:AsyncEngineArgs", "add_cli_args", "create_engine_config"),
    *of("entrypoints.common.cli_args", "make_arg_parser"),
    *of("usage.usage_lib", "UsageContext"),
    *of("utils.argparse_utils", "FlexibleArgumentParser"),
    *of("utils.torch_utils", "set_default_torch_dtype"),
    *of("model_executor.model_loader.utils", "initialize_model(vllm_config, model_config=, ...)"),
    *of(f"{CORE}:EngineCore", "_initialize_kv_caches(vllm_config, ...)"),
    *of("v1.executor.abstract:Executor", "__init__(vllm_config, ...)", "_init_executor()"),
    *of(
        "v1.worker.worker_base:WorkerBase",
        "__init__(vllm_config, local_rank, rank, distributed_init_method, ...)",
    ),
    *of("v1.worker.gpu.attn_utils", "get_kv_cache_layer_configs(vllm_config, ...)"),
    *of(
        "v1.worker.utils",
        *("AttentionGroup", "prepare_kernel_block_sizes(kv_cache_config, attn_groups, ...)"),
    ),
    *of("platforms", "_current_platform"),
    *of("platforms.cuda", "NonNvmlCudaPlatform"),
    *of("platforms.interface", "DeviceCapability"),
    *of(f"{LAYERS}.attention_layer_base", "AttentionLayerBase"),
    *of(f"{LAYERS}.linear", "LinearBase", "UnquantizedLinearMethod"),
    *of(
        "distributed.parallel_state",
        *("_WORLD", "_NODE_COUNT"),
        "initialize_model_parallel(tensor_model_parallel_size, pipeline_model_parallel_size, ...)",
        "init_model_parallel_group(group_ranks, local_rank, backend, *args)",
        "GroupCoordinator.__init__(group_ranks, local_rank, torch_distributed_backend, "
        "use_device_communicator, group_name=, ...)",
    ),
)

# These two only save time, so without them the rest runs slower.
_MODEL_INSPECTION = of("model_executor.models.registry", "_run_in_subprocess(fn)")
_GPU_FORKS = of("utils.system_utils", "cuda_is_initialized(...)", "get_mp_context(...)")

_TOKENS_API = "entrypoints.scale_out.token_in_token_out"
_PROBE_IMAGES: Needs = (
    *of(f"{_TOKENS_API}.api_router", "generate(request, raw_request)"),
    *of(f"{_TOKENS_API}.protocol", "GenerateRequest"),
    *of(f"{_TOKENS_API}.protocol:GenerateRequest", "token_ids", "content_parts"),
    *of("entrypoints.serve.exception_handling.error_response", "create_error_response"),
    *of("model_executor.model_loader", "get_model_architecture"),
)

FEATURES: dict[str, Feature] = {
    "host": Feature("The CPU platform", HOST, essential=True),
    "connector": Feature("The bundled connector", _CONNECTOR, essential=True),
    "probe": Feature("The probe", _PROBE, essential=True),
    "host-mla": Feature("MLA on the CPU", HOST_MLA),
    "host-sparse-mla": Feature("Sparse MLA on the CPU", HOST_SPARSE_MLA),
    "host-offloading": Feature("An offloading connector on the CPU", HOST_OFFLOADING),
    "host-simple-offloading": Feature("The simple offloader on the CPU", HOST_SIMPLE_OFFLOADING),
    "probe-port": Feature("The probe's own port", _PROBE_PORT),
    "probe-members": Feature("The probe beside a MultiConnector", _PROBE_MEMBERS),
    "probe-images": Feature("Checking images", _PROBE_IMAGES),
    "watch": Feature("--watch", _WATCH),
    "verify-cache": Feature("verify-cache", _VERIFY_CACHE),
    "scan-tables": Feature("scan-tables", _SCAN_TABLES),
    "layout": Feature("layout", _LAYOUT),
    "layout-nixl": Feature("layout for a NIXL connector", _LAYOUT_OF_NIXL),
    "planner": Feature("layout without running engines", _PLANNER),
    "twins": Feature("A twin", TWINS),
    "model-inspection": Feature("Inspecting a model with no second import", _MODEL_INSPECTION),
    "gpu-forks": Feature("Sharing one import between engines on GPUs", _GPU_FORKS),
    "faults": Feature("Planting a fault", PLANTING),
    **{name: Feature(f"The planted fault {name}", needs) for name, needs in FAULT_NEEDS.items()},
}


def features_of_fault(fault: str) -> list[str]:
    return ["faults", fault] if fault in FAULT_NEEDS else ["faults"]
