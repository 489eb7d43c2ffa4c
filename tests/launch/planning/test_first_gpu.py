"""The defaults and refusals that only a GPU needs, on made-up GPUs of 80 GiB."""

import pytest

from hybridkv.errors import UsageError
from hybridkv.faults import FAULTS
from hybridkv.launch import PairConfig, plan_pair
from hybridkv.launch.planning import devices
from hybridkv_checks import capacity
from hybridkv_checks.selftest.run import SelfTest
from hybridkv_checks.soak.options import SoakOptions, plan_soak
from hybridkv_cli import target
from hybridkv_cli.main import main
from tests.launch.support import value_of


@pytest.fixture(autouse=True)
def gpus(monkeypatch):
    found = ["0", "1"]
    monkeypatch.delenv("HYBRIDKV_HOST", raising=False)
    for name in ("CUDA_IPC_CACHE", "CUDA_IPC_ENABLE_GET_ZCOPY", "NET_DEVICES", "PROTO_INFO"):
        monkeypatch.delenv(f"UCX_{name}", raising=False)
    monkeypatch.setattr(devices, "find_gpus", lambda device: [] if device == "cpu" else found)
    monkeypatch.setattr(capacity, "describe_gpu", lambda _: devices.GpuModel("G", 80 << 30))
    return found


def values(plan, flag):
    return [value_of(it, flag) if flag in it.argv else None for it in plan.commands[:2]]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, [None, None]),
        ({"gpus": ["0"]}, ["64", "64"]),
        ({"gpus": ["0"], "decode_args": ["--max-num-seqs", "500"]}, ["64", "500"]),
        ({"gpus": ["0"], "model": "toy:granite"}, ["16", "16"]),
        ({"decode_args": ["--num-gpu-blocks-override", "500"]}, [None, "256"]),
        ({"decode_args": ["--num-gpu-blocks-override", "5000"]}, [None, None]),
    ],
)
def test_a_small_pool_gets_few_sequences(plan_for, fields, expected):
    assert values(plan_for(device="cuda", **fields), "--max-num-seqs") == expected


def test_gpus_of_one_machine_read_over_cuda_ipc_even_without_nvlink(plan_for, monkeypatch):
    name = "UCX_CUDA_IPC_ENABLE_GET_ZCOPY"
    env = plan_for(device="cuda").commands[1].env
    assert (env["UCX_NET_DEVICES"], env[name]) == ("lo", "on")
    assert name not in plan_for(device="cpu").commands[1].env
    monkeypatch.setenv(name, "auto")
    assert plan_for(device="cuda").commands[1].env[name] == "auto"


def test_only_an_engine_that_outlives_its_peers_keeps_none_of_their_memory_mapped(plan_for):
    alone = plan_for(device="cuda", role="decode", router=False)
    assert alone.commands[0].env["UCX_CUDA_IPC_CACHE"] == "n"
    assert "UCX_CUDA_IPC_CACHE" not in plan_for(device="cuda").commands[1].env


def test_a_soak_fits_its_pools_and_lets_go_of_a_killed_p(model):
    plan = plan_soak(PairConfig(model=model), SoakOptions())
    assert values(plan, "--max-num-seqs") == values(plan, "--num-gpu-blocks-override")
    assert plan.commands[1].env["UCX_CUDA_IPC_CACHE"] == "n"
    toy = plan_soak(PairConfig(decode_env={"UCX_CUDA_IPC_CACHE": "y"}), SoakOptions(pool_blocks=8))
    assert values(toy, "--max-num-seqs") == ["16", "8"]
    assert toy.commands[1].env["UCX_CUDA_IPC_CACHE"] == "y"


@pytest.mark.parametrize(
    ("device", "flags", "dtype"),
    [("cuda", (), "bfloat16"), ("cpu", (), "float32"), ("cuda", ("--dtype", "half"), "half")],
)
def test_the_delta_rule_gets_no_float32_on_a_gpu(device, flags, dtype):
    plan = plan_pair(PairConfig(model="toy:qwen3.5", device=device, vllm_args=flags))
    assert values(plan, "--dtype") == [dtype, dtype]


def test_a_selftest_asks_only_for_faults_that_a_gpu_can_show():
    assert set(SelfTest([], 0, "cpu")._wanted) == set(FAULTS)
    left_out = set(FAULTS) - set(SelfTest([], 0, "cuda")._wanted)
    assert left_out == {"kernel-block-size", "slot-block-size"}
    with pytest.raises(UsageError, match="changes nothing in a toy on a GPU"):
        SelfTest(["slot-block-size"], 0, "cuda")


@pytest.mark.parametrize(
    ("count", "flags", "said"),
    [
        (1, (), "Its weights need 31.0 GiB"),
        (1, ("--", "--gpu-memory-utilization", "0.4"), "Launched"),
        (2, (), "Launched"),
    ],
)
def test_weights_that_do_not_fit_are_refused_before_the_load(
    gpus, model, monkeypatch, tmp_path, capsys, count, flags, said
):
    def launch(*arguments):
        raise UsageError("Launched.")

    del gpus[count:]
    monkeypatch.setattr(capacity, "weight_bytes", lambda *_: 31 << 30)
    monkeypatch.setattr(target, "launch_pair", launch)
    monkeypatch.setattr("hybridkv_cli.check.require", lambda *features: None)
    assert main(["verify-transfer", str(model), "--out", str(tmp_path / "out"), *flags]) == 2
    assert said in " ".join(capsys.readouterr().err.split())
