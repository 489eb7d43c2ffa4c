"""What can be shown of the GPU's code on a machine that has none."""

import os
import subprocess
import sys
from contextlib import nullcontext
from itertools import cycle
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from benchmarks import gpu_digest
from hybridkv.connector.layout import digest_kernel
from hybridkv.probe.capture import copies
from tests.host.forking import on_host


@pytest.mark.slow
def test_the_gpu_command_runs_from_a_checkout_with_the_cpu_standing_in():
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST")}
    command = [sys.executable, "-m", "tests.gpu", "--cpu-stands-in"]
    root = Path(__file__).parents[2]
    done = subprocess.run(command, cwd=root, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert " passed, 3 skipped" in done.stdout and "| small | 40 |" in done.stdout
    assert "vLLM's checksum is left out" in done.stdout and "| - | - |" in done.stdout


@on_host
def test_the_benchmarks_peer_is_vllms_checksum_of_the_same_live_bytes():
    pytest.importorskip("vllm.distributed.kv_transfer.kv_checksum")
    sizes, peer = gpu_digest.SMALL["small"], gpu_digest.find_peer()
    memory, extent = gpu_digest.cache_of(sizes, 40, "cpu")
    checksum = peer(memory, extent)

    def changed_groups(view, place):
        view[place] ^= 1
        after = checksum()
        view[place] ^= 1
        return [index for index, it in enumerate(after) if not it.equal(before[index])]

    before = checksum()
    (kv,), recurrent = memory.views[0], memory.views[-1]
    assert changed_groups(kv, (extent.table[0][1], 7, -1, -1)) == [0]
    assert changed_groups(kv, (extent.table[0][1], 8, 0, 0)) == []
    for view in recurrent:
        assert changed_groups(view, (extent.table[-1][-1], -1, -1, -1)) == [2]
    *_, theirs, ratio = gpu_digest.digest_row(sizes, 40, memory.device, peer).split(" | ")
    assert float(theirs) > 0 and float(ratio) > 0


@pytest.mark.slow
@pytest.mark.parametrize("capability", [90, pytest.param(80, marks=pytest.mark.matrix)])
def test_the_digest_compiles_and_reads_wide_cells_16_bytes_at_a_time(
    capability, tmp_path, monkeypatch
):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    kernel = digest_kernel.digest_part
    memory, _ = gpu_digest.cache_of(gpu_digest.MODELS["hybrid"], 1, "cpu")
    kv, conv, _, _, ssm = digest_kernel.launches_of(memory)
    for launch in (kv, conv, ssm):
        pointers = [f"*i{8 * launch.tensors[0].element_size()}", *["*i64"] * 5]
        types = [*pointers, *["i32"] * 6, *["constexpr"] * len(launch.constants)]
        aligned = {(index,): [["tt.divisibility", 16]] for index in range(len(pointers))}
        signature = dict(zip(kernel.arg_names, types, strict=True))
        source = triton.compiler.ASTSource(kernel, signature, launch.constants, aligned)
        code = triton.compile(source, target=GPUTarget("cuda", capability, 32)).asm
        assert code["cubin"]
        assert launch is conv or "ld.global.v4.b32" in code["ptx"]


@pytest.mark.parametrize("models_place", [0, 5])
def test_poison_never_takes_the_models_stream_out_of_torchs_ring(monkeypatch, models_place):
    ring = [SimpleNamespace(place=place, synchronize=lambda: None) for place in range(32)]
    dealt, used = cycle(ring), []
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: next(dealt))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: ring[models_place])
    monkeypatch.setattr(torch.cuda, "stream", lambda stream: nullcontext(used.append(stream)))
    try:
        for _ in ring:
            with copies.beside_the_model(torch.device("cuda:0")):
                pass
    finally:
        copies._poison_stream.cache_clear()
    assert len(used) == 32 and ring[models_place] not in used
