"""Drives a workload over every route of a deployment, a round on each in turn."""

import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from hybridkv.client.transports import UNKNOWN, transport_of
from hybridkv.errors import HybridKVError, UsageError
from hybridkv.launch import Attached, Deployment
from hybridkv_checks.compare.evidence import RequestEvidence
from hybridkv_checks.compare.ledger import OF_ONE_ENGINE, Ledger
from hybridkv_checks.report.records import Finding, Report, gap_for
from hybridkv_checks.scenario.caches import SCENARIOS
from hybridkv_checks.scenario.engines import Probes
from hybridkv_checks.scenario.workload import Workload
from hybridkv_checks.verify.calibration import Calibrations
from hybridkv_checks.verify.direct import DirectDriver
from hybridkv_checks.verify.driver import Driver, Route, RunSettings
from hybridkv_checks.verify.routed import RoutedDriver
from hybridkv_checks.verify.routes import join_routes
from hybridkv_checks.verify.unprobed import UnprobedDriver
from hybridkv_checks.wording import listed


class TransferRun:
    """Its report can be had at any time, so that an interrupted run keeps what it found."""

    COMMAND = "verify-transfer"

    def __init__(
        self,
        environment: dict[str, Any],
        workload: Workload,
        save_to: Path | None,
        memory_budget: int,
        progress: Callable[[str], None] | None,
    ) -> None:
        if memory_budget < 1:
            raise UsageError("The memory budget must be more than 0.")
        self._settings = RunSettings(workload, save_to, memory_budget, progress or (lambda _: None))
        self._environment = environment
        self._transfers = self.COMMAND == "verify-transfer"
        if self._transfers:
            environment["transport"] = UNKNOWN
        if workload.allow:
            environment["allowed"] = list(workload.allow)
        self._drivers: list[Driver] = []
        self._gaps: list[Finding] = []

    def observe(self, observer: Callable[[RequestEvidence], None]) -> None:
        self._settings.observe = observer

    def calibrate_into(self, calibrations: Calibrations) -> None:
        """The run starts from the noise that those hold, and adds what it measures."""
        self._settings.calibrations = calibrations

    def send_through(self, deployment: Deployment) -> None:
        with closing(Probes(deployment)) as probes:
            self._drivers = self._choose_drivers(deployment, probes)
            self._settings.names_routes = len(deployment.names()) > 2 or len(self._drivers) > 1
            try:
                self._take_turns()
            finally:
                if self._transfers:
                    self._environment["transport"] = transport_of(deployment)
                self._note_settings(probes)

    def cut_short(self, error: HybridKVError | KeyboardInterrupt) -> None:
        for remarks in [driver.remarks for driver in self._drivers] or [self._gaps]:
            remarks.append(gap_for(error))

    def report(self) -> Report:
        environment, workload = self._environment, self._settings.workload
        reports = {k: v for driver in self._drivers for k, v in driver.reports(environment).items()}
        if not reports:
            ledger = Ledger() if self._transfers else Ledger(OF_ONE_ENGINE)
            report = ledger.report(environment, {}, self._gaps)
        else:
            report = join_routes(reports) if self._transfers else next(iter(reports.values()))
        if not self._transfers:
            report.evidence["scenarios"] = list(workload.scenarios or SCENARIOS)
        report.evidence |= {
            "seed": workload.seed,
            "concurrency": workload.concurrency,
            "memory_budget": self._settings.memory_budget,
            "until_fail": workload.until_fail,
        }
        return report

    def _choose_drivers(self, deployment: Deployment, probes: Probes) -> list[Driver]:
        settings, routes = self._settings, [Route(*names) for names in deployment.routes()]
        if not routes:
            raise UsageError("One engine alone has no transfer to verify.")
        labels = {k: str(self._environment[k]) for k in ("model", "connector", "device", "vllm")}
        if not isinstance(deployment, Attached):
            return [DirectDriver(settings, route, probes, labels) for route in routes]

        hidden, unprobed = deployment.behind_front_end, deployment.without_probe
        if hidden and (unprobed or not deployment.router_url):
            raise UsageError(
                f"The URL of {listed(hidden)} is the probe's own port, which takes no requests.",
                "Give the front end as --router, and the probe on every engine. Or use --watch.",
            )
        if unprobed and (settings.save_to or settings.workload.concurrency > 1):
            raise UsageError(f"--save and --concurrency need the probe on {listed(unprobed)}.")
        drivers: list[Driver] = []
        due = []
        for route in routes:
            if route.prefill in hidden or route.decode in hidden:
                due.append(route._replace(via_router=True))
            elif route.prefill in unprobed or route.decode in unprobed:
                drivers.append(UnprobedDriver(settings, route, deployment))
            else:
                drivers.append(DirectDriver(settings, route, probes, labels))
        if due and settings.save_to:
            raise UsageError(f"--save needs the API port of {listed(hidden)}.")
        if deployment.router_url and unprobed:
            drivers.append(UnprobedDriver(settings, Route("", "", via_router=True), deployment))
        elif deployment.router_url:
            drivers.append(RoutedDriver(settings, probes, due))
        return drivers

    def _take_turns(self) -> None:
        workload, started = self._settings.workload, time.monotonic()
        with ExitStack() as stack:
            going = {c: stack.enter_context(closing(c.rounds())) for c in self._drivers}
            while going:
                for driver, rounds in list(going.items()):
                    try:
                        next(rounds)
                    except StopIteration:
                        del going[driver]
                    except UsageError:
                        raise
                    except HybridKVError as error:
                        driver.remarks.append(gap_for(error))
                        del going[driver]
                    if workload.until_fail and driver.failed:
                        return
                if workload.duration and time.monotonic() - started >= workload.duration:
                    return

    def _note_settings(self, probes: Probes) -> None:
        engines = self._environment.get("engines", {})
        for name, settings in probes.settings().items():
            for known in filter(None, (engines.get(name), self._environment.get(name))):
                known |= settings
