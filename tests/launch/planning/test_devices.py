"""GPU detection and assignment, against a mock of NVML and of the machine's device files."""

import json
from types import SimpleNamespace

import pynvml
import pytest

from hybridkv.errors import HybridKVError, UsageError
from hybridkv.launch import PairConfig, gpu_needs
from hybridkv.launch.planning import devices
from tests.launch.support import value_of


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def build(gpus=0, visible=None, files=(), driver_error=pynvml.NVML_ERROR_LIBRARY_NOT_FOUND):
        def init():
            if not gpus:
                raise pynvml.NVMLError(driver_error)

        monkeypatch.setattr(pynvml, "nvmlInit", init)
        monkeypatch.setattr(pynvml, "nvmlShutdown", lambda: None)
        monkeypatch.setattr(pynvml, "nvmlDeviceGetCount", lambda: gpus)
        monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByIndex", lambda index: index)
        monkeypatch.setattr(pynvml, "nvmlDeviceGetUUID", lambda index: f"GPU-{index}abc")
        for name, content in dict(files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(content)
        if visible is not None:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)

    monkeypatch.setattr(devices, "_DEV", tmp_path / "dev")
    monkeypatch.setattr(devices, "_PCI_DEVICES", tmp_path / "pci")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.delenv("HYBRIDKV_HOST", raising=False)
    return build


@pytest.mark.parametrize(
    ("gpus", "visible", "fields", "expected"),
    [
        (2, None, {}, ["0", "1"]),
        (8, None, {"prefill_tp": 2, "decode_tp": 4}, ["0,1", "2,3,4,5"]),
        (8, "7, 3,5", {"decode_tp": 2}, ["7", "3,5"]),
        (4, "GPU-2a,GPU-1abc", {}, ["GPU-2a", "GPU-1abc"]),
        (4, None, {"prefill_args": ["-dp", "2"]}, ["0,1", "2"]),
        (4, None, {"decode_env": {"CUDA_VISIBLE_DEVICES": "3"}}, ["0", "3"]),
        (8, None, {"gpus": [6, 4, 5], "decode_tp": 2}, ["6", "4,5"]),
        (8, "7,3,5", {"gpus": ["5", "7"]}, ["5", "7"]),
    ],
)
def test_each_engine_gets_its_own_gpus(machine, plan_for, gpus, visible, fields, expected):
    machine(gpus, visible)
    plan = plan_for(device="auto", router=False, **fields)
    assert [command.env["CUDA_VISIBLE_DEVICES"] for command in plan.commands] == expected
    assert (plan.device, plan.shares_gpus) == ("cuda", False)
    for command in plan.commands:
        assert not {"HYBRIDKV_HOST", "UCX_TLS", "VLLM_WORKER_MULTIPROC_METHOD"} & set(command.env)
        assert "kv_buffer_device" not in json.loads(value_of(command, "--kv-transfer-config"))
        assert "--gpu-memory-utilization" not in command.argv


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, (2, 1)),
        ({"prefill_tp": 2, "decode_args": ["-tp", "2", "-dp", "2"]}, (6, 4)),
        ({"one_engine": True, "router": False, "vllm_args": ["-tp", "2"]}, (2, 2)),
    ],
)
def test_the_gpus_that_a_pair_needs_are_counted(machine, plan_for, fields, expected):
    needs = gpu_needs(PairConfig(**fields))
    assert needs == expected
    machine(8)
    assert not plan_for(device="auto", gpus=range(needs.apart), **fields).shares_gpus
    tight = plan_for(device="auto", gpus=range(needs.least), **fields)
    used = ",".join(command.env.get("CUDA_VISIBLE_DEVICES", "0") for command in tight.commands)
    assert len(set(used.split(","))) == needs.least
    assert tight.shares_gpus == (needs.least < needs.apart)


