"""Finds P's leg of each request that D has sampled. It needs no engine and no clock.

Two runs of one prompt may differ in their last bits, so a wrong match would be a false alarm.
The connector's own name for the transfer decides where there is one. Short of that, the request's
id or the prompt decides, and only if no other leg could be meant.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from hybridkv.probe.capture.messages import RankTrace
from hybridkv.probe.samples.calls import Role, Sample, SampleUpdate

SETTLE_SECONDS = 3.0
"""By then the other leg of a request has shown itself, if it was sampled."""
PATIENCE_SECONDS = 30.0
"""P's capture is kept this long for a D that has not come."""
LONGEST_SECONDS = 900.0
"""A leg that is still running by then was lost, as with a restart of its engine."""
_NEXT_ROUND_SECONDS = 1.0

Place = tuple[str, int]
"""A place is an engine's name and one of its data-parallel replicas."""
Basis = Literal["transfer", "id", "prompt", "nothing", "ambiguous", "other-prompt", "other-ticket"]


@dataclass(eq=False)
class Leg:
    place: Place
    sample: Sample
    seen_at: float
    changed_at: float
    ranks: list[RankTrace] = field(default_factory=list)
    """This is empty unless the sample is ready, and every rank still held it."""
    tp: int = 0
    takers: int = 0
    """This says how many of D's legs were matched with this one of P."""
    unjudged: int = 0
    released: bool = False
    is_spare: bool = False
    """P computes a prompt for each answer, and D may take one of them for all."""

    @property
    def awaits_decode(self) -> bool:
        return not self.takers and not self.is_spare and self.sample.stand != "abandoned"

    @property
    def is_running(self) -> bool:
        return self.sample.stand == "running"

    @property
    def has_loaded(self) -> bool:
        return any(rank.load for rank in self.ranks)


@dataclass(eq=False)
class MatchedLegs:
    decode: Leg
    prefill: Leg | None = None
    basis: Basis = "nothing"
    is_sibling: bool = False
    """Another of D's legs came first for the same state, as with `n` above 1."""
    prefill_was_aborted: bool = False
    """A leg under its id was cut short on P, which fails a pushed load with no fault of its own."""


