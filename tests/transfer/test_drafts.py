"""Gated DeltaNet with MTP, in its multimodal wrapper, at unequal TP."""

from contextlib import closing

import pytest

from hybridkv_checks import Workload, verify_transfer
from hybridkv_checks.compare.audit import TransferAudit
from tests.transfer.routed import audit_requests
from tests.transfer.support import DRAFT_NOTE, assert_clean, mtp, outcome, probed_pair

pytestmark = [pytest.mark.slow, pytest.mark.matrix]

DRAFT_LAYER = "mtp.layers.0.self_attn.attn"


@pytest.fixture(scope="module")
def switch(tmp_path_factory):
    (path := tmp_path_factory.mktemp("fault") / "name").write_text("")
    return path


@pytest.fixture(scope="module")
def launched(switch):
    env = {"FAULT_FILE": str(switch)}
    connector = "tests.transfer.faulty_drafts:FaultyDrafts"
    fields = {"prefill_env": env, "decode_env": env, "vllm_args": mtp(2), "router": True}
    with probed_pair("toy:qwen3.5", connector, decode_tp=2, **fields) as pair:
        yield pair


@pytest.fixture
def pair(launched, switch):
    switch.write_text("")
    return launched


def test_every_edge_passes(pair):
    report = verify_transfer(pair, Workload(allow=["padded-one-token-prompt"]))
    assert outcome(report) == ("pass", ["known-bug-allowed", DRAFT_NOTE])
    assert report.findings[1].where["layers"] == [DRAFT_LAYER]
    assert report.evidence["paths"]["accepted draft"] and report.evidence["paths"]["rejected draft"]
    lengths = {row["prompt_tokens"] for row in report.evidence["by_request"]}
    assert {3, 4, *report.environment["decode"]["block_sizes"]} <= lengths


def test_snapshots_agree_with_transformers(pair, tmp_path):
    from tests.transfer.witness import check_against_transformers

    names = ("k", "v", "draft.k", "draft.v", "conv.q", "conv.k", "conv.v", "ssm")
    checked = check_against_transformers(pair, tmp_path)
    assert checked["decode"] == {(name, rank) for name in names for rank in (0, 1)}


def test_scratch_taps_are_not_live(pair, switch):
    switch.write_text("scratch-taps")
    assert_clean(verify_transfer(pair, Workload(lengths=[40])), DRAFT_NOTE)


@pytest.mark.parametrize(
    ("fault", "code", "place"),
    [
        ("conv-k", "transfer-mismatch", {"part": "conv.k", "pattern": "other-address"}),
        ("draft-last-slot", "transfer-mismatch", {"layer": DRAFT_LAYER, "tokens": [38, 39]}),
        ("placeholders-in-state", "continuation-mismatch", {"part": "conv.q"}),
    ],
)
def test_faults_are_located(pair, switch, fault, code, place):
    switch.write_text(fault)
    report = verify_transfer(pair, Workload(lengths=[40]))
    assert outcome(report) == ("fail", [code, DRAFT_NOTE])
    assert {key: report.findings[0].where[key] for key in place} == place


def test_routed_requests_are_audited(pair, switch):
    bodies = [{"prompt": [30 + n] * 40, "max_tokens": 6, "temperature": 1} for n in range(6)]
    with closing(TransferAudit(pair, 1 << 30)) as audit:
        healthy = audit_requests(pair, audit, bodies[:5], in_flight=3)
        switch.write_text("draft-last-slot")
        (damaged,) = audit_requests(pair, audit, bodies[5:])
        assert audit.coverage.gaps() == []
    assert {(o.moved, o.state, o.finding) for o in healthy} == {("pass", "pass", None)}
    assert (damaged.state, damaged.finding.where["layer"]) == ("fail", DRAFT_LAYER)
