import json

import pytest

from hybridkv.faults import FAULTS
from hybridkv_checks import run_selftest
from hybridkv_cli.main import main
from tests.host.forking import opt_in

pytestmark = pytest.mark.slow

# These give every code of verify-transfer and verify-cache. tests/tables has each of a scan's.
SOME = [
    "success-wrong-bytes",
    "tp-reshard",
    "reused-block-race",
    "state-step-count",
    "state-delivered-twice",
    "decode-position-off",
    "late-logits-scaled",
    "transfer-bypassed",
    "stale-peer",
    "preempted-state-wiped",
    "draftless-step",
    "weights-drifted",
    "push-before-final",
    "store-damaged",
    "offloader-serves-nothing",
    "checkpoint-not-cached",
    "window-cutoff",
    "foreign-pool-ids",
]


@pytest.mark.parametrize("names", [SOME, opt_in(list(FAULTS))], ids=["some", "all"])
def test_each_planted_fault_is_caught_under_its_code(names, tmp_path):
    report = run_selftest(tmp_path, faults=names, healthy=0, device="cpu")
    assert report.verdict == "pass", "\n".join(finding.text() for finding in report.findings)
    rows = report.evidence["faults"]
    assert {row["fault"]: row["refused_as"] for row in rows if row["caught"]} == {
        name: FAULTS[name].refusal for name in names
    }
    steps = {row["fault"]: row["where"].get("step") for row in rows}
    # The first needs a step that accepted a draft before it, and the scenario preempts after 12.
    assert steps["draftless-step"] >= 3 and steps["preempted-state-wiped"] > 12
    assert 0 < report.evidence["faults_caught_by_output"] < len(names)


@pytest.mark.matrix
def test_plant_breaks_one_command_and_its_report_says_so(tmp_path, capsys):
    line = "verify-transfer --plant state-step-count --lengths 40 --device cpu --json --out"
    assert main([*line.split(), str(tmp_path)]) == 1
    report = json.loads(capsys.readouterr().out)
    assert [finding["code"] for finding in report["findings"]] == ["state-step-count"]
    assert report["environment"]["planted"] == "state-step-count"
