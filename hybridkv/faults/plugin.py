"""Puts the faulty mechanisms into an engine. Without `HYBRIDKV_PLANT` it does nothing."""

import functools
import importlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from hybridkv.launch.config import ROLE_VARIABLE

PLUGIN_NAME = "hybridkv_faults"
PLANT_VARIABLE = "HYBRIDKV_PLANT"
SWITCH_PREFIX = "@"
_AREAS = ("transfer", "tables")

Role = Literal["prefill", "decode"]
Mechanism = Callable[..., Any]

_role: Role = "decode"
_config: Any = None


def register() -> None:
    """vLLM's entry point. Mechanisms wait until the classes that they replace can be imported."""
    if not os.environ.get(PLANT_VARIABLE):
        return
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    init_scheduler, init_device = Scheduler.__init__, WorkerWrapperBase.init_device

    def start_scheduler(self: Any, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        _install("scheduler", vllm_config)
        init_scheduler(self, vllm_config, *args, **kwargs)

    def start_worker(self: Any) -> None:
        _install("worker", self.vllm_config)
        init_device(self)

    Scheduler.__init__ = start_scheduler
    WorkerWrapperBase.init_device = start_worker


def switch_words() -> list[str]:
    """The planted fault, if any, and after it any options."""
    value = os.environ.get(PLANT_VARIABLE, "")
    if value.startswith(SWITCH_PREFIX):
        value = Path(value.removeprefix(SWITCH_PREFIX)).read_text()
    return value.split()


def is_planted(fault: str, role: Role | None = None) -> bool:
    """An engine with no connector counts as decode."""
    return role in (None, _role) and switch_words()[:1] == [fault]


def is_draft_layer(name: str) -> bool:
    """In a worker whose model has been loaded."""
    return bool(_config.compilation_config.static_forward_context[name].is_draft_layer)


def breaks(
    owner: Any, name: str, fault: str, role: Role | None = None
) -> Callable[[Mechanism], Mechanism]:
    """While `fault` is planted, calls of `owner.name` go to `mechanism(original, *args)`.

    Patching the class keeps a mechanism beneath the probe's hooks, which wrap instances.
    """

    def install(mechanism: Mechanism) -> Mechanism:
        original = getattr(owner, name)

        @functools.wraps(original)
        def choose(*args: Any, **kwargs: Any) -> Any:
            if is_planted(fault, role):
                return mechanism(original, *args, **kwargs)
            return original(*args, **kwargs)

        setattr(owner, name, choose)
        return mechanism

    return install


def _install(process: str, vllm_config: Any) -> None:
    global _role, _config
    _config = vllm_config
    transfer = vllm_config.kv_transfer_config
    is_prefill = transfer and transfer.kv_role == "kv_producer"
    _role = "prefill" if is_prefill or os.environ.get(ROLE_VARIABLE) == "prefill" else "decode"
    for area in _AREAS:
        importlib.import_module(f"hybridkv.faults.{area}.{process}")
