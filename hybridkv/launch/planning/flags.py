"""`vllm serve` flags as data, so that layers of them merge and no flag appears twice.

This follows the spellings that vLLM's parser accepts, without importing it. Whether a flag exists,
and what values it takes, is left to that parser.
"""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hybridkv.errors import UsageError
from hybridkv.inputs import is_too_deep
from hybridkv.launch.planning.config_file import read_config_file
from hybridkv.secrecy import masked, masked_words

_ALIASES = {
    "--device-memory-utilization": "--gpu-memory-utilization",
    "-ac": "--attention-config",
    "-asc": "--api-server-count",
    "-cc": "--compilation-config",
    "-dcp": "--decode-context-parallel-size",
    "-dp": "--data-parallel-size",
    "-dpe": "--data-parallel-external-lb",
    "-dph": "--data-parallel-hybrid-lb",
    "-dpl": "--data-parallel-size-local",
    "-dpm": "--data-parallel-multi-port-external-lb",
    "-dpn": "--data-parallel-rank",
    "-dpr": "--data-parallel-start-rank",
    "-ep": "--enable-expert-parallel",
    "-pcp": "--prefill-context-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-q": "--quantization",
    "-sc": "--speculative-config",
    "-tp": "--tensor-parallel-size",
}
# argparse takes any unambiguous start of a name. These are the flags that the launcher reads.
_SHORTEST_STARTS = {
    "--tensor-parallel-size": "--tensor-",
    "--pipeline-parallel-size": "--pipeline",
    "--max-model-len": "--max-model",
    "--served-model-name": "--served",
    "--kv-transfer-config": "--kv-transfer",
    "--gpu-memory-utilization": "--gpu-mem",
    "--api-key": "--api-k",
    "--hf-token": "--hf-t",
}
# Switches that have no --no- form.
_PLAIN_SWITCHES = (
    "--aggregate-engine-logging",
    "--data-parallel-multi-port-external-lb",
    "--disable-log-stats",
    "--grpc",
    "--headless",
)
_FLAG = re.compile(r"--?[A-Za-z][^\s=]*(=.*)?", re.DOTALL)
_SCALES = {"k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}


@dataclass(frozen=True)
class Flag:
    name: str
    values: tuple[str, ...] = ()

    @property
    def setting(self) -> str:
        """What the flag sets: the same for --x and --no-x, and for --enable-x and --disable-x."""
        if self.name == "--middleware":
            # The one flag that vLLM takes many times.
            return " ".join(self.words())
        return re.sub(r"^--disable-", "--enable-", re.sub(r"^--no-", "--", self.name))

    def words(self) -> tuple[str, ...]:
        if len(self.values) == 1 and self.values[0].startswith("-"):
            return (f"{self.name}={self.values[0]}",)
        return (self.name, *self.values)


class Flags:
    """Flags in order. Of those that set the same thing, the last one stays."""

    def __init__(self, flags: Iterable[Flag] = ()) -> None:
        self._flags: dict[str, Flag] = {}
        for flag in flags:
            earlier = self._flags.pop(flag.setting, None)
            if earlier and flag.name.endswith("+"):
                flag = Flag(flag.name, (",".join(earlier.values + flag.values),))
            # A bare --hf-token asks for the stored token, which huggingface_hub uses anyway.
            if flag != Flag("--hf-token"):
                self._flags[flag.setting] = flag

    @classmethod
    def parse(cls, words: Sequence[str], source: str = "the vllm serve flags") -> "Flags":
        """Read a command line. A --config file is read in, below the flags beside it."""
        parsed = cls.of_words(words, source)
        if (path := parsed.value("--config")) is None:
            return parsed
        return cls(_flags_of_file(Path(path))) | parsed.without("--config")

    @classmethod
    def of_words(cls, words: Sequence[str], source: str = "the vllm serve flags") -> "Flags":
        """Opens no file, so the words may come from a report or from another host."""
        flags: list[Flag] = []
        for word in words:
            if _FLAG.fullmatch(word):
                name, equals, value = word.partition("=")
                flags.append(Flag(_long_name(name), (value,) if equals else ()))
            elif flags and word != "--":
                flags[-1] = Flag(flags[-1].name, (*flags[-1].values, word))
            else:
                raise UsageError(
                    f"Expected a flag in {source}, but found {masked(word)!r}.",
                    "MODEL goes before the --, and only `vllm serve` flags after it.",
                )
        return cls(flags)

    def __iter__(self) -> Iterator[Flag]:
        return iter(self._flags.values())

    def __or__(self, overrides: "Flags") -> "Flags":
        return Flags([*self._flags.values(), *overrides._flags.values()])

    def __contains__(self, name: str) -> bool:
        flag = self._flags.get(Flag(name).setting)
        return flag is not None and flag.name == name

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Flags) and self.words() == other.words()

    def __repr__(self) -> str:
        return f"Flags({masked_words(self.words())!r})"

    def conflicts(self, other: "Flags") -> list[str]:
        """The names of the flags that `other` sets to something else."""
        return [
            flag.name for key, flag in self._flags.items() if other._flags.get(key, flag) != flag
        ]

    def without(self, *names: str) -> "Flags":
        """Drop flags, together with their dotted forms."""
        return Flags(flag for flag in self._flags.values() if flag.name.split(".")[0] not in names)

    def words(self) -> tuple[str, ...]:
        return tuple(word for flag in self._flags.values() for word in flag.words())

    def values(self, name: str) -> tuple[str, ...]:
        if name not in self:
            return ()
        if not (values := self._flags[Flag(name).setting].values):
            raise UsageError(f"{name} needs a value.")
        return values

    def value(self, name: str) -> str | None:
        return next(iter(self.values(name)), None)

    def count(self, name: str) -> int | None:
        """A value that must be a whole number from 1 up."""
        if (value := self.value(name)) is None:
            return None
        if not re.fullmatch(r"\d{1,18}", value) or int(value) < 1:
            raise UsageError(f"{name} must be a whole number from 1 up, not {value!r}.")
        return int(value)

    def json_object(self, name: str) -> dict[str, Any]:
        """A JSON flag's value, with its dotted forms (--name.key value) folded in."""
        text = self.value(name)
        try:
            result = {} if text is None else json.loads(text)
        except (ValueError, RecursionError) as error:
            raise UsageError(
                f"{name} is not valid JSON ({error}): {masked(text or '')}",
                "Inside --prefill-args or --decode-args, JSON needs its own single quotes.",
            ) from None
        if not isinstance(result, dict):
            raise UsageError(f"{name} must be a JSON object, not {masked(text or '')}.")
        for flag in self._flags.values():
            if flag.name.startswith(f"{name}."):
                *parents, key = flag.name.removesuffix("+").split(".")[1:]
                node = result
                for parent in parents:
                    if not isinstance(node.get(parent), dict):
                        node[parent] = {}
                    node = node[parent]
                value = self.values(flag.name)[0]
                node[key] = value.split(",") if flag.name.endswith("+") else _json_or_text(value)
        if is_too_deep(result):
            raise UsageError(f"{name} is nested too deeply.")
        return result


