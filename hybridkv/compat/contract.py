"""What each feature needs of vLLM. `doctor`, the launcher, the probe and the faults read this.

A missing piece costs the features that list it, and no other. `pieces.Piece` has the notation.
The host platform's kernels are not listed: `host/kernels/registry.py` leaves any that has changed
to vLLM's own Triton source.
"""

from typing import NamedTuple

from hybridkv.compat.pieces import Either, Need, Piece

Needs = tuple[Need, ...]


class Feature(NamedTuple):
    title: str
    """The subject of a sentence about it."""
    needs: Needs
    essential: bool = False
    """Whether the default check stands on it."""


def _of(owner: str, *members: str) -> tuple[Piece, ...]:
    """`owner` is a module under vllm, or "module:Class". With no members, the module itself."""
    module, _, kind = f"vllm.{owner}".partition(":")
    prefix = f"{kind}." if kind else ""
    return tuple(Piece.parse(module, prefix + member) for member in members or [""])


def _either(*forms: tuple[Piece, ...]) -> Either:
    return Either(forms)


_CORE = "v1.engine.core"
_SCHEDULER = "v1.core.sched.scheduler:Scheduler"
_STEP = "v1.core.sched.output:SchedulerOutput"
_REQUEST = "v1.request:Request"
_POOL = "v1.core.block_pool:BlockPool"
_CACHE_MANAGER = "v1.core.kv_cache_manager:KVCacheManager"
_MANAGERS = "v1.core.single_type_kv_cache_manager"
_SPECS = "v1.kv_cache_interface"
_RUNNER = "v1.worker.gpu.model_runner:GPUModelRunner"
_BATCH = "v1.worker.gpu.input_batch:InputBatch"
_TABLES = "v1.worker.gpu.block_table:BlockTables"
_STATE = "v1.worker.gpu.model_states.mamba_hybrid:MambaHybridModelState"
_CONNECTORS = "distributed.kv_transfer.kv_connector.v1"
_BASE_CONNECTOR = f"{_CONNECTORS}.base:KVConnectorBase_V1"
_LAYERS = "model_executor.layers"
_OFFLOAD = "v1.kv_offload.cpu"

_CACHE_CONFIG = (
    *_of(_SPECS, "AttentionSpec", "KVCacheConfig", "MambaSpec"),
    *_of(f"{_SPECS}:KVCacheConfig", "num_blocks", "kv_cache_groups", "kv_cache_layout"),
    *_of(f"{_SPECS}:KVCacheGroup", "kv_cache_specs", "manager_cls", "manager_config", "block_size"),
    *_of(_MANAGERS, "FullAttentionManager", "MambaManager", "SlidingWindowManager"),
    *_of(f"{_LAYERS}.mamba.mamba_utils", "is_conv_state_dim_first(...)"),
)
_PAGE_LAYOUT: Needs = (
    *_of(
        _SPECS,
        "MLAAttentionSpec",
        "compute_layout_strides(spec, num_blocks, num_layers, layout, kernel_block_size, ...)",
    ),
    *_of(f"{_SPECS}:KVCacheConfig", "kv_cache_tensors"),
    *_of(f"{_SPECS}:KVCacheTensor", "layers", "offset", "layer_stride", "block_stride"),
    *_of("v1.kv_cache_layout", "KVCacheLayout"),
    *_of("model_executor.models.utils", "extract_layer_index(layer_name, ...)"),
    _either(
        _of(f"{_SPECS}:MambaSpec", "split(cache, ...)"),
        _of(f"{_SPECS}:MambaSpec", "state_alignment"),
    ),
)
_FORWARD_HOOKS = (
    *_of(
        _RUNNER,
        "execute_model(scheduler_output, *args)",
        "sample_tokens(*args)",
        *("kv_connector", "execute_model_state", "block_tables", "kv_caches_by_layer"),
        *("kv_cache_config", "speculator"),
    ),
    *_of(
        "v1.worker.gpu.kv_connector:KVConnector",
        "pre_forward(scheduler_output, input_batch, *args)",
    ),
    *_of("v1.worker.gpu.model_runner:ExecuteModelState", "hidden_states"),
    *_of(_BATCH, "req_ids", "num_tokens", "num_computed_tokens_np", "num_scheduled_tokens"),
    *_of(_TABLES, "input_block_tables"),
)

