"""Runs one of hybridkv's modules in a process of its own, so that the caller imports no vLLM."""

import os
import signal
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path


def run_job(module: str, job: bytes, env: Mapping[str, str], log: Path, timeout: float) -> int:
    """Gives it `job` on stdin, and returns its exit status, or raises `subprocess.TimeoutExpired`.

    Unless it ends well, every process that it started is killed.
    """
    with log.open("wb") as output:
        process = subprocess.Popen(
            # -P, so that a vllm or hybridkv folder in the working directory is not imported.
            [sys.executable, "-P", "-m", module],
            env={**os.environ, **env},
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        process.communicate(job, timeout)
    finally:
        if process.returncode != 0:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
    return process.returncode
