import json
import shlex

import pytest

from hybridkv.compat.known_bugs import KNOWN_BUGS
from hybridkv.launch import PairConfig, launch_pair, plan_pair
from hybridkv_checks import Workload, verify_transfer
from hybridkv_checks.report.writers.text import caveats
from tests.host.forking import on_host, use_torch_kernels
from tests.layout.configs import NANO

pytestmark = pytest.mark.slow

# As published, this leaves most fields to its class's defaults.
GEMMA3 = {
    "architectures": ["Gemma3ForConditionalGeneration"],
    "model_type": "gemma3",
    "torch_dtype": "bfloat16",
    "text_config": {
        "model_type": "gemma3_text",
        "hidden_size": 2560,
        "intermediate_size": 10240,
        "num_hidden_layers": 34,
        "sliding_window": 1024,
    },
}


def twin_of(config, folder, **settings):
    (folder / "config.json").write_text(json.dumps(config))
    settings = {"device": "cpu", "probe": True, "router": False} | settings
    return plan_pair(PairConfig(model=f"twin:{folder}", **settings))


def test_a_twin_keeps_the_geometry_and_is_one_model_at_any_tp(tmp_path):
    plan = twin_of(NANO, tmp_path, decode_tp=2)
    lost = [trait.name for trait in plan.twin.traits if not trait.kept]
    assert lost == ["widths, weights and tokenizer"]
    assert set(plan.twin.effects) == {"Mamba2 conv", "Mamba2 ssm", "attention"}
    with launch_pair(plan, tmp_path / "logs") as pair:
        report = verify_transfer(pair, Workload(lengths=[40, plan.twin.scale.block + 1]))
    assert report.verdict == "pass", report.summary
    (caveat, *_) = caveats(report)
    assert caveat.startswith(f"This was a twin of {tmp_path}")


def test_a_twin_of_gemma_shows_the_bug_at_a_windows_edge_and_where_to_look_for_it(tmp_path):
    plan = twin_of(GEMMA3, tmp_path, connector="nixl", vllm_args=("--block-size", "16"))
    with launch_pair(plan, tmp_path / "logs") as pair:
        report = verify_transfer(pair, Workload(lengths=[70, 79]))
    assert report.verdict == "fail"
    assert report.findings[0].where["prompt_tokens"] == 64 + 16 - 1
    command = shlex.split(caveats(report)[1].split("`")[1])
    assert command[:3] == ["hybridkv", "verify-transfer", str(tmp_path)]
    assert command[command.index("--lengths") + 1] == str(1024 + 16 - 1)
    assert command[command.index("--device") + 1] == "cuda"
    assert command[-3:] == ["--", "--block-size", "16"]


@pytest.mark.matrix
def test_a_twin_of_falcon_has_its_one_group_copied_to_each_rank(tmp_path):
    config = {"architectures": ["FalconH1ForCausalLM"], "model_type": "falcon_h1"}
    plan = twin_of(config | {"dtype": "bfloat16"}, tmp_path, connector="nixl", decode_tp=2)
    with launch_pair(plan, tmp_path / "logs") as pair:
        report = verify_transfer(pair, Workload(lengths=[40]))
    bugs = [name for finding in report.findings for name in finding.where.get("known_bugs", ())]
    has_the_bug = KNOWN_BUGS["nixl-copied-groups"].may_be_in(plan.vllm_version)
    expected = ("fail", ["nixl-copied-groups"]) if has_the_bug else ("pass", [])
    assert (report.verdict, bugs) == expected, report.summary


@on_host
def test_a_model_that_ignores_a_kind_of_its_state_fails_the_proof():
    import shutil
    import tempfile
    from pathlib import Path
    from types import SimpleNamespace

    from safetensors.torch import load_file, save_file

    from hybridkv.toys import get_toy
    from hybridkv.twins.engine.proof import effects_of_state
    from hybridkv.twins.records import CannotTwin, Scale

    use_torch_kernels()
    toy = get_toy("gemma3")
    windowed = SimpleNamespace(kind="sliding-window")
    names = [f"model.layers.{index}.self_attn.attn" for index in (0, 2)]
    plan = SimpleNamespace(
        pages=[(windowed, SimpleNamespace(family="attention", layers=names, parts=[]))]
    )
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(shutil.copytree(toy.build(), f"{scratch}/deaf"))
        weights = load_file(folder / "model.safetensors")
        for index in (0, 2):
            weights[f"model.layers.{index}.self_attn.o_proj.weight"].zero_()
        save_file(weights, folder / "model.safetensors")
        with pytest.raises(CannotTwin, match="erasing its windowed attention state moves"):
            effects_of_state(folder, toy.serve_args, plan, Scale(16, 64))
