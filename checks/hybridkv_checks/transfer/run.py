"""Drives a workload over every route of a deployment, a round on each in turn."""

import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from hybridkv.errors import HybridKVError, UsageError
from hybridkv.launch import Attached, Deployment
from hybridkv_checks.compare.ledger import Ledger
from hybridkv_checks.report.records import Finding, Report, gap_for
from hybridkv_checks.scenario.engines import Probes
from hybridkv_checks.scenario.workload import Workload
from hybridkv_checks.transfer.direct import DirectCourse
from hybridkv_checks.transfer.driver import Course, Route, Trip
from hybridkv_checks.transfer.routed import RoutedCourse
from hybridkv_checks.transfer.routes import join_routes
from hybridkv_checks.transfer.unprobed import UnprobedCourse
from hybridkv_checks.wording import listed


class TransferRun:
    """Its report can be had at any time, so that an interrupted run keeps what it found."""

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
        self._trip = Trip(workload, save_to, memory_budget, progress or (lambda _: None))
        self._environment = environment
        self._courses: list[Course] = []
        self._gaps: list[Finding] = []

    def send_through(self, deployment: Deployment) -> None:
        with closing(Probes(deployment)) as probes:
            self._courses = self._choose_courses(deployment, probes)
            self._trip.names_routes = len(deployment.names()) > 2 or len(self._courses) > 1
            try:
                self._take_turns()
            finally:
                self._note_settings(probes)

    def cut_short(self, error: HybridKVError | KeyboardInterrupt) -> None:
        for gaps in [course.gaps for course in self._courses] or [self._gaps]:
            gaps.append(gap_for(error))

    def report(self) -> Report:
        environment, workload = self._environment, self._trip.workload
        reports = {k: v for course in self._courses for k, v in course.reports(environment).items()}
        report = join_routes(reports) if reports else Ledger().report(environment, {}, self._gaps)
        report.evidence |= {
            "seed": workload.seed,
            "concurrency": workload.concurrency,
            "memory_budget": self._trip.memory_budget,
            "until_fail": workload.until_fail,
        }
        return report

    def _choose_courses(self, deployment: Deployment, probes: Probes) -> list[Course]:
        trip, routes = self._trip, [Route(*names) for names in deployment.routes()]
        if not routes:
            raise UsageError("One engine alone has no transfer to verify.")
        labels = {k: str(self._environment[k]) for k in ("model", "connector", "device", "vllm")}
        if not isinstance(deployment, Attached):
            return [DirectCourse(trip, route, probes, labels) for route in routes]

        hidden, unprobed = deployment.behind_front_end, deployment.without_probe
        if hidden and (unprobed or not deployment.router_url):
            raise UsageError(
                f"The URL of {listed(hidden)} is the probe's own port, which takes no requests.",
                "Give the front end as --router, and the probe on every engine. Or use --watch.",
            )
        if unprobed and (trip.save_to or trip.workload.concurrency > 1):
            raise UsageError(f"--save and --concurrency need the probe on {listed(unprobed)}.")
        courses: list[Course] = []
        due = []
        for route in routes:
            if route.prefill in hidden or route.decode in hidden:
                due.append(route._replace(via_router=True))
            elif route.prefill in unprobed or route.decode in unprobed:
                courses.append(UnprobedCourse(trip, route, deployment))
            else:
                courses.append(DirectCourse(trip, route, probes, labels))
        if due and trip.save_to:
            raise UsageError(f"--save needs the API port of {listed(hidden)}.")
        if deployment.router_url and unprobed:
            courses.append(UnprobedCourse(trip, Route("", "", via_router=True), deployment))
        elif deployment.router_url:
            courses.append(RoutedCourse(trip, probes, due))
        return courses

    def _take_turns(self) -> None:
        workload, started = self._trip.workload, time.monotonic()
        with ExitStack() as stack:
            going = {c: stack.enter_context(closing(c.rounds())) for c in self._courses}
            while going:
                for course, rounds in list(going.items()):
                    try:
                        next(rounds)
                    except StopIteration:
                        del going[course]
                    except UsageError:
                        raise
                    except HybridKVError as error:
                        course.gaps.append(gap_for(error))
                        del going[course]
                    if workload.until_fail and course.failed:
                        return
                if workload.duration and time.monotonic() - started >= workload.duration:
                    return

    def _note_settings(self, probes: Probes) -> None:
        engines = self._environment.get("engines", {})
        for name, settings in probes.settings().items():
            for known in filter(None, (engines.get(name), self._environment.get(name))):
                known |= settings
