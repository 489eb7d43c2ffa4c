import pytest

from hybridkv_checks import Finding
from hybridkv_checks.report.builder import CheckBuilder, ReportBuilder
from hybridkv_checks.report.evidence import Evidence, RequestRow
from hybridkv_checks.report.where import Where
from hybridkv_checks.report.writers.share import facts

ERROR = Finding.of("block-leak", "An error.")
GAP = Finding.of("not-exercised", "A gap.")
WARNING = Finding.of("scanned-as-guest", "A warning.")


@pytest.mark.parametrize(
    ("findings", "verdict", "summary"),
    [
        ([WARNING], "pass", "Fine."),
        ([WARNING, GAP], "inconclusive", "A gap."),
        ([WARNING, GAP, ERROR], "fail", "An error."),
    ],
)
def test_the_worst_finding_comes_first_and_decides(findings, verdict, summary):
    report = ReportBuilder(findings).conclude("diff", {}, passed="Fine.")
    assert (report.verdict, report.summary, report.findings) == (verdict, summary, findings[::-1])


@pytest.mark.parametrize(
    ("given", "findings", "status"),
    [
        ("pass", [WARNING], "pass"),
        ("pass", [GAP], "not-checked"),
        ("not-checked", [], "not-checked"),
        ("not-applicable", [GAP, ERROR], "fail"),
        ("fail", [GAP], "fail"),
    ],
)
def test_findings_can_only_worsen_a_checks_status(given, findings, status):
    assert CheckBuilder("drain", "", given, findings).check().status == status


def test_a_checks_findings_reach_the_report_under_its_name():
    builder = ReportBuilder()
    with builder.check("drain", "One block stayed held.") as check:
        check.add("block-leak", "An error.", where={"block": 3})
    report = builder.conclude("scan-tables", {}, passed="")
    assert report.findings[0].where == {"block": 3, "check": "drain"}
    assert (report.verdict, report.checks[0].status) == ("fail", "fail")


@pytest.mark.parametrize(
    ("shared", "declared"),
    [(facts.WHERE, Where), (facts.COUNTS, Evidence), (facts.REQUEST, RequestRow)],
)
def test_every_key_that_may_be_shared_is_declared(shared, declared):
    assert shared.keys() - declared.__annotations__.keys() == set()
