"""Sends scripts to one set-up under the other commands' judges, and notices a crash or a hang."""

import copy
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from hybridkv.client.engine import EngineClient
from hybridkv.client.metrics import Metrics
from hybridkv.compat.known_bugs import matches
from hybridkv.errors import EngineError, HybridKVError, StartupCrash, UsageError
from hybridkv.host.limits import CANNOT_RUN
from hybridkv.launch import Pair, PairConfig, launch_pair, plan_pair
from hybridkv_checks.cache.run import CacheRun
from hybridkv_checks.compare.evidence import RequestEvidence
from hybridkv_checks.hunt.case import Scan
from hybridkv_checks.hunt.script import Script
from hybridkv_checks.report.builder import ReportBuilder
from hybridkv_checks.report.records import Finding, Report, pair_environment
from hybridkv_checks.scenario.engines import Probes, edges_of
from hybridkv_checks.scenario.plans import read_pair_facts
from hybridkv_checks.scenario.workload import DEFAULT_MEMORY_BUDGET, Workload
from hybridkv_checks.tables.options import ScanOptions
from hybridkv_checks.tables.run import Scan as TableScan
from hybridkv_checks.verify.caches import read_cache_settings
from hybridkv_checks.verify.calibration import Calibrations
from hybridkv_checks.verify.run import TransferRun

PATIENCE_SECONDS = 120.0
_POLL_SECONDS, _METRICS_SECONDS = 0.2, 2.0
# So often within its patience, a trial asks whether the engines have finished any request.
_LOOKS = 12
# An engine answers with an error a moment before its process ends.
_DYING_SECONDS = 3.0
_SIGNS_OF_DEATH = ("engine-error", "load-failed", "connector-refused", "request-failed")


class OutOfTime(Exception):
    def __init__(self, waited: float = 0) -> None:
        self.waited = waited
        """The engines had neither become ready nor answered for so many seconds."""


@dataclass(frozen=True)
class Outcome:
    report: Report
    requests: Sequence[RequestEvidence] = ()

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.report.findings if finding.severity == "error"]

    def paths_to(self, finding: Finding) -> set[str]:
        """Names the paths of the request in which `finding` was made."""
        for evidence in self.requests:
            if evidence.number == finding.where.get("request"):
                paths = set(evidence.paths)
                if evidence.prompt_tokens == 1:
                    paths.add("a prompt of one token")
                return paths
        return set()


