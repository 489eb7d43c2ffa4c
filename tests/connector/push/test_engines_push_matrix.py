"""`verify-transfer` as the witness of push, on the set-ups in which streaming can go wrong."""

import pytest

from hybridkv.launch import PairConfig, launch_pair, plan_pair
from hybridkv_checks import verify_transfer
from hybridkv_checks.scenario.workload import Workload
from hybridkv_checks.selftest.cases import drafting
from tests.connector.engines import Engines, client

pytestmark = [pytest.mark.slow, pytest.mark.matrix]

CHUNKS = ("--max-num-batched-tokens", "40", "--max-num-seqs", "8")
SET_UPS = {
    "windows-tp-2-to-1": {"model": "toy:gemma3", "prefill_tp": 2, "prefill_args": CHUNKS},
    "mtp-tp-1-to-2": {
        "model": "toy:qwen3.5",
        "decode_tp": 2,
        "vllm_args": drafting(2),
        "prefill_args": CHUNKS,
        "decode_args": ("--block-size", "128"),
    },
    "mixed-layouts": {
        "model": "toy:falcon-h1",
        "prefill_args": (*CHUNKS, "--block-size", "80"),
        "prefill_env": {"VLLM_KV_CACHE_LAYOUT": "LBHNC", "VLLM_SSM_CONV_STATE_LAYOUT": "SD"},
        "decode_env": {"VLLM_KV_CACHE_LAYOUT": "LBNHC"},
    },
}


def launched(directory, **config):
    config = PairConfig(connector="bundled-push", device="cpu", probe=True, router=False, **config)
    return launch_pair(plan_pair(config), directory)


@pytest.mark.parametrize("name", SET_UPS)
def test_pushed_state_is_what_p_computed(tmp_path, name):
    with launched(tmp_path, **SET_UPS[name]) as pair:
        report = verify_transfer(pair, Workload(allow=["padded-one-token-prompt"]))
    assert report.verdict == "pass", report.summary
    assert report.evidence["requests_moved"] > 5


def test_a_prefill_that_is_preempted_while_it_streams(tmp_path):
    crowded = (
        *("--max-num-batched-tokens", "64", "--long-prefill-token-threshold", "16"),
        *("--max-num-seqs", "8", "--num-gpu-blocks-override", "40", "--block-size", "16"),
        "--no-scheduler-reserve-full-isl",
    )
    config = {"model": "toy:qwen3", "vllm_args": ("--max-model-len", "512")}
    with (
        launched(tmp_path, prefill_args=crowded, **config) as pair,
        client() as http,
    ):
        report = verify_transfer(pair, Workload(lengths=(300,) * 9, concurrency=4))
        engines = Engines(pair, http, tmp_path)
        assert engines.metric(engines.p, "num_preemptions_total") > 0
        engines.assert_free()
    assert report.verdict == "pass", report.summary
    assert report.evidence["requests_moved"] == 9
