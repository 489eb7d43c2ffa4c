"""`hybridkv soak`."""

from functools import partial
from typing import Annotated

from hybridkv_checks import Report
from hybridkv_checks.soak import options as defaults
from hybridkv_checks.soak.options import SoakOptions, plan_soak
from hybridkv_cli.check import Run, run_check
from hybridkv_cli.options import EngineOptions, OutputOptions, Without, option, quantities
from hybridkv_cli.target import Target

_workload_option = partial(option, panel="Workload")


def soak(
    *,
    requests: Annotated[
        int, _workload_option("--requests", "N", "How many to send, besides those during faults.")
    ] = defaults.DEFAULT_REQUESTS,
    concurrency: Annotated[
        int, _workload_option("--concurrency", "N", "Requests in flight at once.")
    ] = defaults.DEFAULT_CONCURRENCY,
    pool_blocks: Annotated[
        int,
        _workload_option(
            "--pool-blocks", "N", "Decode's cache blocks. Prefill gets three times as many."
        ),
    ] = defaults.DEFAULT_POOL_BLOCKS,
    patience: Annotated[
        str,
        _workload_option(
            "--patience",
            "TIME",
            "How long to wait for an answer, a recovery or a freed block: 90, 45s, 2m.",
        ),
    ] = f"{defaults.DEFAULT_PATIENCE:g}",
    seed: Annotated[
        int, _workload_option("--seed", "N", "Chooses the prompts and their order.")
    ] = 0,
    no_update: Annotated[
        bool, _workload_option("--no-update", "", "Leave out the rolling update of the weights.")
    ] = False,
    engine: EngineOptions,
    output: Annotated[OutputOptions, Without("against")],
) -> None:
    """Check a pair under long load, through a cut link, kills and a rolling update."""
    options = SoakOptions(
        requests=requests,
        concurrency=concurrency,
        pool_blocks=pool_blocks,
        patience=quantities.seconds("--patience", patience),
        seed=seed,
        update=not no_update,
    )
    plan = plan_soak(engine.planted(engine.config()), options)

    def check(run: Run) -> Report:
        from hybridkv_checks.soak.run import run_soak  # It imports torch.

        report = run_soak(plan, options, run.folder, run.progress)
        run.interrupted = any(finding.code == "interrupted" for finding in report.findings)
        return report

    run_check("soak", output, check, Target(plan, engine.dry_run))
