"""Tells whether a request's fault is one of vLLM's known bugs, and how far that excuses it."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

from hybridkv.compat.known_bugs import KNOWN_BUGS, KnownBug, Match, PairFacts, RequestFacts, matches
from hybridkv_checks.compare.evidence import RequestEvidence
from hybridkv_checks.compare.judge import RequestFault, first_fault, transfer_fault

Explain = Callable[[RequestFault], Match | None]
"""Returns vLLM's known bug that a fault is, if any."""


def known_bug(
    fault: RequestFault, pair: PairFacts, among: Collection[str] = KNOWN_BUGS
) -> Match | None:
    """Returns a bug whose condition the pair and the request meet, and that shows in this way."""
    evidence = fault.evidence
    request = RequestFacts(
        prompt_tokens=evidence.prompt_tokens,
        padded=evidence.prefill_padded or evidence.decode_padded,
        short_start=evidence.short_start,
        edited_history=evidence.edited_history,
    )
    found = (one for one in matches(replace(pair, request=request)) if one.bug.name in among)
    return next((match for match in found if _shows(match.bug, fault)), None)


def _shows(bug: KnownBug, fault: RequestFault) -> bool:
    """A connector's bug explains only the load that it spoils."""
    if not bug.shows_as(fault.code):
        return False
    if bug.connectors and fault.breach:
        return (fault.breach.role, fault.breach.source) == (bug.strikes, "load")
    if bug.connectors and fault.code == "live-entry-null":
        side = "P" if bug.strikes == "prefill" else "D"
        return all(null.side == side for null in fault.evidence.null_entries)
    return True


def explained_fault(
    evidence: RequestEvidence, explain: Explain, allowed: Collection[str]
) -> tuple[RequestFault | None, Match | None]:
    """Returns the request's fault, and the known bug that explains it."""
    if (fault := first_fault(evidence)) is None:
        return None, None
    bug = explain(fault)
    # Whatever went wrong before it, a transfer must still deliver the bytes that P held.
    if bug and bug.bug.name in allowed and (of_transfer := transfer_fault(evidence)):
        return of_transfer, explain(of_transfer)
    return fault, bug


@dataclass(frozen=True)
class Spoiled:
    """Names the first token whose state a fault may have left wrong in a cache."""

    prefix: int
    token: int
    hash_up_to_it: int

    @classmethod
    def by(cls, fault: RequestFault) -> "Spoiled":
        evidence, token = fault.evidence, fault.evidence.local_hit
        if fault.breach:
            token = min(place.tokens[0] for place in fault.breach.places)
        elif fault.code == "live-entry-null":
            token = evidence.first_query or 0
        return cls(evidence.prefix, token, _hash_up_to(token, evidence))

    def is_hit_by(self, evidence: RequestEvidence) -> bool:
        return (
            evidence.prefix == self.prefix
            and max(evidence.local_hit, evidence.hit_on_prefill) > self.token
            and _hash_up_to(self.token, evidence) == self.hash_up_to_it
        )


def _hash_up_to(token: int, evidence: RequestEvidence) -> int:
    return hash(tuple(evidence.tokens[: token + 1]))
