"""Plan, start and supervise a prefill engine, a decode engine and the router in front of them.

    with launch_pair(plan_pair(PairConfig(decode_tp=2)), log_dir) as pair:
        ...

Importing this package imports neither torch, vLLM nor transformers.
"""

from hybridkv.client.attach import Attached, attach
from hybridkv.client.deployment import Deployment
from hybridkv.connector_table import DEFAULT_CONNECTOR
from hybridkv.launch.planning.command import Command
from hybridkv.launch.planning.config import DEFAULT_MODEL, PairConfig
from hybridkv.launch.planning.devices import describe_gpu, find_gpus
from hybridkv.launch.planning.plan import GpuNeeds, PairPlan, gpu_needs, plan_pair
from hybridkv.launch.process.kept_imports import keep_imports
from hybridkv.launch.process.pair import Pair, launch_pair

__all__ = [
    "DEFAULT_CONNECTOR",
    "DEFAULT_MODEL",
    "Attached",
    "Command",
    "Deployment",
    "GpuNeeds",
    "Pair",
    "PairConfig",
    "PairPlan",
    "attach",
    "describe_gpu",
    "find_gpus",
    "gpu_needs",
    "keep_imports",
    "launch_pair",
    "plan_pair",
]