class Matcher:
    def __init__(self) -> None:
        self.to_release: list[Leg] = []
        self.untaken = 0
        """This says how many handed-over legs of P no sampled D came for."""
        self._prefills: dict[str, Leg] = {}
        self._open: dict[str, MatchedLegs] = {}
        self._sources: set[str | None] = {None}
        """These are the engine ids that the given P have replied with."""
        self._prefill_missed_at = -math.inf
        self._prefill_closed_at = math.inf

    def note(self, role: Role, engine: str, news: SampleUpdate, now: float) -> None:
        """`now` is a time after the engine answered."""
        if role == "prefill" and news.passed_over:
            self._prefill_missed_at = now
        for sample in news.samples:
            fresh = Leg((engine, news.replica), sample, now, now, tp=news.tp)
            if role == "prefill":
                leg = self._prefills.setdefault(sample.id, fresh)
                self._sources.add(sample.source)
            else:
                leg = self._open.setdefault(sample.id, MatchedLegs(fresh)).decode
            leg.sample, leg.changed_at = sample, now
            if sample.stand == "ready" and all(sample.id in rank.traces for rank in news.ranks):
                leg.ranks = [rank.traces[sample.id] for rank in news.ranks]

    def note_that_prefill_stopped_sampling(self, now: float) -> None:
        self._prefill_closed_at = min(self._prefill_closed_at, now)

    def take(self, now: float) -> list[MatchedLegs]:
        """Returns the matches that can be judged.

        `now` is a time before every engine was last asked.
        """
        by_link, by_prompt = defaultdict(list), defaultdict(list)
        for leg in self._prefills.values():
            by_prompt[leg.sample.prompt].append(leg)
            for link in leg.sample.links:
                by_link[link].append(leg)
        for match in self._open.values():
            if match.prefill is None:
                links = match.decode.sample.links
                self._link(match, list(dict.fromkeys(p for one in links for p in by_link[one])))
        taken = {leg.sample.family for leg in self._prefills.values() if leg.takers}
        for leg in self._prefills.values():
            leg.is_spare |= not leg.takers and leg.sample.family in taken
        names = {match.decode.sample.name for match in self._open.values()}
        ripe = [m for m in self._open.values() if self._ripens(m, by_prompt, names, now)]
        for match in ripe:
            del self._open[match.decode.sample.id]
            self._weigh_other_runs(match, by_prompt[match.decode.sample.prompt])
        self._forget(now)
        return ripe

    def judged(self, match: MatchedLegs) -> None:
        """Lets P's leg go. The caller releases D's, which may still be answering."""
        if prefill := match.prefill:
            prefill.unjudged -= 1
            if not prefill.unjudged:
                self._release(prefill)

    def waits_for(self, seen_before: float) -> bool:
        """Says whether a request that was seen by then has yet to reach D, or to be taken."""
        return any(match.decode.seen_at <= seen_before for match in self._open.values()) or any(
            leg.awaits_decode for leg in self._prefills.values()
        )

    def give_up(self) -> list[MatchedLegs]:
        """Ends the matching, and returns those that were not ready to be judged."""
        left = self._prefills.values()
        for match in self._open.values():
            if match.basis == "nothing" and match.decode.is_running:
                _join_by_id(match, left)
        self.untaken += sum(leg.awaits_decode and not leg.is_running for leg in left)
        for leg in left:
            self._release(leg)
        unfinished, self._open, self._prefills = list(self._open.values()), {}, {}
        return unfinished

    def _link(self, match: MatchedLegs, linked: list[Leg]) -> None:
        linked = [leg for leg in linked if _may_share_a_source(leg.sample, match.decode.sample)]
        same = [leg for leg in linked if leg.sample.prompt == match.decode.sample.prompt]
        if len(same) == 1:
            _join(match, same[0], "transfer")
        elif linked:
            match.basis = "ambiguous" if same else "other-prompt"

    def _ripens(
        self, match: MatchedLegs, by_prompt: dict[str, list[Leg]], names: set[str], now: float
    ) -> bool:
        decode = match.decode
        if now > decode.seen_at + LONGEST_SECONDS:
            if match.basis == "nothing" and decode.is_running:
                _join_by_id(match, by_prompt[decode.sample.prompt])
            return True
        if decode.is_running:
            return False
        if match.prefill:
            # Any other run that D can have loaded shows in the first whole round after the load.
            is_settled = decode.sample.links_are_exact or now >= decode.changed_at
            return is_settled and not match.prefill.is_running
        if now < decode.changed_at + SETTLE_SECONDS:
            return False
        if match.basis != "nothing":
            return True
        basis, legs = _candidates(decode, by_prompt[decode.sample.prompt], names)
        if any(leg.is_running or now < leg.changed_at + SETTLE_SECONDS for leg in legs):
            return False
        # If D loaded nothing, no bytes are compared, and any leg that was left over will do.
        if len(legs) > 1 and decode.has_loaded:
            match.basis = "ambiguous"
        elif legs:
            _join(match, legs[0], basis)
        elif self._has_other_ticket(decode, by_prompt[decode.sample.prompt]):
            match.basis = "other-ticket"
        return True

    def _weigh_other_runs(self, match: MatchedLegs, legs: list[Leg]) -> None:
        """A link that is only the request's id also fits each retry, and each further answer."""
        sample, prefill = match.decode.sample, match.prefill
        if sample.links_are_exact:
            return
        legs = [p for p in legs if _may_share_a_source(p.sample, sample)]
        # Once a run has ended well, or if the abort came after, the failure is the load's own.
        ended_at = match.decode.changed_at
        runs = [p for p in legs if p.sample.name == sample.name]
        match.prefill_was_aborted = any(
            p.sample.stand == "abandoned" and p.changed_at < ended_at + _NEXT_ROUND_SECONDS
            for p in runs
        ) and not any(p.sample.stand == "ready" and p.changed_at <= ended_at for p in runs)
        if prefill is None or not match.decode.has_loaded:
            return
        is_shared = match.basis == "transfer" and any(
            set(p.sample.links) & set(sample.links) for p in legs if p is not prefill
        )
        was_missed = self._prefill_missed_at >= prefill.seen_at
        if is_shared or was_missed or match.decode.seen_at > self._prefill_closed_at:
            match.basis = "ambiguous"

    def _has_other_ticket(self, decode: Leg, legs: list[Leg]) -> bool:
        """Says whether D's ticket is of a prompt that was not sampled, while its own lies
        unused.
        """
        sample = decode.sample
        if not sample.links or sample.source not in self._sources:
            return False
        unused = [p for p in legs if p.awaits_decode and not p.is_running]
        # Where P has passed legs over, only the request's id says that one is this request's.
        may_be_missed = self._prefill_missed_at > decode.seen_at - PATIENCE_SECONDS
        return any(
            p.seen_at <= decode.seen_at + SETTLE_SECONDS
            and (p.sample.name == sample.name or not may_be_missed)
            for p in unused
        )

    def _forget(self, now: float) -> None:
        first_unmatched: dict[str, float] = {}
        for match in self._open.values():
            if match.prefill is None:
                first_unmatched.setdefault(match.decode.sample.prompt, match.decode.seen_at)
        for leg in list(self._prefills.values()):
            if leg.unjudged:
                continue
            if leg.sample.stand == "abandoned":
                self._release(leg)
            last_chance = leg.changed_at + (SETTLE_SECONDS if leg.is_spare else PATIENCE_SECONDS)
            is_wanted = leg.is_running or first_unmatched.get(leg.sample.prompt, now) <= last_chance
            if not is_wanted or now > leg.seen_at + LONGEST_SECONDS:
                self.untaken += leg.awaits_decode and not leg.is_running
                self._release(leg)
                del self._prefills[leg.sample.id]

    def _release(self, leg: Leg) -> None:
        if not leg.released:
            leg.released = True
            self.to_release.append(leg)


