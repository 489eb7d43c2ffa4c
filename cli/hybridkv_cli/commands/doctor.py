"""`hybridkv doctor`."""

from typing import Annotated

import typer

from hybridkv.launch.planning.config import LOOPBACK
from hybridkv_checks.doctor import PARTS
from hybridkv_checks.report.files import remove_report
from hybridkv_cli import attaching, options
from hybridkv_cli.console import progress_printer
from hybridkv_cli.verdict import finish


def doctor(
    prefill: attaching.Prefill = None,
    decode: attaching.Decode = None,
    router: attaching.Router = None,
    api_key: attaching.ApiKey = None,
    ca_file: attaching.CaFile = None,
    token_file: attaching.TokenFile = None,
    device: options.Device = "auto",
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="Where engines on this machine will listen.")
    ] = LOOPBACK,
    port: Annotated[
        list[int] | None,
        typer.Option(metavar="N", help="A port that must be free there. Repeat it for more."),
    ] = None,
    only: Annotated[
        list[str] | None,
        typer.Option(metavar="PART", help=f"One of {', '.join(PARTS)}. Repeat it for more."),
    ] = None,
    out: options.Out = None,
    share: options.Share = False,
    as_json: options.Json = False,
) -> None:
    """Check this machine, and any running engines, and say how to fix what is wrong."""
    from hybridkv_checks.doctor.run import run_doctor

    if out is not None and out.is_dir():
        remove_report(out)
    report = run_doctor(
        prefill or (),
        decode or (),
        router=router,
        api_key=attaching.key_of(api_key),
        ca_file=ca_file,
        probe_token=attaching.token_in(token_file),
        device=device,
        host=host,
        ports=port or (),
        only=only or (),
        progress=progress_printer(),
    )
    finish(report, options.run_folder(out, "doctor"), as_json, share=share)
