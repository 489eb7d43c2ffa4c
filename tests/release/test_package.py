"""What the wheel holds, and that installing it leaves a user's own vLLM alone."""

import importlib.metadata
import os
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from hybridkv import plugins
from hybridkv.compat.releases import NEWEST, OLDEST, SUPPORTED, release_of
from hybridkv.faults import plugin

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
OURS = [Requirement(text) for text in PROJECT["dependencies"]]
PACKAGES = (ROOT / "hybridkv", ROOT / "checks/hybridkv_checks", ROOT / "cli/hybridkv_cli")


def test_the_wheel_holds_every_file_of_the_packages_and_the_licence(tmp_path):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    names = set(zipfile.ZipFile(wheel).namelist())
    files = {
        str(path.relative_to(package.parent))
        for package in PACKAGES
        for path in package.rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }
    assert {name for name in names if ".dist-info/" not in name} == files
    assert {Path(name).suffix for name in files} >= {".css", ".html", ".toml", ".typed"}
    assert f"hybridkv-{PROJECT['version']}.dist-info/licenses/LICENSE" in names


def requirements_of(requirement):
    needs = map(Requirement, importlib.metadata.requires(requirement.name) or ())
    extras = [{"extra": extra} for extra in requirement.extras or [""]]
    return [need for need in needs if not need.marker or any(map(need.marker.evaluate, extras))]


def test_the_only_bound_on_what_an_engine_imports_is_the_oldest_usable_vllm():
    engine = {"vllm", "torch", "transformers", "triton", "nixl"}
    direct = {canonicalize_name(need.name) for need in requirements_of(Requirement("vllm"))}
    bounded = [str(r) for r in OURS if r.specifier and canonicalize_name(r.name) in engine | direct]
    assert bounded == [f"vllm>={OLDEST}"]

    # Nor does anything that hybridkv brings along. What vLLM itself needs is there already.
    waiting, seen = list(OURS), set()
    while waiting:
        requirement = waiting.pop()
        if requirement in seen or canonicalize_name(requirement.name) in {"vllm", *direct}:
            continue
        seen.add(requirement)
        for need in requirements_of(requirement):
            assert not (need.specifier and need.name in engine), f"{requirement} needs {need}"
            waiting.append(need)
    assert {"datasets", "evaluate", "nixl-cu13"} <= {requirement.name for requirement in seen}


def test_each_supported_release_has_its_group_and_a_clone_gets_the_newest():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    names = {release: f"vllm-{release.major}-{release.minor}" for release in SUPPORTED}
    groups = {k: pins for k, pins in settings["dependency-groups"].items() if k.startswith("vllm")}
    assert {k: release_of(pin.removeprefix("vllm==")) for k, (pin,) in groups.items()} == {
        name: release for release, name in names.items()
    }
    assert settings["tool"]["uv"]["default-groups"] == ["dev", names[NEWEST]]


# They wrap one method of vLLM's worker, whose modules stand-ins spare this test from importing.
WATCHER = "hybridkv.plugins:watch_weights"
TWIN_LOADER = "hybridkv.plugins:load_twins"
WORKER = """
import sys, types
base = sys.modules["vllm.v1.worker.worker_base"] = types.ModuleType("worker_base")
base.WorkerWrapperBase = type("Wrapper", (), {"init_device": lambda self: "ready"})
config = sys.modules["vllm.transformers_utils.config"] = types.ModuleType("config")
config._CONFIG_FORMAT_TO_CONFIG_PARSER = {}
"""


@pytest.mark.parametrize(
    "target", [target for group in PROJECT["entry-points"].values() for target in group.values()]
)
def test_an_entry_point_does_nothing_and_imports_next_to_nothing(target):
    script = f"""{WORKER}
import os, pkgutil
before, environment = set(sys.modules), dict(os.environ)
assert pkgutil.resolve_name(sys.argv[1])() is None and os.environ == environment
wrapper = base.WorkerWrapperBase()
model = types.SimpleNamespace(model="org/name")
wrapper.vllm_config = types.SimpleNamespace(kv_transfer_config=None, model_config=model)
assert wrapper.init_device() == "ready"
print(*(m for m in sys.modules.keys() - before if m.split(".")[0] not in sys.stdlib_module_names))
"""
    env = {name: value for name, value in os.environ.items() if not name.startswith("HYBRIDKV_")}
    loaded = subprocess.check_output([sys.executable, "-c", script, target], env=env, text=True)
    light = {"", ".errors", ".host", ".host.environment", ".plugins"}
    if target == WATCHER:
        light |= {".connector", ".connector.weights", ".connector.weights.plugin"}
        light |= {".compat", ".compat.releases"}
    if target == TWIN_LOADER:
        light |= {".twins", ".twins.engine", ".twins.engine.plugin"}
    assert {"hybridkv"} < set(loaded.split()) <= {f"hybridkv{name}" for name in light}


def test_the_general_plugin_wakes_for_a_planted_fault(monkeypatch):
    calls = []
    monkeypatch.setattr(plugin, "register", lambda: calls.append(True))
    monkeypatch.setenv(plugin.PLANT_VARIABLE, "stale-peer")
    plugins.plant_faults()
    assert calls == [True]
