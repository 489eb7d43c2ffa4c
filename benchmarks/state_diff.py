"""Gather, digest and diff at Nemotron-3-Nano's geometry, beside plain passes over the same bytes.

    python benchmarks/state_diff.py [--tokens 131072] [--gather]

The cache is on a GPU where torch finds one. Digests and diffs always run on the host, with one
thread for each side, so `memcmp` gets two threads as well. Both are timed on one core and on two.
Each time is the best of several turns, taken in rotation.
"""

import argparse
import ctypes
import gc
import os
import re
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from hybridkv.probe.capture.copies import PendingCapture
from hybridkv.state.diff import Differ
from hybridkv.state.families import mamba2
from hybridkv.state.layer import Layer
from hybridkv.state.paged import LayerSite, PagedPart
from hybridkv.state.snapshot import LocalSnapshot

BLOCK, KV_HEADS, HEAD_DIM, ATTENTION_LAYERS = 1088, 2, 128, 6
CHANNELS, SSM_SHAPE, GROUPS, MAMBA_LAYERS = 6144, (64, 64, 128), 8, 23
TURNS = 7

_libc = ctypes.CDLL(None)
_libc.memcmp.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]


def cache(tokens: int, device: str) -> list[PagedPart]:
    def site(name: str) -> LayerSite:
        return LayerSite(layer=name, rank=0, tp=1, group=0, block_size=BLOCK)

    def filled(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=device).uniform_(-1, 1)

    parts = []
    fields = dict.fromkeys("kv", (HEAD_DIM, torch.bfloat16))
    for index in range(ATTENTION_LAYERS):
        pages = filled(tokens // BLOCK + 2, KV_HEADS, BLOCK, 2 * HEAD_DIM)
        layer = Layer(site=site(f"attention.{index}"), module=None, tensors=(pages,))
        parts += layer.token_parts(fields, KV_HEADS, {})
    mixer = SimpleNamespace(conv_kernel_size=4, norm=SimpleNamespace(n_groups=GROUPS))
    for index in range(MAMBA_LAYERS):
        tensors = filled(2, 3, CHANNELS), filled(2, *SSM_SHAPE, dtype=torch.float16)
        parts += mamba2.split(Layer(site=site(f"mamba.{index}"), module=mixer, tensors=tensors))
    return parts


def gather(parts: list[PagedPart], tokens: int) -> LocalSnapshot:
    table = torch.arange(1, tokens // BLOCK + 2, device=parts[0].pages.device)
    capture = PendingCapture(tokens)
    for paged in parts:
        span = paged.span(tokens, tokens)
        blocks = table[paged.columns(span, 0)]
        capture.add(paged.part, span, paged.read(blocks, span), blocks)
    return capture.snapshot


def tensors(state: LocalSnapshot) -> list[torch.Tensor]:
    return list(state.values(range(len(state.shards))))


def measured(work: Callable[[], object]) -> tuple[float, int]:
    """Seconds, and how far the process's resident memory rose meanwhile."""

    def status(field: str) -> int:
        return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) << 10

    gc.collect()
    _libc.malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before, began = status("VmRSS"), time.perf_counter()
    work()
    return time.perf_counter() - began, max(status("VmHWM") - before, 0)


def compare(rows: dict[str, Callable[[], object]], cores: int) -> None:
    """The first row is the yardstick."""
    allowed = os.sched_getaffinity(0)
    if cores > len(allowed):
        return
    os.sched_setaffinity(0, sorted(allowed)[:cores])
    turns = [{name: measured(work) for name, work in rows.items()} for _ in range(TURNS)]
    os.sched_setaffinity(0, allowed)
    best = {name: min(turn[name][0] for turn in turns) for name in rows}
    plain = next(iter(best.values()))
    for name, seconds in best.items():
        memory = max(turn[name][1] for turn in turns)
        print(f"| {name} | {cores} | {seconds:.3f} | {plain / seconds:.2f} | {memory >> 20} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=128 << 10)
    parser.add_argument("--gather", action="store_true", help="also time the copy out of the cache")
    options = parser.parse_args()
    tokens = options.tokens
    torch.set_num_threads(1)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parts = cache(tokens, device)
    ours = gather(parts, tokens)
    size = sum(values.nbytes for values in tensors(ours))
    layer = 2 * KV_HEADS * tokens * HEAD_DIM * 2
    print(f"{size / 1e9:.2f} GB of state on {device}. An attention layer has {layer >> 20} MiB.\n")
    print("| Work | Cores | Seconds | Relative speed | Added MiB |\n" + "|---" * 5 + "|")
    if options.gather:
        plain = [values.to(device) for values in tensors(ours)]
        copies = {"Plain copy to the host": lambda: [v.to("cpu", copy=True) for v in plain]}
        compare(copies | {"Gather": lambda: gather(parts, tokens)}, cores=1)
    theirs = gather(parts, tokens)
    parts.clear()

    def memcmp_half(half: int) -> None:
        for a, b in zip(tensors(ours), tensors(theirs), strict=True):
            size = a.nbytes // 2
            assert _libc.memcmp(a.data_ptr() + half * size, b.data_ptr() + half * size, size) == 0

    def memcmp() -> None:
        with ThreadPoolExecutor(1) as pool:
            other = pool.submit(memcmp_half, 1)
            memcmp_half(0)
        other.result()

    def diff_with(wrong: torch.Tensor | None, expected: Any = ours) -> Callable[[], None]:
        values = tensors(theirs)
        values[4] = values[4] if wrong is None else wrong
        other = LocalSnapshot(tokens, theirs.shards, values.__getitem__)

        def diff() -> None:
            found = Differ(expected, other).diff()
            assert (found.bytes_compared, len(found.differences)) == (size, wrong is not None)

        return diff

    flipped = tensors(theirs)[4].clone()
    flipped.view(torch.int16)[1, tokens // 2, 5] ^= 1
    unsearched = SimpleNamespace(
        shards=ours.shards, values=ours.values, digests=lambda slices, finite: ours.digests(slices)
    )
    rows = {
        "`memcmp` of both sides": memcmp,
        "Digest of both and diff, equal": diff_with(None, unsearched),
        "With the search for NaN, as the checks run it": diff_with(None),
        "The same, one bit flipped": diff_with(flipped),
        "The same, a layer's K all zero": diff_with(torch.zeros_like(flipped)),
    }
    for cores in (1, 2):
        compare(rows, cores)


if __name__ == "__main__":
    main()
