"""Compares, for a sample of the requests, what arrived on D with what P computed: by digests."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from hybridkv.client.engine import EngineClient
from hybridkv.client.probe import ProbeClient
from hybridkv.errors import EngineError
from hybridkv.launch import Deployment
from hybridkv.probe.capture.watch import Stage, Watch
from hybridkv.probe.protocol import ProbeOff
from hybridkv.roles import ENGINE_ROLES
from hybridkv.state import Snapshot
from hybridkv.state.pairing import Pairings, Scope
from hybridkv.state.values import DTYPES
from hybridkv_checks.compare.coverage import Coverage
from hybridkv_checks.compare.differences import null_entries, parts_by_rank

_STAGES: dict[str, Stage] = {"prefill": "prefilled", "decode": "arrived"}
_MEMORY_BUDGET = 2 << 30


@dataclass(frozen=True)
class StateSample:
    bytes_compared: int = 0
    damage: list[str] = field(default_factory=list)
    blind_spot: str = ""
    bypassed: bool = False
    """D ran the request, and no load was begun for it."""


class StateSampler:
    """Threads may share one. A restarted engine needs a new one, to install its hooks."""

    def __init__(self, pair: Deployment, timeout: float) -> None:
        assert pair.probe_token is not None
        self._probes = {
            role: ProbeClient(EngineClient(pair, role, timeout), pair.probe_token)
            for role in ENGINE_ROLES
        }
        ranks = [rank for probe in self._probes.values() for rank in probe.ranks]
        self._unreadable = "".join(gap.message for gap in Coverage.of(ranks).gaps())
        self.max_model_len = min(rank.engine.max_model_len for rank in ranks)
        self.vocab_size = ranks[0].engine.vocab_size
        parts = [part for rank in ranks for part in rank.parts if part.placement]
        # Without prefix caching, a state's "block" is the whole context.
        cached = all(rank.engine.prefix_caching for rank in ranks)
        sizes = [
            p.placement.block_size for p in parts if p.placement and (cached or not p.is_recurrent)
        ]
        self.block_size = max(sizes, default=16)

    def close(self) -> None:
        for probe in self._probes.values():
            probe.engine.close()

    def watch(self, role: str, tag: str) -> dict[str, Any]:
        watch = Watch(tag=tag, stages=(_STAGES[role],), memory_budget=_MEMORY_BUDGET)
        return self._probes[role].arguments(watch)

    def compare(self, tag: str) -> StateSample:
        """The sample is empty if no state arrived, or P has died since.

        The captures are always let go.
        """
        try:
            return self._compare(tag)
        except ProbeOff:
            raise
        except EngineError:
            return StateSample()
        finally:
            for probe in self._probes.values():
                with suppress(EngineError):
                    probe.release([tag])

    def _compare(self, tag: str) -> StateSample:
        decode = self._probes["decode"].trace(tag)
        arrived = decode.snapshots.get("arrived")
        if arrived is None or decode.load is None or decode.load_failed:
            return StateSample(bypassed=bool(decode.steps) and decode.load is None)
        prefilled = self._probes["prefill"].trace(tag).snapshots.get("prefilled")
        if prefilled is None:
            return StateSample()
        sample = compare_digests(prefilled, arrived, decode.load.local_hit)
        return replace(sample, blind_spot=self._unreadable or sample.blind_spot)


def compare_digests(prefilled: Snapshot, arrived: Snapshot, local_hit: int) -> StateSample:
    """No value is fetched: a first large reply starts threads in ZeroMQ, which look like a leak."""
    # P's recurrent state is that of its last token, and says nothing about any other.
    in_step = prefilled.tokens == arrived.tokens
    scope = Scope(tokens=(local_hit, arrived.tokens), recurrent=in_step)
    plan = Pairings(prefilled.shards, arrived.shards, scope)
    plan.compare(
        prefilled.digests(plan.expected_slices, finite=True), arrived.digests(plan.actual_slices)
    )
    flaws = {
        "The digests differ in": [p.shard.part for p in plan.pairings if p.unequal],
        "P and D have other scales for": plan.rescaled,
        "P has NaN or infinity in": plan.non_finite,
    }
    damage = [
        f"{what} {parts_by_rank(parts)}, first in {parts[0].layer}."
        for what, parts in flaws.items()
        if parts
    ]
    nulls = [*null_entries("P", prefilled), *null_entries("D", arrived)]
    damage += [f"Live state is in the null block, in {entry.text()}." for entry in nulls[:1]]
    blind_spot = next(iter(plan.uncovered), "")
    if not in_step and any(shard.part.is_recurrent for shard in arrived.shards):
        blind_spot = "D's recurrent state is of another token than the one that P ended on."
    size = sum(
        part.heads * (stop - start) * part.lanes * DTYPES[part.dtype].itemsize
        for part, (start, stop) in ((p.shard.part, p.span) for p in plan.pairings)
    )
    return StateSample(size, damage, blind_spot)
