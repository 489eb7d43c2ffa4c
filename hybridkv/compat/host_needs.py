"""The part of the contract that the CPU platform stands on.

Its kernels are not listed: `host/kernels/registry.py` leaves any that has changed to vLLM's own
Triton source.
"""

from hybridkv.compat.notation import LAYERS, OFFLOAD, SPECS, Needs, either, of

HOST = (
    *of("platforms.interface", "Platform", "PlatformEnum"),
    *of("config", "CompilationMode", "CUDAGraphMode"),
    *of("logger", "init_logger"),
    *of("utils.torch_utils", "set_random_seed"),
    *of("v1.worker.cpu.shm"),
    *of("model_executor.models.registry"),
    *of("v1.worker.worker_base", "CompilationTimes"),
    *of(
        "v1.worker.gpu_worker",
        "init_worker_distributed_environment"
        "(vllm_config, rank, distributed_init_method, local_rank, backend, ...)",
    ),
    *of(
        "v1.worker.gpu_worker:Worker",
        "init_device()",
        "load_model(load_dummy_weights=)",
        "determine_available_memory()",
        "compile_or_warm_up_model()",
        "_maybe_get_memory_pool_context(tag)",
        "_init_workspace_and_model_runner(...)",
    ),
    *of("distributed.device_communicators.all2all", "AgRsAll2AllManager"),
    *of("distributed.device_communicators.base_device_communicator", "DeviceCommunicatorBase"),
    *of("distributed.device_communicators.shm_broadcast:SpinCondition", "wait(timeout_ms)"),
    *of("distributed.nixl_utils", "NixlWrapper"),
    *of("triton_utils.dispatcher", "register_kernels", "KernelOverride"),
    *of("v1.worker.mamba_utils"),
    *of("model_executor.model_loader", "get_model_architecture"),
    *of(f"{LAYERS}.fused_moe.config:FusedMoEConfig", "__post_init__()"),
    *of(f"{LAYERS}.fused_moe.unquantized_fused_moe_method", "UnquantizedFusedMoEMethod"),
    *of(f"{LAYERS}.linear", "UnquantizedLinearMethod"),
    *of(f"{LAYERS}.vocab_parallel_embedding", "ParallelLMHead", "UnquantizedEmbeddingMethod"),
    *of(SPECS, "KVQuantMode"),
    *of("v1.attention.backends.registry", "AttentionBackendEnum"),
    *of("v1.attention.backends.triton_attn", "TritonAttentionBackend"),
    *of("v1.attention.ops.merge_attn_states", "_merge_attn_states_torch"),
    *of("v1.sample.ops.topk_topp_sampler", "apply_top_k_top_p_pytorch"),
)
HOST_MLA = (
    *of("v1.attention.backends.mla.prefill.cpu_sdpa", "CPUSDPAMLAPrefillBackend"),
    *of(f"{LAYERS}.attention.mla_attention", "MLACommonBackend"),
)
HOST_SPARSE_MLA = (
    *of(
        f"{LAYERS}.attention.sparse_mla_attention",
        *("SparseMLACommonImpl", "SparseMLACommonMetadata", "SparseMLACommonMetadataBuilder"),
    ),
    *of(f"{LAYERS}.sparse_attn_indexer:SparseAttnIndexer", "forward_native", "forward_cuda"),
    *of("v1.attention.backend", "AttentionBackend", "MultipleOf"),
    *of("v1.attention.backends.mla.sparse_utils", "align_blocks_to_rows(spec, ...)"),
)

HOST_OFFLOADING: Needs = (
    *of("platforms", "current_platform"),
    either(
        (
            *of(
                f"{OFFLOAD}.platforms.factory:DeviceRuntimeFactory",
                "register(platform, module_path, class_name, ...)",
            ),
            *of(f"{OFFLOAD}.platforms.base", "RuntimeCapabilities"),
            *of(
                f"{OFFLOAD}.platforms.base:DeviceRuntime",
                "create_copy_engine(device_to_cpu=, *args)",
            ),
            *of(f"{OFFLOAD}.engines.base:CopyBatch", "src_ptrs", "dst_ptrs", "sizes"),
            *of(f"{OFFLOAD}.engines.base:CopyEngine", "new_stream()", "new_batch(num_ops)"),
            *of(f"{OFFLOAD}.engines.base:CopyStream", "submit(batch, num_ops)", "done()"),
        ),
        (
            *of(f"{OFFLOAD}.gpu_worker", "_select_swap_blocks_fn(*args)"),
            *of(
                f"{OFFLOAD}.spec:CPUOffloadingSpec",
                "get_worker(kv_caches)",
                "create_worker(kv_caches, ...)",
            ),
        ),
    ),
)
HOST_SIMPLE_OFFLOADING = of("v1.simple_kv_offload.copy_backend", "build_params", "copy_blocks")
