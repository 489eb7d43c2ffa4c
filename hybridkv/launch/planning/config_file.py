"""Reads the YAML file of `vllm serve --config`."""

import json
from pathlib import Path
from typing import Any

from hybridkv.errors import UsageError
from hybridkv.inputs import MAX_DEPTH, open_regular, too_large

MAX_CONFIG_BYTES = 256 << 10


def read_config_file(path: Path) -> dict[str, Any]:
    """Returns only what JSON can hold. No message quotes the file, which may have a key in it."""
    import yaml

    with open_regular(path, MAX_CONFIG_BYTES) as file:
        content = file.read(MAX_CONFIG_BYTES)
    try:
        check_expansion(f"--config {path}", content, MAX_CONFIG_BYTES)
        text = json.dumps(yaml.safe_load(content) or {}, default=str)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}," if error.problem_mark else ""
        raise UsageError(f"--config {path}{line} is not valid YAML: {error.problem}.") from None
    except yaml.reader.ReaderError as error:
        raise UsageError(f"--config {path} is not valid YAML: {error.reason}.") from None
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError):
        # PyYAML lets these out of its dates, numbers, tags and aliases.
        raise UsageError(
            f"--config {path} is not valid YAML: a date, number, tag or alias cannot be read.",
            "Put the value in quotes.",
        ) from None
    settings = json.loads(text)
    if not isinstance(settings, dict):
        raise UsageError(f"--config {path} must hold lines of the form `flag: value`.")
    if "\\u0000" in text.replace("\\\\", ""):
        raise UsageError(f"--config {path} holds a zero byte, which no command line can.")
    return settings


def check_expansion(title: str, content: bytes, limit: int) -> None:
    """An alias repeats what its anchor holds, so a few lines of them can stand for gigabytes."""
    import yaml

    size, sizes = 0, dict[str | None, int]()
    open_nests: list[tuple[str | None, int]] = []
    for event in yaml.parse(content, yaml.SafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            open_nests.append((event.anchor, size))
            size += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = open_nests.pop()
            sizes[anchor] = size - start
        elif isinstance(event, yaml.ScalarEvent):
            sizes[event.anchor] = len(event.value) + 1
            size += sizes[event.anchor]
        elif isinstance(event, yaml.AliasEvent):
            size += sizes.get(event.anchor, 0)
        if len(open_nests) > MAX_DEPTH:
            raise UsageError(f"{title} is nested too deeply.")
        if size > limit:
            raise too_large(f"{title}, with its aliases written out,", limit)