def _join(match: MatchedLegs, prefill: Leg, basis: Basis) -> None:
    match.prefill, match.basis, match.is_sibling = prefill, basis, prefill.takers > 0
    prefill.takers += 1
    prefill.unjudged += 1


def _join_by_id(match: MatchedLegs, legs: Iterable[Leg]) -> None:
    """Finds P's leg for a D that never began.

    It tells whether D waited for P or for the transfer.
    """
    decode = match.decode
    same = [p for p in legs if p.sample.prompt == decode.sample.prompt]
    basis, candidates = _candidates(decode, same, set())
    if basis == "id":
        _join(match, candidates[-1], basis)


def _candidates(decode: Leg, legs: list[Leg], names: set[str]) -> tuple[Basis, list[Leg]]:
    """Returns those of P's legs with the same prompt that may be this request's."""
    sample = decode.sample
    free = [
        p
        for p in legs
        if not p.takers
        and p.seen_at <= decode.seen_at + SETTLE_SECONDS
        and (p.sample.stand != "abandoned" or sample.stand != "ready")
        and not (p.sample.declined and decode.has_loaded)
        and _may_share_a_source(p.sample, sample)
        # Legs that both name a transfer, and not the same one, are two runs, even under one id.
        and not (p.sample.links and sample.links_are_exact)
    ]
    if named := [p for p in free if p.sample.name == sample.name]:
        return "id", named
    unnamed = (p for p in free if not (p.sample.links and sample.links))
    return "prompt", [p for p in unnamed if not p.is_spare and p.sample.name not in names]


def _may_share_a_source(prefill: Sample, decode: Sample) -> bool:
    return not (prefill.source and decode.source) or prefill.source == decode.source
