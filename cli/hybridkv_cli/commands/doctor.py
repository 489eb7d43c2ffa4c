"""`hybridkv doctor`."""

from typing import Annotated

from hybridkv.launch.planning.config import LOOPBACK
from hybridkv_checks import Report
from hybridkv_checks.doctor import PARTS
from hybridkv_cli.check import Run, run_check
from hybridkv_cli.options import (
    AttachOptions,
    Device,
    OutputOptions,
    Without,
    engine_option,
    option,
)


def doctor(
    *,
    only: Annotated[
        list[str] | None,
        option("--only", "PART", f"Check only this: {', '.join(PARTS)}. Repeat it for more."),
    ] = None,
    device: Device = "auto",
    host: Annotated[
        str, engine_option("--host", "ADDRESS", "Where they will listen on this machine.")
    ] = LOOPBACK,
    port: Annotated[
        list[int] | None,
        engine_option("--port", "N", "A port that must be free there. Repeat it for more."),
    ] = None,
    running: Annotated[AttachOptions, Without("http_only")],
    output: Annotated[OutputOptions, Without("against")],
) -> None:
    """Check this machine and any running engines, and say how to fix what is wrong."""

    def check(run: Run) -> Report:
        from hybridkv_checks.doctor.run import run_doctor

        return run_doctor(
            running.prefill or (),
            running.decode or (),
            router=running.router,
            api_key=running.key(),
            ca_file=running.ca_file,
            probe_token=running.probe_token(),
            device=device,
            host=host,
            ports=port or (),
            only=only or (),
            progress=run.progress,
        )

    run_check("doctor", output, check)
