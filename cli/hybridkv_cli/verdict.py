"""Shows a report, and ends the command with its exit code."""

from pathlib import Path
from typing import NoReturn

import typer
from rich.text import Text

from hybridkv_checks import Report, write_report, write_share
from hybridkv_checks.report.against import Baseline, judge_against
from hybridkv_checks.report.writers import text
from hybridkv_checks.report.writers.text import visible
from hybridkv_cli.console import stderr, stdout
from hybridkv_cli.exit_codes import ExitCode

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
) -> NoReturn:
    """Prints before it writes, so that a full disk does not cost the result."""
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
            _print(report)
    finally:
        write_report(report, folder)
    stderr.print(f"The report is in {folder}")
    if share:
        stderr.print(f"A bug report to share is in {write_share(report, folder)}")
    raise typer.Exit(ExitCode.INTERRUPTED if interrupted else _CODES[report.verdict])


def _print(report: Report) -> None:
    _line("\n", _styled(report.verdict.upper()), f"  {report.summary}")
    for caveat in text.caveats(report):
        _line(_styled(caveat))
    if comparison := text.comparison(report):
        _line(comparison)
    for finding in report.findings:
        message = f": {finding.message}" * (finding.message != report.summary)
        _line("\n", _styled(text.label(finding)), f" {finding.code}{message}")
        for line in filter(None, [*finding.details, finding.hint]):
            _line(f"  {line}")
    for fate, finding in text.gone(report):
        _line("\n", _styled(fate), f" {finding.code}: {finding.message}")
    stdout.print()
    outcomes = [text.outcome(report, check) for check in report.checks]
    width = max((len(check.name) for check in report.checks), default=0)
    for check, outcome in zip(report.checks, outcomes, strict=True):
        padding = " " * (max(map(len, outcomes)) - len(outcome))
        _line(f"  {check.name:{width}}  ", _styled(outcome), f"{padding}  {check.summary}")
    if tolerance := report.evidence.get("tolerance"):
        _line("\nTolerance, as a share of each head's largest value:")
        width = max(map(len, tolerance))
        for layer, row in tolerance.items():
            _line(f"  {layer:{width}}  {row['limit']:.1e}  (healthy runs: {row['noise']:.1e})")
    if setting := text.setting(report):
        _line(f"\n{setting}")


def _line(*pieces: str | Text) -> None:
    stdout.print(Text.assemble(*(visible(p) if isinstance(p, str) else p for p in pieces)))


def _styled(word: str) -> Text:
    return Text(visible(word), style=f"bold {_STYLES.get(word.lower(), 'yellow')}")
