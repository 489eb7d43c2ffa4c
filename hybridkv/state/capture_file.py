"""Snapshots on disk: safetensors, with one tensor for each shard and a JSON header."""

import os
from collections import Counter
from math import prod
from pathlib import Path

import msgspec
import torch
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from hybridkv.errors import UsageError
from hybridkv.files import replace_when_done
from hybridkv.inputs import too_large
from hybridkv.state.address import Shard
from hybridkv.state.snapshot import LocalSnapshot, Snapshot
from hybridkv.state.values import DTYPES, as_bytes

FORMAT_VERSION = 1
MAX_CAPTURE_BYTES = 1 << 40
MAX_SHARD_BYTES = 16 << 30
MAX_SHARDS = 1 << 16
MAX_HEADS = 1 << 22
"""The limit on heads is for all shards together."""
MAX_RANKS = 1024
MAX_POSITION = 1 << 32

_HEADER_KEY = "hybridkv.capture"
# The header's checksum, as one changed digit could hide a null block. Early captures lack it.
_CHECKSUM_KEY = "hybridkv.checksum"


class _Versioned(msgspec.Struct):
    version: int


class _Header(_Versioned):
    tokens: int
    labels: dict[str, str]
    shards: list[Shard]
    checksums: list[str]
    """Each shard has a checksum, so that a damaged file is not taken for damaged state."""


class Capture(msgspec.Struct, frozen=True):
    snapshot: Snapshot
    labels: dict[str, str]
    """Where the state came from: model, engine, stage and so on."""


def save_capture(path: Path, snapshot: Snapshot, labels: dict[str, str] | None = None) -> None:
    """Writes a file that only its owner can read, since state gives away the prompt."""
    tensors = [values.contiguous() for values in snapshot.values(range(len(snapshot.shards)))]
    checksums = [_checksum(tensor) for tensor in tensors]
    header = _Header(FORMAT_VERSION, snapshot.tokens, labels or {}, [*snapshot.shards], checksums)
    text = msgspec.json.encode(header).decode()
    with replace_when_done(path) as draft:
        try:
            save_file(
                {str(index): tensor for index, tensor in enumerate(tensors)},
                draft,
                {_HEADER_KEY: text, _CHECKSUM_KEY: xxhash.xxh3_64_hexdigest(text.encode())},
            )
        except SafetensorError as error:
            raise OSError(str(error)) from error
        os.chmod(draft, 0o600)


def open_capture(path: Path) -> Capture:
    """Reads the header now, and each shard when it is asked for."""
    if not path.is_file():
        what = "a folder" if path.is_dir() else "a pipe or a device" if path.exists() else "missing"
        raise UsageError(f"{path} is {what}, not a capture.")
    if path.stat().st_size > MAX_CAPTURE_BYTES:
        raise too_large(path, MAX_CAPTURE_BYTES)
    try:
        file = safe_open(path, framework="pt")
    except (SafetensorError, OSError, RuntimeError) as error:
        raise UsageError(f"{path} is cut off, or is not a capture ({error}).") from error
    header = _read_header(path, file.metadata() or {})
    _check_limits(path, header.shards)
    shapes = {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
    if shapes != {str(index): shard.shape for index, shard in enumerate(header.shards)}:
        raise UsageError(f"{path} is damaged: its tensors are not the ones that it lists.")

    def load(index: int) -> torch.Tensor:
        shard, values = header.shards[index], file.get_tensor(str(index))
        expected = (shard.shape, DTYPES.get(shard.part.dtype))
        if (values.shape, values.dtype) != expected or _checksum(values) != header.checksums[index]:
            part = shard.part
            raise UsageError(f"{path} is damaged: {part.layer} {part.name} is not as it was saved.")
        return values

    return Capture(LocalSnapshot(header.tokens, header.shards, load), header.labels)


def _read_header(path: Path, metadata: dict[str, str]) -> _Header:
    if (text := metadata.get(_HEADER_KEY)) is None:
        raise UsageError(
            f"{path} is a safetensors file, but not a capture.",
            "`hybridkv verify-transfer --save` writes captures.",
        )
    try:
        version = msgspec.json.decode(text, type=_Versioned).version
        if version != FORMAT_VERSION:
            raise UsageError(
                f"{path} has capture format {version}, and this release reads {FORMAT_VERSION}.",
                "Upgrade hybridkv.",
            )
        header = msgspec.json.decode(text, type=_Header)
    except (msgspec.DecodeError, RecursionError) as error:
        raise UsageError(f"{path} has a damaged header: {error}.") from error
    if len(header.checksums) != len(header.shards) or not all(map(_is_whole, header.shards)):
        raise UsageError(f"{path} has a damaged header: its list of shards does not add up.")
    if metadata.get(_CHECKSUM_KEY) not in (None, xxhash.xxh3_64_hexdigest(text.encode())):
        raise UsageError(f"{path} has a damaged header: it is not as it was saved.")
    return header


def _check_limits(path: Path, shards: list[Shard]) -> None:
    parts = [shard.part for shard in shards]
    sizes = (prod(shard.shape) * DTYPES[shard.part.dtype].itemsize for shard in shards)
    for what, count, limit in (
        ("shards", len(shards), MAX_SHARDS),
        ("heads", sum(part.heads for part in parts), MAX_HEADS),
        ("heads", max((part.head_range.stop for part in parts), default=0), MAX_HEADS),
        ("ranks", max(Counter((p.layer, p.name) for p in parts).values(), default=0), MAX_RANKS),
        ("positions", max((shard.stop for shard in shards), default=0), MAX_POSITION),
        ("bytes in one shard", max(sizes, default=0), MAX_SHARD_BYTES),
    ):
        if count > limit:
            raise UsageError(f"{path} claims {count:,} {what}, and the limit is {limit:,}.")


def _is_whole(shard: Shard) -> bool:
    part = shard.part
    if part.dtype not in DTYPES or shard.start >= shard.stop:
        return False
    if len(part.scales) not in (0, part.heads):
        return False
    if part.placement is None:
        return not shard.blocks
    size = part.placement.block_size
    columns = 1 if part.is_recurrent else -(-shard.stop // size) - shard.start // size
    return len(shard.blocks) == columns


def _checksum(values: torch.Tensor) -> str:
    return xxhash.xxh3_64_hexdigest(as_bytes(values))
