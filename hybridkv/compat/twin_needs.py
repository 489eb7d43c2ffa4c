"""What building and loading a twin needs of vLLM, beside the planner and the host platform."""

from hybridkv.compat.notation import CACHE_MANAGER, LAYERS, Needs, of

TWINS: Needs = (
    *of("engine.arg_utils", "EngineArgs"),
    *of("v1.engine.llm_engine:LLMEngine", "from_engine_args", "step()"),
    *of("sampling_params", "SamplingParams"),
    *of("plugins", "load_general_plugins()"),
    *of("distributed", "get_tensor_model_parallel_rank"),
    *of("model_executor.models", "ModelRegistry"),
    *of(
        "model_executor.model_loader.base_loader:BaseModelLoader",
        "create_model(vllm_config, model_config, prefix)",
    ),
    *of(f"{LAYERS}.vocab_parallel_embedding", "ParallelLMHead", "VocabParallelEmbedding"),
    *of(
        "transformers_utils.config",
        *("_CONFIG_REGISTRY", "_CONFIG_FORMAT_TO_CONFIG_PARSER"),
        "get_config(model, trust_remote_code=, config_format=, ...)",
    ),
    *of("transformers_utils.config_parser_base", "ConfigParserBase"),
    *of("utils.torch_utils", "resolve_kv_cache_dtype_string(kv_cache_dtype, model_config)"),
    *of(CACHE_MANAGER, "get_block_ids(request_id)"),
)
