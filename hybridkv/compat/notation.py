"""The words in which the contract is written: short names for vLLM's classes, and their pieces."""

from hybridkv.compat.pieces import Either, Need, Piece

Needs = tuple[Need, ...]


def of(owner: str, *members: str) -> tuple[Piece, ...]:
    """`owner` is a module under vllm, or "module:Class". With no members, the module itself."""
    module, _, kind = f"vllm.{owner}".partition(":")
    prefix = f"{kind}." if kind else ""
    return tuple(Piece.parse(module, prefix + member) for member in members or [""])


def either(*forms: tuple[Piece, ...]) -> Either:
    return Either(forms)


CORE = "v1.engine.core"
SCHEDULER = "v1.core.sched.scheduler:Scheduler"
STEP = "v1.core.sched.output:SchedulerOutput"
REQUEST = "v1.request:Request"
POOL = "v1.core.block_pool:BlockPool"
CACHE_MANAGER = "v1.core.kv_cache_manager:KVCacheManager"
MANAGERS = "v1.core.single_type_kv_cache_manager"
SPECS = "v1.kv_cache_interface"
RUNNER = "v1.worker.gpu.model_runner:GPUModelRunner"
BATCH = "v1.worker.gpu.input_batch:InputBatch"
TABLES = "v1.worker.gpu.block_table:BlockTables"
STATE = "v1.worker.gpu.model_states.mamba_hybrid:MambaHybridModelState"
CONNECTORS = "distributed.kv_transfer.kv_connector.v1"
BASE_CONNECTOR = f"{CONNECTORS}.base:KVConnectorBase_V1"
LAYERS = "model_executor.layers"
OFFLOAD = "v1.kv_offload.cpu"
