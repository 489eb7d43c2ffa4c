"""Runs the default scenario on a row's pair, since a fault can slip between a task's prompts."""

from collections.abc import Callable, Sequence

from hybridkv.client.transports import UNKNOWN
from hybridkv.errors import EngineError
from hybridkv.launch import Deployment
from hybridkv_checks.report.records import environment_of
from hybridkv_checks.report.sweep_results import ScenarioResult
from hybridkv_checks.scenario.workload import DEFAULT_MEMORY_BUDGET, Workload
from hybridkv_checks.sweep.journal import ScenarioRun
from hybridkv_checks.verify.run import TransferRun

# The row's arm makes these remarks too.
_TOLD_BY_THE_ARM = ("probe-absent",)
_CUT_SHORT = ("engine-error", "run-error")


class _Stopped(Exception):
    pass


def run_scenario(
    engines: Deployment, allowed: Sequence[str], should_stop: Callable[[], bool]
) -> ScenarioRun:
    """Its requests have cache salts of their own, so no question can hit their state."""

    def after_a_request(_: str) -> None:
        if should_stop():
            raise _Stopped

    environment, workload = environment_of(engines), Workload(allow=allowed)
    run = TransferRun(environment, workload, None, DEFAULT_MEMORY_BUDGET, after_a_request)
    was_stopped = False
    try:
        run.send_through(engines)
    except EngineError as error:
        run.cut_short(error)
    except _Stopped:
        was_stopped = True
    report = run.report()
    findings = [f for f in report.findings if f.code not in _TOLD_BY_THE_ARM]
    if was_stopped:
        # The row is unfinished, and that explains whatever the scenario has yet to show.
        findings = [finding for finding in findings if not finding.gap]
    evidence = report.evidence
    return ScenarioRun(
        is_whole=not was_stopped and all(f.code not in _CUT_SHORT for f in findings),
        result=ScenarioResult(
            requests=evidence["requests"],
            requests_moved=evidence["requests_moved"],
            answer_tokens=evidence["answer_tokens"],
            bytes_compared=evidence["bytes_compared"],
            paths=evidence["paths"],
            transport=report.environment.get("transport", UNKNOWN),
        ),
        findings=findings,
    )
