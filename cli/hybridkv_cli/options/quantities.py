"""Reads option values that have units."""

import re

from hybridkv.errors import UsageError

_SECONDS = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600}
_BYTES = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30, "t": 1 << 40}


def seconds(option: str, text: str) -> float:
    match = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) ?(s|min|m|h|)", text.strip().lower())
    if not match:
        raise UsageError(f"{option} must be a time such as 90, 45s, 20m or 2h, not {text!r}.")
    return float(match[1]) * _SECONDS[match[2]]


def byte_count(option: str, text: str) -> int:
    match = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) ?(?:([kmgt])i?)?b?", text.strip().lower())
    count = int(float(match[1]) * _BYTES[match[2] or ""]) if match else 0
    if not count:
        raise UsageError(f"{option} must be a size such as 512MiB or 8GiB, not {text!r}.")
    return count


def whole_numbers(option: str, text: str) -> list[int]:
    words = text.replace(",", " ").split()
    if not words or not all(re.fullmatch("[0-9]{1,12}", word) for word in words):
        raise UsageError(f"{option} must be whole numbers such as 1,64,65, not {text!r}.")
    return [int(word) for word in words]
