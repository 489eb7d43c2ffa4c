"""Import vLLM once, then fork each engine from the result.

Imports are most of an engine's start-up, and most of its memory. Each child runs vLLM's own `vllm`
entry point with the argv and environment of its command. This process then exits, which hands
the engines to the supervisor. Where it is to stay for later launches, a fork of it does all that.

Each child waits for `RELEASE`, so that the launcher can start engines on GPUs in turn, and can
import early. Where forking proves unsafe for GPUs, this process exits with 0 and no child.
"""

import gc
import importlib.metadata
import json
import os
import signal
import sys
import traceback
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from multiprocessing import resource_tracker
from pathlib import Path
from typing import Any, NoReturn

from hybridkv.client.transports import PRINT_TABLES
from hybridkv.errors import UsageError
from hybridkv.faults.settings import FIRINGS_VARIABLE, PLANT_VARIABLE, ROLE_VARIABLE
from hybridkv.host import platform_plugin, preload
from hybridkv.launch.planning import devices
from hybridkv.launch.planning.command import Command
from hybridkv.launch.process import cuda_forks
from hybridkv.launch.process.supervisor import EVENTS_VARIABLE, log_to, report
from hybridkv.plugins import plant_faults
from hybridkv.probe import settings as probe_settings
from hybridkv.transfer_config import (
    BOOTSTRAP_PORT_VARIABLE,
    PREFILL_NETWORKS_VARIABLE,
    SIDE_CHANNEL_PREFIXES,
)

SWITCH = "HYBRIDKV_FORK"
RELEASE = signal.SIGUSR1
# The variables that the imports do not need. They run without them, and each child gets its own.
READ_AFTER_IMPORT = frozenset(
    {
        *(f"{prefix}_{end}" for prefix in SIDE_CHANNEL_PREFIXES for end in ("HOST", "PORT")),
        BOOTSTRAP_PORT_VARIABLE,
        PREFILL_NETWORKS_VARIABLE,
        *(PLANT_VARIABLE, ROLE_VARIABLE, FIRINGS_VARIABLE),
        *(
            probe_settings.TOKEN_VARIABLE,
            probe_settings.HOST_VARIABLE,
            probe_settings.PORT_VARIABLE,
        ),
        # UCX reads this for each agent, though it reads some others as it loads.
        *PRINT_TABLES,
        "PYTEST_CURRENT_TEST",
        "VLLM_SSM_CONV_STATE_LAYOUT",
    }
)
# Optional packages that vLLM and tvm_ffi import wherever they are installed, for GPU kernels alone.
# They are an eighth of the imports' time, so they are made to look absent meanwhile.
_GPU_EXTRAS = ("b12x", "ml_dtypes")
# A child can set this late: the driver reads it at `cuInit`, and vLLM and torch at each GPU count.
_GPUS = "CUDA_VISIBLE_DEVICES"


def reason_to_execute(commands: Sequence[Command], device: str) -> str | None:
    """Why these engines are not to be forked, as far as that is known before the imports."""
    if (switch := os.environ.get(SWITCH, "")) not in ("", "0", "1"):
        raise UsageError(f"{SWITCH} must be 0 or 1, not {switch!r}.")
    if switch == "0":
        return f"{SWITCH} is 0"
    if device == "cpu":
        return None
    if switch != "1":
        return f"forking has never run on a GPU, so it needs {SWITCH}=1"
    for command in commands:
        if any("torch_shm" in word for word in command.argv):
            return "--mm-tensor-ipc torch_shm needs vLLM to spawn its processes"
        if variable := cuda_forks.setting_against({**os.environ, **command.env}):
            return f"{variable} is set"
    # vLLM caches the compute capability of "device 0", and picks kernels by it as it is imported.
    return None if devices.gpus_are_alike() else "this machine's GPUs may differ in model"


def import_environment(command: Command) -> dict[str, str]:
    return {name: value for name, value in command.env.items() if name not in READ_AFTER_IMPORT}


def sharing_imports(commands: Sequence[Command], any_gpu: bool = False) -> list[list[Command]]:
    """Group the commands whose imports see the same environment. `any_gpu` ignores their GPUs."""
    groups: dict[frozenset[tuple[str, str]], list[Command]] = {}
    for command in commands:
        env = import_environment(command) | ({_GPUS: ""} if any_gpu else {})
        groups.setdefault(frozenset(env.items()), []).append(command)
    return list(groups.values())


