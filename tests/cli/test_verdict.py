"""How a report reads in a pipe and in a terminal of 80 columns."""

import re

import pytest
import typer

from hybridkv_checks.report.records import Check
from hybridkv_cli import verdict
from hybridkv_cli.console import _PlainConsole
from hybridkv_cli.pages import draw_layout
from tests.report.samples import one_of_each

PASTED = "`pip install --force-reinstall --no-deps nixl nixl-cu12 nixl-cu13`"


@pytest.fixture
def on_terminal(monkeypatch, capsys):
    def lines_of(report):
        monkeypatch.setenv("FORCE_COLOR", "1")
        console = _PlainConsole(stderr=False)
        console.size = (80, 25)
        monkeypatch.setattr(verdict, "stdout", console)
        verdict.print_report(report)
        return re.sub("\x1b\\[[0-9;]*m", "", capsys.readouterr().out).splitlines()

    return lines_of


def test_a_pipe_gets_the_verdict_then_the_difference_then_the_hint(capsys):
    report = one_of_each()["verify-transfer"]
    verdict.print_report(report)
    (finding,) = report.findings
    lines = capsys.readouterr().out.splitlines()
    told = [f"  {line}" for line in (*finding.details, f"hint: {finding.hint}")]
    assert lines[: 3 + len(told)] == [f"FAIL  {report.summary}", "", f"error {finding.code}", *told]
    passed = [check.name for check in report.checks if check.status == "pass"]
    assert "recompute" in passed
    assert f"  Passed: {', '.join(passed[:-1])} and {passed[-1]}" in lines


def test_layout_prints_its_verdict_above_its_pages(tmp_path, capsys):
    with pytest.raises(typer.Exit):
        verdict.finish(one_of_each()["layout"], tmp_path, as_json=False, drawing=draw_layout)
    shown = capsys.readouterr().out
    assert shown.startswith("PASS") and "Pages to scale" in shown


def test_a_check_that_was_not_made_is_never_folded_away(capsys):
    report = one_of_each()["verify-transfer"]
    report.checks.append(Check(name="drafts", status="not-checked", summary="no probe"))
    verdict.print_report(report)
    assert re.search("drafts +not-checked +no probe", capsys.readouterr().out)


@pytest.mark.parametrize("name", ["verify-transfer", "scan-tables", "layout", "selftest", "sweep"])
def test_a_terminal_gets_the_same_words_within_its_width(name, on_terminal, capsys):
    report = one_of_each()[name]
    report.checks.append(Check(name="a long name " * 4, status="fail", summary="word " * 30))
    verdict.print_report(report)
    piped = capsys.readouterr().out
    lines = on_terminal(report)
    assert max(map(len, lines)) <= 80
    assert " ".join(lines).split() == piped.split()


def test_a_command_to_paste_stays_on_one_line(on_terminal):
    report = one_of_each()["verify-transfer"]
    report.findings[0].hint = f"If that does not help either, run {PASTED}."
    assert f"    {PASTED}." in on_terminal(report)
