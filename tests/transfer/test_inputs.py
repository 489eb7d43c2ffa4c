"""Adapters and images, across a transfer and in one engine's caches."""

from contextlib import contextmanager

import pytest

from hybridkv.launch import attach
from hybridkv.toys import get_toy
from hybridkv_checks import Workload, verify_cache, verify_transfer
from tests.cache.test_own_engines import write_adapter
from tests.transfer.support import assert_clean, outcome, probed_pair

pytestmark = pytest.mark.slow

TOY = "qwen3.5-vision"
INSIDE = "transfer of a prompt that an image ends"


@contextmanager
def undoable(folder, *flags, **fields):
    (switch := folder / "fix").write_text("")
    env = {"UNDONE_FIX": str(switch)}
    fields |= (
        {"decode_env": env} if "one_engine" in fields else {"prefill_env": env, "decode_env": env}
    )
    with probed_pair(f"toy:{TOY}", vllm_args=flags, **fields) as engines:
        yield engines, switch


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder, names = tmp_path_factory.mktemp("inputs"), ("one", "two")
    for seed, name in enumerate(names):
        write_adapter(folder / name, get_toy(TOY).build(), seed)
    adapters = "--enable-lora", "--lora-modules", *(f"{name}={folder / name}" for name in names)
    with undoable(folder, *adapters, connector="tests.cache.undone:HybridKVConnector") as running:
        yield running


def test_adapters_and_images_cross_the_transfer(pair):
    engines, switch = pair
    switch.write_text("")
    report = verify_transfer(engines)
    assert_clean(report)
    paths = report.evidence["paths"]
    assert (paths["another adapter"], paths[INSIDE]) == (6, 2)
    assert paths["image"] > paths["hit on an image"] > 0


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("fix", "label"), [("images' keys", "another image"), ("adapters' keys", "under an adapter")]
)
def test_state_of_another_image_or_adapter_fails_a_transfer(pair, fix, label):
    engines, switch = pair
    switch.write_text(fix)
    report = verify_transfer(engines)
    assert (report.verdict, report.findings[0].code) == ("fail", "restored-mismatch")
    assert report.findings[0].where["cause"] == "other-tokens"
    assert label in report.findings[0].text()


@pytest.mark.matrix
def test_running_engines_get_adapters_and_only_closed_images(pair):
    engines, switch = pair
    switch.write_text("")
    urls = engines.prefill_url, engines.decode_url
    report = verify_transfer(attach(*urls, probe_token=engines.probe_token))
    assert_clean(report)
    assert report.evidence["paths"]["image"] and INSIDE not in report.evidence["paths"]
    report = verify_transfer(attach(*urls, http_only=True))
    assert outcome(report) == ("pass", ["probe-absent"])
    assert report.evidence["paths"]["another adapter"] == 6


@pytest.mark.matrix
def test_an_image_shares_no_cached_state_with_another(tmp_path):
    offloader = "tests.cache.undone:OffloadingConnector"
    with undoable(tmp_path, one_engine=True, offloader=offloader) as (engine, switch):
        workload = Workload(scenarios=["images"])
        report = verify_cache(engine, workload)
        assert outcome(report) == ("pass", []), report.summary
        assert report.evidence["paths"]["hit on an image"]
        switch.write_text("images' keys")
        (finding, *_) = verify_cache(engine, workload).findings
    assert (finding.code, finding.where["cause"]) == ("restored-mismatch", "other-tokens")
    assert "with another image" in finding.text()


@pytest.mark.matrix
@pytest.mark.parametrize(("toy", "drafter"), [("nemotron-h", "eagle3"), ("qwen3.5", "dflash")])
def test_a_drafters_state_crosses_the_transfer(toy, drafter):
    drafts = "--speculative-config", f'{{"model": "toy:{drafter}", "num_speculative_tokens": 2}}'
    with probed_pair(f"toy:{toy}", "bundled", vllm_args=drafts) as engines:
        report = verify_transfer(engines, Workload(lengths=[40, 64, 65, 150], concurrency=2))
    assert_clean(report, "draft-slot-not-recomputed")
    assert report.evidence["paths"]["rejected draft"]
