"""The random numbers of vLLM's samplers, so that a seed draws the tokens that its kernels would."""

import numpy as np
import torch
from torch import Tensor

_WORD = 0xFFFFFFFF


def gumbel_noise(seed: int, position: int, vocab_size: int) -> Tensor:
    """The noise comes from 32-bit MurmurHash3 of (seed low, seed high, position, token)."""

    def rotate(words: np.ndarray, bits: int) -> np.ndarray:
        return (words << bits) | (words >> (32 - bits))

    prefix = np.array([[seed], [seed >> 32], [position]]).astype(np.uint32)
    hashes: np.ndarray = np.zeros(1, dtype=np.uint32)
    for word in (*prefix, np.arange(vocab_size, dtype=np.uint32)):
        hashes = hashes ^ (rotate(word * 0xCC9E2D51, 15) * 0x1B873593)
        hashes = rotate(hashes, 13) * 5 + 0xE6546B64
    hashes = hashes ^ 16
    hashes = (hashes ^ (hashes >> 16)) * 0x85EBCA6B
    hashes = (hashes ^ (hashes >> 13)) * 0xC2B2AE35
    uniform = ((hashes ^ (hashes >> 16)) + 0.5) / 2**32
    return torch.from_numpy(-np.log(-np.log1p(-uniform))).float()


def uniform_noise(seed: int, position: int) -> float:
    """Triton's `rand`: the first word of ten rounds of Philox 4x32, folded into [0, 1)."""
    a, b, c, d = position & _WORD, position >> 32, 0, 0
    low, high = seed & _WORD, (seed >> 32) & _WORD
    for _ in range(10):
        left, right = 0xCD9E8D57 * c, 0xD2511F53 * a
        a, b, c, d = (left >> 32) ^ b ^ low, left & _WORD, (right >> 32) ^ d ^ high, right & _WORD
        low, high = (low + 0x9E3779B9) & _WORD, (high + 0xBB67AE85) & _WORD
    return min(a, _WORD - a) / 2**31
