"""Start a planned pair, watch it, and stop it."""

import fcntl
import os
import re
import secrets
import sys
import threading
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import psutil

from hybridkv.client import logs
from hybridkv.client.deployment import Deployment, Endpoint
from hybridkv.compat.inspection import require
from hybridkv.errors import EngineError, HybridKVError, StartupCrash, UsageError
from hybridkv.faults.firings import count_firings, firings_file
from hybridkv.faults.settings import FIRINGS_VARIABLE
from hybridkv.launch.planning.command import Command
from hybridkv.launch.planning.config import PairConfig
from hybridkv.launch.planning.engine import SECRET_FLAGS
from hybridkv.launch.planning.models import TOY_PREFIX
from hybridkv.launch.planning.plan import PairPlan
from hybridkv.launch.planning.planting import planted_in
from hybridkv.launch.planning.ports import claim_ports
from hybridkv.launch.process import deaths, fork_server
from hybridkv.launch.process.kept_imports import idle_trees
from hybridkv.launch.process.processes import SUPERVISOR, ProcessTree
from hybridkv.probe.settings import TOKEN_VARIABLE
from hybridkv.toys import get_toy

Progress = Callable[[str], None]

_FORK_SERVER = (sys.executable, "-P", "-c", f"from {fork_server.__name__} import main; main()")
_POLL_SECONDS = 0.1
_HEARTBEAT_SECONDS = 30.0
# The titles that vLLM gives the processes which an engine cannot work without.
_VITAL_TITLE = re.compile(r"\w+::((EngineCore|Worker)\S*)")


