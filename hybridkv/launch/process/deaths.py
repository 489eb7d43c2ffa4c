"""Whether a launched process has ended, and the words for how it did."""

import re
import signal
from contextlib import suppress
from pathlib import Path

import psutil

from hybridkv.errors import EngineError

# vLLM refuses settings with ValueError, NotImplementedError, RuntimeError and its assertions.
_CRASH = re.compile(
    r"(Attribute|Index|Key|Name|Recursion|Type|UnboundLocal|ZeroDivision)Error\b|StopIteration\b"
    r"|was killed by SIG(ABRT|BUS|FPE|ILL|SEGV)"
)


def is_crash(how: str, cause: str | None) -> bool:
    # That is how vLLM refuses a connector's class that its module lacks.
    if (cause or "").startswith("AttributeError: Class "):
        return False
    return any(_CRASH.match(text) for text in (how, cause or ""))


def ending(status: int) -> str:
    if status >= 0:
        return f"exited with code {status}"
    with suppress(ValueError):
        return f"was killed by {signal.Signals(-status).name}"
    return f"was killed by signal {-status}"


def engine_error(what: str, cause: str | None, log: Path, advice: str = "") -> EngineError:
    hint = f"The full log is {log}.{advice}"
    if cause:
        return EngineError(f"{what}: {cause}", hint)
    return EngineError(
        f"{what}, and logged no error.", f"Something killed it, or memory ran out. {hint}"
    )


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
