"""Runs the checks that load native code, each in a process of its own, which may crash or hang."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from hybridkv.compat.contract import FEATURES
from hybridkv.compat.releases import INSTALL_HINT, SUPPORTED_TEXT
from hybridkv.host import host_environment
from hybridkv.launch.planning.network import network_environment
from hybridkv_checks.report.builder import CheckBuilder

# A first import of vLLM compiles its bytecode, perhaps on a network disk.
_SECONDS = 300.0
_LOG_LINES = 6


class Trial:
    """Runs `module` from now until `stack` closes. It gets a path for its JSON, and the device."""

    def __init__(self, module: str, device: str, stack: ExitStack) -> None:
        self.device = device
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self._result, self._log = folder / "result", folder / "log"
        env = network_environment(device) | (host_environment() if device == "cpu" else {})
        with self._log.open("wb") as log:
            # -P: in a checkout of vLLM, the working folder would shadow the installed package.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.{module}", self._result, device],
                env=os.environ | env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self._deadline = time.monotonic() + _SECONDS
        stack.callback(self._process.wait)
        stack.callback(self._process.kill)

    def finish(self) -> tuple[Any, str]:
        """Returns its result, or None and how it ended."""
        try:
            status = self._process.wait(max(self._deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            return None, f"it did not finish in {_SECONDS:g} s"
        if status == 0 and self._result.exists():
            return json.loads(self._result.read_text()), ""
        if status < 0:
            return None, f"its process died ({signal.strsignal(-status)})"
        return None, "".join(self.last_lines()[-1:]).rstrip(".") or f"exit status {status}"

    def last_lines(self) -> list[str]:
        lines = self._log.read_text(errors="replace").splitlines()
        # Indented lines are a traceback's frames.
        kept = [line for line in lines if line[:1].strip() and not line.startswith("Traceback")]
        return [line[:300] for line in kept[-_LOG_LINES:]]


def judge_nixl(trial: Trial) -> CheckBuilder:
    outcome = CheckBuilder("nixl")
    memory = "GPU memory" if trial.device == "cuda" else "host memory"
    result, failure = trial.finish()
    if result and not result["differing"]:
        outcome.summary = f"read {result['bytes'] >> 20} MiB of {memory} over loopback, intact"
        outcome.evidence = {"bytes_compared": result["bytes"]}
        return outcome
    if result:
        failure = f"{result['differing']:,} of {result['bytes']:,} bytes arrived wrong"
    hint = "Run `pip install --force-reinstall --no-deps nixl nixl-cu12 nixl-cu13`."
    if variables := sorted(name for name in os.environ if name.startswith(("UCX_", "NIXL_"))):
        hint = f"Try without {', '.join(variables)}. If it still fails: {hint}"
    outcome.add(
        "nixl-broken",
        f"NIXL cannot move {memory} on this machine: {failure}.",
        f"{hint} UCX_LOG_LEVEL=info says more.",
        details=trial.last_lines(),
    )
    return outcome


def judge_internals(trial: Trial) -> CheckBuilder:
    outcome = CheckBuilder("internals")
    hint = f"hybridkv works with vLLM {SUPPORTED_TEXT}. {INSTALL_HINT}"
    result, failure = trial.finish()
    if not result:
        message = f"vLLM does not load: {failure}."
        outcome.add("vllm-broken", message, hint, details=trial.last_lines())
        return outcome
    fitting = result["features"] - len(result["problems"])
    outcome.summary = f"{fitting} of {result['features']} features fit this vLLM"
    for area, problems in result["problems"].items():
        outcome.add(
            "vllm-internals-missing",
            f"{FEATURES[area].title} needs internals that this vLLM lacks.",
            hint,
            level="error" if FEATURES[area].essential else "warning",
            where={"area": area},
            details=problems,
        )
    return outcome
