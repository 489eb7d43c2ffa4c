"""Decides whose state the probe captures whole. The rest is judged by fingerprints alone."""

from collections.abc import Sequence

from hybridkv.probe.capture.messages import RankInfo
from hybridkv.state.fingerprint import FINGERPRINT_BYTES
from hybridkv_checks.scenario.records import Round, longest_of

# D holds a request's state as it arrived, as it resumed, and after its first step.
_CAPTURES_OF_A_REQUEST = 3
# A reference, its repeat and two runs that measure noise are each captured before and after a step.
_CAPTURES_OF_REFERENCES = 6
# The probe holds a fingerprint once in its record, and up to twice in what it expects.
_COPIES_OF_A_FINGERPRINT = 3


def capture_bytes(engines: Sequence[Sequence[RankInfo]], tokens: int) -> int:
    """Returns the most that one capture of so many tokens takes in any engine, given by rank."""
    return max(
        (rank.bytes_per_token * tokens + rank.recurrent_bytes)
        * len(ranks)
        # A GPU's captures are in pinned memory, which torch rounds up to a power of two.
        * (2 if rank.engine.device == "cuda" else 1)
        for ranks in engines
        for rank in ranks
    )


def history_bytes(engines: Sequence[Sequence[RankInfo]], tokens: int, new_tokens: int) -> int:
    """Returns about the most that one request's fingerprints take in any engine."""

    def of(rank: RankInfo) -> int:
        # There is a recurrent state for each generated token, and up to two for each chunk.
        states = new_tokens + 2 * (tokens // rank.engine.max_batched_tokens + 2)
        heads = sum(part.heads * (states if part.is_recurrent else tokens) for part in rank.parts)
        return heads * FINGERPRINT_BYTES * _COPIES_OF_A_FINGERPRINT

    return max(of(rank) * len(ranks) for ranks in engines for rank in ranks)


def fitting_values(round_: Round, engines: Sequence[Sequence[RankInfo]], budget: int) -> set[int]:
    """Returns the `id` of each request whose captures fit, the shortest first."""
    context = min(ranks[0].engine.max_model_len for ranks in engines)
    sized = [
        # Text that only a router will tokenize has fewer tokens than characters.
        (min(max(length, _characters(request.prompt)), context), request)
        for conversation in round_.conversations
        for length, request in zip(longest_of(conversation), conversation, strict=True)
    ]
    held = sum(
        history_bytes(engines, length, request.new_tokens)
        + capture_bytes(engines, request.new_tokens + 1)
        for length, request in sized
    )
    fitting = set()
    for length, request in sorted(sized, key=lambda pair: pair[0]):
        size = capture_bytes(engines, length)
        held += _CAPTURES_OF_A_REQUEST * size
        if held + _CAPTURES_OF_REFERENCES * size <= budget:
            fitting.add(id(request))
    return fitting


def _characters(prompt: Sequence[object]) -> int:
    return len(str(prompt)) if prompt and isinstance(prompt[0], dict) else 0
