"""Holds small pieces of English for findings."""

from collections.abc import Iterable, Sequence


def listed(items: Iterable[object], most: int = 8) -> str:
    words = [str(item) for item in items]
    if len(words) > most:
        words[most - 1 :] = [f"{len(words) - most + 1:,} more"]
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def spanned(noun: str, span: Sequence[int]) -> str:
    """Words a half-open range as people say it."""
    start, stop = span
    return f"{noun} {start}" if stop == start + 1 else f"{noun}s {start} to {stop - 1}"
