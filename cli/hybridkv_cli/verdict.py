"""Shows a report, and ends the command with its exit code."""

from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

import typer
from rich.text import Text

from hybridkv_checks import Report, write_report, write_share
from hybridkv_checks.report.against import Baseline, judge_against
from hybridkv_checks.report.records import Finding
from hybridkv_checks.report.writers import text
from hybridkv_checks.report.writers.text import visible
from hybridkv_checks.wording import listed
from hybridkv_cli.console import stderr, stdout
from hybridkv_cli.exit_codes import ExitCode

# A drawing prints what a command shows of its evidence, such as layout's pages.
Drawing = Callable[[Report], None]

# With less room than this beside it, a check's summary goes on a line of its own.
_NARROWEST_SUMMARY = 36
_CODES = {"pass": ExitCode.PASS, "fail": ExitCode.FAIL, "inconclusive": ExitCode.INCONCLUSIVE}
_STYLES = {
    **dict.fromkeys(("pass", "fixed"), "green"),
    **dict.fromkeys(("fail", "error", "new error"), "red"),
    **dict.fromkeys(("note", "new note", "known note", "not-applicable"), "dim"),
}


def finish(
    report: Report,
    folder: Path,
    as_json: bool,
    interrupted: bool = False,
    baseline: Baseline | None = None,
    share: bool = False,
    drawing: Drawing | None = None,
) -> NoReturn:
    """Prints the report before it writes it, so that a full disk does not cost the result."""
    if baseline is not None:
        try:
            report = judge_against(report, baseline)
        except Exception:
            write_report(report, folder)
            stderr.print(f"The report, without --against, is in {folder}")
            raise
    try:
        if as_json:
            stdout.print(report.to_json())
        else:
            if stderr.is_terminal:
                stderr.print()  # This parts the verdict from the progress lines.
            print_report(report)
            if drawing:
                drawing(report)
    finally:
        write_report(report, folder)
    if stderr.is_terminal:
        stderr.print()
    stderr.print(f"The report is in {folder}")
    if share:
        stderr.print(f"A bug report to share is in {write_share(report, folder)}")
    raise typer.Exit(ExitCode.INTERRUPTED if interrupted else _CODES[report.verdict])


def print_report(report: Report) -> None:
    """Prints the verdict, then each finding with what to do about it, and the checks last."""
    verdict = _styled(report.verdict.upper())
    stdout.paragraph(verdict, f"  {report.summary}", hang=len(verdict) + 2)
    for caveat in text.caveats(report):
        stdout.paragraph(_styled(caveat))
    if comparison := text.comparison(report):
        stdout.paragraph(comparison)
    for finding in report.findings:
        _print_finding(finding, report)
    for fate, finding in text.gone(report):
        stdout.print()
        stdout.paragraph(_styled(fate), f" {finding.code}: {finding.message}", hang=2)
    if report.checks:
        stdout.print()
        _print_checks(report)
    if closing := list(
        filter(None, [text.paths_taken(report), text.tolerance(report), text.setting(report)])
    ):
        stdout.print()
        stdout.paragraph("\n".join(closing))


def _print_finding(finding: Finding, report: Report) -> None:
    message = "" if finding.message == report.summary else f": {finding.message}"
    stdout.print()
    stdout.paragraph(_styled(text.label(finding)), f" {finding.code}{message}", hang=2)
    for detail in filter(None, finding.details):
        stdout.paragraph(f"  {detail}", hang=4)
    if finding.hint:
        stdout.paragraph(Text("  hint: ", "bold"), finding.hint, hang=4)


def _print_checks(report: Report) -> None:
    """A pass shows all that it rests on. Other verdicts only name the checks that are in order."""
    in_order: dict[str, list[str]] = {"pass": [], "not-applicable": []}
    rows = []
    for check in report.checks:
        outcome = text.outcome(report, check)
        if report.verdict != "pass" and outcome in in_order:
            in_order[outcome].append(check.name)
        else:
            rows.append((visible(check.name), outcome, check.summary))

    name_width = max((len(name) for name, _, _ in rows), default=0)
    outcome_width = max((len(outcome) for _, outcome, _ in rows), default=0)
    stdout.print(Text("Checks", "bold"))
    for name, outcome, summary in rows:
        lead = Text.assemble(f"  {name:{name_width}}  ", _styled(f"{outcome:{outcome_width}}"))
        if stdout.is_terminal and stdout.width - len(lead) < _NARROWEST_SUMMARY:
            stdout.paragraph(f"  {name}  ", _styled(outcome), f"\n{summary}", hang=6)
        else:
            stdout.paragraph(lead, f"  {summary}", hang=len(lead) + 2)
    for outcome, heading in (("pass", "Passed"), ("not-applicable", "Not applicable")):
        if in_order[outcome]:
            stdout.paragraph(f"  {heading}: {listed(in_order[outcome], most=12)}", hang=4)


def _styled(word: str) -> Text:
    return Text(visible(word), style=f"bold {_STYLES.get(word.strip().lower(), 'yellow')}")
