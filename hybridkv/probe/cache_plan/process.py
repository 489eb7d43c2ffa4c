"""The planner's process: it imports vLLM once, and forks for each engine.

vLLM's parallel groups and caches belong to the process, so a process can plan only one engine.
"""

import gc
import os
import sys
import traceback
from pathlib import Path
from typing import NoReturn

import msgspec


class EngineToPlan(msgspec.Struct, kw_only=True):
    model: str
    flags: tuple[str, ...]
    env: dict[str, str]
    """The variables that nothing reads during the imports."""
    log: str
    result: str
    """Where the `CachePlan` goes. The file is not made if the engine cannot be planned."""


class PlanningJob(msgspec.Struct):
    compute_capability: tuple[int, int] | None
    engines: list[EngineToPlan]


def main() -> NoReturn:
    job = msgspec.json.decode(sys.stdin.buffer.read(), type=PlanningJob)
    # The process is short-lived, and looking for garbage among vLLM's imports takes seconds.
    gc.disable()
    from hybridkv.probe.cache_plan.platform import choose_platform

    choose_platform(job.compute_capability)
    import hybridkv.probe.cache_plan.weightless  # noqa: F401

    sys.stdout.flush()
    children = [os.fork() or _plan(engine) for engine in job.engines]
    for child in children:
        os.waitpid(child, 0)
    os._exit(0)


def _plan(engine: EngineToPlan) -> NoReturn:
    from hybridkv.probe.cache_plan.weightless import plan_cache

    try:
        with open(engine.log, "ab") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        os.environ.update(engine.env)
        plan = plan_cache(engine.model, engine.flags)
        Path(engine.result).write_bytes(msgspec.json.encode(plan))
    except Exception:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(0)


if __name__ == "__main__":
    main()