def scaled_count(text: str) -> int | None:
    """A positive count as vLLM reads it (4096, 32k, 32K); None for anything else, such as auto."""
    if match := re.fullmatch(r"(\d{1,18}(?:\.\d+)?)([kmgKMG]?)", text.strip()):
        return int(float(match[1]) * _SCALES.get(match[2], 1)) or None
    return None


def _long_name(name: str) -> str:
    head, dot, keys = name.partition(".")
    head = head.replace("_", "-")
    head = _ALIASES.get(head, head)
    for full, shortest in _SHORTEST_STARTS.items():
        if full.startswith(head) and head.startswith(shortest):
            head = full
    return head + dot + keys


def _json_or_text(value: str) -> Any:
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        return value


def _flags_of_file(path: Path) -> list[Flag]:
    # Left to vLLM, the file would rank below the launcher's own defaults.
    flags = []
    for key, value in read_config_file(path).items():
        name = _long_name(f"--{key}")
        if not _FLAG.fullmatch(name) or "=" in name or name == "--config":
            raise UsageError(f"--config {path} has a key that it cannot hold: {masked(name)!r}.")
        if value is True:
            flags.append(Flag(name))
        elif value is False:
            if name not in _PLAIN_SWITCHES and not name.startswith("--no-"):
                flags.append(Flag(f"--no-{name[2:]}"))
        elif isinstance(value, dict):
            flags.append(Flag(name, (json.dumps(value),)))
        elif value not in (None, []):
            items = value if isinstance(value, list) else [value]
            flags.append(Flag(name, tuple(str(item) for item in items)))
    return flags
