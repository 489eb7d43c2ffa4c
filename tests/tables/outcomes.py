"""Reads what a scan's report says."""


def only_error(report):
    errors = [finding for finding in report.findings if finding.severity == "error"]
    assert report.verdict == "fail"
    assert len(errors) == 1, [error.code for error in errors]
    assert "fail" in [check.status for check in report.checks]
    return errors[0]


def errors(report):
    return [finding.code for finding in report.findings if finding.severity == "error"]


def statuses(report):
    return {check.name: check.status for check in report.checks}
