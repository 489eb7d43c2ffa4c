"""The probe as seen from outside the engine. Captures stay there until they are asked for."""

import math
import secrets
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import msgspec
import torch

from hybridkv.client.engine import EngineClient
from hybridkv.client.rpc import call_probe
from hybridkv.client.stages import through_all_stages
from hybridkv.errors import EngineError
from hybridkv.probe.caches.calls import CacheRules, PrepareCaches
from hybridkv.probe.capture.messages import (
    Call,
    Describe,
    GetDigests,
    GetTrace,
    GetValues,
    Load,
    RankInfo,
    RankTrace,
    Release,
    Step,
    SumWeights,
    WeightSum,
)
from hybridkv.probe.capture.watch import WATCH_ARGUMENT, Stage, Watch
from hybridkv.probe.history.records import History
from hybridkv.probe.protocol import CACHES_ROUTE, ROUTE
from hybridkv.state.snapshot import Digest, Slice, Snapshot
from hybridkv.state.values import DTYPES, from_bytes

# A call costs a round trip through the engine's loop, so small shards travel together.
_BATCH_BYTES = 8 << 20
_THIS_PROCESS = secrets.token_hex(8)


@dataclass(frozen=True)
class Trace:
    """What an engine did with a watched request. Empty if the request never reached a worker."""

    request_id: str = ""
    replica: int = 0
    prompt_tokens: int = 0
    first_query: int | None = None
    over_budget: bool = False
    repeated: bool = False
    steps: list[Step] = field(default_factory=list)
    load: Load | None = None
    load_failed: bool = False
    reported_hit: int = 0
    snapshots: dict[Stage, Snapshot] = field(default_factory=dict)
    histories: list[History] = field(default_factory=list)
    """One for each rank, or none unless every rank has one."""


def merged_trace(replica: int, ranks: list[RankTrace]) -> Trace:
    histories = [rank.history for rank in ranks if rank.history and rank.history.stints]
    return Trace(
        request_id=ranks[0].request_id,
        replica=replica,
        prompt_tokens=ranks[0].prompt_tokens,
        first_query=ranks[0].first_query,
        over_budget=any(rank.over_budget for rank in ranks),
        repeated=any(rank.repeated for rank in ranks),
        steps=ranks[0].steps,
        load=ranks[0].load,
        load_failed=any(rank.load_failed for rank in ranks),
        reported_hit=ranks[0].reported_hit,
        histories=histories if len(histories) == len(ranks) else [],
    )


