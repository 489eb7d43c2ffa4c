"""Times the connector's digest and the probe's fingerprints beside a device-to-device copy.

Where vLLM has a checksum of its own, that is timed over the same bytes.
`python -m tests.gpu` runs this. Times are the host's, up to the moment that the result is there.
"""

import statistics
import time

import numpy as np
import torch
import triton

from hybridkv.connector.layout import addresses
from hybridkv.connector.layout.addresses import Extent, Group, Layer, Page, RankMap, Segment
from hybridkv.connector.layout.digest_kernel import digest_on_device, launches_of, queue_digests
from hybridkv.connector.layout.memory import Memory
from hybridkv.state.fingerprint import fingerprints

TARGET = 0.8
# Attention layers, K/V heads, Mamba2 layers, Mamba2 heads, and tokens in a block.
MODELS = {"dense": (32, 8, 0, 0, 16), "hybrid": (4, 4, 36, 48, 400)}
LENGTHS = (1024, 16_384, 131_072)
SMALL = {"small": (1, 1, 2, 2, 32)}
KV_CELL, HEAD_DIM, STATE_SIZE, TAPS = 512, 64, 128, 3
FINGERPRINT_BYTES = 64 << 20


def cache_of(sizes, tokens, device):
    """Random bfloat16 state in shuffled blocks. As in vLLM, the groups overlay one pool."""
    slots, kv_heads, mamba_layers, mamba_heads, block = sizes
    groups = (Group(block), *[Group(block, recurrent=True)] * (mamba_layers // slots))
    page_bytes = block * kv_heads * KV_CELL
    kv = addresses.attention_part(
        dtype="bfloat16",
        total_heads=kv_heads,
        heads=range(kv_heads),
        tokens=block,
        cell=KV_CELL,
        head_stride=block * KV_CELL,
        token_stride=KV_CELL,
    )
    state = _mamba_parts(mamba_heads) if mamba_layers else ()
    page_bytes = max([page_bytes, *(it.offset + it.units * it.unit_stride for it in state)])
    columns = -(-tokens // block)
    num_blocks = columns + len(groups)
    pool = torch.empty((slots, num_blocks * page_bytes), dtype=torch.uint8, device=device)
    for slot in pool:
        slot.random_()
    layers = tuple(
        Layer(f"{group}.{slot}", pool[slot].data_ptr(), Page(group, page_bytes, parts))
        for group, parts in enumerate([(kv,), *[state] * (len(groups) - 1)])
        for slot in range(slots)
    )
    ids = np.random.default_rng(0).permutation(np.arange(1, num_blocks)).tolist()
    table = [ids[:columns], *([0] * (columns - 1) + [it] for it in ids[columns:])]
    memory = Memory(RankMap(groups, num_blocks, layers), [pool.view(-1)])
    return memory, Extent(groups, table, 0, tokens)


def _mamba_parts(heads):
    place = {"rank": 0, "tp": 1, "dtype": "bfloat16"}
    segments = [Segment(f"conv.{name}", 1, STATE_SIZE) for name in "BC"]
    conv = addresses.conv_parts(
        [Segment("conv.x", heads, HEAD_DIM), *segments],
        itemsize=2,
        taps=TAPS,
        stored_taps=TAPS,
        channel_major=True,
        **place,
    )
    offset = sum(part.units * part.unit_stride for part in conv)
    cell = HEAD_DIM * STATE_SIZE * 2
    return *conv, addresses.ssm_part(total_heads=heads, cell=cell, offset=offset, **place)


def live_bytes(memory, extent):
    return sum(
        len(extent.positions(layer.page, part)) * part.units * part.cell
        for layer in memory.map.layers
        for part in layer.page.parts
    )


def milliseconds(work, device):
    """The median, after a first run that compiles."""
    times = []
    for _ in range(21 if device.type == "cuda" else 2):
        started = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - started)
    return 1000 * statistics.median(times[1:])


def copy_milliseconds(source):
    target = torch.empty_like(source)
    return milliseconds(lambda: target.copy_(source), source.device)


def find_peer():
    """What makes vLLM's checksum of a cache, or None."""
    try:
        from benchmarks.vllm_checksum import checksummer
    except Exception as error:  # A vLLM that does not fit this torch fails in many ways.
        print(f"vLLM's checksum is left out: {error!r}\n")
        return None
    return checksummer


def digest_row(sizes, tokens, device, peer=None):
    memory, extent = cache_of(sizes, tokens, device)
    size = live_bytes(memory, extent)
    copy = copy_milliseconds(memory.segments[0][:size])
    kernels = milliseconds(lambda: queue_digests(memory, extent), device)
    whole = milliseconds(lambda: digest_on_device(memory, extent), device)
    verdict = "met" if copy / whole >= TARGET else "missed"
    beside = "- | -"
    if peer:
        theirs = milliseconds(peer(memory, extent), device)
        beside = f"{theirs:.3f} | {theirs / whole:.2f}"
    return (
        f"{size / 2**20:,.0f} | {len(launches_of(memory))} | {copy:.3f} | {kernels:.3f} | "
        f"{whole:.3f} | {copy / whole:.2f}, {verdict} | {beside}"
    )


def run(device):
    on_gpu = device.type == "cuda"
    name = torch.cuda.get_device_name(device) if on_gpu else "The CPU stands in: ignore the times"
    print(f"\n{name}. torch {torch.__version__}, Triton {triton.__version__}.\n")
    peer = find_peer()
    print("| Model | Tokens | MiB | Launches | Copy, ms | Kernels, ms | Digest, ms |", end="")
    print(f" Speed to the copy's (target {TARGET}) |", end="")
    print(f" vLLM's checksum, ms | Speed to vLLM's |\n{'|---' * 10}|")
    for model, sizes in (MODELS if on_gpu else SMALL).items():
        for tokens in LENGTHS if on_gpu else (40,):
            try:
                row = digest_row(sizes, tokens, device, peer)
            except torch.OutOfMemoryError:
                row = "too large for this GPU"
            print(f"| {model} | {tokens:,} | {row} |", flush=True)
    size = FINGERPRINT_BYTES if on_gpu else 1 << 16
    values = torch.randn(size // 2, device=device).bfloat16().view(-1, 8, 128)
    taken = milliseconds(lambda: fingerprints(values), device)
    print(f"\nFingerprints of {size / 2**20:g} MiB take {taken:.3f} ms,", end="")
    print(f" and a copy {copy_milliseconds(values):.3f} ms.")
