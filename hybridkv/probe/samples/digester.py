"""The sampler's part on one rank. Hashing runs in a thread, so that no user's step waits for it."""

from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor

import msgspec

from hybridkv.probe.capture.messages import RankTrace
from hybridkv.probe.capture.recorder import Followed, Recorder
from hybridkv.probe.capture.store import PIECES_PER_SHARD
from hybridkv.probe.samples.calls import Poll, RankUpdate, SampleCall
from hybridkv.state.snapshot import Digest, Slice


class Digester:
    def __init__(self, recorder: Recorder, rank: int) -> None:
        self._recorder, self._rank = recorder, rank
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="hybridkv-digests")
        self._jobs: dict[int, Future[list[Digest]]] = {}
        self._pieces: Counter[str] = Counter()
        """How many slices have been asked of each sample, over all of its jobs."""
        self._key = ""

    def answer(self, call: SampleCall, ready: list[str]) -> RankUpdate:
        news = RankUpdate({}, {})
        if not isinstance(call, Poll):
            self._end(call.key)
            return news
        if call.key != self._key:
            self._end(self._key)
            self._key = call.key
        self._recorder.release(call.release)
        held = {one.watch.tag: one for one in self._recorder.renew(call.key) if one.watch.sampled}
        news.traces = {sample: _trace(held[sample]) for sample in ready if sample in held}
        news.changed = [
            one.watch.tag
            for one in self._recorder.living.values()
            if one.watch.tag in held and _has_changed(one)
        ]
        for sample in held.keys() & call.compared:
            held[sample].watch = msgspec.structs.replace(held[sample].watch, stages=())
            held[sample].captures.clear()
        for job_id in [job_id for job_id, job in self._jobs.items() if job.done()]:
            done = self._jobs.pop(job_id)
            news.digests[job_id] = None if done.exception() else done.result()
        self._pieces = Counter({tag: count for tag, count in self._pieces.items() if tag in held})
        for job in call.jobs:
            slices, finite = job.slices.get(self._rank, []), call.role == "prefill"
            if job.sample in held and self._admits(held[job.sample], slices):
                self._jobs[job.id] = self._thread.submit(self._digest, job.sample, slices, finite)
            else:
                news.digests[job.id] = None
        return news

    def _admits(self, followed: Followed, slices: list[Slice]) -> bool:
        """Short calls that named one shard many times could ask for any amount of time."""
        shards = sum(len(capture.snapshot.shards) for capture in followed.captures.values())
        self._pieces[followed.watch.tag] += max(len(slices), 1)
        return self._pieces[followed.watch.tag] <= PIECES_PER_SHARD * shards

    def _digest(self, sample: str, slices: list[Slice], finite: bool) -> list[Digest]:
        # The capture is looked up only now, so that a waiting job keeps no released one alive.
        (capture,) = self._recorder.by_tag[sample].captures.values()
        return capture.snapshot.digests(slices, finite)

    def _end(self, key: str) -> None:
        self._recorder.release([one.watch.tag for one in self._recorder.renew(key) if key])
        if key == self._key:
            for job in self._jobs.values():
                job.cancel()
            self._jobs.clear()


def _has_changed(followed: Followed) -> bool:
    stints = followed.follower.history().stints if followed.follower else []
    return any(stint.changes for stint in stints)


def _trace(followed: Followed) -> RankTrace:
    # A client may choose its request's id, so that too is a user's text.
    return msgspec.structs.replace(followed.read_trace(), request_id="")