_HOST = (
    *_of("platforms.interface", "Platform", "PlatformEnum"),
    *_of("config", "CompilationMode", "CUDAGraphMode"),
    *_of("logger", "init_logger"),
    *_of("utils.torch_utils", "set_random_seed"),
    *_of("v1.worker.cpu.shm"),
    *_of("model_executor.models.registry"),
    *_of("v1.worker.worker_base", "CompilationTimes"),
    *_of(
        "v1.worker.gpu_worker",
        "init_worker_distributed_environment"
        "(vllm_config, rank, distributed_init_method, local_rank, backend, ...)",
    ),
    *_of(
        "v1.worker.gpu_worker:Worker",
        "init_device()",
        "load_model(load_dummy_weights=)",
        "determine_available_memory()",
        "compile_or_warm_up_model()",
        "_maybe_get_memory_pool_context(tag)",
        "_init_workspace_and_model_runner(...)",
    ),
    *_of("distributed.device_communicators.all2all", "AgRsAll2AllManager"),
    *_of("distributed.device_communicators.base_device_communicator", "DeviceCommunicatorBase"),
    *_of("distributed.device_communicators.shm_broadcast:SpinCondition", "wait(timeout_ms)"),
    *_of("distributed.nixl_utils", "NixlWrapper"),
    *_of("triton_utils.dispatcher", "register_kernels"),
    *_of(f"{_LAYERS}.fused_moe.config:FusedMoEConfig", "__post_init__()"),
    *_of(f"{_LAYERS}.fused_moe.unquantized_fused_moe_method", "UnquantizedFusedMoEMethod"),
    *_of(f"{_LAYERS}.linear", "UnquantizedLinearMethod"),
    *_of(f"{_LAYERS}.vocab_parallel_embedding", "ParallelLMHead", "UnquantizedEmbeddingMethod"),
    *_of(_SPECS, "KVQuantMode"),
    *_of("v1.attention.backends.registry", "AttentionBackendEnum"),
    *_of("v1.attention.backends.triton_attn", "TritonAttentionBackend"),
    *_of("v1.attention.ops.merge_attn_states", "_merge_attn_states_torch"),
    *_of("v1.sample.ops.topk_topp_sampler", "apply_top_k_top_p_pytorch"),
)
_HOST_MLA = _of("v1.attention.backends.mla.prefill.cpu_sdpa", "CPUSDPAMLAPrefillBackend")

_HOST_OFFLOADING: Needs = (
    *_of("platforms", "current_platform"),
    _either(
        (
            *_of(
                f"{_OFFLOAD}.platforms.factory:DeviceRuntimeFactory",
                "register(platform, module_path, class_name, ...)",
            ),
            *_of(f"{_OFFLOAD}.platforms.base", "RuntimeCapabilities"),
            *_of(
                f"{_OFFLOAD}.platforms.base:DeviceRuntime",
                "create_copy_engine(device_to_cpu=, *args)",
            ),
            *_of(f"{_OFFLOAD}.engines.base:CopyBatch", "src_ptrs", "dst_ptrs", "sizes"),
            *_of(f"{_OFFLOAD}.engines.base:CopyEngine", "new_stream()", "new_batch(num_ops)"),
            *_of(f"{_OFFLOAD}.engines.base:CopyStream", "submit(batch, num_ops)", "done()"),
        ),
        (
            *_of(f"{_OFFLOAD}.gpu_worker", "_select_swap_blocks_fn(*args)"),
            *_of(
                f"{_OFFLOAD}.spec:CPUOffloadingSpec",
                "get_worker(kv_caches)",
                "create_worker(kv_caches, ...)",
            ),
        ),
    ),
)

