"""Hashes state where it lies, with no copy to the host and no wait for the device.

A fingerprint is the sum of a head's values, as integers, each times a key of its own, modulo 2⁶⁴.
Two heads that differ in any bit share one with a chance of at most 2⁻³².
"""

import hashlib
from functools import cache

import numpy as np
import torch

from hybridkv.state.values import as_bits

FINGERPRINT_BYTES = 8


def fingerprints(values: torch.Tensor) -> torch.Tensor:
    """Takes (entry, head, ...), and returns int64 as (entry, head)."""
    bits = as_bits(values).flatten(2)
    return (bits * keys(bits.shape[2], bits.device)).sum(2)


@cache
def keys(count: int, device: torch.device) -> torch.Tensor:
    """They are the same in every process, so that engines can be compared.

    The first call for a GPU waits for a copy, so make it outside any step.
    """
    stream = hashlib.shake_128(b"hybridkv fingerprint").digest(count * FINGERPRINT_BYTES)
    return torch.from_numpy(np.frombuffer(stream, "<i8") | 1).to(device)
