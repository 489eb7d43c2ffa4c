"""`hybridkv selftest`."""

import json
from dataclasses import asdict
from typing import Annotated

from rich.text import Text

from hybridkv.errors import EngineError
from hybridkv.faults import FAULTS
from hybridkv_checks import DEFAULT_HEALTHY_REQUESTS, Report
from hybridkv_checks.report.records import gap_for
from hybridkv_cli.check import Run, run_check
from hybridkv_cli.console import stdout
from hybridkv_cli.options import Device, OutputOptions, option, switch

_COMMAND = "selftest"


def selftest(
    *,
    list_faults: Annotated[bool, switch("--list", "Name the faults, and start nothing.")] = False,
    plant: Annotated[
        list[str] | None, option("--plant", "FAULT", "Try only this fault. Repeat it for more.")
    ] = None,
    healthy: Annotated[
        int | None,
        option(
            "--healthy",
            "N",
            "Extra requests with no fault planted, to look for false alarms. "
            f"Default: {DEFAULT_HEALTHY_REQUESTS}, or none with --plant.",
        ),
    ] = None,
    device: Device = "auto",
    output: OutputOptions,
) -> None:
    """Plant faults in real engines, one at a time, and show which check catches each."""
    if list_faults:
        _list(output.as_json)
        return

    output.baseline(_COMMAND, {})  # A bad file is refused before the slow import.
    from hybridkv_checks.selftest.run import SelfTest

    if healthy is None:
        healthy = 0 if plant else DEFAULT_HEALTHY_REQUESTS
    test = SelfTest(plant or (), healthy, device)

    def cut_short(error: EngineError | KeyboardInterrupt) -> None:
        test.outcomes.findings.append(gap_for(error))

    def check(run: Run) -> Report:
        with run.ending_early(cut_short):
            test.run(run.folder, run.progress)
        return test.report()

    run_check(_COMMAND, output, check, environment=test.report().environment)


def _list(as_json: bool) -> None:
    if as_json:
        stdout.print(json.dumps({"schema": 1, "faults": [asdict(f) for f in FAULTS.values()]}))
        return
    for fault in FAULTS.values():
        stdout.paragraph(Text(fault.name, "bold"), f"  ({fault.command}: {fault.code})", hang=4)
        needs = f" Needs {fault.needs}." if fault.needs else ""
        stdout.paragraph(f"    {fault.mechanism}{needs}", hang=4)
