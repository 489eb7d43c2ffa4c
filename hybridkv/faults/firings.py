"""Counts how often a planted fault has changed something, in a file that all processes share."""

import os
from contextlib import suppress
from pathlib import Path

from hybridkv.faults.settings import FIRINGS_VARIABLE


def fired() -> None:
    """A mechanism calls this each time that it really departs from what the engine would do.

    The launcher creates the file once the engines are ready, so their warm-up is not counted.
    """
    if path := os.environ.get(FIRINGS_VARIABLE):
        with (
            suppress(FileNotFoundError),
            open(os.open(path, os.O_WRONLY | os.O_APPEND), "w") as file,
        ):
            file.write(".")


def firings_file(log_dir: Path) -> Path:
    """The file has one byte for each firing."""
    return log_dir / "firings"


def count_firings(log_dir: Path) -> int:
    try:
        return firings_file(log_dir).stat().st_size
    except FileNotFoundError:
        return 0
