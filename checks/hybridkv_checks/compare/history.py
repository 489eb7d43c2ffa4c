"""Judges the rules `restored` and `kept` from the probe's fingerprints. It needs no engine."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from hybridkv.client.images import Image, keyed
from hybridkv.client.probe import Trace
from hybridkv.client.stages import through_all_stages
from hybridkv.probe.capture.messages import RankInfo
from hybridkv.probe.history.log import by_part
from hybridkv.probe.history.records import History, Rows, Stint
from hybridkv.state.address import Part, overlap
from hybridkv_checks.compare.evidence import ALONE, Breach, RuleCheck, Source, WrongHeads
from hybridkv_checks.compare.origins import Computation, origin_of, shared_length


@dataclass(frozen=True)
class Leg:
    """Holds what one engine's probe saw of a request."""

    engine: str
    role: str
    ranks: Sequence[RankInfo]
    trace: Trace

    @property
    def model(self) -> RankInfo:
        return through_all_stages(self.ranks)

    @property
    def stints(self) -> list[Stint]:
        """These are the first rank's. All ranks take the same steps."""
        return self.trace.histories[0].stints if self.trace.histories else []

    def source_of(self, stint: Stint) -> Source:
        if stint.first_step > 1:
            return "resumption"
        load = None if self.role == ALONE else self.trace.load
        if load and not self.trace.load_failed and stint.steps[0].start > load.local_hit:
            return "load"
        return "offloader" if stint.admission.offloaded else "hit"

    def by_rank(self, stint: int) -> Iterator[tuple[RankInfo, History, Stint]]:
        for rank, history in zip(self.ranks, self.trace.histories, strict=True):
            yield rank, history, history.stints[stint]


def judge_kept(legs: Sequence[Leg], ends_at: int = 0) -> RuleCheck | None:
    """The last leg is known to have computed `ends_at` tokens.

    Returns None if no leg took a second step.
    """
    check = RuleCheck()
    if legs[-1].stints and legs[-1].stints[-1].steps[-1].stop < ends_at:
        check.blind.append(f"the probe on {legs[-1].engine} lost a request before its last step")
    for leg in legs:
        if leg.trace.steps and not leg.stints:
            check.blind.append(f"the probe on {leg.engine} kept no fingerprints of a request")
        for index, first_rank in enumerate(leg.stints):
            check.bytes_compared += sum(stint.bytes_rechecked for *_, stint in leg.by_rank(index))
            changes = [
                (change, rank.parts[change.part], rank.stage)
                for rank, _, stint in leg.by_rank(index)
                for change in stint.changes
            ]
            if not changes:
                continue
            changes.sort(key=lambda found: (found[0].step, found[2], found[0].part))
            first = changes[0][0]
            breach = Breach(
                role=leg.role,
                step=first.step,
                position=first_rank.steps[first.step - first_rank.first_step].start,
                places=[
                    WrongHeads(p, c.heads, c.tokens) for c, p, _ in changes if c.step == first.step
                ],
                right_at=first.right_at,
                absorbed=first.absorbed,
            )
            check.breaches.append(breach)
    return check if check.bytes_compared or check.breaches or check.blind else None


