"""Polls every engine for its samples, a round at a time, and has the matched ones digested."""

import itertools
import math
import secrets
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress

import msgspec

from hybridkv.client.engine import EngineClient
from hybridkv.client.probe import ProbeClient
from hybridkv.client.sample_probe import SampleProbe
from hybridkv.client.stages import through_all_stages
from hybridkv.errors import EngineError, HybridKVError, UsageError
from hybridkv.launch import Attached, Deployment
from hybridkv.probe.capture.messages import RankInfo
from hybridkv.probe.samples.calls import DigestJob, Poll, Role, SampleUpdate
from hybridkv_checks.compare.coverage import Coverage
from hybridkv_checks.compare.judge import first_fault
from hybridkv_checks.compare.weights import Sums, differing_weights
from hybridkv_checks.live.judge import (
    STILL_ANSWERING,
    DigestsOnly,
    PendingTransfer,
    SampleOutcome,
    examine,
    unfinished,
)
from hybridkv_checks.live.ledger import SampleLedger
from hybridkv_checks.live.lives import LOST, Life, evidence_of_length, life_of, with_lives
from hybridkv_checks.live.matching import Leg, MatchedLegs, Matcher, Place
from hybridkv_checks.live.sampling import Sampling
from hybridkv_checks.report.evidence import Evidence
from hybridkv_checks.report.records import Report, environment_of, gap_for
from hybridkv_checks.scenario.engines import edges_of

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
        self._ranks: dict[str, list[RankInfo]] = {}
        self._weights: dict[Place, Sums] = {}
        self._other_weights: dict[tuple[Place, Place], list[str]] = {}
        self._comparisons: list[PendingTransfer] = []
        self._jobs: dict[int, DigestsOnly] = {}
        self._compared: dict[str, list[str]] = defaultdict(list)
        self._lives: dict[str, Life] = {}
        """These are the lives that the engines have reported, by the id of each held sample."""
        self._answering: list[tuple[SampleOutcome, list[Life]]] = []
        """These requests have their transfer judged, and P's life. They wait for D's."""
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
        key, probes = secrets.token_hex(16), []
        for role in _ROLES:
            for name in self._deployment.names(role):
                engine = EngineClient(self._deployment, name, _CALL_TIMEOUT_SECONDS)
                described = ProbeClient(stack.enter_context(closing(engine)), self._token)
                probes.append(described)
                self._ranks[name] = described.ranks
                for replica in described.replicas:
                    suffix = f" (replica {replica})" if len(described.replicas) > 1 else ""
                    self._ledger.places[name, replica] = name + suffix
                    self._weights[name, replica] = described.weights[replica]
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
        ranks = [rank for probe in probes for rank in probe.ranks]
        self._ledger.coverage = Coverage.of(ranks)
        self._draft_tokens = max(rank.engine.draft_tokens for rank in ranks)
        self._largest_block = max(edges_of(probes).block_sizes)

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
            is_answering = any(not self._is_late(outcome.match) for outcome, _ in self._answering)
            if not (is_answering or self._comparisons or self._matcher.waits_for(self._closed_at)):
                break
            time.sleep(ROUND_SECONDS / 2)
        else:
            for probe in self._probes.values():
                probe.order = msgspec.structs.replace(probe.order, wants_all_lives=True)
            self._round(pool)
            for match in [one.match for one in self._comparisons] + self._matcher.give_up():
                self._follow(unfinished(match))
        self._release_prefills()
        self._settle_answers(is_last=True)

    def _round(self, pool: ThreadPoolExecutor) -> None:
        began = time.monotonic()
        for name, probe in self._probes.items():
            compared = self._compared.pop(name, [])
            probe.order = msgspec.structs.replace(probe.order, compared=compared)
        answers = list(pool.map(SampleProbe.poll, self._probes.values()))
        for name, replicas in zip(self._probes, answers, strict=True):
            for news in replicas:
                self._absorb(name, news)
        waiting, self._comparisons = self._comparisons, []
        for comparison in waiting:
            if all(side.is_answered for side in comparison.sides):
                self._follow(comparison.conclude())
            else:
                self._comparisons.append(comparison)
        for match in self._matcher.take(began):
            weights = self._weights_between(match)
            result = examine(match, self._largest_block, self._draft_tokens, weights)
            if isinstance(result, PendingTransfer):
                self._ask_for_digests(result)
            else:
                self._follow(result)
        self._settle_answers(is_last=False)
        self._release_prefills()

    def _weights_between(self, match: MatchedLegs) -> list[str]:
        if match.prefill is None:
            return []
        route = p, d = match.prefill.place, match.decode.place
        if route not in self._other_weights:
            theirs, ours = (through_all_stages(self._ranks[name]) for name, _ in route)
            self._other_weights[route] = differing_weights(
                theirs, ours, self._weights[p], self._weights[d]
            )
        return self._other_weights[route]

    def _absorb(self, name: str, news: SampleUpdate) -> None:
        role = self._probes[name].order.role
        self._ledger.traffic[role] += news.requests
        self._ledger.passed_over[role] += news.passed_over
        if news.is_fresh and (name, news.replica) in self._leased:
            self._ledger.lapsed.add(name)
        self._leased.add((name, news.replica))
        self._matcher.note(role, name, news, time.monotonic())
        for sample in news.ended:
            # A request that goes over the budget loses its history, with what was found in it.
            if not self._lives.get(sample, LOST).is_broken:
                self._lives[sample] = life_of(sample, news, role, self._ranks[name])
        for rank, rank_news in enumerate(news.ranks):
            for job_id, digests in rank_news.digests.items():
                if side := self._jobs.get(job_id):
                    side.answers[rank] = digests
                    if side.is_answered:
                        del self._jobs[job_id]

    def _ask_for_digests(self, comparison: PendingTransfer) -> None:
        self._comparisons.append(comparison)
        for side in comparison.sides:
            name, replica = side.leg.place
            job = DigestJob(next(self._job_ids), replica, side.leg.sample.id, side.job_slices)
            self._jobs[job.id] = side
            self._probes[name].jobs.append(job)

    def _follow(self, outcome: SampleOutcome) -> None:
        """Frees a request's captures, so that a long answer holds nothing but fingerprints."""
        prefill, decode = outcome.match.prefill, outcome.match.decode
        self._answering.append((outcome, [self._life(prefill)] if prefill else []))
        self._matcher.judged(outcome.match)
        self._compared[decode.place[0]].append(decode.sample.id)

    def _settle_answers(self, *, is_last: bool) -> None:
        waiting, self._answering = self._answering, []
        for outcome, lives in waiting:
            decode = outcome.match.decode
            life = self._lives.get(decode.sample.id)
            runs_on = decode.sample.stand == "ready" and (not life or life.gap == STILL_ANSWERING)
            has_failed = outcome.fault or any(one.is_broken for one in (*lives, life or LOST))
            if runs_on and not has_failed and not is_last:
                self._answering.append((outcome, lives))
            else:
                self._record(with_lives(outcome, [*lives, life or LOST]))
                self._release(decode)

    def _release_prefills(self) -> None:
        while self._matcher.to_release:
            leg = self._matcher.to_release.pop()
            if not leg.takers and (life := self._life(leg)).is_broken:
                evidence = evidence_of_length(life.prompt_tokens)
                evidence.kept = life.kept
                if fault := first_fault(evidence):
                    self._ledger.add_untaken(leg, fault)
            self._release(leg)

    def _life(self, leg: Leg) -> Life:
        return self._lives.get(leg.sample.id, LOST)

    def _release(self, leg: Leg) -> None:
        self._lives.pop(leg.sample.id, None)
        self._probes[leg.place[0]].release.append(leg.sample.id)

    def _is_late(self, match: MatchedLegs) -> bool:
        """P has stopped sampling by then, so the lack of a partner says nothing."""
        return match.prefill is None and match.decode.seen_at > self._closed_at

    def _record(self, outcome: SampleOutcome) -> None:
        match = outcome.match
        if not self._is_late(match) or outcome.status == "fail" or match.basis == "other-prompt":
            self._ledger.add(outcome)


def _stop(probe: SampleProbe) -> None:
    with suppress(EngineError):
        probe.stop()
