"""Runs one case on fresh engines."""

from collections.abc import Callable, Sequence
from pathlib import Path

from msgspec.structs import replace

from hybridkv.errors import HybridKVError
from hybridkv.launch import PairConfig
from hybridkv_checks.hunt.case import Case
from hybridkv_checks.hunt.trial import Trial
from hybridkv_checks.report.builder import ReportBuilder
from hybridkv_checks.report.records import Report, base_environment, gap_for


def replay_case(
    case: Case,
    config: PairConfig,
    folder: Path,
    progress: Callable[[str], None],
    allow: Sequence[str] = (),
) -> Report:
    """Any error fails it, and not only the case's own. A set-up that is refused is no verdict."""
    reports = []
    try:
        with Trial(config, lambda: folder) as trial:
            progress(f"starting {' '.join(case.setup.options())}")
            # Engines that crash before they meet the case say nothing about it.
            if case.code != "start-crashed":
                trial.start()
            for number in range(1, case.tries + 1):
                reports.append(trial.send(case.traffic, allow).report)
                progress(f"try {number} of {case.tries}: {reports[-1].verdict}")
                if reports[-1].verdict == "fail":
                    return replace(reports[-1], command="replay")
    except HybridKVError as error:
        environment = base_environment() | {"model": config.model}
        builder = ReportBuilder([gap_for(error)], evidence={"bytes_compared": 0})
        return builder.conclude("replay", environment, passed="")
    worst = next((report for report in reports if report.verdict != "pass"), reports[-1])
    return replace(worst, command="replay")