_WEIGHT_UPDATES = (
    *_of("v1.worker.worker_base:WorkerWrapperBase", "init_device(*args)", "vllm_config", "worker"),
    *_of(
        "v1.worker.gpu_worker:Worker",
        "load_model(load_dummy_weights=)",
        "reload_weights(weights_iterator, weights_path, is_checkpoint_format)",
        *("reset_weights()", "start_weight_update()", "start_draft_weight_update()"),
        *("finish_weight_update()", "has_incomplete_weight_update()"),
        *("get_model()", "get_draft_model()", "get_kv_connector_handshake_metadata()"),
    ),
    *_of("model_executor.model_loader.base_loader:BaseModelLoader", "create_model(*args)"),
    *_of("model_executor.model_loader.weight_checksum", "compute_tensor_digests(model, ...)"),
    *_of("config.parallel:ParallelConfig", "enable_ep_weight_filter"),
    *_of("lora.worker_manager:WorkerLoRAManager", "_load_adapter(lora_request)"),
    *_of("lora.request", "LoRARequest"),
    *_of("lora.utils", "get_adapter_absolute_path(lora_path, ...)"),
    *_of(f"{_CORE}:EngineCore", "collective_rpc(*args)", "add_lora(*args)", "model_executor"),
    *_of(_POOL, "evict_blocks(block_ids, ...)", "blocks"),
    *_of(_CACHE_MANAGER, "free(request, ...)"),
    *_of(_REQUEST, "block_hashes", "cache_salt", "num_computed_tokens"),
    *_of("multimodal.inputs:MultiModalFeatureSpec", "data", "is_metadata_only"),
)