class HeldCapture:
    """The shards of a capture that is spread over an engine's ranks."""

    def __init__(self, stage: Stage, ranks: list[RankTrace], tp: int = 0) -> None:
        """Give `tp` if the ranks may be those of several pipeline stages."""
        captures = [rank.captures[stage] for rank in ranks]
        origins = [(at, rank) for rank, it in enumerate(captures) for at in range(len(it.shards))]
        # A stage's ranks list the same parts in the model's order: this sorts by layer, then rank.
        self.origins = sorted(origins, key=lambda at: (at[1] // (tp or len(ranks)), at))
        """For each shard, its index on its rank, and that rank."""
        self.tokens = captures[0].tokens
        self.shards = [captures[rank].shards[index] for index, rank in self.origins]


class ProbeClient:
    def __init__(self, engine: EngineClient, token: str) -> None:
        self.engine = engine
        self._token = token
        ranks: list[RankInfo] = self.call(Describe(), RankInfo)
        self._owners = [rank.replica for rank in ranks]
        self.replicas = list(dict.fromkeys(self._owners))
        self.ranks: list[RankInfo] = self.of_replica(self.replicas[0], ranks)
        """The ranks of the first data-parallel replica. The other replicas are alike."""
        self.facts = self.ranks[0].engine
        self.model = through_all_stages(self.ranks)

    @cached_property
    def weights(self) -> dict[int, list[dict[str, WeightSum]]]:
        """Each replica's sums, by rank. The engine reads all of its weights for them, once."""
        sums = self.call(SumWeights(), dict[str, WeightSum])
        return {replica: self.of_replica(replica, sums) for replica in self.replicas}

    def of_replica(self, replica: int, answers: list[Any]) -> list[Any]:
        return [a for owner, a in zip(self._owners, answers, strict=True) if owner == replica]

    def arguments(self, watch: Watch) -> dict[str, Any]:
        """What to add to a request's body, so that the probe follows it."""
        watch = msgspec.structs.replace(watch, owner=_THIS_PROCESS)
        return {"vllm_xargs": {WATCH_ARGUMENT: watch.sign(self._token)}}

    def trace(self, tag: str, *, release: bool = False, partial: bool = False) -> Trace:
        """With `partial`, captures that did not fit the budget are no error."""
        traces: list[RankTrace | None] = self.call(GetTrace(tag, release), RankTrace | None)
        replica = next((r for r in self.replicas if all(self.of_replica(r, traces))), None)
        if replica is None:
            return Trace()
        ranks: list[RankTrace] = self.of_replica(replica, traces)
        for rank in ranks:
            if rank.problem and not (partial and rank.over_budget):
                raise EngineError(f"The probe on {self.engine.name} gave up: {rank.problem}.")
        # A stage that one rank lacks is no snapshot: comparing the rest could pass by omission.
        stages = [stage for stage in ranks[0].captures if all(stage in r.captures for r in ranks)]
        snapshots: dict[Stage, Snapshot] = {
            stage: _RemoteSnapshot(self, replica, tag, stage, ranks) for stage in stages
        }
        return replace(merged_trace(replica, ranks), snapshots=snapshots)

    def prepare_caches(self, pool_blocks: int | None = None) -> CacheRules:
        """Lets watches carry cache orders. `pool_blocks` shrinks the pool until the next call."""
        call = PrepareCaches(pool_blocks)
        rules: CacheRules = call_probe(self.engine, self._token, CACHES_ROUTE, call, CacheRules)[0]
        return rules

    def release(self, tags: list[str]) -> None:
        self.call(Release(tags), None)

    def release_all(self) -> None:
        """Frees all that the engine holds for this process, whichever client asked for it."""
        self.call(Release([], _THIS_PROCESS), None)

    def call(self, call: Call, answer_type: Any) -> list[Any]:
        """One answer for each rank of each replica."""
        return call_probe(self.engine, self._token, ROUTE, call, answer_type)


class _RemoteSnapshot(HeldCapture):
    def __init__(
        self, probe: ProbeClient, replica: int, tag: str, stage: Stage, ranks: list[RankTrace]
    ) -> None:
        self._probe, self._replica, self._tag, self._stage = probe, replica, tag, stage
        super().__init__(stage, ranks, probe.facts.tp)
        self._digests: dict[Slice, Digest] = {}

    def digests(self, slices: Sequence[Slice], finite: bool = False) -> list[Digest]:
        by_rank: dict[int, list[Slice]] = defaultdict(list)
        for index, span in slices:
            known = self._digests.get((index, span))
            if known is None or (finite and known.finite is None):
                by_rank[self.origins[index][1]].append((index, span))
        if by_rank:
            wanted = {
                rank: [(self.origins[index][0], span) for index, span in asked]
                for rank, asked in by_rank.items()
            }
            call = GetDigests(self._replica, self._tag, self._stage, wanted, finite)
            answers = self._ask(call, list[Digest])
            for rank, asked in by_rank.items():
                self._digests.update(zip(asked, answers[rank], strict=True))
        return [self._digests[piece] for piece in slices]

    def values(self, indices: Sequence[int]) -> Iterator[torch.Tensor]:
        batch: list[int] = []
        size = 0
        for index in indices:
            shard = self.shards[index]
            batch.append(index)
            size += math.prod(shard.shape) * DTYPES[shard.part.dtype].itemsize
            if size >= _BATCH_BYTES:
                yield from self._fetch(batch)
                batch, size = [], 0
        if batch:
            yield from self._fetch(batch)

    def _ask(self, call: Call, answer_type: Any) -> list[Any]:
        return self._probe.of_replica(self._replica, self._probe.call(call, answer_type))

    def _fetch(self, indices: list[int]) -> Iterator[torch.Tensor]:
        by_rank: dict[int, list[int]] = defaultdict(list)
        for local_index, rank in (self.origins[index] for index in indices):
            by_rank[rank].append(local_index)
        call = GetValues(self._replica, self._tag, self._stage, by_rank)
        answers = [iter(answer) for answer in self._ask(call, list[bytes])]
        for index in indices:
            shard, (_, rank) = self.shards[index], self.origins[index]
            yield from_bytes(next(answers[rank]), shard.part.dtype, shard.shape)
