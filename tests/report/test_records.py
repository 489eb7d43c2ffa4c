import json
from xml.etree import ElementTree

import pytest

from hybridkv.errors import UsageError
from hybridkv.launch import PairConfig, plan_pair
from hybridkv_checks import Check, Finding, load_report, write_report
from hybridkv_checks.report.builder import ReportBuilder
from hybridkv_checks.report.records import pair_environment

TEXT = '</failure> & "[red]" \x1b[0m é'


def report(findings=(), gaps=()):
    checks = [Check(name="bytes", status="not-checked", summary=TEXT)]
    builder = ReportBuilder([*findings, *gaps], checks)
    return builder.conclude("diff", {"model": TEXT}, passed="Fine.")


ERROR = Finding(code="a", severity="error", message=TEXT, details=[TEXT])
GAP = Finding(code="b", severity="warning", message=TEXT, gap=True)


@pytest.mark.parametrize(
    ("written", "verdict", "failures", "errors"),
    [
        (report(), "pass", "0", "0"),
        (report([ERROR], [GAP]), "fail", "1", "0"),
        (report([], [GAP]), "inconclusive", "0", "1"),
    ],
)
def test_junit_is_red_unless_the_verdict_is_a_pass(tmp_path, written, verdict, failures, errors):
    write_report(written, tmp_path)
    suite = ElementTree.parse(tmp_path / "junit.xml").find("testsuite")
    assert (written.verdict, suite.get("failures"), suite.get("errors")) == (
        verdict,
        failures,
        errors,
    )
    assert suite.find("*/skipped").get("message") == TEXT.replace("\x1b", "\\x1b")
    assert load_report(tmp_path / "report.json") == written


def test_schema_1_as_released_still_opens(tmp_path):
    finding = {
        "code": "a",
        "severity": "error",
        "message": "m",
        "hint": "h",
        "where": {"rank": 1},
        "details": ["d"],
    }
    stored = {
        "schema": 1,
        "command": "verify-transfer",
        "verdict": "fail",
        "summary": "m",
        "environment": {"device": "cpu"},
        "evidence": {"requests": 1},
        "checks": [{"name": "moved", "status": "pass", "summary": "1 passed"}],
        "findings": [finding],
    }
    (tmp_path / "r").write_text(json.dumps(stored))
    added = {"findings": [finding | {"gap": False, "standing": None}], "against": None}
    assert json.loads(load_report(tmp_path / "r").to_json()) == stored | added


@pytest.mark.parametrize(("text", "words"), [('{"schema": 2}', "schema 2"), ('{"sch', "cut off")])
def test_an_unreadable_report_is_refused(tmp_path, text, words):
    (tmp_path / "r").write_text(text)
    with pytest.raises(UsageError, match=words):
        load_report(tmp_path / "r")


def test_keys_stay_out_of_a_report():
    config = PairConfig(
        device="cpu", router=False, vllm_args=("--api-key", "hunter2", "--block-size", "32")
    )
    environment = pair_environment(plan_pair(config))
    assert environment["decode"]["flags"] == ["--block-size", "32"]
    assert "hunter2" not in json.dumps(environment)
