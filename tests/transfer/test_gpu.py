"""Real pairs on CUDA, with vLLM's own kernels and graphs: `pytest -m gpu`."""

import pytest

from hybridkv.launch.planning.devices import find_gpus
from hybridkv_checks import Workload, verify_transfer
from tests.transfer.support import SMOLLM, download_or_skip, mtp, probed_pair

pytestmark = [pytest.mark.slow, pytest.mark.gpu]

BF16 = ("--dtype", "bfloat16")
HYBRIDS = {
    "mamba2": ("toy:nemotron-h", BF16),
    "eager": ("toy:nemotron-h", (*BF16, "--enforce-eager", "--no-async-scheduling")),
    # Unless it is asked for, vLLM turns this off for a connector on a host with no IMEX channel.
    "extensible-cache": ("toy:nemotron-h", (*BF16, "--enable-extensible-kv-cache")),
    "window": ("toy:gemma3", BF16),
    "delta-net-mtp": ("toy:qwen3.5", (*BF16, *mtp(1))),
    "short-conv": ("toy:lfm2", BF16),
}


def assert_passes(pair):
    # With MTP and under load, a prompt of one token would meet a bug of vLLM's own.
    crowd = Workload(lengths=[40, 64, 65, 300], concurrency=8, requests=60)
    for workload in (Workload(), crowd):
        report = verify_transfer(pair, workload)
        assert report.verdict == "pass", "\n".join(f.text() for f in report.findings)
        assert report.environment["device"] == "cuda"
        assert "opaque" not in report.evidence["layers"].values()


@pytest.mark.parametrize("decode_tp", [1, 2])
@pytest.mark.parametrize(("model", "flags"), HYBRIDS.values(), ids=HYBRIDS)
def test_toys_pass_and_are_read_as_transformers_has_them(model, flags, decode_tp, tmp_path):
    from tests.transfer.witness import check_against_transformers

    if len(find_gpus("cuda")) < decode_tp:
        pytest.skip("needs two GPUs")
    with probed_pair(model, "bundled", device="cuda", decode_tp=decode_tp, vllm_args=flags) as pair:
        assert_passes(pair)
        check_against_transformers(pair, tmp_path, error=0.1)


@pytest.mark.parametrize("connector", ["bundled", "nixl"])
@pytest.mark.parametrize("backend", ["FLASH_ATTN", "FLASHINFER", "TRITON_ATTN"])
def test_each_backends_layout_is_read_as_transformers_has_it(backend, connector, tmp_path):
    """FlashInfer has no kernels for heads as small as the toys'."""
    from tests.transfer.witness import check_against_transformers

    model, flags = download_or_skip(SMOLLM), ("--attention-backend", backend)
    with probed_pair(model, connector, device="cuda", vllm_args=flags) as pair:
        assert_passes(pair)
        check_against_transformers(pair, tmp_path, error=0.1)


def test_a_dropped_write_and_a_late_one_fail(tmp_path):
    (switch := tmp_path / "fault").write_text("")
    env = {"FAULT_FILE": str(switch)}
    fields = {"device": "cuda", "vllm_args": BF16, "prefill_env": env, "decode_env": env}
    faults = {"drop-write": "transfer-mismatch", "late-zeroing": "overwritten-after-arrival"}
    with probed_pair(connector="tests.transfer.faulty_nixl:FaultyNixl", **fields) as pair:
        for fault, code in faults.items():
            switch.write_text(fault)
            assert verify_transfer(pair, Workload(lengths=[40])).findings[0].code == code
