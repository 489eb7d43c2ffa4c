"""Tells whether a request's fault is one of vLLM's known bugs."""

from dataclasses import replace

from hybridkv.compat.known_bugs import Match, PairFacts, RequestFacts, matches
from hybridkv_checks.compare.judge import RequestFault


def known_bug(fault: RequestFault, pair: PairFacts) -> Match | None:
    """Returns a bug whose condition the pair and the request meet, and that shows in this way."""
    evidence = fault.evidence
    request = RequestFacts(
        prompt_tokens=evidence.prompt_tokens,
        padded=evidence.prefill_padded or evidence.decode_padded,
        edited_history=evidence.edited_history,
    )
    found = matches(replace(pair, request=request))
    return next((match for match in found if match.bug.shows_as(fault.code)), None)
