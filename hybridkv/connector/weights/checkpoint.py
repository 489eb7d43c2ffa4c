"""Digests a checkpoint's tensors on their way into a model.

There they are whole, named as the checkpoint names them and not yet packed for a kernel, so the
digest depends on no TP, path or shard. It is of what was loaded, whatever the files hold later.
"""

import os
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
import xxhash

from hybridkv.connector.weights.labels import digest_of

# The digest depends on this size, so it is part of the protocol.
_PIECE_BYTES = 2 << 20
_MOST_THREADS = 8

Tensors = Iterable[tuple[str, torch.Tensor]]


def bytes_of(tensor: torch.Tensor) -> np.ndarray:
    return tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()


class Checkpoint:
    """The tensors of one load or update."""

    def __init__(self, *, is_complete: bool = True) -> None:
        self.tensors: dict[str, list[bytes]] = {}
        # False once something has reached the model that was not digested.
        self.is_complete = is_complete

    def digesting(
        self, tensors: Tensors, is_unused: Callable[[str], bool] | None = None
    ) -> Generator[tuple[str, torch.Tensor], None, None]:
        """Passes `tensors` on. vLLM skips shards of unused ones, so those must not count."""
        threads = min(_MOST_THREADS, len(os.sched_getaffinity(0)))
        with ThreadPoolExecutor(threads, "hybridkv-weights") as pool:
            for name, tensor in tensors:
                if is_unused and is_unused(name):
                    yield name, tensor
                elif type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.is_meta:
                    self.is_complete = False
                    yield name, tensor
                else:
                    finish = self._start(name, tensor, pool, threads)
                    try:
                        yield name, tensor
                    finally:
                        # A streaming loader reuses its buffer for the next tensor.
                        finish()

    def _start(
        self, name: str, tensor: torch.Tensor, pool: ThreadPoolExecutor, threads: int
    ) -> Callable[[], None]:
        """Large tensors are digested while vLLM copies them."""
        header, data = f"{tensor.dtype} {tuple(tensor.shape)}".encode(), bytes_of(tensor)
        starts = range(0, len(data), _PIECE_BYTES)
        if len(starts) <= 1:
            digest = _digest_pieces(data, starts)
            return lambda: self._add(name, header + digest)
        share = -(-len(starts) // threads)
        jobs = [
            pool.submit(_digest_pieces, data, starts[first : first + share])
            for first in range(0, len(starts), share)
        ]
        return lambda: self._add(name, header + b"".join(job.result() for job in jobs))

    def _add(self, name: str, pieces: bytes) -> None:
        # Some checkpoints repeat a tensor in several shards.
        digests, digest = self.tensors.setdefault(name, []), xxhash.xxh3_128_digest(pieces)
        if digests[-1:] != [digest]:
            digests.append(digest)

    def digest(self) -> str:
        return digest_of(self.tensors)


def _digest_pieces(data: np.ndarray, starts: range) -> bytes:
    digests = []
    for start in starts:
        # Only `update` lets other threads run in every release of xxhash.
        hasher = xxhash.xxh3_128()
        hasher.update(data[start : start + _PIECE_BYTES].data)
        digests.append(hasher.digest())
    return b"".join(digests)
