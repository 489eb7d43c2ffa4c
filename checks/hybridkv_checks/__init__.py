"""The checks turn evidence into findings. Importing them imports neither torch nor vLLM."""

import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import cast

from hybridkv.launch import Attached, Deployment, Pair, PairConfig
from hybridkv_checks.doctor.run import run_doctor
from hybridkv_checks.report.against import judge_against
from hybridkv_checks.report.files import write_report, write_share
from hybridkv_checks.report.firings import with_firings
from hybridkv_checks.report.records import Check, Finding, Report, environment_of, load_report
from hybridkv_checks.scenario.prompts import Prompt, load_prompts
from hybridkv_checks.scenario.workload import DEFAULT_MEMORY_BUDGET, Workload
from hybridkv_checks.sweep.matrix import Matrix, Row
from hybridkv_checks.sweep.matrix_file import load_matrix, load_suite
from hybridkv_checks.sweep.options import SweepOptions

__all__ = [
    "Check",
    "Finding",
    "Matrix",
    "Prompt",
    "Report",
    "Row",
    "SweepOptions",
    "Workload",
    "diff_captures",
    "judge_against",
    "load_matrix",
    "load_prompts",
    "load_report",
    "load_suite",
    "plan_layout",
    "read_layout",
    "run_doctor",
    "run_selftest",
    "run_sweep",
    "scan_tables",
    "scan_trace",
    "verify_cache",
    "verify_transfer",
    "write_report",
    "write_share",
]

DEFAULT_HEALTHY_REQUESTS = 1000
DEFAULT_SCAN_REQUESTS = 120


def verify_transfer(
    pair: Deployment,
    workload: Workload | None = None,
    *,
    save_to: str | os.PathLike[str] | None = None,
    memory_budget: int = DEFAULT_MEMORY_BUDGET,
    progress: Callable[[str], None] | None = None,
) -> Report:
    """Sends the workload over every route of a launched pair or attached engines, and judges it.

    Captures go into the folder `save_to`. Each engine holds at most `memory_budget` bytes of them.
    Raises `UsageError` for bad input; trouble with an engine makes the report inconclusive.
    """
    from hybridkv_checks.verify.run import TransferRun

    if isinstance(pair, Pair):
        pair.plan.check_weights()
    folder = None if save_to is None else Path(save_to)
    run = TransferRun(environment_of(pair), workload or Workload(), folder, memory_budget, progress)
    earlier_firings = pair.firings()
    run.send_through(pair)
    return with_firings(run.report(), pair.firings() - earlier_firings)


def verify_cache(
    engine: Deployment,
    workload: Workload | None = None,
    *,
    memory_budget: int = DEFAULT_MEMORY_BUDGET,
    progress: Callable[[str], None] | None = None,
) -> Report:
    """Sends the cache scenarios to one launched or attached engine, and judges them.

    A launched engine has a small pool for some of that time, which empties its prefix cache.
    Raises `UsageError` for bad input; trouble with the engine makes the report inconclusive.
    """
    from hybridkv_checks.cache.run import CacheRun

    run = CacheRun(environment_of(engine), workload or Workload(), None, memory_budget, progress)
    earlier_firings = engine.firings()
    run.send_through(engine)
    return with_firings(run.report(), engine.firings() - earlier_firings)


def scan_tables(
    pair: Deployment,
    *,
    requests: int = DEFAULT_SCAN_REQUESTS,
    seed: int = 0,
    poison: bool = False,
    pool_blocks: int | None = None,
    save_to: str | os.PathLike[str] | None = None,
    progress: Callable[[str], None] | None = None,
    allow: Sequence[str] = (),
) -> Report:
    """Drives a workload through engines that carry the probe, and judges every step.

    For that time a launched engine has only `pool_blocks` blocks, and its prefix cache is emptied.
    An attached one keeps both. The trace goes into the file `save_to`. Trouble with an engine makes
    the report inconclusive.
    """
    from hybridkv_checks.tables.options import ScanOptions
    from hybridkv_checks.tables.run import Scan

    if isinstance(pair, Pair):
        pair.plan.check_weights()
    path = None if save_to is None else Path(save_to)
    engines = pair.plan if isinstance(pair, Pair) else cast(Attached, pair)
    scan = Scan(engines, ScanOptions(requests, seed, poison, pool_blocks, allow), path, progress)
    earlier_firings = pair.firings()
    try:
        scan.drive(pair)
    except BaseException:
        scan.discard()
        raise
    return with_firings(scan.finish(), pair.firings() - earlier_firings)


def scan_trace(path: str | os.PathLike[str]) -> Report:
    """Judges a trace that `scan_tables` saved. Raises `UsageError` if it cannot be read."""
    from hybridkv_checks.tables.summary import judge_file

    return judge_file(Path(path))


def run_sweep(
    matrix: Matrix | Attached,
    folder: str | os.PathLike[str],
    options: SweepOptions | None = None,
    *,
    progress: Callable[[str], None] | None = None,
) -> Report:
    """Launches each row's pair and baseline, and gates on them. Answers and logs go into `folder`.

    Attached engines are one row, with D itself as the baseline.
    Raises `UsageError` for bad input; trouble with a row makes the report inconclusive.
    """
    from hybridkv_checks.sweep.plan import plan_sweep
    from hybridkv_checks.sweep.run import Sweep

    started = time.monotonic()
    plan = plan_sweep(matrix, options or SweepOptions())
    sweep = Sweep(plan, progress or (lambda _: None), started)
    report = sweep.run(Path(folder))
    if sweep.interrupted:
        raise KeyboardInterrupt
    return report


def run_selftest(
    folder: str | os.PathLike[str],
    *,
    faults: Sequence[str] = (),
    healthy: int = DEFAULT_HEALTHY_REQUESTS,
    device: str = "auto",
    progress: Callable[[str], None] | None = None,
) -> Report:
    """Plants the named faults, or all, in pairs that it launches itself. Logs go into `folder`."""
    from hybridkv_checks.selftest.run import SelfTest

    test = SelfTest(faults, healthy, device)
    test.run(Path(folder), progress or (lambda _: None))
    return test.report()


def plan_layout(
    config: PairConfig,
    lengths: Sequence[int] = (),
    *,
    compute_capability: str | None = None,
    log_dir: str | os.PathLike[str] | None = None,
    progress: Callable[[str], None] | None = None,
    allow: Sequence[str] = (),
) -> Report:
    """Returns the caches that vLLM plans for the pair, and the bytes that prompts of `lengths`
    move.

    It needs no weights and no GPU; a `compute_capability` such as "9.0" plans for one. Raises
    `UsageError` for bad input; a model that cannot be planned makes the report inconclusive.
    """
    from hybridkv_checks.layout.run import planned_report
    from hybridkv_checks.layout.setup import set_up

    folder = None if log_dir is None else Path(log_dir)
    setup = set_up(config, compute_capability)
    return planned_report(setup, lengths, folder, progress or (lambda _: None), allow)


def read_layout(
    engines: Deployment, lengths: Sequence[int] = (), allow: Sequence[str] = ()
) -> Report:
    """Does what `plan_layout` does, for running engines that carry the probe."""
    from hybridkv_checks.layout.run import running_report

    return running_report(engines, lengths, allow)


def diff_captures(a: str | os.PathLike[str], b: str | os.PathLike[str]) -> Report:
    """Compares two saved captures byte for byte, whatever layouts and TP they came from."""
    from hybridkv_checks.diff.run import compare_captures

    return compare_captures(Path(a), Path(b))
