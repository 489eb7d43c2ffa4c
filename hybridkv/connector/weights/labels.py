"""A label names the weights that a request's state depends on. State moves between equal labels."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field

import msgspec

from hybridkv.connector.failures import Cause, LoadFailure
from hybridkv.connector.weights.adapters import Adapter

# Weights that cannot be identified equal no others, and not themselves.
UNKNOWN = ""
# The worker's method by which the scheduler asks for a report.
REPORT_METHOD = "hybridkv_weights"
_PARTS = ("weights", "model config", "LoRA adapter")
# Three parts of this length fit a name on the wire.
_DIGITS = 20


@dataclass(frozen=True)
class RankWeights:
    """What one worker holds. Reports take two paths, so `serial` says which is the later."""

    rank: int
    serial: int
    weights: str
    config: str
    # By vLLM's `lora_int_id`.
    adapters: dict[int, Adapter] = field(default_factory=dict)


def digest_of(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()


def joined(digests: Sequence[str]) -> str:
    """One digest for all ranks. Ranks that agree give the same at any TP."""
    return digest_of(sorted(set(digests))) if digests and all(digests) else UNKNOWN


def label(*parts: str) -> str:
    """`parts` are the digests of the weights, the model config and any adapter."""
    return "-".join(part[:_DIGITS] for part in parts) if all(parts) else UNKNOWN


def check_weights(theirs: str, ours: str) -> None:
    for side, named in (("P", theirs), ("D", ours)):
        if named == UNKNOWN:
            raise LoadFailure(
                Cause.OTHER_WEIGHTS, f"{side}'s weights or adapter are changing, or unidentified"
            )
    if theirs != ours:
        pairs = zip(_PARTS, theirs.split("-"), ours.split("-"), strict=False)
        part, on_p, on_d = next((it for it in pairs if it[1] != it[2]), ("weights", theirs, ours))
        raise LoadFailure(
            Cause.OTHER_WEIGHTS, f"the digest of the {part} is {on_p} on P and {on_d} on D"
        )
