"""Models of real widths, planned for a GPU from config.json alone."""

import json

import pytest

from hybridkv.launch import PairConfig
from hybridkv_checks.layout.setup import set_up
from hybridkv_cli.main import main
from tests.layout import configs
from tests.layout.configs import NANO, NANO_FLAGS, model_folder
from tests.layout.support import codes, plan_all, report_of

pytestmark = pytest.mark.slow

MTP = ("--speculative-config", '{"method": "mtp", "num_speculative_tokens": 2}')
BACKOFF = (
    "--kv-transfer-config",
    '{"kv_connector_extra_config": {"mamba_checkpoint_backoff": true}}',
)
INDEXER = {
    "architectures": ["DeepseekV32ForCausalLM"],
    "model_type": "deepseek_v32",
    "q_lora_rank": 512,
    "index_topk": 2048,
}
STAGES = ("--pipeline-parallel-size", "2")
SERVER_FLAGS = ("--reasoning-parser", "deepseek_r1", "--tool-call-parser", "hermes")


@pytest.fixture(scope="module")
def plans(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    models = {
        "fp8": (model_folder(folder, "fp8", NANO, configs.FP8_CHECKPOINT), ()),
        "gdn": (model_folder(folder, "gdn", configs.GATED_DELTA_NET), MTP),
        "mla": (model_folder(folder, "mla", configs.MLA), SERVER_FLAGS),
        "sparse": (model_folder(folder, "sparse", configs.MLA | INDEXER), ("--block-size", "128")),
        "stages": (model_folder(folder, "stages", configs.GATED_DELTA_NET), (*MTP, *STAGES)),
        "conv": (model_folder(folder, "conv", configs.SHORT_CONV), ()),
    }
    commands = {
        name: set_up(PairConfig(model=path, vllm_args=flags), "10.0").commands[0]
        for name, (path, flags) in models.items()
    }
    pushing = PairConfig(model=models["mla"][0], connector="nixl-push", decode_args=BACKOFF)
    commands |= {f"pushing-{it.role}": it for it in set_up(pushing, "10.0").commands}
    return plan_all(commands, (10, 0), folder)


def parts_of(plan, kind):
    page = next(page for group, page in plan.pages if group.kind == kind)
    return {part.name: part for part in page.parts}


def test_nemotron_3_nano_has_the_pages_that_an_engine_of_its_widths_has(tmp_path, capsys):
    words = [
        "layout",
        model_folder(tmp_path, "nano", NANO),
        "--decode-tp",
        "4",
        "--lengths",
        "1001",
    ]
    options = ["--compute-capability", "9.0", "--json", "--out", str(tmp_path / "out")]
    assert main([*words, *options, "--", *NANO_FLAGS]) == 0
    report = json.loads(capsys.readouterr().out)
    evidence = report["evidence"]
    *state, attention = evidence["groups"]
    assert [len(group["layers"]) for group in evidence["groups"]] == [6, 6, 6, 5, 6]
    assert (attention["block_size"], attention["padding_bytes"]) == (1088, 0)
    assert {group["page_bytes"] for group in evidence["groups"]} == {1_114_112}
    assert {group["page_bytes"] - group["padding_bytes"] for group in state} == {1_085_440}
    shapes = {part["name"]: part["shape"] for part in state[0]["pages"][0]["parts"]}
    conv = {"conv.x": [4096, 3], "conv.B": [1024, 3], "conv.C": [1024, 3]}
    assert shapes == {**conv, "ssm": [64, 64, 128]}
    assert evidence["attention_backend"] == "FLASH_ATTN"
    assert [len(layers) for layers in evidence["engines"]["prefill"]["overlays"]] == [5] * 5 + [4]

    # At TP 4, each of the two KV heads is on two ranks.
    assert evidence["prompts"][0]["bytes"] == 23 * 1_085_440 + 6 * 1000 * 4 * 128 * 2 * 2
    assert evidence["engines"]["decode"]["groups"][-1]["block_size"] == 576
    assert "planned-as-cuda" in [finding["code"] for finding in report["findings"]]
    assert {"report.json", "junit.xml", "decode.log"} < {p.name for p in tmp_path.glob("out/*")}


def test_an_fp8_checkpoint_keeps_its_kv_dtype_and_flashinfer_splits_its_blocks(plans):
    plan = plans["fp8"]
    attention = plan.groups[-1]
    assert plan.attention_backends == ["FLASHINFER"]
    assert (attention.block_size, attention.kernel_block_size) == (4224, 128)
    keys = parts_of(plan, "full-attention")["k"]
    assert (keys.item_bytes, keys.shape) == (1, (33, 2, 128, 128))
    assert "fp32-state-over-narrow-kv" in codes(report_of(plan))


def test_gated_delta_net_has_q_k_and_v_and_its_draft_adds_a_layer_and_taps(plans):
    plan = plans["gdn"]
    parts = parts_of(plan, "recurrent")
    conv = {"conv.q": (2048, 5), "conv.k": (2048, 5), "conv.v": (4096, 5)}
    assert {name: part.shape for name, part in parts.items()} == {**conv, "ssm": (32, 128, 128)}
    assert parts["conv.v"].live_bytes == 4096 * 3 * 2
    assert sum(len(group.layers) for group in plan.groups) == 5
    report = report_of(plan)
    assert report.verdict == "pass"
    assert report.evidence["transfer"]["outcome"] == "possible"
    assert len(plan.draft_layers) == 1 and "mtp" in plan.draft_layers[0]
    assert {(g.kind == "recurrent", g.scratch_blocks) for g in plan.groups} == {
        (True, 2),
        (False, 0),
    }


def test_mla_is_a_latent_and_a_rotated_key(plans):
    report = report_of(plans["mla"], lengths=[11])
    parts = parts_of(plans["mla"], "full-attention")
    assert {name: (p.offset, p.shape[-1]) for name, p in parts.items()} == {
        "latent": (0, 512),
        "rope": (1024, 64),
    }
    assert report.evidence["prompts"][0]["bytes"] == 4 * 10 * (512 + 64) * 2


def test_an_indexers_scales_follow_the_keys_of_each_kernel_block(plans):
    parts = {part.name: part for _, page in plans["sparse"].pages for part in page.parts}
    assert sorted(parts) == ["index", "index.scale", "latent", "rope"]
    keys, scales = parts["index"], parts["index.scale"]
    assert (keys.shape, keys.strides[0], keys.strides[2]) == ((2, 1, 64, 128), 64 * 132, 128)
    assert (scales.offset, scales.strides[2], scales.dtype) == (64 * 128, 4, "ue8m0x4")
    moved = report_of(plans["sparse"], lengths=[11]).evidence["prompts"][0]["bytes"]
    assert moved == 4 * 10 * ((512 + 64) * 2 + 132)


def test_a_pipeline_deals_out_the_same_layers_and_ends_with_the_draft(plans):
    whole, staged = plans["gdn"], plans["stages"]
    first, last = (set(stage.layers) for stage in staged.stages)
    assert first and first.isdisjoint(last) and last > set(whole.draft_layers)
    assert first | last == {layer for group in whole.groups for layer in group.layers}
    assert {page.parts for _, page in staged.pages} == {page.parts for _, page in whole.pages}
    assert "speculative decoding" in staged.connector.refusal


def test_short_conv_is_one_part(plans):
    assert parts_of(plans["conv"], "recurrent")["conv"].shape == (2048, 2)


def test_a_model_that_cannot_be_built_exits_3_with_the_cause(tmp_path, capsys):
    broken = {key: value for key, value in configs.SHORT_CONV.items() if key != "conv_dim"}
    words = ["layout", model_folder(tmp_path, "broken", broken), "--compute-capability", "9.0"]
    assert main([*words, "--out", str(tmp_path)]) == 3
    shown = capsys.readouterr().out
    assert "no attribute 'conv_dim'" in shown
    assert "Traceback" not in shown
    assert "Traceback" in (tmp_path / "prefill.log").read_text()


def test_nixl_push_is_judged_by_what_its_handshake_hashes(plans):
    transfer = report_of(plans["pushing-prefill"], plans["pushing-decode"]).evidence["transfer"]
    assert transfer["outcome"] == "impossible"
    (reason,) = transfer["reasons"]
    assert reason.endswith(
        "mamba_checkpoint_backoff is False on P and True on D (nixl-same-settings)."
    )