@dataclass
class Trial:
    """Its engines start when they are first needed, and again after a crash or a hang."""

    config: PairConfig
    logs: Callable[[], Path]
    """This gives a folder for each launch."""
    deadline: float = float("inf")
    patience: float = PATIENCE_SECONDS
    skips_refusals: bool = True
    """Whether a pair is given up at once if the table of known bugs says that no load can work."""
    _stack: ExitStack = field(default_factory=ExitStack)
    _pair: Pair | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self) -> None:
        self._pair = None
        self._stack.close()

    def start(self) -> Pair:
        """Raises `HybridKVError` for a set-up that does not start, or that vLLM cannot carry."""
        if self._pair:
            return self._pair
        if (left := self.deadline - time.monotonic()) <= 0:
            raise OutOfTime
        plan, is_late = plan_pair(self.config), threading.Event()
        plan.check_weights()
        timer = threading.Timer(min(left, threading.TIMEOUT_MAX), is_late.set)
        timer.daemon = True
        timer.start()
        try:
            pair = self._stack.enter_context(launch_pair(plan, self.logs(), stop=is_late))
        except EngineError:
            if is_late.is_set():
                raise OutOfTime(left) from None
            raise
        finally:
            timer.cancel()
        if self.skips_refusals and not self.config.one_engine:
            for match in matches(read_pair_facts(pair, pair.names())):
                if match.bug.effect == "refused" and match.is_certain:
                    raise UsageError(match.text)
        with closing(Probes(pair)) as probes:
            self.edges = edges_of([probes[name] for name in pair.names()])
            self.caches = read_cache_settings(probes, "decode") if self.config.one_engine else None
        self._pair, self._has_loaded = pair, False
        self._calibrations: Calibrations = {}
        return pair

    def crashed(self, crash: StartupCrash) -> Outcome:
        return self._ended(Finding.of("start-crashed", crash.message, crash.hint))

    def send(self, traffic: Script | Scan, allow: Sequence[str] = ()) -> Outcome:
        try:
            pair = self.start()
        except StartupCrash as crash:
            return self.crashed(crash)
        if isinstance(traffic, Script) and traffic.longest() > self.edges.max_model_len:
            raise UsageError(
                f"A request of {traffic.longest():,} tokens does not fit the context of "
                f"{self.edges.max_model_len:,}."
            )
        outcome = self._watching(pair, lambda: self._judged(pair, traffic, allow))
        if outcome is None:
            self.stop()
            message = f"The engines answered no request for {self.patience:g} s."
            return self._ended(Finding.of("request-hung", message, ""))
        if outcome.report.verdict != "pass" and (death := self._death(pair, outcome.report)):
            self.stop()
            if CANNOT_RUN in death.message:
                # What was found before the death stands.
                if any(error.code not in _SIGNS_OF_DEATH for error in outcome.errors):
                    return outcome
                raise death
            return self._ended(Finding.of("engine-died", death.message, death.hint))
        refusals = [one for one in outcome.report.findings if one.code == "connector-refused"]
        if refusals and self._has_loaded:
            message = f"Loads worked in earlier scenarios on these engines. {refusals[0].message}"
            return self._ended(Finding.of("load-failed", message))
        self._has_loaded |= bool(outcome.report.evidence.get("requests_moved"))
        return outcome

    def _watching(self, pair: Pair, work: Callable[[], Outcome]) -> Outcome | None:
        """Returns None after a hang. Stopping the engines then ends the thread."""
        future: Future[Outcome] = Future()

        def run() -> None:
            try:
                future.set_result(work())
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        last_sign = last_look = time.monotonic()
        finished = None
        while not wait([future], _POLL_SECONDS).done:
            if (now := time.monotonic()) > self.deadline:
                self.stop()
                raise OutOfTime(now - last_sign)
            if now > last_look + self.patience / _LOOKS:
                earlier, finished, last_look = finished, _requests_finished(pair), now
                last_sign = now if finished != earlier else last_sign
            if now > last_sign + self.patience:
                return None
        return future.result()

    def _judged(self, pair: Pair, traffic: Script | Scan, allow: Sequence[str]) -> Outcome:
        requests: list[RequestEvidence] = []

        if isinstance(traffic, Scan):
            options = ScanOptions(traffic.requests, traffic.seed, allow=allow)
            scan = TableScan(pair.plan, options, None, None)
            try:
                scan.drive(pair)
            except EngineError as error:
                scan.cut_short(error)
            return Outcome(scan.finish())
        rounds = traffic.to_rounds(self.edges.vocab_size)
        workload = Workload(
            rounds=rounds, pool_requests=traffic.pool_requests, allow=allow, until_fail=True
        )
        kind = CacheRun if self.config.one_engine else TransferRun
        run = kind(pair_environment(pair.plan), workload, None, DEFAULT_MEMORY_BUDGET, None)
        run.observe(requests.append)
        # What a scenario that went wrong has measured must not count as noise in the next.
        run.calibrate_into(calibrations := copy.deepcopy(self._calibrations))
        try:
            run.send_through(pair)
        except EngineError as error:
            run.cut_short(error)
        report = _with_nothing_to_move(run.report())
        if report.verdict == "pass":
            self._calibrations = calibrations
        return Outcome(report, requests)

    def _death(self, pair: Pair, report: Report) -> HybridKVError | None:
        is_suspect = any(finding.code in _SIGNS_OF_DEATH for finding in report.findings)
        until = time.monotonic() + (_DYING_SECONDS if is_suspect else 0)
        while True:
            try:
                pair.raise_if_dead()
            except HybridKVError as death:
                return death
            if time.monotonic() >= until:
                return None
            time.sleep(_POLL_SECONDS)

    def _ended(self, finding: Finding) -> Outcome:
        builder = ReportBuilder([finding], evidence={"bytes_compared": 0})
        environment = pair_environment(plan_pair(self.config))
        return Outcome(builder.conclude("hunt", environment, passed=""))


def _requests_finished(pair: Pair) -> int | None:
    """Counts the references too. Returns None if an engine does not say."""
    total = 0
    try:
        for name in pair.names():
            with closing(EngineClient(pair, name, _METRICS_SECONDS)) as engine:
                total += Metrics.of(engine).counters["finished"]
    except (EngineError, ValueError):
        return None
    return total


def _with_nothing_to_move(report: Report) -> Report:
    """A script of one-token prompts moves no state, and is judged by its answers."""
    has_moved, tokens = (report.evidence.get(key) for key in ("requests_moved", "answer_tokens"))
    if has_moved or not tokens or report.verdict != "inconclusive":
        return report
    findings = [finding for finding in report.findings if finding.code != "nothing-compared"]
    passed = "No state had to move, and the logprobs of every answer are right."
    builder = ReportBuilder(findings, report.checks, report.evidence)
    return builder.conclude(report.command, report.environment, passed=passed)
