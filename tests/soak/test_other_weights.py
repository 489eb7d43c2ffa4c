import json
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from hybridkv.launch import PairConfig, plan_pair
from hybridkv.launch.other_weights import NoOtherWeights, updatable
from hybridkv.toys import TOY_NAMES, get_toy

FIRST, LATER = "model.layers.0.mixer.in_proj.weight", "model.layers.10.mixer.in_proj.weight"


def plan(model="toy:nemotron-h", *flags):
    return plan_pair(PairConfig(model=str(model), device="cpu", router=False, vllm_args=flags))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def folder_with(tmp_path, **shards):
    folder = shutil.copytree(get_toy("nemotron-h").build(), tmp_path / "model")
    (folder / "model.safetensors").unlink()
    for name, tensors in shards.items():
        save_file(tensors, folder / f"{name}.safetensors")
    return folder


@pytest.mark.parametrize("name", TOY_NAMES)
def test_a_toy_changes_under_its_name_and_path_and_its_cache_does_not(name):
    toy = get_toy(name)
    with updatable(plan(f"toy:{name}")) as model:
        (path,) = {Path(command.argv[2]) for command in model.plan.commands}
        before = contents(path)
        assert before == contents(toy.path) and model.plan.served_model_name == f"toy:{name}"
        model.update()
        assert [file for file, now in contents(path).items() if now != before[file]] == [
            "model.safetensors"
        ]
    assert toy.is_built and not path.exists()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn])
def test_only_signs_in_the_first_layer_change_and_only_its_shard_is_copied(tmp_path, dtype):
    matrix, scale = (torch.rand(64, 64) + 1).to(dtype), torch.ones(4, 4)
    folder = folder_with(tmp_path, a={FIRST: matrix, f"{FIRST}_scale": scale}, b={LATER: matrix})
    before = contents(folder)
    with updatable(plan(folder)) as model:
        model.update()
        path = Path(model.plan.model_path)
        changed = load_file(path / "a.safetensors")
        assert (path / "b.safetensors").is_symlink()
    values = changed[FIRST].float()
    assert values.abs().equal(matrix.float()) and (values < 0).any(0).all()
    assert changed[f"{FIRST}_scale"].equal(scale) and contents(folder) == before


def test_each_reason_for_no_update_is_named(tmp_path, monkeypatch):
    def reason(made):
        with pytest.raises(NoOtherWeights) as raised, updatable(made):
            pass
        return raised.value.message

    packed = folder_with(tmp_path, a={FIRST: torch.ones(4, 4, dtype=torch.int32)})
    named = json.dumps({"kv_connector_extra_config": {"weights_id": "v1"}})
    assert "no matrix of floats" in reason(plan(packed))
    assert "--load-format dummy" in reason(plan("toy:granite", "--load-format", "dummy"))
    assert "weights_id" in reason(plan("toy:granite", "--kv-transfer-config", named))
    assert "not a toy or a folder" in reason(replace(plan(), model_path="org/model"))
    made = plan()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    assert "temporary folder" in reason(made)