_CONNECTOR: Needs = (
    *_WEIGHT_UPDATES,
    *_CACHE_CONFIG,
    *_PAGE_LAYOUT,
    *_of("config", "VllmConfig"),
    *_of("config.kv_transfer", "KVCacheAccess"),
    *_of("distributed.kv_transfer.kv_connector.factory", "KVConnectorFactory"),
    *_of("distributed.parallel_state", "get_tensor_model_parallel_rank(...)"),
    *_of(
        f"{_CONNECTORS}.base",
        *("KVConnectorHandshakeMetadata", "KVConnectorMetadata", "KVConnectorRole"),
        *("KVConnectorTransferResults", "KVConnectorWorkerMetadata"),
        "SupportsHMA.request_finished_all_groups(request, block_ids)",
    ),
    *_of(
        _BASE_CONNECTOR,
        "__init__(vllm_config, role, kv_cache_config)",
        "bind_kv_cache_manager(kv_cache_manager)",
        "set_xfer_handshake_metadata(metadata)",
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
    *_of(f"{_CONNECTORS}.metrics", "KVConnectorPromMetrics", "KVConnectorStats"),
    *_of(f"{_LAYERS}.mamba.mamba_utils", "get_conv_state_layout(...)"),
    *_of("v1.core.kv_cache_manager", "KVCacheBlocks", "KVCacheManager.coordinator"),
    *_of("v1.core.sched.output", "SchedulerOutput"),
    *_of("v1.metrics.cache_hit_source", "CacheHitSource"),
    *_of("v1.outputs", "KVConnectorOutput"),
    *_of("v1.request", "RequestStatus"),
    # The connector writes to these, since vLLM has no call that cuts a prompt or withholds a block.
    *_of(
        _REQUEST,
        *("prompt_token_ids", "prompt_is_token_ids", "_all_token_ids", "num_prompt_tokens"),
        "max_tokens",
        "truncate_block_hashes",
    ),
    *_of(f"{_MANAGERS}:SingleTypeKVCacheManager", "num_cached_block"),
)

_PROBE: Needs = (
    *_CACHE_CONFIG,
    *_FORWARD_HOOKS,
    *_of("config.scheduler:SchedulerConfig", "get_scheduler_cls(...)", "scheduler_cls"),
    *_of("platforms", "current_platform"),
    *_of("distributed", "get_tensor_model_parallel_rank(...)", "get_tp_group(...)"),
    *_of("distributed.kv_transfer", "get_kv_transfer_group(...)", "has_kv_transfer_group(...)"),
    *_of(f"{_CORE}:EngineCore", "collective_rpc(method, args=, ...)", "scheduler"),
    *_of("v1.engine.core_client:AsyncMPClient", "call_utility_all_async(method, *args)"),
    *_of(_SCHEDULER, "schedule(*args)", "requests", "connector", "kv_cache_manager"),
    _either(
        _of(
            _SCHEDULER,
            "_clip_prefill_chunk_end(request, num_computed_tokens, num_new_tokens, *args)",
        ),
        _of(
            _SCHEDULER,
            "_reserve_prefill_lookahead(request, num_computed_tokens, num_new_tokens, *args)",
        ),
    ),
    *_of(_CACHE_MANAGER, "get_blocks(request_id, ...)"),
    *_of(_STEP, "scheduled_new_reqs", "finished_req_ids", "num_scheduled_tokens"),
    *_of("v1.request:RequestStatus", "WAITING_FOR_REMOTE_KVS"),
    *_of(_RUNNER, "get_model(...)", "get_draft_model(...)"),
    *_of(_BATCH, "query_start_loc_np", "seq_lens", "idx_mapping_np"),
    *_of(_BATCH, "is_prefilling_np", "num_draft_tokens_per_req"),
    *_of(_RUNNER, "req_states", "attn_groups"),
    *_of("config.compilation:CompilationConfig", "static_all_moe_layers"),
    *_of("v1.worker.gpu.states:RequestState", "all_token_ids", "num_computed_tokens"),
    *_of("v1.worker.gpu.kv_connector:KVConnector", "finish_forward(*args)"),
    *_of("v1.core.sched.output:NewRequestData", "prefill_token_ids"),
    *_of(_CACHE_MANAGER, "allocate_slots(request, *args)"),
    *_of(_SCHEDULER, "running", "policy"),
    *_of(_REQUEST, "num_preemptions", "num_output_tokens"),
    *_of(
        _BASE_CONNECTOR,
        "get_num_new_matched_tokens(request, num_computed_tokens, *args)",
        "update_state_after_alloc(request, blocks, num_external_tokens, *args)",
        "get_transfer_results(*args)",
    ),
    *_of(f"{_CONNECTORS}.base:KVConnectorTransferResults", "finished_recving", "failed_recving"),
    *_of("sampling_params:SamplingParams", "extra_args"),
    *_of("v1.worker.gpu.spec_decode.speculator:DraftModelSpeculator", "draft_attn_layer_names"),
)
_PROBE_MEMBERS = _of(
    f"{_CONNECTORS}.multi_connector:MultiConnector", "_requests_to_connector", "sub_connectors"
)

_PROBE_PORT = (
    *_of("v1.engine:EngineCoreRequestType", "WAKEUP"),
    *_of(
        f"{_CORE}:EngineCoreProc",
        *("run_busy_loop(*args)", "_handle_client_request(*args)", "input_queue"),
    ),
    *_of(f"{_CORE}:DPEngineCoreProc", "run_busy_loop(*args)"),
)

_WATCH = (
    *_of(
        _SCHEDULER,
        "add_request(request, *args)",
        "_connector_finished(request, *args)",
        "_update_from_kv_xfer_finished(kv_connector_output, *args)",
    ),
    *_of(_REQUEST, "_all_token_ids", "resumable", "skip_reading_external_kv"),
)

_SCAN_TABLES: Needs = (
    *_CACHE_CONFIG,
    *_FORWARD_HOOKS,
    *_of(f"{_CORE}:EngineCoreProc", "_send_abort_outputs(aborted_reqs, ...)", "aborts_queue"),
    *_of(
        _SCHEDULER,
        "finish_requests(request_ids, finished_status, *args)",
        *("deferred_frees", "finished_recving_kv_req_ids", "needs_kv_cache_zeroing", "running"),
    ),
    *_of(_STEP, "total_num_scheduled_tokens", "preempted_req_ids", "kv_cache_block_copies"),
    *_of(
        _POOL,
        "get_new_blocks(num_blocks, ...)",
        "free_blocks(ordered_blocks, ...)",
        "touch(blocks, *args)",
        "unpin_blocks(blocks, *args)",
        "evict_blocks(block_ids, ...)",
        "get_num_free_blocks(...)",
        *("blocks", "null_block"),
    ),
    *_of(
        "v1.core.kv_cache_coordinator:KVCacheCoordinator",
        "allocate_new_computed_blocks(request_id, new_computed_blocks, "
        "num_local_computed_tokens, num_external_computed_tokens, *args)",
        "single_type_managers",
    ),
    *_of(f"{_MANAGERS}:SingleTypeKVCacheManager", "req_to_blocks"),
    *_of(_SPECS, "KVQuantMode"),
    *_of("v1.worker.gpu_worker:Worker", "execute_dummy_batch(...)"),
    *_of(
        _RUNNER, "execute_model(scheduler_output, dummy_run=, *args)", "attn_groups", "req_states"
    ),
    *_of("v1.worker.gpu.kv_connector:KVConnector", "pre_forward(attn_metadata=, *args)"),
    *_of(_BATCH, "seq_lens", "query_start_loc", "idx_mapping_np"),
    *_of(_TABLES, "block_tables", "slot_mappings"),
    *_of("forward_context", "get_forward_context(...)", "is_forward_context_available(...)"),
    *_of(f"{_LAYERS}.attention.attention", "Attention"),
    *_of(f"{_LAYERS}.attention.chunked_local_attention", "ChunkedLocalAttention"),
    *_of(f"{_LAYERS}.attention.mla_attention", "MLAAttention"),
    *_of(
        "v1.worker.gpu.spec_decode.target_dependent_ar.speculator:TargetDependentARSpeculator",
        "propose(input_batch, num_speculative_tokens=, *args)",
    ),
    # For recurrent layers.
    *_of("v1.attention.backends.short_conv_attn:ShortConvAttentionMetadata", "checkpoint"),
    *_of(_STATE, "_mamba_src_col_gpu", "_mamba_src_off_gpu", "_mamba_state_idx_gpu"),
    *_of(
        "v1.attention.backends.mamba2_attn:Mamba2AttentionMetadata",
        *("state_indices_tensor_d", "state_indices_tensor_p", "checkpoint_meta"),
    ),
    *_of(
        "v1.attention.backends.gdn_attn:GDNAttentionMetadata",
        *("spec_state_indices_tensor", "non_spec_state_indices_tensor", "checkpoint"),
    ),
    *_of(
        f"{_LAYERS}.mamba.checkpoint:MambaPrefillCheckpointMetadata",
        *("checkpoint_offsets", "state_indices"),
    ),
    _either(
        _of(_STEP, "mamba_prefill_checkpoints"),
        _of(f"{_LAYERS}.mamba.checkpoint:MambaPrefillCheckpointMetadata", "block_cols"),
    ),
)

_LAYOUT: Needs = (
    *_CACHE_CONFIG,
    *_PAGE_LAYOUT,
    *_of(_SPECS, "KVQuantMode", "KVCacheConfig.pipeline_stages"),
    *_of("platforms", "current_platform"),
    *_of(
        "v1.worker.utils",
        "select_common_block_size"
        "(kv_manager_block_size, backends, kv_cache_specs, layer_names, ...)",
    ),
)
_LAYOUT_OF_NIXL = _of(f"{_CONNECTORS}.nixl.metadata", "_get_speculative_compatibility_factors")

_PLANNER = (
    *_of("config", "CompilationMode", "set_current_vllm_config"),
    *_of("engine.arg_utils:AsyncEngineArgs", "add_cli_args", "create_engine_config"),
    *_of("entrypoints.common.cli_args", "make_arg_parser"),
    *_of("usage.usage_lib", "UsageContext"),
    *_of("utils.argparse_utils", "FlexibleArgumentParser"),
    *_of("utils.torch_utils", "set_default_torch_dtype"),
    *_of("model_executor.model_loader.utils", "initialize_model(vllm_config, model_config=, ...)"),
    *_of(f"{_CORE}:EngineCore", "_initialize_kv_caches(vllm_config, ...)"),
    *_of("v1.executor.abstract:Executor", "__init__(vllm_config, ...)", "_init_executor()"),
    *_of(
        "v1.worker.worker_base:WorkerBase",
        "__init__(vllm_config, local_rank, rank, distributed_init_method, ...)",
    ),
    *_of("v1.worker.gpu.attn_utils", "get_kv_cache_layer_configs(vllm_config, ...)"),
    *_of(
        "v1.worker.utils",
        *("AttentionGroup", "prepare_kernel_block_sizes(kv_cache_config, attn_groups, ...)"),
    ),
    *_of("platforms", "_current_platform"),
    *_of("platforms.cuda", "NonNvmlCudaPlatform"),
    *_of("platforms.interface", "DeviceCapability"),
    *_of(f"{_LAYERS}.attention_layer_base", "AttentionLayerBase"),
    *_of(f"{_LAYERS}.linear", "LinearBase", "UnquantizedLinearMethod"),
    *_of(
        "distributed.parallel_state",
        *("_WORLD", "_NODE_COUNT", "initialize_model_parallel(tensor_model_parallel_size, ...)"),
        "init_model_parallel_group(group_ranks, local_rank, backend, *args)",
        "GroupCoordinator.__init__(group_ranks, local_rank, torch_distributed_backend, "
        "use_device_communicator, group_name=, ...)",
    ),
)

# These two only save time, so without them the rest runs slower.
_MODEL_INSPECTION = _of("model_executor.models.registry", "_run_in_subprocess(fn)")
_GPU_FORKS = _of("utils.system_utils", "cuda_is_initialized(...)", "get_mp_context(...)")

_PLANTING = (
    *_of(_SCHEDULER, "__init__(vllm_config, *args)"),
    *_of("v1.worker.worker_base:WorkerWrapperBase", "init_device(*args)", "vllm_config"),
)

_TRANSFER_ENDED = _of(_SCHEDULER, "_update_from_kv_xfer_finished(kv_connector_output)")
_NEXT_STEP = _of(_SCHEDULER, "schedule(*args)")
_PREPARE_ATTENTION = _of(_RUNNER, "prepare_attn(input_batch)", "attn_groups")
_UPDATE_REQUESTS = _of(_RUNNER, "update_requests(scheduler_output)")
_GATHER_TABLES = _of(_TABLES, "gather_block_tables(num_computed_tokens=, *args)")
_ATTENTION_SPEC = _of(_SPECS, "AttentionSpec")
_ZERO_BLOCKS = _of("v1.worker.utils:KVBlockZeroer", "zero_block_ids(block_ids)")

# What a planted fault breaks or calls in vLLM. The others break only the bundled connector.
_FAULTS: dict[str, Needs] = {
    "reused-block-race": _UPDATE_REQUESTS,
    "state-step-count": _of(
        f"{_CONNECTORS}.nixl.base_scheduler:NixlBaseConnectorScheduler", "_prefill_backoff()"
    ),
    "transfer-bypassed": _of(_SCHEDULER, "add_request(request)"),
    "stale-window": _GATHER_TABLES,
    "window-cutoff": _GATHER_TABLES,
    "window-early-free": _of(
        f"{_MANAGERS}:SlidingWindowManager",
        "remove_skipped_blocks(request_id, processed_computed_tokens, num_prompt_tokens)",
        "req_to_blocks",
    ),
    "foreign-pool-ids": (*_PREPARE_ATTENTION, *_ATTENTION_SPEC),
    "rows-out-of-order": (*_PREPARE_ATTENTION, *_ATTENTION_SPEC, *_of(_BATCH, "idx_mapping")),
    "double-allocation": _of(
        _POOL,
        "get_new_blocks(num_blocks)",
        "cache_full_blocks(blocks=, num_cached_blocks=, num_full_blocks=, *args)",
        "is_block_writable(block, ...)",
        "_maybe_evict_cached_block(block, ...)",
    ),
    "null-block-nan": (*_UPDATE_REQUESTS, *_ATTENTION_SPEC),
    "block-leak": (*_of(_SCHEDULER, "_free_request_blocks(request)"), *_NEXT_STEP),
    "lease-leak": (*_TRANSFER_ENDED, *_NEXT_STEP, *_of("v1.outputs", "KVConnectorOutput")),
    "aborted-load-leak": (*_TRANSFER_ENDED, *_NEXT_STEP, *_of("v1.outputs", "KVConnectorOutput")),
    "hit-block-zeroed": (*_UPDATE_REQUESTS, *_ZERO_BLOCKS, *_of(_RUNNER, "kv_block_zeroer")),
    "kernel-block-size": _of(
        "v1.worker.utils:AttentionGroup", "map_to_kernel_block_table(block_table, *args)"
    ),
    "slot-block-size": (*_PREPARE_ATTENTION, *_ATTENTION_SPEC),
    "resume-column": _of(_STATE, "add_request(req_index, new_req_data)", "_mamba_state_idx_gpu"),
    "state-wrong-position": (
        *_of(_SCHEDULER, "_mamba_block_aligned_split(request, num_new_tokens, *args)"),
        _either(
            _of(f"{_MANAGERS}:MambaManager", "prepare_prefill_checkpoint(*args)"),
            _of(f"{_MANAGERS}:MambaManager", "_record_mid_block_states(*args)"),
        ),
    ),
    "stale-table-row": _of(_TABLES, "get_dummy_block_tables(num_reqs)"),
    "leftover-nan": _ZERO_BLOCKS,
    "placeholder-in-state": (
        *_of(_STATE, "prepare_attn(input_batch, *args)"),
        *_of(_BATCH, "prefill_runs_as_decode_np", "num_scheduled_tokens"),
    ),
    "accepted-count-lost": _of(_STATE, "postprocess_state(*args)", "num_accepted_tokens_gpu"),
    "no-lookahead": _of(
        _CACHE_MANAGER,
        "allocate_slots(request, num_new_tokens, num_lookahead_tokens=, ...)",
        "kv_cache_config",
    ),
}

FEATURES: dict[str, Feature] = {
    "host": Feature("The CPU platform", _HOST, essential=True),
    "connector": Feature("The bundled connector", _CONNECTOR, essential=True),
    "probe": Feature("The probe", _PROBE, essential=True),
    "host-mla": Feature("MLA on the CPU", _HOST_MLA),
    "host-offloading": Feature("An offloading connector on the CPU", _HOST_OFFLOADING),
    "probe-port": Feature("The probe's own port", _PROBE_PORT),
    "probe-members": Feature("The probe beside a MultiConnector", _PROBE_MEMBERS),
    "watch": Feature("--watch", _WATCH),
    "scan-tables": Feature("scan-tables", _SCAN_TABLES),
    "layout": Feature("layout", _LAYOUT),
    "layout-nixl": Feature("layout for a NIXL connector", _LAYOUT_OF_NIXL),
    "planner": Feature("layout without running engines", _PLANNER),
    "model-inspection": Feature("Inspecting a model with no second import", _MODEL_INSPECTION),
    "gpu-forks": Feature("Sharing one import between engines on GPUs", _GPU_FORKS),
    "faults": Feature("Planting a fault", _PLANTING),
    **{name: Feature(f"The planted fault {name}", needs) for name, needs in _FAULTS.items()},
}


def features_of_fault(fault: str) -> list[str]:
    return ["faults", fault] if fault in _FAULTS else ["faults"]
