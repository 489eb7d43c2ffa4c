"""Drives the workload while it reads, saves and judges each engine's trace."""

import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from hybridkv.client.engine import RequestFailed
from hybridkv.client.table_probe import TableProbe
from hybridkv.connector_table import lease_seconds
from hybridkv.errors import EngineError, HybridKVError, UsageError
from hybridkv.host.traits import WHOLE_TILES_VARIABLE
from hybridkv.launch import Attached, Deployment, PairPlan
from hybridkv.probe.tables.records import Drain, Forward
from hybridkv_checks.report.catalogue import Code
from hybridkv_checks.report.records import (
    Finding,
    Report,
    attached_environment,
    gap_for,
    pair_environment,
)
from hybridkv_checks.scenario.engines import Probes, edges_of
from hybridkv_checks.scenario.plans import read_plans
from hybridkv_checks.scenario.records import Round
from hybridkv_checks.tables.offloaders import offloader_errors
from hybridkv_checks.tables.options import ScanOptions
from hybridkv_checks.tables.resume import traced_name
from hybridkv_checks.tables.summary import Inconsistent, TraceJudge
from hybridkv_checks.tables.trace import (
    Begin,
    End,
    Event,
    Resumed,
    Steps,
    TracedEngine,
    TraceWriter,
)
from hybridkv_checks.tables.traffic import Traffic
from hybridkv_checks.tables.workload import Planner
from hybridkv_checks.wording import counted

_POLL_SECONDS = 0.5
_DRAIN_POLL_SECONDS = 0.05
_PROGRESS_SECONDS = 5.0
_POLLS_PER_IDLE_BATCH = 4
_MOST_SQUEEZES = 3
_STALL_SECONDS = 45.0
_SHORTEST_PATIENCE = 5.0


class _Stalled(Exception):
    pass


@dataclass
class _Traced:
    probe: TableProbe
    names: list[str]
    """These are the names of its data-parallel ranks."""
    pool_blocks: int
    busy: bool = False


