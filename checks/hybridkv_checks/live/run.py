"""Polls every engine for its samples, a round at a time, and has the matched ones digested."""

import itertools
import math
import secrets
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress

import msgspec

from hybridkv.client.engine import EngineClient
from hybridkv.client.probe import ProbeClient
from hybridkv.client.sample_probe import SampleProbe
from hybridkv.errors import EngineError, HybridKVError, UsageError
from hybridkv.launch import Attached, Deployment
from hybridkv.probe.samples.calls import DigestJob, Poll, Role, SampleUpdate
from hybridkv_checks.compare.coverage import Coverage
from hybridkv_checks.live.judge import (
    DigestComparison,
    OwedDigests,
    SampleOutcome,
    examine,
    unfinished,
)
from hybridkv_checks.live.ledger import SampleLedger
from hybridkv_checks.live.matching import Matcher, Place
from hybridkv_checks.live.sampling import Sampling
from hybridkv_checks.report.evidence import Evidence
from hybridkv_checks.report.records import Report, environment_of, gap_for

ROUND_SECONDS = 0.5
LEASE_SECONDS = 30.0
_CALL_TIMEOUT_SECONDS = 120.0
_DRAIN_SECONDS = 10.0
_PROGRESS_SECONDS = 5.0
_AT_ONCE = 32
_ROLES: tuple[Role, ...] = ("prefill", "decode")


