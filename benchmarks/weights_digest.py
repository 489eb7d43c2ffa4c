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


def seconds_to_load(tensors: Tensors, target: torch.Tensor) -> float:
    started = time.perf_counter()
    for _, tensor in tensors:
        target.copy_(tensor)
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shards", type=int, default=50, help="50 make 32 billion parameters")
    shards = parser.parse_args().shards
    torch.set_num_threads(1)
    target, checkpoint = torch.randn(EXPERT).bfloat16(), Checkpoint()
    plain = digested = 0.0
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "shard.safetensors")
        save_file({str(index): target + index for index in range(PER_SHARD)}, path)
        for shard in range(shards):
            plain += seconds_to_load(read(path, shard), target)
            digested += seconds_to_load(checkpoint.digesting(read(path, shard)), target)
    gigabytes, cores = shards * PER_SHARD * target.nbytes / 1e9, len(os.sched_getaffinity(0))
    print(
        f"{gigabytes:.0f} GB on {cores} cores: {plain:.1f} s, and {digested:.1f} s with the digest"
    )


if __name__ == "__main__":
    main()
