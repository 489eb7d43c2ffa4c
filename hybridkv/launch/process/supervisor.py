"""The parent of every launched process. It outlives the launcher just long enough to end them.

The launcher can be killed outright, so it cannot be the one that cleans up. This process runs in
a session of its own, adopts every orphan below it, and ends all of its descendants once its stdin
closes or its parent changes. It then removes their temporary folder. It imports nothing heavy, so
it always answers at once.

Both pipes carry JSON lines. A request, on stdin, is the name of a method here and its arguments.
Events, on the descriptor given as the first argument, are {"name", "pid"} for a start, {"pid",
"status"} for an exit, with a signal as a negative status, and {"cleared"}. A child that `reports`
inherits that descriptor, so that the fork server can announce the engines that it forks.
"""

import ctypes
import fcntl
import json
import os
import select
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import IO

import psutil

EVENTS_VARIABLE = "HYBRIDKV_EVENTS_FD"
_PR_SET_CHILD_SUBREAPER = 36
_TRACKER_SECONDS = 2.0


def report(events: int, **event: object) -> None:
    # One short write is atomic, so events of several writers never interleave.
    with suppress(BrokenPipeError):
        os.write(events, json.dumps(event).encode() + b"\n")


def log_to(log: str) -> None:
    """Send this process's output to the end of a file."""
    with open(log, "ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)


def _lifeline() -> int:
    """A descriptor for children to hold, so that they end even if this process is killed too.

    It is the reading end of a pipe that nobody writes to. The writing end closes when this process
    dies, and the kernel then sends the pipe's I/O signal, here SIGKILL, to our process group.
    """
    reader, _ = os.pipe()
    fcntl.fcntl(reader, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(reader, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(reader, fcntl.F_SETFL, os.O_ASYNC)
    return reader


def _command_line(process: psutil.Process) -> str:
    try:
        return " ".join(process.cmdline())
    except psutil.Error:
        return ""


class _Supervisor:
    def __init__(self, events: int, launcher: int, grace_seconds: float, folder: str) -> None:
        self.events = events
        self.launcher = launcher
        self.grace_seconds = grace_seconds
        self.folder = Path(folder)
        self.lifeline = _lifeline()
        self.stopping = False
        self.children: list[subprocess.Popen[bytes]] = []
        self.inputs: dict[str, IO[bytes]] = {}

    def run(self) -> None:
        wakeup, wakeup_writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wakeup_writer, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda *_: setattr(self, "stopping", True))

        pending = b""
        # A process that the launcher forked holds stdin open too, hence the look at the parent.
        while not self.stopping and os.getppid() == self.launcher:
            readable, _, _ = select.select([0, wakeup], [], [], 1.0)
            if wakeup in readable:
                os.read(wakeup, 4096)
            if 0 in readable:
                if not (received := os.read(0, 65536)):
                    return
                *lines, pending = (pending + received).split(b"\n")
                for method, arguments in map(json.loads, lines):
                    getattr(self, method)(**arguments)
            self.reap()

    def start(
        self, name: str, argv: list[str], env: dict[str, str], log: str, reports: bool
    ) -> None:
        with open(log, "ab") as output:
            child = subprocess.Popen(
                argv,
                env=env | ({EVENTS_VARIABLE: str(self.events)} if reports else {}),
                stdin=subprocess.PIPE if reports else subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[self.lifeline, self.events] if reports else [self.lifeline],
            )
        # Keep the Popen, which would reap its process if it were garbage-collected.
        self.children.append(child)
        report(self.events, name=name, pid=child.pid)
        if child.stdin:
            self.inputs[name] = child.stdin

    def tell(self, name: str, line: str) -> None:
        with suppress(BrokenPipeError):
            self.inputs[name].write(line.encode() + b"\n")
            self.inputs[name].flush()

    def move_log(self, log: str) -> None:
        log_to(log)

    def clear(self, spared: list[int]) -> None:
        self.end_descendants(spared)
        for entry in self.folder.glob("*"):
            shutil.rmtree(entry, ignore_errors=True)
            with suppress(OSError):
                entry.unlink()
        report(self.events, cleared=True)

    def reap(self) -> bool:
        """Report the children that have ended, and return whether any is left."""
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                report(self.events, pid=ended[0], status=os.waitstatus_to_exitcode(ended[1]))
        except ChildProcessError:
            return False
        return True

    def end_descendants(self, spared: Collection[int] = ()) -> None:
        """Ask each child to stop, as it knows how to stop its own; then kill whatever is left."""
        deadline = time.monotonic() + self.grace_seconds
        asked: set[psutil.Process] = set()
        while self.reap():
            patient = time.monotonic() < deadline
            below = psutil.Process().children(recursive=not patient)
            left = [process for process in below if process.pid not in spared]
            # Whatever lives has an ancestor in that list, which stays there until it is reaped.
            if spared and not left:
                return
            for process in left:
                with suppress(psutil.Error):
                    if not patient:
                        # The tracker frees the others' shared memory once they are gone.
                        tracker = "multiprocessing.resource_tracker" in _command_line(process)
                        if not tracker or time.monotonic() > deadline + _TRACKER_SECONDS:
                            process.kill()
                    elif process not in asked:
                        asked.add(process)
                        process.terminate()
            time.sleep(0.02)


def main() -> None:
    events, launcher, grace_seconds = int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3])
    temporary_folder = sys.argv[4]
    os.set_inheritable(events, False)
    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise OSError(ctypes.get_errno(), "cannot become a subreaper")
    supervisor = _Supervisor(events, launcher, grace_seconds, temporary_folder)
    try:
        supervisor.run()
    finally:
        supervisor.end_descendants()
        shutil.rmtree(temporary_folder, ignore_errors=True)


if __name__ == "__main__":
    main()
