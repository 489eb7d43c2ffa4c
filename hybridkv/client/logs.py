"""Read an engine's log: how far start-up has come, and what went wrong."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from hybridkv.secrecy import masked

_TAIL_BYTES = 1 << 20
_LONGEST_CAUSE = 800

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_LINE = re.compile(
    r"(?:\((?P<process>[^()]* pid=\d+)\) ?)*"
    r"(?:(?P<level>[A-Z]+) \d\d-\d\d [\d:.]+ \[[^\]]*\] ?)?"
    r"(?:\[rank\d+\]: ?)?"
    r"(?P<text>.*)"
)
_EXCEPTION = re.compile(r"(?:[\w<>]+\.)*(?P<rest>[A-Za-z_]\w*(?::.*)?)")
_PARSER_ERROR = re.compile(r"(?:vllm|main\.py)[\w .-]*: error: (.*)")
# VllmConfig's errors may come from a platform or connector that declines valid settings. So they
# count only where they begin with a flag, as vLLM's own checks of one flag against another do.
_INVALID_SETTING = re.compile(
    r"(?:VLLMValidationError:|ValidationError: .*? for (?!VllmConfig)\w+Config"
    r"|ValidationError: .*? for VllmConfig Value error,(?= --)"
    r"|ValueError:(?= No common block size| To serve at least one request"
    r"| Unsupported connector type)|AttributeError:(?= Class \w+ not found in )) (.*)"
)
# Where a model has no drafter, vLLM builds the whole model a second time as one.
_SECOND_MODEL = "ValueError: Duplicate layer name"
_DRAFTER = re.compile("/spec_decode/|apply_draft_overrides")
_NATIVE_ERROR = re.compile(r"Fatal Python error|panicked at|what\(\):|Caught signal|\bERROR\b")
_CHAINED = ("During handling of the above", "The above exception was the direct cause")
_NO_MESSAGE = re.compile(rf"\s|$|Traceback|{'|'.join(_CHAINED)}")
# How vLLM's outer processes pass on a failure that an inner one has already logged.
_ECHO = re.compile(
    r"EngineDeadError|EngineGenerateError|GenerationError"
    r"|Engine core initialization failed|See root cause"
    r"|See stack trace|check the stack trace above|died unexpectedly|Executor failed"
    r"|^RuntimeError: cancelled|^(KeyboardInterrupt|SystemExit|CancelledError)"
)
_STAGES = {
    "Resolved architecture": "read the model's config",
    "Initializing a V1 LLM engine": "starting the engine core",
    "Loading model from scratch": "loading weights",
    "Starting to load model": "loading weights",
    "Dynamo bytecode transform": "compiling",
    "KV cache size": "allocating the cache",
    "Capturing CUDA graphs": "capturing CUDA graphs",
}


class StageReader:
    """Follows a growing log, and names each stage of start-up once."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = 0
        self._seen: set[str] = set()

    def new_stages(self) -> Iterator[str]:
        with self._path.open("rb") as log:
            log.seek(self._offset)
            text = log.read()
        self._offset += text.rfind(b"\n") + 1
        for marker, stage in _STAGES.items():
            if stage not in self._seen and marker.encode() in text:
                self._seen.add(stage)
                yield stage


def refusal(path: Path) -> str | None:
    """What vLLM said, if it refused its command line or one group of settings in it."""
    for _, _, text in _lines(path):
        if match := _PARSER_ERROR.fullmatch(text):
            return _shorten(match[1])
    cause = root_cause(path) or ""
    if cause.startswith(_SECOND_MODEL) and any(_DRAFTER.search(line[2]) for line in _lines(path)):
        return f"the model has no drafter for the method of --speculative-config ({cause})."
    match = _INVALID_SETTING.fullmatch(cause)
    return match[1].replace("Value error, ", "") if match else None


def root_cause(path: Path, since: int = 0) -> str | None:
    """The latest error from byte `since` on that is more than an echo of an earlier one."""
    exceptions = [error.text for error in _exceptions(path, since)]
    causes = [text for text in exceptions if not _ECHO.search(text)]
    if not causes:
        causes = [
            text.strip()
            for _, level, text in _lines(path, since)
            if level in ("ERROR", "CRITICAL") or _NATIVE_ERROR.search(text)
            if not (_ECHO.search(text) or _NO_MESSAGE.match(text))
        ]
    if not causes:
        # Only its parent logs a killed process's death. The first death led to the rest.
        causes = [text for _, _, text in _lines(path, since) if "died unexpectedly" in text][:1]
    return _shorten(causes[-1]) if causes else None


def load_refusal(path: Path, request_id: str) -> str | None:
    """Why the bundled connector refused a request's state, as "cause: message"."""
    line = re.compile(rf".* refused the state of request \S*{re.escape(request_id)}\S* \((.*)\)")
    matches = filter(None, (line.fullmatch(text) for _, _, text in _lines(path)))
    return next((_shorten(match[1]) for match in matches), None)


@dataclass
class _Exception:
    text: str
    level: str | None


def _exceptions(path: Path, since: int) -> list[_Exception]:
    """The exception that ends each traceback. Processes share a log, so their lines interleave."""
    found: list[_Exception] = []
    last_frame: dict[str | None, str] = {}
    continuing: dict[str | None, _Exception] = {}
    for process, level, text in _lines(path, since):
        if text.startswith("Traceback (most recent call last)"):
            last_frame[process] = ""
            continuing.pop(process, None)
        elif process in last_frame:
            if text.startswith(" "):
                if text.strip(" ^~"):
                    last_frame[process] = text.strip()
            elif match := _EXCEPTION.fullmatch(text):
                statement = last_frame.pop(process)
                error = _Exception(match["rest"], level)
                if ":" not in error.text and statement:
                    error.text += f" at `{statement}`"
                found.append(error)
                continuing[process] = error
        elif (open_error := continuing.pop(process, None)) and _continues(open_error, level, text):
            open_error.text += " " + re.sub(r" \[type=.*", "", text.strip())
            continuing[process] = open_error
    return found


def _continues(error: _Exception, level: str | None, text: str) -> bool:
    # pydantic, which checks vLLM's configuration, puts the reason on the lines that follow.
    return (
        error.text.startswith("ValidationError")
        and level == error.level
        and bool(text.strip())
        and "For further information" not in text
        and not text.startswith(_CHAINED)
    )


def _lines(path: Path, since: int = 0) -> Iterator[tuple[str | None, str | None, str]]:
    """(process, level, text) for each line in the log's tail."""
    try:
        with path.open("rb") as log:
            log.seek(max(since, path.stat().st_size - _TAIL_BYTES))
            content = log.read().decode(errors="replace")
    except OSError:
        return
    for line in _COLOUR.sub("", content).splitlines():
        if match := _LINE.fullmatch(line):
            yield match["process"], match["level"], match["text"]


def _shorten(text: str) -> str:
    # The text goes into reports, and an error may quote a header, a URL or a whole configuration.
    text = masked(text[: 2 * _LONGEST_CAUSE])
    return text if len(text) <= _LONGEST_CAUSE else text[:_LONGEST_CAUSE] + "..."
