"""The class that --scheduler-cls names. It gives vLLM's own scheduler, with the probe's hooks.

All else is imported under the guard, so that no release can keep an engine from starting.
"""

from collections.abc import Callable
from typing import Any

from hybridkv.compat.differences import default_scheduler
from hybridkv.probe.guard import guard


class ProbeScheduler:
    def __new__(cls, vllm_config: Any, *args: Any, **kwargs: Any) -> Any:
        scheduler = default_scheduler(vllm_config)(vllm_config, *args, **kwargs)
        if serve_own_port := guard.run("its start in the engine core", _serve_calls):
            serve_own_port(vllm_config)
        guard.run("its start in the scheduler", lambda: _install_hooks(scheduler))
        return scheduler


def _serve_calls() -> Callable[[Any], None]:
    from hybridkv.probe.core import serve_calls
    from hybridkv.probe.port import serve_own_port

    serve_calls()
    return serve_own_port


def _install_hooks(scheduler: Any) -> None:
    from hybridkv.probe.capture.scheduler_hooks import install

    install(scheduler)