class LiveRun:
    """Its report can be had at any time, so that an interrupted run keeps what it found."""

    def __init__(
        self,
        deployment: Deployment,
        sampling: Sampling,
        progress: Callable[[str], None] | None = None,
    ) -> None:
        if not all(map(deployment.names, _ROLES)):
            raise UsageError("A watch needs both sides.", "Give --prefill URL --decode URL.")
        bare = deployment.without_probe if isinstance(deployment, Attached) else []
        if bare or deployment.probe_token is None:
            raise UsageError(
                f"A watch needs the probe in every engine, and {(bare or _ROLES)[0]} has none.",
                "`hybridkv serve --probe --dry-run` prints the flags to add.",
            )
        self._deployment, self._token, self._sampling = deployment, deployment.probe_token, sampling
        self._progress = progress or (lambda _: None)
        self._environment = environment_of(deployment)
        self._ledger, self._matcher = SampleLedger(), Matcher()
        self._probes: dict[str, SampleProbe] = {}
        self._comparisons: list[DigestComparison] = []
        self._jobs: dict[int, OwedDigests] = {}
        self._job_ids = itertools.count()
        self._largest_block = 16
        self._draft_tokens = 0
        self._leased: set[Place] = set()
        self._closed_at = math.inf
        self._is_finishing = False

    def watch(self) -> None:
        """However it ends, it tries to stop the sampling. Where it cannot, the lease does."""
        try:
            with ExitStack() as stack:
                pool = ThreadPoolExecutor(_AT_ONCE)
                # Waiting would hold up Ctrl-C until the engines had answered.
                stack.callback(pool.shutdown, wait=False, cancel_futures=True)
                self._connect(stack)
                self._sample(pool)
        except UsageError:
            raise
        except HybridKVError as error:
            self.cut_short(error)

    def finish(self) -> None:
        """Call this from another thread to end `watch` as a limit would."""
        self._is_finishing = True

    def cut_short(self, error: HybridKVError | KeyboardInterrupt) -> None:
        self._ledger.remarks.append(gap_for(error))

    def report(self) -> Report:
        self._ledger.traffic["untaken"] = self._matcher.untaken
        settings: Evidence = {
            "share": self._sampling.share,
            "memory_budget": self._sampling.memory_budget,
            "until_fail": self._sampling.until_fail,
        }
        return self._ledger.report(self._environment, settings)

    def _connect(self, stack: ExitStack) -> None:
        key, ranks = secrets.token_hex(16), []
        for role in _ROLES:
            for name in self._deployment.names(role):
                engine = EngineClient(self._deployment, name, _CALL_TIMEOUT_SECONDS)
                described = ProbeClient(stack.enter_context(closing(engine)), self._token)
                ranks += described.ranks
                for replica in described.replicas:
                    suffix = f" (replica {replica})" if len(described.replicas) > 1 else ""
                    self._ledger.places[name, replica] = name + suffix
                budget = self._sampling.memory_budget // len(described.ranks)
                order = Poll(
                    key=key,
                    role=role,
                    share=self._sampling.share,
                    memory_budget=budget // len(described.replicas),
                    lease_seconds=LEASE_SECONDS,
                )
                self._probes[name] = SampleProbe(engine, self._token, order)
                stack.callback(_stop, self._probes[name])
        self._ledger.coverage = Coverage.of(ranks)
        self._draft_tokens = max(rank.engine.draft_tokens for rank in ranks)
        # Without prefix caching, a state's "block" is the whole context.
        sizes = (
            part.placement.block_size
            for rank in ranks
            for part in rank.parts
            if part.placement and part.placement.block_size < rank.engine.max_model_len
        )
        self._largest_block = max(sizes, default=self._largest_block)

    def _sample(self, pool: ThreadPoolExecutor) -> None:
        sampling, ledger = self._sampling, self._ledger
        self._round(pool)
        self._progress(f"sampling {sampling.share:.3g} of the prompts, and sending none")
        started = reported = time.monotonic()
        while not self._is_finishing:
            if max(ledger.judged, ledger.unchecked, self._matcher.untaken) >= sampling.enough:
                break
            if sampling.until_fail and ledger.has_failed:
                return
            if sampling.duration and time.monotonic() - started >= sampling.duration:
                break
            time.sleep(ROUND_SECONDS)
            self._round(pool)
            if time.monotonic() > reported + _PROGRESS_SECONDS:
                reported = time.monotonic()
                self._progress(
                    f"{ledger.traffic['decode']:,} seen, {ledger.statuses['pass']:,} intact, "
                    f"{ledger.statuses['fail']:,} failed, {ledger.unchecked:,} not compared"
                )
        self._drain(pool)

    def _drain(self, pool: ThreadPoolExecutor) -> None:
        """Sees the samples in flight through: those that go wrong are the slowest to be judged."""
        for name in self._deployment.names("prefill"):
            probe = self._probes[name]
            probe.order = msgspec.structs.replace(probe.order, share=0)
        self._closed_at = time.monotonic()
        while time.monotonic() < self._closed_at + _DRAIN_SECONDS:
            self._round(pool)
            self._matcher.note_that_prefill_stopped_sampling(time.monotonic())
            if not self._comparisons and not self._matcher.waits_for(self._closed_at):
                return
            time.sleep(ROUND_SECONDS / 2)
        for match in [one.match for one in self._comparisons] + self._matcher.give_up():
            self._record(unfinished(match))

    def _round(self, pool: ThreadPoolExecutor) -> None:
        began = time.monotonic()
        answers = list(pool.map(SampleProbe.poll, self._probes.values()))
        for name, replicas in zip(self._probes, answers, strict=True):
            for news in replicas:
                self._absorb(name, news)
        waiting, self._comparisons = self._comparisons, []
        for comparison in waiting:
            if all(side.is_answered for side in comparison.sides):
                self._record(comparison.conclude())
            else:
                self._comparisons.append(comparison)
        for match in self._matcher.take(began):
            result = examine(match, self._largest_block, self._draft_tokens)
            if isinstance(result, DigestComparison):
                self._ask_for_digests(result)
            else:
                self._record(result)
        while self._matcher.to_release:
            leg = self._matcher.to_release.pop()
            self._probes[leg.place[0]].release.append(leg.sample.id)

    def _absorb(self, name: str, news: SampleUpdate) -> None:
        role = self._probes[name].order.role
        self._ledger.traffic[role] += news.requests
        self._ledger.passed_over[role] += news.passed_over
        if news.is_fresh and (name, news.replica) in self._leased:
            self._ledger.lapsed.add(name)
        self._leased.add((name, news.replica))
        self._matcher.note(role, name, news, time.monotonic())
        for rank, rank_news in enumerate(news.ranks):
            for job_id, digests in rank_news.digests.items():
                if side := self._jobs.get(job_id):
                    side.answers[rank] = digests
                    if side.is_answered:
                        del self._jobs[job_id]

    def _ask_for_digests(self, comparison: DigestComparison) -> None:
        self._comparisons.append(comparison)
        for side in comparison.sides:
            name, replica = side.leg.place
            job = DigestJob(next(self._job_ids), replica, side.leg.sample.id, side.slices)
            self._jobs[job.id] = side
            self._probes[name].jobs.append(job)

    def _record(self, outcome: SampleOutcome) -> None:
        match = outcome.match
        self._matcher.judged(match)
        # P has stopped sampling by then, so the lack of a partner says nothing.
        is_late = match.prefill is None and match.decode.seen_at > self._closed_at
        if not is_late or outcome.status == "fail" or match.basis == "other-prompt":
            self._ledger.add(outcome)


def _stop(probe: SampleProbe) -> None:
    with suppress(EngineError):
        probe.stop()
