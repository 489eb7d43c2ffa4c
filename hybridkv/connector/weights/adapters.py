"""Identifies a LoRA adapter by the files that vLLM loaded it from."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

_FILES = (
    "adapter_config.json",
    "adapter_model.safetensors",
    "adapter_model.bin",
    "adapter_model.pt",
)

Stamp = dict[str, tuple[int, int, int]]


@dataclass(frozen=True)
class Adapter:
    # vLLM's prefix cache knows an adapter by its name and path.
    cache_key: tuple[str, str]
    folder: str
    stamp: Stamp
    # Empty if the files changed while they were read, or there were none.
    digest: str

    def current_digest(self) -> str:
        """Empty once the files have changed, since vLLM reads them again after an eviction."""
        return self.digest if stamp_of(self.folder) in (self.stamp, {}) else ""


def stamp_of(folder: str) -> Stamp:
    stamp = {}
    for name in _FILES:
        with suppress(OSError):
            status = Path(folder, name).stat()
            stamp[name] = status.st_ino, status.st_size, status.st_ctime_ns
    return stamp


def digest_files(folder: str, before: Stamp) -> str:
    """`before` was taken before vLLM read the files, so that both reads are known to agree."""
    hasher = hashlib.sha256()
    try:
        for name in before:
            with Path(folder, name).open("rb") as file:
                hasher.update(name.encode() + hashlib.file_digest(file, "sha256").digest())
    except OSError:
        return ""
    return hasher.hexdigest() if before and stamp_of(folder) == before else ""
