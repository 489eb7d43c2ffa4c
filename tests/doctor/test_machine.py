import importlib.metadata
import json
import socket
from contextlib import ExitStack

import pytest

from hybridkv.errors import EngineError
from hybridkv.launch.planning import devices
from hybridkv_checks.doctor import machine, trials, versions
from hybridkv_checks.doctor.run import run_doctor
from hybridkv_cli.main import main
from tests.doctor.stand_ins import outcome


@pytest.fixture(autouse=True)
def tidy_machine(monkeypatch):
    for name in ("HYBRIDKV_HOST", "HYBRIDKV_PLANT", "VLLM_PLUGINS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(machine, "_SHARED_MEMORY_BYTES", 0)
    monkeypatch.setattr(versions, "check_mooncake_installed", lambda env: None)


def examine(part, **options):
    return outcome(run_doctor(only=[part], **{"device": "cpu", **options}))


@pytest.mark.parametrize(
    ("changed", "expected"),
    [
        ({}, ("pass",)),
        ({"vllm": None}, ("fail", "versions: package-missing")),
        ({"nixl": None}, ("fail", "versions: package-missing")),
        ({"lm-eval": None}, ("pass", "versions: package-missing")),
        ({"vllm": "0.34.2"}, ("fail", "versions: vllm-too-old")),
        ({"vllm": "0.1.dev1+gabc"}, ("pass", "versions: version-untested")),
        ({"vllm": "0.37.0"}, ("pass", "versions: version-untested")),
        ({"nixl": "0.9.0"}, ("pass", "versions: version-untested")),
        ({"transformers": "4.57.0"}, ("pass", "versions: version-conflict")),
    ],
)
def test_versions(monkeypatch, changed, expected):
    installed = versions.installed
    monkeypatch.setattr(versions, "installed", lambda name: changed.get(name, installed(name)))
    assert examine("versions") == expected


def test_a_mooncake_that_does_not_load(monkeypatch):
    def fail(env):
        raise EngineError("It does not load.", "Install libibverbs1.")

    monkeypatch.setattr(versions.importlib.util, "find_spec", lambda name: True)
    monkeypatch.setattr(versions, "check_mooncake_installed", fail)
    assert "versions: mooncake-broken" in examine("versions")


@pytest.mark.parametrize("part", ["devices", "nixl", "internals"])
def test_a_gpu_without_a_driver_fails_all_that_needs_it(monkeypatch, part):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(devices, "_ask_driver", lambda: ([], "Driver Not Loaded"))
    monkeypatch.setattr(devices, "_has_nvidia_hardware", lambda: True)
    assert examine(part, device="auto") == ("fail", "devices: gpu-unusable")


@pytest.mark.parametrize(
    ("name", "value", "code"),
    [
        ("HYBRIDKV_PLANT", "stale-peer", "variable-set"),
        ("VLLM_PLUGINS", "other", "plugin-off"),
        ("HYBRIDKV_CACHE", f"{__file__}/cache", "cache-unwritable"),
    ],
)
def test_variables(monkeypatch, name, value, code):
    assert examine("environment") == ("pass",)
    monkeypatch.setenv(name, value)
    assert examine("environment") == ("fail", f"environment: {code}")


def test_the_cpu_platform_left_on_beside_a_gpu(monkeypatch):
    monkeypatch.setattr(devices, "find_gpus", lambda device: ["0"])
    monkeypatch.setattr(devices, "describe_gpu", lambda gpu: devices.GpuModel("H100", 80 << 30))
    monkeypatch.setenv("HYBRIDKV_HOST", "torch")
    assert run_doctor(only=["devices"]).checks[0].summary == "1 GPU: H100 (80 GiB)"
    assert examine("environment", device="auto") == ("fail", "environment: variable-set")


def test_an_unregistered_plugin_and_little_shared_memory(monkeypatch):
    monkeypatch.setattr(machine, "_SHARED_MEMORY_BYTES", 1 << 60)
    monkeypatch.setattr(
        importlib.metadata, "entry_points", lambda group: importlib.metadata.EntryPoints()
    )
    expected = ("fail", "environment: plugin-off", "environment: shared-memory-small")
    assert examine("environment") == expected


def test_a_busy_port_exits_1_with_the_report_alone_on_stdout(tmp_path, capsys):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = str(server.getsockname()[1])
        assert main(["doctor", "--only=ports", "--port", port, "--json", f"--out={tmp_path}"]) == 1
    report = json.loads(capsys.readouterr().out)
    assert report == json.loads((tmp_path / "report.json").read_text())
    assert [finding["code"] for finding in report["findings"]] == ["port-unusable"]
    assert port in (tmp_path / "report.html").read_text()
    assert main(["doctor", "--only=ports", f"--out={tmp_path}"]) == 0


def test_an_address_of_another_machine():
    assert examine("ports", host="192.0.2.1") == ("fail", "ports: port-unusable")


@pytest.mark.parametrize(
    ("source", "seconds", "words"),
    [
        ("raise ImportError('no libcudart')", 60, "ImportError: no libcudart"),
        ("import os; os.kill(os.getpid(), 9)", 60, "its process died (Killed)"),
        ("import time; time.sleep(60)", 0, "did not finish"),
        ("pass", 60, "exit status 0"),
    ],
)
def test_a_trial_that_ends_badly_fails_its_check(monkeypatch, tmp_path, source, seconds, words):
    (tmp_path / "bad").mkdir()
    (tmp_path / "bad/trial.py").write_text(source)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(trials, "__package__", "bad")
    monkeypatch.setattr(trials, "_SECONDS", seconds)
    with ExitStack() as stack:
        trial = trials.Trial("trial", "cpu", stack)
        for judge in (trials.judge_nixl, trials.judge_internals):
            assert judge(trial).check().status == "fail"
            assert words in judge(trial).findings[0].message
