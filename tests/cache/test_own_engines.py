"""verify-cache on engines that each test starts for itself."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from hybridkv.toys import get_toy
from hybridkv_checks import Workload, verify_cache
from tests.transfer.support import outcome, probed_pair

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


@pytest.mark.matrix
def test_the_example_for_connector_authors_passes_in_another_project(tmp_path):
    shutil.copytree(ROOT / "examples/offloader", tmp_path, dirs_exist_ok=True)
    argv = [sys.executable, "-m", "pytest", "-q"]
    run = subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0 and "12 passed, 2 skipped" in run.stdout, run.stdout + run.stderr


def write_adapter(folder, model, seed=0):
    from safetensors.torch import load_file, save_file
    from torch import manual_seed, randn

    manual_seed(seed)
    tensors = {}
    for name, weight in load_file(Path(model, "model.safetensors")).items():
        if name.endswith("o_proj.weight") and not name.startswith("mtp"):
            stem = f"base_model.model.{name.removesuffix('weight')}"
            tensors[f"{stem}lora_A.weight"] = randn(8, weight.shape[1]) / 8
            tensors[f"{stem}lora_B.weight"] = randn(weight.shape[0], 8) / 8
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    settings = {"r": 8, "lora_alpha": 8, "target_modules": ["o_proj"], "peft_type": "LORA"}
    (folder / "adapter_config.json").write_text(json.dumps(settings))


def test_an_adapter_shares_no_state_with_its_model(tmp_path):
    (undone := tmp_path / "fix").write_text("")
    write_adapter(tmp_path / "adapter", get_toy("qwen3").build())
    with probed_pair(
        "toy:qwen3",
        one_engine=True,
        offloader="tests.cache.undone:OffloadingConnector",
        vllm_args=["--enable-lora", "--lora-modules", f"tuned={tmp_path / 'adapter'}"],
        decode_env={"UNDONE_FIX": undone},
    ) as engine:
        report = verify_cache(engine, Workload(scenarios=["adapters", "whole-blocks"]))
        assert outcome(report) == ("pass", []), report.summary
        assert report.evidence["paths"]["another adapter"] == 2
        undone.write_text("adapters' keys")
        (finding, *_) = verify_cache(engine, Workload(scenarios=["adapters"])).findings
    assert (finding.code, finding.where["cause"]) == ("restored-mismatch", "other-tokens")
