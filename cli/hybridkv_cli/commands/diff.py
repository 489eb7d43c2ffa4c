"""`hybridkv diff`."""

from pathlib import Path
from typing import Annotated

import typer

from hybridkv.errors import UsageError
from hybridkv_checks import diff_captures
from hybridkv_cli.check import run_check
from hybridkv_cli.options import OutputOptions


def diff(
    a: Annotated[Path, typer.Argument(metavar="A", help="The capture that is taken as right.")],
    b: Annotated[Path, typer.Argument(metavar="B", help="The capture to check.")],
    output: OutputOptions,
) -> None:
    """Compare two saved captures byte for byte, with no engine.

    A capture is one request's cache state, as one engine held it.
    To save some, run `hybridkv verify-transfer --save`.
    """
    for path in (a, b):
        if not path.exists():
            raise UsageError(f"There is no file {path}.")
    run_check("diff", output, lambda run: diff_captures(a, b))
