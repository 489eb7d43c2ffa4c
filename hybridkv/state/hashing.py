"""The hash behind a digest: XXH3, or BLAKE3 in an image that has only vLLM's own dependencies."""

import hashlib
from typing import Any

import numpy as np

try:
    import xxhash
except ImportError:
    ALGORITHM = "blake3"
else:
    ALGORITHM = "xxh3"


def seeds(address: bytes, heads: range) -> list[int]:
    """One seed for each head, so that equal bytes at another address have another hash."""
    base = int.from_bytes(hashlib.sha256(address).digest()[:8])
    return [base ^ head for head in heads]


def hasher(seed: int) -> Any:
    """A hasher with hashlib's `update` and `hexdigest`, which takes contiguous arrays of uint8."""
    if ALGORITHM == "xxh3":
        return xxhash.xxh3_128(seed=seed)
    from blake3 import blake3

    return blake3(seed.to_bytes(8))


def hexdigest(data: np.ndarray, seed: int) -> str:
    """What a `hasher` makes of `data`, in one call."""
    if ALGORITHM == "xxh3":
        return xxhash.xxh3_128_hexdigest(data, seed)  # type: ignore[arg-type]
    whole = hasher(seed)
    whole.update(data)
    return whole.hexdigest()
