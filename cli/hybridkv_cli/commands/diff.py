"""`hybridkv diff`."""

from pathlib import Path
from typing import Annotated

import typer

from hybridkv.errors import UsageError
from hybridkv_checks import diff_captures
from hybridkv_checks.report.files import remove_report
from hybridkv_cli import options
from hybridkv_cli.verdict import finish


def diff(
    a: Annotated[Path, typer.Argument(metavar="A", help="The capture to expect.")],
    b: Annotated[Path, typer.Argument(metavar="B", help="The capture to judge.")],
    against: options.Against = None,
    out: options.Out = None,
    share: options.Share = False,
    as_json: options.Json = False,
) -> None:
    """Compare two captures from `verify-transfer --save` byte for byte, with no engine."""
    for path in (a, b):
        if not path.exists():
            raise UsageError(f"There is no file {path}.")
    baseline = options.load_baseline(against, "diff", {})
    if out is not None and out.is_dir():
        remove_report(out, keep=against)
    report = diff_captures(a, b)
    finish(report, options.run_folder(out, "diff"), as_json, baseline=baseline, share=share)
