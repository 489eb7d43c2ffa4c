import json

import pytest

from hybridkv.compat.architectures import absence
from hybridkv.errors import UsageError
from hybridkv.launch import PairConfig, plan_pair
from hybridkv.launch.planning.flags import Flags
from hybridkv.launch.planning.models import twin_folder
from hybridkv_checks import plan_layout
from tests.layout.configs import NANO

JAMBA = {"architectures": ["JambaForCausalLM"], "model_type": "jamba", "mamba_d_state": 16}


@pytest.fixture
def folder_with(tmp_path, monkeypatch):
    monkeypatch.setenv("HYBRIDKV_CACHE", str(tmp_path / "cache"))

    def write(config):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return tmp_path

    return write


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"architectures": None}, "`architectures`"),
        ({"model_type": 3}, "`model_type`"),
        ({"num_hidden_layers": 10**9}, "`num_hidden_layers` must be a count from 1 to 1,024"),
        ({"hidden_size": "wide"}, "`hidden_size` must be a count"),
        ({"is_encoder_decoder": True}, "`is_encoder_decoder`"),
        (JAMBA, "has dropped JambaForCausalLM. The last release with it is 0.34.0"),
    ],
)
def test_what_the_config_alone_shows_is_refused_with_no_build(folder_with, change, named):
    folder = folder_with(NANO | change)
    with pytest.raises(UsageError, match=named):
        plan_pair(PairConfig(model=f"twin:{folder}", device="cpu"))
    assert not (folder / "cache").exists()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("", "needs a hub name or a folder"),
        ("toy:granite", "needs a hub name or a folder"),
        ("{folder}/gone", "does not exist"),
        ("{folder}", "has no config.json"),
    ],
)
def test_a_source_with_no_config_is_named(tmp_path, source, message):
    with pytest.raises(UsageError, match=message):
        plan_pair(PairConfig(model="twin:" + source.format(folder=tmp_path), device="cpu"))


def test_layout_names_an_architecture_that_vllm_has_dropped(folder_with):
    with pytest.raises(UsageError, match="this vLLM has dropped JambaForCausalLM"):
        plan_layout(PairConfig(model=str(folder_with(JAMBA))), compute_capability="9.0")


def test_an_architecture_that_vllm_never_had_is_told_from_one_that_it_has():
    assert absence(["NoSuchForCausalLM"]) == "this vLLM has never had NoSuchForCausalLM."
    assert absence(["NoSuchForCausalLM", "Gemma3ForCausalLM"]) is None


@pytest.mark.slow
def test_remote_code_never_runs_and_a_field_that_vllm_refuses_is_named(folder_with, tmp_path):
    (tmp_path / "remote.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = {
        "architectures": ["Qwen3ForCausalLM"],
        "model_type": "unheard_of",
        "auto_map": {"AutoConfig": "remote.Config", "AutoModelForCausalLM": "remote.Model"},
        "num_hidden_layers": 2,
        "hidden_size": 64,
        "num_attention_heads": 2,
        "vocab_size": 512,
    }
    with pytest.raises(UsageError, match="has no attribute 'max_position_embeddings'"):
        plan_pair(PairConfig(model=f"twin:{folder_with(config)}", device="cpu"))
    assert not (tmp_path / "ran").exists()


def test_a_cache_type_in_modelopts_own_file_makes_another_twin(folder_with):
    name = f"twin:{(folder := folder_with(NANO))}"
    plain = twin_folder(name, Flags.parse([]))
    quantization = {"quantization": {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8"}}
    (folder / "hf_quant_config.json").write_text(json.dumps(quantization))
    assert twin_folder(name, Flags.parse([])) != plain
