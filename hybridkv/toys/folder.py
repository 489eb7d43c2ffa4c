"""A seeded model's folder in the cache, which is whole or else is built again."""

import hashlib
import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hybridkv.errors import HybridKVError

_MANIFEST = "hybridkv-toy.json"
_FORMAT = 1


def is_whole(folder: Path) -> bool:
    """Whether every file is there, as it was written."""
    try:
        return bool(json.loads((folder / _MANIFEST).read_bytes()) == _manifest(folder))
    except (OSError, ValueError):
        return False


def build_once(model: str, folder: Path, write: Callable[[Path], None]) -> Path:
    """Has `write` fill the folder unless it is whole. Several processes may call this at once."""
    if is_whole(folder):
        return folder
    from filelock import FileLock

    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_name(f".{folder.name}.lock")):
            if not is_whole(folder):
                draft = folder.with_name(f".{folder.name}.draft")
                _remove(draft)
                draft.mkdir()
                write(draft)
                (draft / _MANIFEST).write_text(json.dumps(_manifest(draft), indent=2))
                _remove(folder)
                draft.rename(folder)
    except OSError as error:
        raise HybridKVError(
            f"Cannot write {model} to {folder}: {error.strerror or error}.",
            hint="Set HYBRIDKV_CACHE to a folder that you can write to.",
        ) from error
    return folder


def _manifest(folder: Path) -> dict[str, Any]:
    files = [file for file in folder.iterdir() if file.is_file() and file.name != _MANIFEST]
    digests = {file.name: hashlib.sha256(file.read_bytes()).hexdigest() for file in files}
    return {"format": _FORMAT, "sha256": digests}


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
