"""The launcher's handle on the supervisor, and through it on every launched process."""

import copy
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from hybridkv.errors import EngineError
from hybridkv.launch.process import supervisor

SUPERVISOR = "supervisor"
# A socket's path may have 107 bytes. Our folder's name takes 18 of them, and vLLM's own names 37.
_LONGEST_PARENT_BYTES = 107 - 18 - 37


class ProcessTree:
    """Named processes that end with this object, or with this process. Safe in any thread.

    They get a temporary folder that goes with them, since vLLM leaves its sockets and its
    rendezvous files behind. Each command runs under `prefix`.
    """

    def __init__(self, log: Path, grace_seconds: float = 5.0, prefix: Sequence[str] = ()) -> None:
        self._prefix = prefix
        self._lock = threading.Lock()
        self._pending = b""
        self._pids: dict[str, int] = {}
        self._statuses: dict[int, int] = {}
        self._cleared = False
        self._folder = _make_temporary_folder()
        self._events, writer = os.pipe()
        os.set_blocking(self._events, False)
        try:
            with log.open("ab") as output:
                # The supervisor runs as a file, since `-m` would import this whole package first.
                self._supervisor = subprocess.Popen(
                    [
                        sys.executable,
                        "-P",
                        supervisor.__file__,
                        *map(str, (writer, os.getpid(), grace_seconds)),
                        self._folder,
                    ],
                    stdin=subprocess.PIPE,
                    stdout=output,
                    stderr=output,
                    pass_fds=[writer],
                    start_new_session=True,
                )
        finally:
            os.close(writer)
        self._pids[SUPERVISOR] = self._supervisor.pid
        self.closed = False

    def start(
        self,
        name: str,
        argv: Sequence[str],
        env: Mapping[str, str | None],
        log: Path,
        reports: bool = False,
    ) -> None:
        """Start a process, with `env` on top of ours, where None unsets a variable.

        One that `reports` can be told things, and may announce other processes.
        """
        inherited = {**os.environ, "TMPDIR": self._folder}
        # torch keeps compiled kernels under TMPDIR, and the next launch should find them.
        kernels = os.path.join(tempfile.gettempdir(), f"torchinductor_uid_{os.getuid()}")
        # It must not come first: torch sets it again, and setproctitle needs the first untouched.
        inherited.setdefault("TORCHINDUCTOR_CACHE_DIR", kernels)
        variables = {k: value for k, value in {**inherited, **env}.items() if value is not None}
        argv = [*self._prefix, *argv]
        self._ask("start", name=name, argv=argv, env=variables, log=str(log), reports=reports)

    def tell(self, name: str, line: str) -> None:
        """Write a line to the stdin of a process that `reports`."""
        self._ask("tell", name=name, line=line)

    def move_log(self, log: Path) -> None:
        self._ask("move_log", log=str(log))

    def pids(self) -> dict[str, int]:
        with self._lock:
            self._read_events()
            return dict(self._pids)

    def exits(self) -> dict[str, int]:
        """The status of each process that has ended, the earliest first."""
        with self._lock:
            self._read_events()
            names = {pid: name for name, pid in self._pids.items()}
            exits = {names[pid]: code for pid, code in self._statuses.items() if pid in names}
            if not self.closed and (code := self._supervisor_status()) is not None:
                exits[SUPERVISOR] = code
            return exits

    def hand_over(self, spared: Collection[str]) -> "ProcessTree":
        """Like `close`, but the `spared` processes live on, in the tree that this returns."""
        with self._lock:
            self._read_events()
            rest = copy.copy(self)
            rest._pids = {name: self._pids[name] for name in (SUPERVISOR, *spared)}
            rest._statuses = {}
            rest._cleared = False
            self.closed = True
        try:
            rest._ask("clear", spared=list(rest._pids.values()))
            while SUPERVISOR not in rest.exits() and not rest._cleared:
                time.sleep(0.02)
        except BaseException:
            rest.close()
            raise
        statuses = self._statuses | rest._statuses
        rest._statuses = {pid: statuses[pid] for pid in rest._pids.values() if pid in statuses}
        return rest

    def close(self) -> None:
        """End every process, and return once they are gone."""
        with self._lock:
            if self.closed:
                return
            self.closed = True
        assert self._supervisor.stdin is not None
        with suppress(BrokenPipeError):
            self._supervisor.stdin.close()
        pid = self._supervisor.pid
        with suppress(ProcessLookupError, ChildProcessError):
            os.kill(pid, signal.SIGTERM)
            os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
            # Processes are left only if the supervisor was killed. Until it is reaped, its group's
            # id cannot be reused.
            os.killpg(pid, signal.SIGKILL)
        self._supervisor.wait()
        os.close(self._events)
        # The supervisor has removed the folder, unless it was killed.
        shutil.rmtree(self._folder, ignore_errors=True)

    def _ask(self, method: str, **arguments: object) -> None:
        assert self._supervisor.stdin is not None
        # A dead supervisor shows in exits().
        with self._lock, suppress(BrokenPipeError):
            self._supervisor.stdin.write(json.dumps([method, arguments]).encode() + b"\n")
            self._supervisor.stdin.flush()

    def _supervisor_status(self) -> int | None:
        ended = os.waitid(os.P_PID, self._supervisor.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        if ended is None:
            return None
        return ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status

    def _read_events(self) -> None:
        if self.closed:
            return
        with suppress(BlockingIOError):
            while received := os.read(self._events, 65536):
                self._pending += received
        *lines, self._pending = self._pending.split(b"\n")
        for event in map(json.loads, lines):
            if "name" in event:
                self._pids[event["name"]] = event["pid"]
            elif "cleared" in event:
                self._cleared = True
            else:
                self._statuses[event["pid"]] = event["status"]


def _make_temporary_folder() -> str:
    parent = tempfile.gettempdir()
    if len(os.fsencode(parent)) > _LONGEST_PARENT_BYTES:
        parent = "/tmp"
    try:
        return tempfile.mkdtemp(prefix="hybridkv-", dir=parent)
    except OSError as error:
        raise EngineError(
            f"Cannot make the engines' temporary folder in {parent}: {error.strerror}.",
            f"Set TMPDIR to a writable folder, in a path of up to {_LONGEST_PARENT_BYTES} bytes.",
        ) from None
