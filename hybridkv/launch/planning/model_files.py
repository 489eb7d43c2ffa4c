"""Finds the missing or cut-off file in a model's folder, without loading the model."""

import json
import zipfile
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from hybridkv.errors import UsageError
from hybridkv.launch.planning.flags import Flags

_FETCH_AGAIN = "Download or copy the file again."
_WEIGHTS = ("*.safetensors", "*.bin", "*.pt", "*.gguf")
_TOKENIZERS = ("tokenizer*", "vocab*", "tekken.json", "*.model", "*.tiktoken")
_LFS_POINTER = b"version https://git-lfs"


def check_model_folder(folder: Path, flags: Flags, complete: bool = True) -> dict[str, Any]:
    """Returns the model's config. A hub cache is not `complete`: vLLM fetches what it lacks."""
    if (folder / "config.json").exists():
        config = read_json_object(folder / "config.json")
    elif (folder / "params.json").exists():
        config = {}
    else:
        raise UsageError(f"The model folder {folder} has no config.json.")

    if (flags.value("--load-format") or "auto") in ("auto", "hf", "safetensors"):
        _check_weights(folder, complete)
    if "--tokenizer" not in flags and "--skip-tokenizer-init" not in flags:
        _check_tokenizer(folder, complete)
    return config


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError as error:
        _refuse_lfs_pointer(path)
        raise UsageError(f"{path} is cut off or is not JSON: {error}.", _FETCH_AGAIN) from None
    if not isinstance(content, dict):
        raise UsageError(f"{path} does not hold a JSON object.", _FETCH_AGAIN)
    return content


def _check_weights(folder: Path, complete: bool) -> None:
    if complete and not _any_file(folder, _WEIGHTS):
        raise UsageError(
            f"The model folder {folder} has no weights (*.safetensors).",
            "To run with random weights, at equal TP, add `-- --load-format dummy`.",
        )
    index = folder / "model.safetensors.index.json"
    if index.exists():
        weight_map = read_json_object(index).get("weight_map")
        if not isinstance(weight_map, dict):
            raise UsageError(f"{index} has no weight_map.", _FETCH_AGAIN)
        shards = sorted({folder / str(name) for name in weight_map.values()})
    else:
        shards = sorted(folder.glob("*.safetensors")) or sorted(folder.glob("pytorch_model*.bin"))
    for shard in shards:
        if not shard.exists():
            if complete:
                raise UsageError(f"The weights file {shard} is missing.", _FETCH_AGAIN)
            continue
        try:
            _refuse_lfs_pointer(shard)
            (_check_safetensors if shard.suffix == ".safetensors" else _check_archive)(shard)
        except OSError as error:
            raise UsageError(f"Cannot read {shard}: {error.strerror or error}.") from None


def _check_safetensors(path: Path) -> None:
    # Opening reads the header, and holds it to the file's size. The tensors stay on the disk.
    try:
        safe_open(path, "numpy")
    except SafetensorError as error:
        message = f"{path} is cut off, or is not a safetensors file ({error})."
        raise UsageError(message, _FETCH_AGAIN) from None


def _check_archive(path: Path) -> None:
    # torch.save writes a zip file, whose directory comes last.
    with path.open("rb") as file:
        if file.read(2) in (b"PK", b"") and not zipfile.is_zipfile(file):
            raise UsageError(f"{path} is cut off.", _FETCH_AGAIN)


def _check_tokenizer(folder: Path, complete: bool) -> None:
    vocabularies = [
        path
        for pattern in _TOKENIZERS
        for path in folder.glob(pattern)
        if path.name != "tokenizer_config.json"
    ]
    if complete and not vocabularies and not _any_file(folder, ("tokenization*.py",)):
        raise UsageError(
            f"The model folder {folder} has no tokenizer (tokenizer.json).",
            "Name one with `-- --tokenizer NAME`.",
        )
    for name in ("tokenizer.json", "tokenizer_config.json"):
        if (folder / name).exists():
            read_json_object(folder / name)


def _any_file(folder: Path, patterns: tuple[str, ...]) -> bool:
    return any(any(folder.glob(pattern)) for pattern in patterns)


def _refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise UsageError(f"{path} is only a Git LFS pointer.", "Run `git lfs pull` there.")