class Pair(Deployment):
    """A running pair, as given by `launch_pair`. Its methods are safe in any thread.

    `logs` and `pids` are keyed by name, as `endpoints` is.
    """

    def __init__(
        self,
        plan: PairPlan,
        log_dir: Path,
        tree: ProcessTree,
        stop: threading.Event,
        kept_as: Hashable | None = None,
    ) -> None:
        self.plan = plan
        self.logs = {command.role: log_dir / f"{command.role}.log" for command in plan.commands}
        endpoints = {name: _endpoint(plan, name, log) for name, log in self.logs.items()}
        super().__init__(endpoints, plan.served_model_name, _probe_token(plan.config))
        self._launcher_log = _launcher_log(log_dir)
        self._log_dir = log_dir
        self._tree = tree
        self._stop = stop
        self._vital: dict[psutil.Process, tuple[str, str]] = {}
        # Where each log stood once its process was ready: errors before that were survived.
        self._ready_offsets: dict[str, int] = {}
        self._gpu_forks: set[str] = set()
        self._early_importers: list[str] = []
        self._kept_as = kept_as
        self._fork_servers: list[str] = []
        self._is_forked = False

    @property
    def pids(self) -> dict[str, int]:
        return {role: pid for role, pid in self._tree.pids().items() if role in self.logs}

    def firings(self) -> int:
        return count_firings(self._log_dir)

    def root_cause(self, name: str) -> str | None:
        """The latest error in a log, passing over those that only echo an earlier one."""
        return logs.root_cause(self.logs[name], self._ready_offsets.get(name, 0))

    def raise_if_dead(self) -> None:
        """Raise `EngineError` if a process has ended, be it one worker behind a living server."""
        if self._tree.closed:
            raise EngineError("The pair has been stopped.")
        for name, status in self._tree.exits().items():
            if name in self.logs:
                raise self._death(name, deaths.ending(status))
            # Once they are forked, the engines need no fork server.
            if name == SUPERVISOR or (status != 0 and not self._is_forked):
                what = "The supervisor" if name == SUPERVISOR else "Importing vLLM failed: Python"
                cause = logs.root_cause(self._launcher_log)
                raise deaths.engine_error(
                    f"{what} {deaths.ending(status)}", cause, self._launcher_log
                )
        # Workers come first: a dead one takes its engine core with it.
        for process, (role, title) in reversed(self._vital.items()):
            if not deaths.is_alive(process):
                raise self._death(role, f"lost its {title} process (pid {process.pid})")

    def wait(self) -> None:
        """Block until a process dies, which raises `EngineError`, or the pair is stopped."""
        while True:
            try:
                self.raise_if_dead()
            except EngineError:
                if self._tree.closed:
                    return
                raise
            time.sleep(2 * _POLL_SECONDS)

    def _death(self, role: str, how: str) -> HybridKVError:
        log = self.logs[role]
        started = role in self._ready_offsets
        if not started and (refusal := logs.refusal(log)):
            return UsageError(f"vLLM refused the {role} engine's settings: {refusal}")
        what, cause = f"The {self.endpoints[role].title} {how}", self.root_cause(role)
        if not started:
            what += " while starting"
        elif cause:
            # The error is not called the cause: it may belong to an earlier request.
            what += ". The last error that it logged"
        error = deaths.engine_error(what, cause, log, self._fork_advice())
        if not started and deaths.is_crash(how, cause):
            return StartupCrash(error.message, error.hint)
        return error

    def _engine_commands(self) -> list[Command]:
        shared = {TOKEN_VARIABLE: self.probe_token} if self.probe_token else {}
        if planted_in(self.plan.config):
            shared[FIRINGS_VARIABLE] = str(firings_file(self._log_dir))
        return [replace(it, env={**shared, **it.env}) for it in _engines_with_secrets(self.plan)]

    def _import_early(self, progress: Progress) -> None:
        if self._early_importers:
            return
        engines = self._engine_commands()
        if self.plan.device == "cpu" and not fork_server.reason_to_execute(engines, "cpu"):
            if self._tree.pids().keys() <= {SUPERVISOR, *self.logs}:
                progress("importing vLLM")
            groups = fork_server.sharing_imports(engines)
            self._early_importers = [self._fork(group) for group in groups]

    def _start(self, progress: Progress) -> None:
        deadline = time.monotonic() + self.plan.config.startup_timeout
        for log in self.logs.values():
            log.write_bytes(b"")
        firings_file(self._log_dir).unlink(missing_ok=True)
        engines = self._engine_commands()
        for command in self.plan.commands[len(engines) :]:
            self._execute(command)
        on_gpus = self.plan.device != "cpu"
        if reason := fork_server.reason_to_execute(engines, self.plan.device):
            progress(f"each engine imports vLLM for itself: {reason}")
        elif not on_gpus:
            self._import_early(progress)
            self._wait_for_imports(self._early_importers, deadline)
            for command in engines:
                self._release(command.role)
        else:
            progress("importing vLLM")
            groups = fork_server.sharing_imports(engines, any_gpu=True)
            self._wait_for_imports([self._fork(group) for group in groups], deadline)
            self._gpu_forks = self.pids.keys() & {command.role for command in engines}
            if len(self._gpu_forks) < len(engines):
                progress(f"the import cannot be shared; see {self._launcher_log}")
        for command in engines if on_gpus or reason else ():
            if on_gpus:
                progress(f"{command.role}: starting on GPU {command.env['CUDA_VISIBLE_DEVICES']}")
            if command.role in self._gpu_forks:
                self._release(command.role)
            else:
                self._execute(command)
            if self.plan.shares_gpus:
                # vLLM sizes its cache by watching free memory, which a second engine that is
                # starting on the same GPU would disturb.
                self._wait_until_ready([command.role], deadline, progress)
        self._wait_until_ready(list(self.logs), deadline, progress)
        if planted_in(self.plan.config):
            firings_file(self._log_dir).touch()

    def _execute(self, command: Command) -> None:
        self._tree.start(command.role, command.argv, command.env, self.logs[command.role])

    def _release(self, role: str) -> None:
        self.raise_if_dead()
        with suppress(ProcessLookupError):
            os.kill(self.pids[role], fork_server.RELEASE)

    def _fork(self, commands: Sequence[Command]) -> str:
        """Returns the name of the process that forks the engines. They wait for release."""
        server = f"fork server {len(self._fork_servers)}"
        self._fork_servers.append(server)
        if server not in self._tree.pids():
            env = dict.fromkeys(fork_server.READ_AFTER_IMPORT)
            env |= fork_server.import_environment(commands[0])
            self._tree.start(server, _FORK_SERVER, env, self._launcher_log, reports=True)
        engines = [(command, self.logs[command.role]) for command in commands]
        forker = f"fork of {server}" if self._kept_as else None
        self._tree.tell(server, fork_server.order(engines, self._launcher_log, forker))
        return forker or server

    def _keep_imports(self) -> None:
        # A server that is still at work could fork an engine after the others have been ended.
        if self._kept_as and self._is_forked and not self._tree.closed:
            idle_trees.put(self._kept_as, self._tree.hand_over(self._fork_servers))

    def _wait_for_imports(self, importers: list[str], deadline: float) -> None:
        """An importer announces its forks before it exits, so they are all known after this."""
        while not self._tree.exits().keys() >= set(importers):
            self._raise_if_given_up()
            if time.monotonic() > deadline:
                raise self._timeout("The import of vLLM", self._launcher_log)
            time.sleep(_POLL_SECONDS)
        self._raise_if_given_up()
        self._is_forked = True

    def _raise_if_given_up(self) -> None:
        self.raise_if_dead()
        if self._stop.is_set():
            raise EngineError("The launch was stopped before the pair was ready.")

    def _wait_until_ready(self, roles: list[str], deadline: float, progress: Progress) -> None:
        import httpx

        stages = {role: logs.StageReader(self.logs[role]) for role in roles}
        last_news = time.monotonic()
        with httpx.Client(trust_env=False, verify=False, timeout=2.0) as client:
            while waiting := [role for role in roles if role not in self._ready_offsets]:
                self._raise_if_given_up()
                news = []
                for role in waiting:
                    url, is_ready = self.endpoints[role].url, False
                    with suppress(httpx.TransportError):
                        is_ready = role in self.pids and client.get(f"{url}/health").is_success
                    # Read the log after the health check: a ready engine's is not read again.
                    news += [f"{role}: {stage}" for stage in stages[role].new_stages()]
                    if is_ready:
                        self._note_ready(role)
                        news.append(f"{role}: ready at {url}")
                if not news:
                    if time.monotonic() > deadline:
                        late = self.endpoints[waiting[0]]
                        raise self._timeout(f"The {late.title}", self.logs[late.name])
                    if time.monotonic() > last_news + _HEARTBEAT_SECONDS:
                        news.append(f"still waiting for {waiting[0]}; see {self.logs[waiting[0]]}")
                    time.sleep(_POLL_SECONDS)
                for line in news:
                    progress(line)
                    last_news = time.monotonic()

    def _note_ready(self, role: str) -> None:
        self._ready_offsets[role] = self.logs[role].stat().st_size
        with suppress(psutil.Error):
            for process in psutil.Process(self.pids[role]).children(recursive=True):
                with suppress(psutil.Error):
                    title = _VITAL_TITLE.match(" ".join(process.cmdline()))
                    if title:
                        self._vital[process] = (role, title[1])

    def _timeout(self, what: str, log: Path) -> EngineError:
        return EngineError(
            f"{what} was not ready after {self.plan.config.startup_timeout:g} s.",
            f"Its log is {log}. If it is only slow, raise --startup-timeout.{self._fork_advice()}",
        )

    def _fork_advice(self) -> str:
        if not self._gpu_forks - self._ready_offsets.keys():
            return ""
        return f" The engines were forked from one import; {fork_server.SWITCH}=0 rules that out."


