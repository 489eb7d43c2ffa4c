"""vLLM's own connector in other set-ups: where it is right, where it refuses, and its two bugs."""

import json
import re
from pathlib import Path
from xml.etree import ElementTree

import httpx
import pytest

from hybridkv.compat.known_bugs import KNOWN_BUGS
from hybridkv.compat.releases import installed_vllm
from hybridkv_checks import Prompt, Workload, verify_transfer
from tests.cli.support import run_for_report
from tests.transfer.support import SMOLLM, assert_clean, download_or_skip, outcome, probed_pair

pytestmark = pytest.mark.slow

GSM8K = Path(__file__).parents[3] / "shared/data/gsm8k/test.jsonl"
ALL_PARTS = ("k", "v", "conv.x", "conv.B", "conv.C", "ssm")


def run_command(line, out):
    code, report = run_for_report("verify-transfer", "--device", "cpu", "--out", out, *line.split())
    assert report == json.loads((out / "report.json").read_text())
    return code, report


@pytest.mark.matrix
def test_granite_passes_at_unequal_tp_with_a_replicated_kv_head(tmp_path):
    from tests.transfer.witness import check_against_transformers

    with probed_pair("toy:granite", decode_tp=2) as pair:
        report = verify_transfer(pair)
        checked = check_against_transformers(pair, tmp_path)
    assert_clean(report)
    assert report.evidence["comparisons"]["continuation"]["tolerance"] > 0
    assert all(row["limit"] < 1e-4 for row in report.evidence["tolerance"].values())
    assert checked["decode"] == {(name, rank) for name in ALL_PARTS for rank in (0, 1)}


@pytest.mark.matrix
def test_bfloat16_passes_from_tp_2_without_prefix_caching():
    flags = ("--no-enable-prefix-caching", "--dtype", "bfloat16")
    with probed_pair(prefill_tp=2, vllm_args=flags) as pair:
        report = verify_transfer(pair, Workload(concurrency=4))
    assert_clean(report)
    assert not report.environment["decode"]["prefix_caching"]


@pytest.mark.matrix
def test_a_set_up_that_the_connector_refuses_exits_3_with_its_reason(tmp_path):
    line = "toy:gemma3 --connector nixl --lengths 40 --prefill-args=--block-size=32"
    code, report = run_command(line, tmp_path)
    assert (code, report["findings"][0]["code"]) == (3, "connector-refused")
    assert "block" in report["summary"].lower()


@pytest.mark.every_release
@pytest.mark.skipif(
    not KNOWN_BUGS["nixl-copied-groups"].may_be_in(installed_vllm()), reason="this vLLM has the fix"
)
def test_falcon_h1_gets_half_of_b_and_c_at_unequal_tp(tmp_path):
    code, report = run_command("toy:falcon-h1 --connector nixl --decode-tp 2", tmp_path)
    (finding,) = report["findings"]
    assert (code, finding["code"]) == (1, "transfer-mismatch")
    wrong = [(entry["rank"], entry["part"]) for entry in finding["where"]["affected"]]
    assert wrong == [(0, "conv.C"), (1, "conv.B"), (1, "conv.C")]
    assert "all else is exact, and the connector reported no failed transfer" in finding["message"]


def test_a_bug_of_the_connector_exits_1_and_reaches_junit(tmp_path):
    code, report = run_command("toy:gemma3 --connector nixl --lengths 78,79", tmp_path)
    (finding,) = report["findings"]
    assert (code, finding["code"], finding["where"]["lengths"]) == (1, "live-entry-null", [79])
    failure = ElementTree.parse(tmp_path / "junit.xml").find("*/testcase/failure")
    assert failure.get("message") == finding["message"]


@pytest.mark.matrix
def test_gemma3_reads_the_null_block_at_a_windows_edge(tmp_path):
    from tests.transfer.witness import check_against_transformers

    with probed_pair("toy:gemma3", decode_args=("--no-async-scheduling",)) as pair:
        edges = verify_transfer(pair, Workload(lengths=[63, 78, 79, 80, 126, 127, 128]))
        neighbours = verify_transfer(pair, Workload(lengths=[78, 80, 126, 128]))
        checked = check_against_transformers(pair, tmp_path)
    assert outcome(edges) == ("fail", ["live-entry-null"])
    assert edges.findings[0].where["lengths"] == [79, 127]
    assert edges.findings[0].where["tokens"] == [15, 16]
    assert edges.evidence["comparisons"]["transfer"]["differing_bytes"] == 0
    for row in edges.evidence["by_request"]:
        assert (row["logprob_error"] > 1e-3) == (row["prompt_tokens"] in (79, 127))
    assert_clean(neighbours)
    assert checked["decode"] == {("k", 0), ("v", 0)}


@pytest.mark.matrix
def test_a_pretrained_model_passes_on_real_text_with_unequal_blocks():
    if not GSM8K.exists():
        pytest.skip("needs the gsm8k questions in ../shared")
    download_or_skip(SMOLLM)
    questions = [json.loads(line)["question"] for line in GSM8K.read_text().splitlines()[:3]]
    prompts = [Prompt(f"question {i}", text) for i, text in enumerate(questions)]
    with probed_pair(
        SMOLLM, vllm_args=("--block-size", "16"), decode_args=("--block-size", "32")
    ) as pair:
        report = verify_transfer(pair, Workload(prompts=prompts))
    assert_clean(report)
    assert report.environment["prefill"]["block_sizes"] == [16]
    assert report.environment["decode"]["block_sizes"] == [32]


@pytest.mark.matrix
def test_engines_with_other_settings_do_not_set_their_own_tolerance():
    flags = ("--hf-overrides", '{"rms_norm_eps": 0.01}')
    with probed_pair("toy:gemma3", prefill_args=flags) as pair:
        report = verify_transfer(pair, Workload(lengths=[40, 100]))
    assert outcome(report) == ("fail", ["engines-disagree"])
    assert report.evidence["comparisons"]["transfer"]["differing_bytes"] == 0


@pytest.mark.matrix
def test_preemption_on_prefill_raises_no_alarm():
    flags = "--num-gpu-blocks-override 20 --max-num-batched-tokens 100 --max-model-len 512"
    flags += " --long-prefill-token-threshold 40"
    with probed_pair(prefill_args=tuple(flags.split())) as pair:
        lengths = [400, 30, 300, 50, 35, 127, 25, 70, 38]
        report = verify_transfer(pair, Workload(lengths=lengths, concurrency=8, requests=54))
        metrics = httpx.get(f"{pair.prefill_url}/metrics", trust_env=False).text
    assert_clean(report)
    assert float(re.search(r"^vllm:num_preemptions_total\S* (.*)", metrics, re.M)[1]) > 0
