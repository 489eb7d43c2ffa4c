"""Checks the transfers of traffic that someone else sends, from a sample and by digests alone."""

from collections.abc import Callable

from hybridkv.launch import Deployment
from hybridkv_checks.live.run import LiveRun
from hybridkv_checks.live.sampling import Sampling
from hybridkv_checks.report.records import Report

__all__ = ["LiveRun", "Sampling", "watch_traffic"]


def watch_traffic(
    deployment: Deployment,
    *,
    share: float = Sampling.share,
    requests: int | None = None,
    duration: float | None = None,
    until_fail: bool = False,
    memory_budget: int = Sampling.memory_budget,
    progress: Callable[[str], None] | None = None,
) -> Report:
    """Sends no request. See `Sampling` for the options, and `LiveRun` to survive Ctrl-C."""
    sampling = Sampling(
        share=share,
        requests=requests,
        duration=duration,
        until_fail=until_fail,
        memory_budget=memory_budget,
    )
    run = LiveRun(deployment, sampling, progress)
    run.watch()
    return run.report()