class ComputedState:
    """Remembers all the state that any engine has computed in rounds with the same salt."""

    def __init__(self) -> None:
        self._computations: list[Computation] = []
        self.is_whole = True
        """Once a request has gone unseen, it may have computed any state that is unknown."""

    def add(self, leg: Leg, namespace: str = "", images: Sequence[Image] = ()) -> None:
        self.is_whole &= bool(leg.stints) or not leg.trace.steps
        for index in range(len(leg.stints)):
            for rank, history, stint in leg.by_rank(index):
                self._computations.append(_computation(stint, rank, history, namespace, images))

    def judge_restored(
        self, legs: Sequence[Leg], namespace: str = "", images: Sequence[Image] = ()
    ) -> RuleCheck | None:
        """Add every request that was sent so far first. Returns None if nothing was restored."""
        check = RuleCheck()
        for leg in legs:
            for index, first_rank in enumerate(leg.stints):
                places = [
                    (place, rank, own)
                    for rank, history, stint in leg.by_rank(index)
                    for own in [_computation(stint, rank, history, namespace, images)]
                    for place in self._unmatched(own, check)
                ]
                if places and not self.is_whole:
                    check.blind.append("the probes did not see every request that it may have hit")
                elif places:
                    order = list(dict.fromkeys(part.layer for part in leg.model.parts))
                    places.sort(key=lambda found: order.index(found[0].part.layer))
                    first, rank, own = places[0]
                    poison = dict(zip(rank.parts, rank.poison, strict=False)).get(first.part)
                    breach = Breach(
                        role=leg.role,
                        step=first_rank.first_step,
                        position=first_rank.steps[0].start,
                        places=[place for place, *_ in places],
                        source=leg.source_of(first_rank),
                        origin=origin_of(first, own, self._computations, poison),
                    )
                    check.breaches.append(breach)
        return check if check.bytes_compared or check.blind else None

    def _unmatched(self, own: Computation, check: RuleCheck) -> Iterator[WrongHeads]:
        tokens, stint, bundles, namespace = own
        sources = [
            (source, shared)
            for source in self._computations
            if source.stint is not stint and source.namespace == namespace
            if (shared := shared_length(tokens, source.tokens))
        ]
        for rows in stint.restored:
            held = dict(zip(bundles[rows.bundle], _split(bundles, rows), strict=True))
            by_name = {(part.layer, part.name): part for part in held}
            matched = {part: np.zeros(values.shape, bool) for part, values in held.items()}
            stored_otherwise = set()
            for other, start, values in _candidates(sources, rows):
                if (part := by_name.get((other.layer, other.name))) is None:
                    continue
                if _format(part) != _format(other):
                    stored_otherwise.add(part)
                    continue
                low, high = overlap(_heads(part), _heads(other))
                at = np.s_[
                    start - rows.start : start - rows.start + len(values),
                    low - part.first_head : high - part.first_head,
                ]
                theirs = values[:, low - other.first_head : high - other.first_head]
                if low < high:
                    matched[part][at] |= held[part][at] == theirs
            check.bytes_compared += (rows.stop - rows.start) * rows.row_bytes
            for part, right in matched.items():
                if right.all():
                    continue
                if part in stored_otherwise:
                    check.blind.append(f"{part.layer} {part.name} is stored in two ways")
                    continue
                wrong = np.flatnonzero(~right.all(1)) + rows.start
                heads = np.flatnonzero(~right.all(0)) + part.first_head
                yield WrongHeads(part, heads.tolist(), (int(wrong[0]), int(wrong[-1]) + 1))


def _candidates(
    sources: Sequence[tuple[Computation, int]], wanted: Rows
) -> Iterator[tuple[Part, int, np.ndarray]]:
    """Yields what was computed for the wanted tokens: a part, its first token and its rows."""
    for source, shared in sources:
        for rows in source.stint.written:
            start, stop = overlap((wanted.start, wanted.stop), (rows.start, rows.stop), (0, shared))
            if start < stop:
                parts = source.bundles[rows.bundle]
                for part, values in zip(parts, _split(source.bundles, rows), strict=True):
                    yield part, start, values[start - rows.start : stop - rows.start]


def _computation(
    stint: Stint, rank: RankInfo, history: History, namespace: str, images: Sequence[Image]
) -> Computation:
    bundles = [[rank.parts[index] for index in indices] for indices in history.bundles]
    return Computation(np.array(keyed(stint.tokens, images)), stint, bundles, namespace)


def _split(bundles: list[list[Part]], rows: Rows) -> list[np.ndarray]:
    return by_part(bundles[rows.bundle], rows.values())


def _heads(part: Part) -> tuple[int, int]:
    return part.first_head, part.first_head + part.heads


def _format(part: Part) -> object:
    return part.dtype, part.lanes, part.packing
