"""What the bundled connector's digest adds to loading a checkpoint of a 30B model's shape.

One synthetic shard is read again and again from the page cache, through a new mapping each time.
A load is a copy of each tensor, which is the least that vLLM does.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import save_file

from hybridkv.connector.weights.checkpoint import Checkpoint, Tensors

# Nemotron-3-Nano-30B-A3B is mostly 23 layers of 128 experts, each with two such matrices.
EXPERT = (1856, 2688)
PER_SHARD = 128


def read(path: Path, shard: int) -> Iterator[tuple[str, torch.Tensor]]:
    with safe_open(path, framework="pt") as file:
        for name in file.keys():  # noqa: SIM118
            yield f"{shard}.{name}", file.get_tensor(name)


def seconds_to_load(tensors: Tensors, target: torch.Tensor) -> np.ndarray:
    """On the clock, and of CPU time."""
    started = time.perf_counter(), time.process_time()
    for _, tensor in tensors:
        target.copy_(tensor)
    return np.subtract((time.perf_counter(), time.process_time()), started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shards", type=int, default=50, help="50 make 32 billion parameters")
    shards = parser.parse_args().shards
    torch.set_num_threads(1)
    target, checkpoint = torch.randn(EXPERT).bfloat16(), Checkpoint()
    plain, digested = np.zeros((2, 2))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "shard.safetensors")
        save_file({str(index): target + index for index in range(PER_SHARD)}, path)
        for shard in range(shards):
            plain += seconds_to_load(read(path, shard), target)
            digested += seconds_to_load(checkpoint.digesting(read(path, shard)), target)
    gigabytes, cores = shards * PER_SHARD * target.nbytes / 1e9, len(os.sched_getaffinity(0))
    print(f"{gigabytes:.0f} GB on {cores} cores, under a load of {os.getloadavg()[0]:.1f}")
    for name, (elapsed, cpu) in (("plain", plain), ("with the digest", digested)):
        print(f"{name}: {elapsed:.1f} s, and {cpu:.1f} s of CPU time")


if __name__ == "__main__":
    main()
