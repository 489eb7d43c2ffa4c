"""What is known of a twin, as its folder stores it."""

from pathlib import Path
from typing import Any

import msgspec

from hybridkv.twins import RECORD_FILE

TWIN_PREFIX = "twin:"
WEIGHTS_FILE = "model.safetensors"
# A length this near to a block's edge is about that edge, and keeps its distance when scaled.
_NEAR = 2


class Trait(msgspec.Struct, frozen=True):
    """One thing that decides how state is stored or moved, in the original and in the twin."""

    name: str
    original: str
    twin: str
    kept: bool


class Scale(msgspec.Struct, frozen=True):
    """A model's block and its shortest window or attention chunk, in tokens, at TP 1."""

    block: int
    window: int | None


class Twin(msgspec.Struct, frozen=True, kw_only=True):
    version: int = 1
    serve_args: tuple[str, ...]
    traits: tuple[Trait, ...]
    scale: Scale
    original_scale: Scale
    effects: dict[str, float]
    """By how much the next logprobs moved when each kind of state was erased."""

    @classmethod
    def read(cls, folder: Path) -> "Twin":
        return msgspec.json.decode((folder / RECORD_FILE).read_bytes(), type=cls)

    def original_length(self, length: int) -> int:
        """Returns the length that lies against the original's window and blocks as this does."""
        ours, theirs = self.scale, self.original_scale
        if ours.window and theirs.window and length >= ours.window - _NEAR:
            return theirs.window + rescaled(length - ours.window, ours.block, theirs.block)
        return rescaled(length, ours.block, theirs.block)


class Job(msgspec.Struct, frozen=True, kw_only=True):
    """What the builder's process is asked for."""

    config: dict[str, Any]
    flags: tuple[str, ...]
    folder: str
    refusal: str
    """The file that gets the reason, if no twin can be built."""


class CannotTwin(Exception):
    """Its message says why, and names the config's field where that is known."""


def rescaled(length: int, block: int, other_block: int) -> int:
    edge = round(length / block)
    if abs(offset := length - edge * block) <= _NEAR:
        return edge * other_block + offset
    return round(length * other_block / block)
