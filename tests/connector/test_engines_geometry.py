"""The address maps against real engines, with the probe as witness, and what they refuse."""

import pytest

from hybridkv.launch import PairConfig, launch_pair, plan_pair
from hybridkv_checks import verify_transfer
from tests.connector.engines import ROOT, prompt, running

pytestmark = pytest.mark.slow


@pytest.mark.matrix
def test_split_blocks_of_unequal_size_in_mixed_layouts(tmp_path):
    path = {"PYTHONPATH": str(ROOT)}
    config = PairConfig(
        # It edits its config as it is built, which at TP 2 the scheduler does not see.
        model="toy:falcon-h1",
        connector="tests.connector.split_blocks:SplitBlocksConnector",
        device="cpu",
        prefill_tp=2,
        prefill_args=("--block-size", "80"),
        prefill_env=path | {"VLLM_KV_CACHE_LAYOUT": "LBHNC", "VLLM_SSM_CONV_STATE_LAYOUT": "SD"},
        decode_env=path | {"VLLM_KV_CACHE_LAYOUT": "LBNHC"},
        probe=True,
        router=False,
    )
    with launch_pair(plan_pair(config), tmp_path) as pair:
        report = verify_transfer(pair)
    assert report.verdict == "pass", report.summary
    assert report.evidence["requests_moved"] > 5


@pytest.mark.matrix
def test_the_handshake_refuses_another_dtype(tmp_path):
    with running(tmp_path, router=False, decode_args=("--dtype", "bfloat16")) as engines:
        tokens = prompt(20)
        with engines.released(), engines.failing("incompatible"):
            assert engines.decode(tokens, engines.prefill(tokens)).status_code == 500
        assert "dtype is float32 on P and bfloat16 on D" in engines.pair.logs["decode"].read_text()


@pytest.mark.matrix
def test_state_of_unknown_kinds_moves_as_opaque_bytes(tmp_path):
    connector = "tests.connector.other_backend:HybridKVConnector"
    with running(tmp_path, router=False, connector=connector) as engines:
        tokens = prompt(150)
        with engines.released():
            for length in (2, 101, 150):
                engines.assert_transfers(tokens[:length])
        assert "cannot split the state of" in engines.pair.logs["decode"].read_text()