@contextmanager
def launch_pair(
    plan: PairPlan,
    log_dir: str | os.PathLike[str],
    progress: Progress | None = None,
    stop: threading.Event | None = None,
) -> Iterator[Pair]:
    """Start the pair, and give it once every process answers. Leaving the block stops them all.

    So does the death of this process, however it dies. Raises `UsageError` if vLLM refuses a flag
    and `EngineError` if this vLLM lacks internals that the pair needs, or a process does not come
    up. A port that was taken since the plan was made is replaced, unless the user chose it;
    `Pair.plan` has the commands that ran. Another thread can give up a launch that is not yet
    ready by setting `stop`, which raises `EngineError` here.
    """
    progress = progress or (lambda _: None)
    plan.check_connector(progress)
    log_dir = Path(log_dir).absolute()
    with ExitStack() as stack:
        _claim_log_dir(log_dir, stack)
        plan = replace(plan, _ports=claim_ports(plan._ports, stack))
        kept_as = _identity_if_kept(plan)
        if tree := idle_trees.take(kept_as):
            tree.move_log(_launcher_log(log_dir))
        else:
            tree = ProcessTree(_launcher_log(log_dir))
        stack.callback(tree.close)
        pair = Pair(plan, log_dir, tree, stop or threading.Event(), kept_as)
        stack.callback(pair._keep_imports)
        # The import takes one core, so the other reads vLLM's source meanwhile. No engine runs yet.
        pair._import_early(progress)
        require(*plan._features)
        _build_toy(plan.config.model, progress)
        pair._start(progress)
        yield pair


def _engines_with_secrets(plan: PairPlan) -> list[Command]:
    engines = zip(plan.commands, plan._engines.values(), strict=False)
    return [replace(command, env={**engine.secrets, **command.env}) for command, engine in engines]


def _identity_if_kept(plan: PairPlan) -> Hashable | None:
    if not idle_trees.keepers or plan.device != "cpu":
        return None
    engines = _engines_with_secrets(plan)
    if fork_server.reason_to_execute(engines, "cpu"):
        return None
    return fork_server.identity_of_imports(engines)


def _claim_log_dir(log_dir: Path, stack: ExitStack) -> None:
    try:
        log_dir.mkdir(parents=True, exist_ok=True)
        log = stack.enter_context(_launcher_log(log_dir).open("ab"))
    except OSError as error:
        raise UsageError(f"Cannot write logs to {log_dir}: {error.strerror}.") from None
    try:
        fcntl.flock(log, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise UsageError(f"Another launch is writing its logs to {log_dir}.") from None
    except OSError:
        pass  # Some network file systems have no locks.
    else:
        # Closing alone would leave it locked while any fork of this process lives.
        stack.callback(fcntl.flock, log, fcntl.LOCK_UN)
    log.truncate(0)


def _build_toy(model: str, progress: Progress) -> None:
    if model.startswith(TOY_PREFIX):
        toy = get_toy(model.removeprefix(TOY_PREFIX))
        if not toy.is_built:
            progress(f"building {model}, once")
            toy.build()


def _launcher_log(log_dir: Path) -> Path:
    return log_dir / "launcher.log"


def _endpoint(plan: PairPlan, name: str, log: Path) -> Endpoint:
    endpoint = Endpoint(name=name, url=plan._ports[name].url, log=log)
    if (engine := plan._engines.get(name)) is None:
        return endpoint
    key = (os.environ | engine.secrets).get(SECRET_FLAGS["--api-key"])
    return replace(endpoint, api_key=key, transfer=plan.transfer_of(name))


def _probe_token(config: PairConfig) -> str | None:
    if not config.probe:
        return None
    # Sides that start apart need one token between them.
    return (config.role and os.environ.get(TOKEN_VARIABLE)) or secrets.token_urlsafe(32)
