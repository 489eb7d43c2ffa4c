"""Forks that are bound for GPUs, with stand-ins for vLLM and for the CUDA driver."""

import os
import shutil
import subprocess
from pathlib import Path

import httpx
import psutil
import pytest

from hybridkv.errors import EngineError, UsageError
from hybridkv.launch import Command, launch_pair
from hybridkv.launch.planning import devices
from hybridkv.launch.process import fork_server
from tests.launch.support import REPOSITORY

DRIVER = """
static int initialized;
int cuInit(unsigned flags) { initialized = 1; return 0; }
int cuDeviceGetCount(int *count) { *count = 2; return initialized ? 0 : 3; }
"""
ONE_GPU = {"CUDA_VISIBLE_DEVICES": "0"}


@pytest.fixture
def launch(plan_for, stand_ins, tmp_path, monkeypatch):
    if not shutil.which("cc"):
        pytest.skip("the stand-in for the CUDA driver needs a C compiler")
    site = tmp_path / "site"
    (site / "vllm/utils").mkdir(parents=True)
    (site / "vllm/__init__.py").touch()
    shutil.copy(Path(__file__).with_name("stand_in_vllm.py"), site / "vllm/utils/system_utils.py")
    (info := site / "vllm-0.35.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: vllm\nVersion: 0.35.0\n")
    (info / "entry_points.txt").write_text("[console_scripts]\nvllm = vllm.utils.system_utils:main")
    build = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", site / "driver.so"]
    subprocess.run([*build, "-xc", "-"], input=DRIVER, text=True, check=True)
    monkeypatch.setenv("PYTHONPATH", f"{site}{os.pathsep}{REPOSITORY}")
    monkeypatch.setenv("HYBRIDKV_FORK", "1")
    monkeypatch.setenv("STAND_IN_DRIVER", str(site / "driver.so"))
    monkeypatch.setattr(devices, "gpus_are_alike", lambda: True)

    def launch(progress=None, **fields):
        return launch_pair(plan_for(router=False, **fields), tmp_path / "logs", progress)

    return launch


def seen_by_engines(pair):
    return [httpx.get(url, trust_env=False).json() for url in (pair.prefill_url, pair.decode_url)]


@pytest.mark.slow
@pytest.mark.parametrize(("opens", "method"), [("never", "fork"), ("while starting", "spawn")])
def test_engines_share_one_import_and_get_their_own_gpus(launch, monkeypatch, opens, method):
    monkeypatch.setenv("STAND_IN_OPENS_CUDA", opens)
    with launch() as pair:
        seen = seen_by_engines(pair)
    for engine, command in zip(seen, pair.plan.commands, strict=True):
        assert tuple(engine["argv"]) == command.argv
        assert command.env.items() <= engine["env"].items()
        assert engine["env"]["STAND_IN_STARTS_CORES_BY"] == method
    assert len({engine["env"]["STAND_IN_IMPORTED_BY"] for engine in seen}) == 1


@pytest.mark.slow
@pytest.mark.parametrize("opens", ["never", "on import", "on import, by torch", "and fails"])
def test_engines_on_one_gpu_start_in_turn_forked_or_not(launch, monkeypatch, tmp_path, opens):
    monkeypatch.setenv("STAND_IN_OPENS_CUDA", opens)
    monkeypatch.setenv("STAND_IN_DELAY", "0.3")
    logged_early = []

    def progress(line):
        if line.startswith("prefill: ready"):
            logged_early.append((tmp_path / "logs/decode.log").read_text())

    with launch(progress, decode_env=ONE_GPU) as pair:
        seen = seen_by_engines(pair)
    assert logged_early == [""]
    for engine in seen:
        # An executed command gets nothing that the import left in its environment.
        left = {"STAND_IN_IMPORTED_BY", "VLLM_WORKER_MULTIPROC_METHOD"} & engine["env"].keys()
        assert len(left) == (2 if opens == "never" else 0)


@pytest.mark.slow
def test_a_failed_start_names_the_switch_and_ends_the_fork_that_waits(launch):
    before = psutil.Process().children(recursive=True)
    crash = {"STAND_IN": "crash", **ONE_GPU}
    with (
        pytest.raises(EngineError, match=r"prefill engine exited .*no room") as error,
        launch(prefill_env=crash, decode_env=crash),
    ):
        pass
    assert "HYBRIDKV_FORK=0" in error.value.hint
    assert set(psutil.Process().children(recursive=True)) <= set(before)


@pytest.mark.slow
def test_an_import_that_hangs_is_given_up(launch, monkeypatch):
    monkeypatch.setenv("STAND_IN_OPENS_CUDA", "and hangs")
    with (
        pytest.raises(EngineError, match="import of vLLM was not ready"),
        launch(startup_timeout=0.3),
    ):
        pass


@pytest.mark.parametrize(
    ("env", "alike", "words"),
    [
        (
            {"HYBRIDKV_FORK": ""},
            True,
            "forking has never run on a GPU, so it needs HYBRIDKV_FORK=1",
        ),
        ({"HYBRIDKV_FORK": "0"}, True, "HYBRIDKV_FORK is 0"),
        ({"VLLM_WORKER_MULTIPROC_METHOD": "spawn"}, True, "VLLM_WORKER_MULTIPROC_METHOD is set"),
        ({"VLLM_ENABLE_CUDA_COMPATIBILITY": "True"}, True, "VLLM_ENABLE_CUDA_COMPATIBILITY is set"),
        ({}, False, "this machine's GPUs may differ in model"),
        ({"VLLM_WORKER_MULTIPROC_METHOD": "fork", "HYBRIDKV_FORK": "1"}, True, None),
    ],
)
def test_what_rules_forks_out_beforehand(monkeypatch, env, alike, words):
    monkeypatch.setattr(os, "environ", {"HYBRIDKV_FORK": "1"} | env)
    monkeypatch.setattr(devices, "gpus_are_alike", lambda: alike)
    assert fork_server.reason_to_execute([Command("prefill", (), {})], "cuda") == words


def test_a_misspelt_switch_is_refused(monkeypatch):
    monkeypatch.setenv("HYBRIDKV_FORK", "off")
    with pytest.raises(UsageError, match="must be 0 or 1"):
        fork_server.reason_to_execute([], "cpu")
