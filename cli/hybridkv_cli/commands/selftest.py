"""`hybridkv selftest`."""

import json
from dataclasses import asdict
from typing import Annotated

import typer
from rich.text import Text

from hybridkv.faults import FAULTS
from hybridkv_checks import DEFAULT_HEALTHY_REQUESTS
from hybridkv_checks.report.files import remove_report
from hybridkv_cli import options
from hybridkv_cli.console import progress_printer, stdout
from hybridkv_cli.verdict import finish


def selftest(
    list_faults: Annotated[
        bool, typer.Option("--list", help="Name the faults, and start nothing.")
    ] = False,
    plant: Annotated[
        list[str] | None,
        typer.Option(metavar="FAULT", help="Try this fault alone. Repeat it for more."),
    ] = None,
    healthy: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            help="Requests to send with nothing planted, beside each fault's control. "
            f"Default: {DEFAULT_HEALTHY_REQUESTS}, or none with --plant.",
        ),
    ] = None,
    device: options.Device = "auto",
    against: options.Against = None,
    out: options.Out = None,
    share: options.Share = False,
    as_json: options.Json = False,
) -> None:
    """Plant faults in real engines, one at a time, and show which check catches each."""
    if list_faults:
        _list(as_json)
        return

    baseline = options.load_baseline(against, "selftest", {})

    from hybridkv_checks.selftest.run import SelfTest

    if healthy is None:
        healthy = 0 if plant else DEFAULT_HEALTHY_REQUESTS
    test = SelfTest(plant or (), healthy, device)
    if baseline:
        baseline.check_fits("selftest", test.report().environment)
    folder = options.run_folder(out, "selftest")
    remove_report(folder, keep=against)
    try:
        test.run(folder, progress_printer())
    except KeyboardInterrupt:
        test.outcomes.add_gap("interrupted", "The run was interrupted.")
        finish(test.report(), folder, as_json, interrupted=True, baseline=baseline, share=share)
    finish(test.report(), folder, as_json, baseline=baseline, share=share)


def _list(as_json: bool) -> None:
    if as_json:
        stdout.print(json.dumps({"schema": 1, "faults": [asdict(f) for f in FAULTS.values()]}))
        return
    for fault in FAULTS.values():
        stdout.print(Text.assemble((fault.name, "bold"), f"  ({fault.command}: {fault.code})"))
        stdout.print(f"    {fault.mechanism}" + f" Needs {fault.needs}." * bool(fault.needs))
