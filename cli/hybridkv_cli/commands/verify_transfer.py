"""`hybridkv verify-transfer`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from hybridkv.errors import UsageError
from hybridkv.launch import Attached, plan_pair
from hybridkv_checks import Report, Workload
from hybridkv_checks.scenario.workload import DEFAULT_MEMORY_BUDGET
from hybridkv_cli.check import Run, run_check
from hybridkv_cli.options import (
    AttachOptions,
    OutputOptions,
    ReplicatedEngineOptions,
    WorkloadOptions,
    attach_option,
    attach_switch,
)
from hybridkv_cli.target import Target, running_engines

_CAPTURES = "captures"
_NOT_WITH_WATCH = (
    *("--lengths", "--prompts", "--concurrency", "--seed", "--save"),
    *("--router", "--http-only", "--allow"),
)


@dataclass(frozen=True, kw_only=True)
class WatchOptions(AttachOptions):
    watch: Annotated[
        bool, attach_switch("--watch", "Send nothing, and check a sample of their traffic.")
    ] = False
    sample: Annotated[
        float | None, attach_option("--sample", "SHARE", "The share to watch. Default: 0.1.")
    ] = None


def verify_transfer(
    requests: WorkloadOptions,
    engine: ReplicatedEngineOptions,
    running: WatchOptions,
    output: OutputOptions,
) -> None:
    """Check that state moves intact from prefill to decode, or name what differs.

    With no options, it starts two engines on a toy model, and needs no GPU.
    To check engines of your own, give --prefill URL --decode URL.
    """
    budget = requests.budget()
    _check_watch_options(requests, running)
    workload = requests.workload()
    attached = running_engines(running, engine)
    if attached:
        target = Target(attached)
    else:
        plan = plan_pair(engine.planted(engine.config(probe=True, router=False)))
        workload.check_against(plan)
        target = Target(plan, engine.dry_run)
    if requests.save and output.out and not engine.dry_run:
        _refuse_earlier_captures(output.out / _CAPTURES)

    def check(run: Run) -> Report:
        if attached and running.watch:
            return _watch(run, attached, workload, running.sample, budget)
        from hybridkv_checks.verify.run import TransferRun  # It imports torch.

        captures = run.folder / _CAPTURES if requests.save else None
        transfer = TransferRun(
            target.environment(), workload, captures, budget or DEFAULT_MEMORY_BUDGET, run.progress
        )
        run.drive(transfer.send_through, transfer.cut_short)
        return transfer.report()

    run_check("verify-transfer", output, check, target)


def _watch(
    run: Run, engines: Attached, workload: Workload, share: float | None, budget: int | None
) -> Report:
    from hybridkv_checks.live import LiveRun, Sampling  # It imports torch.

    sampling = Sampling(
        share=Sampling.share if share is None else share,
        requests=workload.requests,
        duration=workload.duration,
        until_fail=workload.until_fail,
        memory_budget=budget or Sampling.memory_budget,
    )
    live = LiveRun(engines, sampling, run.progress)
    with run.ending_early(live.cut_short):
        live.watch()
    return live.report()


def _check_watch_options(requests: WorkloadOptions, running: WatchOptions) -> None:
    stray = [flag for flag in (*requests.given, *running.given) if flag in _NOT_WITH_WATCH]
    if running.watch and stray:
        raise UsageError(
            f"--watch sends no request and fetches no state, so it takes no {stray[0]}."
        )
    if running.sample is not None and not running.watch:
        raise UsageError("--sample is for --watch.")
    if running.sample is not None and not 0 < running.sample <= 1:
        raise UsageError(f"--sample is a share above 0 and up to 1, not {running.sample:g}.")


def _refuse_earlier_captures(folder: Path) -> None:
    if any(folder.glob("*.safetensors")):
        raise UsageError(f"{folder} holds an earlier run's captures.", "Choose another --out.")