def test_a_gpu_is_described_by_index_or_by_the_start_of_its_uuid(machine, monkeypatch):
    machine(2)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", lambda uuid: uuid)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetName", lambda uuid: f"card {uuid}")
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", lambda _: SimpleNamespace(total=80))
    assert devices.describe_gpu("1") == devices.describe_gpu("GPU-1a") == ("card GPU-1abc", 80)
    with pytest.raises(HybridKVError, match="cannot describe GPU 2"):
        devices.describe_gpu("2")


@pytest.mark.parametrize(("names", "alike"), [("AAA", True), ("AAB", False), ("", False)])
def test_gpus_are_alike_only_if_every_one_of_the_machine_is(machine, monkeypatch, names, alike):
    machine(len(names), visible="0,1")
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", lambda uuid: int(uuid[4]))
    monkeypatch.setattr(pynvml, "nvmlDeviceGetName", names.__getitem__)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", lambda _: SimpleNamespace(total=80))
    assert devices.gpus_are_alike() == alike


def test_one_gpu_is_shared(machine, plan_for):
    machine(1)
    plan = plan_for(device="auto", router=False)
    assert plan.shares_gpus
    assert [value_of(c, "--gpu-memory-utilization") for c in plan.commands] == ["0.4", "0.4"]
    with pytest.raises(UsageError, match=r"too few GPUs.*\(0.4 and 0.9\)"):
        plan_for(device="auto", decode_args=["--gpu-memory-utilization", "0.9"])


@pytest.mark.parametrize(
    ("setup", "fields", "message"),
    [
        ({"gpus": 4, "visible": "2"}, {"decode_tp": 2}, "decode engine needs 2 GPUs, and only 1"),
        ({"gpus": 2, "visible": "0,2"}, {}, "names '2'"),
        ({"gpus": 2, "visible": "0,0"}, {}, "each GPU once"),
        ({"gpus": 2, "visible": ""}, {"device": "cuda"}, "CUDA_VISIBLE_DEVICES is ''"),
        ({}, {"device": "cuda"}, "this machine has none"),
        ({"gpus": 4, "visible": "2,3"}, {"gpus": ["1"]}, "names '1'.*: 2, 3"),
        ({}, {"gpus": ["0"]}, "names '0'.*: none"),
        ({"gpus": 4}, {"gpus": ["1", "1"]}, "each GPU once"),
        ({"gpus": 4}, {"gpus": ["1"], "device": "cpu"}, "the device is cpu"),
        ({"gpus": 4}, {"gpus": ["1"], "decode_tp": 2}, "needs 2 GPUs, and only 1"),
        ({"gpus": 4}, {"gpus": ["1"], "decode_env": {"CUDA_VISIBLE_DEVICES": "2"}}, "not within"),
        ({"files": {"dev/kfd": ""}}, {}, "AMD GPU"),
    ],
)
def test_gpus_that_are_not_there_are_refused(machine, plan_for, setup, fields, message):
    machine(**setup)
    with pytest.raises(UsageError, match=message):
        plan_for(**{"device": "auto", **fields})


@pytest.mark.parametrize(
    "files", [{"dev/nvidia0": ""}, {"pci/a/vendor": "0x10de\n", "pci/a/class": "0x030200\n"}]
)
def test_a_broken_gpu_is_an_error_and_never_the_cpu(machine, plan_for, files):
    machine(files=files, driver_error=pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
    with pytest.raises(HybridKVError, match="cannot be used: Driver Not Loaded"):
        plan_for(device="auto")
    assert plan_for(device="cpu").device == "cpu"


@pytest.mark.parametrize(
    "setup",
    [
        {},
        {"gpus": 2, "visible": ""},
        {"files": {"pci/a/vendor": "0x8086\n", "pci/a/class": "0x030000\n"}},
    ],
)
def test_auto_takes_the_cpu_where_there_is_no_gpu(machine, plan_for, setup):
    machine(**setup)
    assert plan_for(device="auto").device == "cpu"


def test_an_inherited_host_switch_cannot_pass_for_cuda(machine, plan_for, monkeypatch):
    machine(2)
    monkeypatch.setenv("HYBRIDKV_HOST", "torch")
    with pytest.raises(UsageError, match="host platform"):
        plan_for(device="cuda")