def identity_of_imports(commands: Sequence[Command]) -> Hashable:
    """Equal for two launches only if the fork servers of one can serve the other.

    Every other variable counts, since nothing tells which of them compiled code reads as it loads.
    """
    inherited = {k: value for k, value in os.environ.items() if k not in READ_AFTER_IMPORT}
    groups = sharing_imports(commands)
    envs = tuple(frozenset((inherited | import_environment(it[0])).items()) for it in groups)
    folder = os.stat(os.curdir)
    return folder.st_dev, folder.st_ino, envs


def order(engines: Sequence[tuple[Command, Path]], log: Path, forker: str | None) -> str:
    """The line that has a server fork these engines, each with its log.

    With a `forker`, a process of that name does so and exits, and the server stays.
    """

    def described(command: Command, its_log: Path) -> dict[str, object]:
        given = {**os.environ, **command.env}
        env = {name: given[name] for name in given.keys() & {*READ_AFTER_IMPORT, _GPUS}}
        return {"role": command.role, "argv": command.argv, "env": env, "log": str(its_log)}

    return json.dumps(
        {"engines": [described(*engine) for engine in engines], "log": str(log), "forker": forker}
    )


def import_vllm() -> Callable[[], Any]:
    """Import all that a host engine needs, and return the function behind the `vllm` command."""
    sys.modules.update(dict.fromkeys(_GPU_EXTRAS))  # type: ignore[arg-type]
    preload()
    vllm_main = _import_command()
    for name in _GPU_EXTRAS:
        del sys.modules[name]
    return vllm_main


def _import_for_gpus() -> Callable[[], Any] | None:
    """Returns None if the import cannot be shared. Skips workers' modules, which open the GPU."""
    # The `vllm` command would choose spawn, and import everything again in each engine core.
    os.environ[cuda_forks.START_METHOD_VARIABLE] = "fork"
    try:
        vllm_main = _import_command()
        if cuda_forks.vllm_would_fork():
            return vllm_main
        print("After the imports, a fork could not use CUDA.")
    except Exception:
        # If the fault is not this process's own, the commands will show it again.
        traceback.print_exc()
    return None


def _import_command() -> Callable[[], Any]:
    scripts = importlib.metadata.distribution("vllm").entry_points.select(group="console_scripts")
    vllm_main = scripts["vllm"].load()
    # The entry point imports the API server and builds its parser before it reads any flag.
    sys.argv = ["vllm", "--version"]
    with suppress(SystemExit):
        vllm_main()
    return vllm_main


def _become(engine: dict[str, Any]) -> None:
    from setproctitle import setproctitle

    log_to(engine["log"])
    # Later orders are for the server alone.
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    setproctitle(f"hybridkv {engine['role']}: vllm serve")
    os.environ.update(engine["env"])
    sys.argv = engine["argv"]
    # A module may have been written since the imports.
    importlib.invalidate_caches()
    # vLLM has run its plugins already, with no fault named.
    plant_faults()
    # If the forked engine core started the tracker as its own child, vLLM's shutdown would kill
    # both, and the workers' queues would stay in /dev/shm.
    resource_tracker.ensure_running()


def _fork(engines: list[dict[str, Any]], vllm_main: Callable[[], Any], events: int) -> NoReturn:
    # The signal is blocked before the fork, so a release that comes early waits for its child.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [RELEASE])
    for engine in engines:
        if (pid := os.fork()) == 0:
            os.close(events)
            signal.sigwait([RELEASE])
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            _become(engine)
            sys.exit(vllm_main())
        report(events, name=engine["role"], pid=pid)
    # Exit handlers belong to the children now.
    os._exit(0)


def main() -> None:
    wanted = json.loads(sys.stdin.readline())
    events = int(os.environ.pop(EVENTS_VARIABLE))
    os.set_inheritable(events, False)

    # Imports make few dead cycles, so collecting during them is wasted. Freezing keeps later
    # collections from writing to, and so copying, the pages that the children share.
    gc.disable()
    on_gpus = platform_plugin() is None
    vllm_main = _import_for_gpus() if on_gpus else import_vllm()
    gc.freeze()
    gc.enable()

    sys.stdout.flush()
    sys.stderr.flush()
    if vllm_main is None:
        os._exit(0)
    while wanted["forker"] and (pid := os.fork()):
        report(events, name=wanted["forker"], pid=pid)
        report(events, pid=pid, status=os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        if not (line := sys.stdin.readline()):
            os._exit(0)
        wanted = json.loads(line)
        log_to(wanted["log"])
        print("An earlier launch has imported vLLM.", flush=True)
    _fork(wanted["engines"], vllm_main, events)
