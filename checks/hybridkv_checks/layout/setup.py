"""Says what to plan: each engine's command, and the platform whose choices the figures assume."""

import json
import re
from dataclasses import dataclass, replace
from pathlib import Path

from hybridkv import transfer_config
from hybridkv.errors import UsageError
from hybridkv.host.limits import why_it_needs_a_gpu
from hybridkv.launch import Command, PairConfig, PairPlan
from hybridkv.launch.planning import devices
from hybridkv.launch.planning.engine import user_flags
from hybridkv.launch.planning.flags import Flags
from hybridkv.launch.planning.models import QUANTIZATION_FILE, find_model
from hybridkv.launch.planning.plan import plan_engines
from hybridkv.roles import ENGINE_ROLES
from hybridkv.transfer_config import KV_TRANSFER_FLAG

Capability = tuple[int, int]

DEFAULT_CAPABILITY: Capability = (9, 0)
_NO_WEIGHTS = ("--load-format", "dummy", "--skip-tokenizer-init")
_HOST_BACKENDS = ("AUTO", "TRITON_ATTN", "TRITON_MLA")


@dataclass(frozen=True, kw_only=True)
class Setup:
    config: PairConfig
    pair: PairPlan
    capability: Capability | None
    """This is the capability of the GPU to plan for. None means the host platform."""
    why_not_host: str | None = None

    def as_cuda(self, why_not_host: str) -> "Setup":
        return replace(self, capability=DEFAULT_CAPABILITY, why_not_host=why_not_host)

    @property
    def platform(self) -> str:
        if self.capability is None:
            return "the CPU"
        return "CUDA at compute capability {}.{}".format(*self.capability)

    @property
    def commands(self) -> list[Command]:
        """Returns the `vllm serve` commands whose engines are planned. They are never run."""
        given = {
            role: user_flags(self.pair.config, role).json_object(KV_TRANSFER_FLAG)
            for role in ENGINE_ROLES
        }
        device = "cuda" if self.capability else "cpu"
        transfer = transfer_config.transfer_configs(self.config.connector, device, given)
        commands = []
        for command in self.pair.commands:
            flags = Flags.parse(command.argv[3:]).without("--host", "--port")
            flags |= Flags.parse([KV_TRANSFER_FLAG, json.dumps(transfer[command.role])])
            env = {k: v for k, v in command.env.items() if "_SIDE_CHANNEL_" not in k}
            env.pop(transfer_config.PREFILL_NETWORKS_VARIABLE, None)
            commands.append(Command(command.role, (*command.argv[:3], *flags.words()), env))
        return commands


def set_up(config: PairConfig, compute_capability: str | None = None) -> Setup:
    """Checks what can be checked without vLLM. Raises `UsageError` for bad input."""
    # It is planned as a pair on the CPU, which needs no GPUs whatever its TP, and hides any.
    weightless = replace(
        config,
        prefill_args=(*config.prefill_args, *_NO_WEIGHTS),
        decode_args=(*config.decode_args, *_NO_WEIGHTS),
        device="cpu",
        probe=False,
        router=False,
    )
    setup = Setup(config=config, pair=plan_engines(weightless, runs_kernels=False), capability=None)
    if compute_capability is not None:
        if config.device == "cpu":
            raise UsageError("--compute-capability names a GPU, but --device is cpu.")
        return replace(setup, capability=_parse_capability(compute_capability))
    if config.device != "cpu" and (gpus := devices.find_gpus("auto")):
        return replace(setup, capability=_capability_of(gpus[0]))
    if config.device == "cuda":
        return replace(setup, capability=DEFAULT_CAPABILITY)
    lacking = _beyond_the_host(weightless)
    return setup.as_cuda(f"it has no kernels for {lacking}") if lacking else setup


def _parse_capability(text: str) -> Capability:
    if not (match := re.fullmatch(r"([7-9]|1[0-9])\.([0-9])", text.strip())):
        raise UsageError(
            f"--compute-capability must be such as 8.0, 9.0 or 10.0, not {text!r}.",
            "`nvidia-smi --query-gpu=compute_cap --format=csv` prints a GPU's.",
        )
    return int(match[1]), int(match[2])


def _capability_of(gpu: str) -> Capability:
    import pynvml

    pynvml.nvmlInit()
    try:
        # CUDA takes the start of a UUID, and NVML does not.
        handles = [pynvml.nvmlDeviceGetHandleByIndex(i) for i in range(pynvml.nvmlDeviceGetCount())]
        named = [handle for handle in handles if pynvml.nvmlDeviceGetUUID(handle).startswith(gpu)]
        handle = handles[int(gpu)] if gpu.isdecimal() else (named or handles)[0]
        major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
        return major, minor
    finally:
        pynvml.nvmlShutdown()


def _beyond_the_host(config: PairConfig) -> str | None:
    """This check only saves an import: whatever else the host cannot build is planned again."""
    model = find_model(config.model, user_flags(config, "prefill"))
    for role in ENGINE_ROLES:
        flags = user_flags(config, role)
        backend = flags.value("--attention-backend")
        backend = backend or flags.json_object("--attention-config").get("backend")
        if backend and str(backend).upper() not in _HOST_BACKENDS:
            return str(backend)
        is_quantized = "--quantization" in flags or Path(model.path, QUANTIZATION_FILE).exists()
        if is_quantized or model.text_config(flags).get("quantization_config"):
            return "quantized weights"
        for architecture in model.config.get("architectures") or ():
            if why_it_needs_a_gpu(architecture, model.text_config(flags)):
                return str(architecture)
    return None