class Scan:
    """`finish` may be called at any time, so that an interrupted run keeps what it found."""

    def __init__(
        self,
        engines: PairPlan | Attached,
        options: ScanOptions,
        save_to: Path | None,
        progress: Callable[[str], None] | None,
    ) -> None:
        self._options = options
        self._is_guest = isinstance(engines, Attached)
        if isinstance(engines, Attached):
            _check_guest(engines, options)
            environment = attached_environment(engines)
        else:
            environment = pair_environment(engines) | _host_traits(engines)
        self._progress = progress or (lambda _: None)
        self._judge, self._end = TraceJudge(), End()
        self._writer = None if save_to is None else TraceWriter(save_to)
        self._engines: dict[str, _Traced] = {}
        self._last_step = self._last_progress = time.monotonic()
        self._polls = 0
        settings: dict[str, object] = {"seed": options.seed, "poison": options.poison}
        settings |= {"requests_asked": options.requests, "pool_blocks": options.pool_blocks}
        self._add(Begin(environment, settings, list(options.allow)))

    def drive(self, pair: Deployment) -> None:
        self._patience = max(1.5 * _longest_lease(pair), _SHORTEST_PATIENCE)
        with closing(Probes(pair)) as probes:
            traffic = Traffic(probes)
            try:
                self._drive(traffic, probes)
            except UsageError:
                raise
            except HybridKVError as error:
                self.cut_short(error)
                self._abandon(keep_records=True)
            finally:
                self._end.requests = traffic.requests
                # An interrupt may have cost some steps, and later ones would not fit.
                self._abandon(keep_records=False)

    def cut_short(self, error: HybridKVError | KeyboardInterrupt) -> None:
        self._end.gaps.append(gap_for(error))

    def discard(self) -> None:
        """Call this in place of `finish` after bad usage.

        It leaves no trace file in the next try's way.
        """
        if self._writer:
            self._writer.discard()

    def finish(self) -> Report:
        if self._writer:
            self._writer.close(self._end)
        self._judge.add(self._end)
        report = self._judge.report()
        if self._writer and self._writer.problem:
            message = f"The saved trace lacks its later steps: {self._writer.problem}."
            report.findings.append(Finding.of("trace-not-saved", message))
        return report

    def _drive(self, traffic: Traffic, pool: Probes) -> None:
        pair = pool.deployment
        token, roles = pair.required_token(), [*pair.names("prefill"), *pair.names("decode")]
        probes = {role: TableProbe(pool.client(role), token) for role in roles}
        layouts = {role: probe.layouts[0] for role, probe in probes.items()}
        planner = Planner(layouts, edges_of([pool[role] for role in roles]), self._options.seed)
        self._end.errors += offloader_errors(pool, self._options.seed)
        plans = {}
        with suppress(EngineError):  # A fault stands all the same, though under no bug's name.
            plans = read_plans(pair)
        for role, probe in probes.items():
            wanted = self._options.pool_blocks or planner.pool_blocks(layouts[role])
            if wanted < (fewest := planner.fewest_blocks(layouts[role])):
                raise UsageError(
                    f"--pool-blocks must be {fewest} or more, to hold one request of "
                    f"{planner.longest:,} tokens on {role}.",
                    "A shorter --max-model-len needs fewer.",
                )
            # Blocks that follow other rules cannot be poisoned, and withhold the pass anyway.
            has_known_rules = all(table.kind != "other" for table in layouts[role].tables)
            pools = probe.start(
                None if self._is_guest else wanted,
                poison=self._options.poison and has_known_rules,
                abort_mark=traffic.abort_mark,
                guest_mark=traffic.mark if self._is_guest else None,
            )
            replicas = range(len(pools)) if len(pools) > 1 else [None]
            names = [traced_name(role, replica) for replica in replicas]
            self._engines[role] = _Traced(probe, names, pools[0])
            for name, layout, blocks in zip(names, probe.layouts, pools, strict=True):
                self._add(TracedEngine(name, layout, blocks, plans.get(role)))
                self._progress(f"{name}: tracing a pool of {counted(blocks, 'block')}")
        try:
            self._work(traffic, planner, pool["decode"].facts.max_batched_tokens)
            waited: float | None = self._wait_for_rest()
        except _Stalled:
            message = f"With requests waiting, no engine took a step for {_STALL_SECONDS:g} s."
            hint = "Leaked or leased blocks may have filled the pool. Try more --pool-blocks."
            self._note_gap("workload-stalled", message, hint)
            waited = None
        if traffic.failures:
            first, failed = traffic.failures[0], counted(len(traffic.failures), "request")
            hint = "The engines' logs have the cause. On a pair, run verify-transfer first."
            self._note_gap("request-failed", f"{failed} failed. {first.message}", hint)
            waited = None  # The lease of a request that never reached decode may rightly run on.
        for role in list(self._engines):
            engine = self._engines.pop(role)
            for name, news in zip(engine.names, engine.probe.stop(), strict=True):
                for record in news.records:
                    if isinstance(record, Drain):
                        record.overdue_seconds = waited
                self._add(Steps(name, news.records))

    def _work(self, traffic: Traffic, planner: Planner, token_budget: int) -> None:
        def send(round_: Round, *, on_one_replica: bool = False) -> None:
            job = partial(traffic.send, round_, on_one_replica=on_one_replica)
            self._while_reading(traffic, job)

        send(planner.short(), on_one_replica=True)
        self._read(idle_batch=True)
        send(planner.opening())
        crowd = planner.crowd(self._options.requests - traffic.requests)
        send(planner.neighbours())
        send(crowd)
        # What follows depends on timing: on when a request joins a batch, and on preemptions.
        self._end.outputs_digest = traffic.digest()
        send(planner.joiners(), on_one_replica=True)
        decode = self._engines["decode"]
        can_preempt = decode.probe.layouts[0].requests_grow and not self._is_guest
        for _ in range(_MOST_SQUEEZES if can_preempt else 0):
            if not self._judge.counts()["preemptions"]:
                send(planner.squeeze(decode.pool_blocks, token_budget), on_one_replica=True)

        results: list[Resumed] = []

        def compare() -> None:
            try:
                results.extend(traffic.hits.compare())
            except RequestFailed as failure:
                traffic.failures.append(failure)

        self._while_reading(traffic, compare)
        for result in results:
            self._add(result)

    def _while_reading(self, traffic: Traffic, job: Callable[[], None]) -> None:
        pool = ThreadPoolExecutor(1)
        self._last_step = time.monotonic()
        try:
            running = pool.submit(job)
            while True:
                is_done = bool(wait([running], _POLL_SECONDS).done)
                self._polls += 1
                self._read(idle_batch=self._polls % _POLLS_PER_IDLE_BATCH == 0)
                if is_done:
                    return running.result()
                now = time.monotonic()
                if now > self._last_step + _STALL_SECONDS:
                    raise _Stalled
                if now > self._last_progress + _PROGRESS_SECONDS:
                    self._last_progress = now
                    steps = counted(self._judge.counts()["steps"], "step")
                    self._progress(f"{counted(traffic.requests, 'request')}, {steps}")
        finally:
            # Waiting would hold up Ctrl-C until the engines had answered.
            pool.shutdown(wait=False)

    def _wait_for_rest(self) -> float:
        began = time.monotonic()
        while any(e.busy for e in self._engines.values()):
            if time.monotonic() > began + self._patience:
                break
            time.sleep(_DRAIN_POLL_SECONDS)
            self._read()
        return time.monotonic() - began

    def _read(self, *, idle_batch: bool = False) -> None:
        for engine in self._engines.values():
            by_rank = engine.probe.read(idle_batch=idle_batch and not self._is_guest)
            engine.busy = any(news.busy for news in by_rank)
            for name, news in zip(engine.names, by_rank, strict=True):
                if any(isinstance(record, Forward) and record.requests for record in news.records):
                    self._last_step = time.monotonic()
                if news.records:
                    self._add(Steps(name, news.records))

    def _abandon(self, *, keep_records: bool) -> None:
        """Gives each pool back. What a living engine saw last may be why the other one died."""
        while self._engines:
            _, engine = self._engines.popitem()
            with suppress(HybridKVError):
                for name, news in zip(engine.names, engine.probe.stop(), strict=True):
                    if keep_records:
                        records = [r for r in news.records if not isinstance(r, Drain)]
                        self._add(Steps(name, [*records]))

    def _add(self, event: Event) -> None:
        try:
            self._judge.add(event)
        except Inconsistent as error:
            raise HybridKVError(f"The trace cannot be judged further: {error}.") from error
        if self._writer:
            self._writer.add(event)

    def _note_gap(self, code: Code, message: str, hint: str = "") -> None:
        self._end.gaps.append(Finding.of(code, message, hint, level="gap"))


def _check_guest(engines: Attached, options: ScanOptions) -> None:
    engines.require("scan-tables", probe=True, requests=True)
    if not engines.names("decode"):
        raise UsageError("To scan one engine alone, give it as --decode.")
    if options.poison or options.pool_blocks:
        raise UsageError("Running engines keep their pool: it is neither poisoned nor shrunk.")


def _longest_lease(pair: Deployment) -> float:
    leases = (lease_seconds(pair.endpoints[name].transfer) for name in pair.names("prefill"))
    return max(leases, default=lease_seconds({}))


def _host_traits(plan: PairPlan) -> dict[str, str]:
    is_torch = (plan.device, plan.config.kernels) == ("cpu", "torch")
    if is_torch and (os.environ | dict(plan.config.decode_env)).get(WHOLE_TILES_VARIABLE):
        return {"kernels": "torch, with a model of GPU kernels that load whole 128-key tiles"}
    return {}
