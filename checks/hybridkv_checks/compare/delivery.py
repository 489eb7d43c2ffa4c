"""Makes the `moved` and `transfer` comparisons.

They need no reference run, so the pair may be busy.
"""

import math
from collections.abc import Callable, Sequence

from hybridkv.errors import EngineError
from hybridkv.state import Snapshot
from hybridkv.state.address import Shard
from hybridkv.state.diff import Diff, Differ, Difference
from hybridkv.state.pairing import Pairing, Pairings, Scope
from hybridkv.state.values import DTYPES
from hybridkv_checks.compare.evidence import Comparison, RequestEvidence
from hybridkv_checks.scenario.engines import Run

Save = Callable[[str, Snapshot], None]


def note_load(evidence: RequestEvidence, decode: Run) -> None:
    """Fills in where D began, and how its load ended."""
    trace, load = decode.trace, decode.trace.load
    if load is not None and not load.is_async:
        raise EngineError(
            "The connector loads state during the forward pass, where the probe cannot see it."
        )
    evidence.reported_hit = trace.reported_hit
    if trace.first_query is not None:
        evidence.first_query = evidence.local_hit = trace.first_query
        if load is not None:
            evidence.local_hit = min(load.local_hit, trace.first_query)
    fell_short = load and (evidence.first_query or 0) < min(load.stop, evidence.prompt_tokens - 1)
    if decode.refusal and (evidence.needed_state or not trace.steps):
        evidence.load_failure = f"The connector's reason is {decode.refusal}."
        evidence.refusal_cause = decode.refusal.partition(":")[0]
    elif trace.load_failed or fell_short or not trace.steps:
        sequel = "computed the prompt itself" if trace.steps else "ended the request"
        reported = f"D reported a failed load, and {sequel}."
        evidence.load_failure = decode.failure.message if decode.failure else reported


def transfer_scope(evidence: RequestEvidence, tokens: int, *, recurrent: bool = True) -> Scope:
    """D loaded attention from its own prefix hit up to `tokens`, and all recurrent state."""
    return Scope(tokens=(evidence.local_hit, tokens), recurrent=recurrent, any_replica=True)


def compare_transfer(
    evidence: RequestEvidence,
    prefilled: Snapshot,
    decode: Run,
    save: Save = lambda *_: None,
    *,
    fetch_values: bool = True,
) -> None:
    """Compares digests, all of which lie within `transfer_scope`.

    Without `fetch_values`, a difference names its heads and counts no values.
    """

    def compare(actual: Snapshot, scope: Scope) -> Comparison:
        if fetch_values:
            return Comparison(rule="exact", diff=Differ(prefilled, actual, scope).diff())
        return Comparison(rule="exact", diff=_diff_of_digests(prefilled, actual, scope))

    resumed = decode.snapshot("resumed")
    # P's recurrent state is that of its last token, and says nothing about any other.
    in_step = prefilled.tokens == resumed.tokens
    if not in_step and any(shard.part.is_recurrent for shard in resumed.shards):
        states = Scope(tokens=(0, 0), any_replica=True)
        if fetch_values:
            evidence.holds_final_state = Differ(prefilled, resumed, states).identical
        else:
            diff = compare(resumed, states).diff
            evidence.holds_final_state = bool(diff.compared) and not diff.differences
    scope = transfer_scope(evidence, resumed.tokens, recurrent=in_step)
    evidence.transfer = compare(resumed, scope)
    if arrived := decode.trace.snapshots.get("arrived"):
        evidence.arrival = compare(arrived, scope)
        if evidence.transfer.diff.differences or evidence.arrival.diff.differences:
            save("arrived", arrived)


def _diff_of_digests(expected: Snapshot, actual: Snapshot, scope: Scope) -> Diff:
    plan = Pairings(expected.shards, actual.shards, scope)
    theirs = expected.digests(plan.expected_slices, finite=True)
    ours = actual.digests(plan.actual_slices)
    if len({digest.algorithm for digest in (*theirs, *ours)}) > 1:
        reason = "P and D hash in two ways, since only one of them has xxhash installed"
        return Diff(uncovered=[reason])
    plan.compare(theirs, ours)
    return Diff(
        bytes_compared=sum(_values(p) * DTYPES[p.shard.part.dtype].itemsize for p in plan.pairings),
        compared={pairing.shard.part: pairing.span for pairing in plan.pairings},
        differences=[_unequal_heads(p, expected.shards) for p in plan.pairings if p.unequal],
        uncovered=plan.uncovered,
        non_finite=plan.non_finite,
        rescaled=plan.rescaled,
    )


def _unequal_heads(pairing: Pairing, sources: Sequence[Shard]) -> Difference:
    """A digest stands for a whole head, so the difference encloses all of its values."""
    part, heads = pairing.shard.part, (min(pairing.unequal), max(pairing.unequal) + 1)
    first = heads[0], pairing.span[0], 0
    return Difference(
        part=part,
        heads=heads,
        positions=pairing.span,
        lanes=(0, part.lanes),
        first=first,
        expected_at=sources[pairing.unequal[heads[0]]].locate(*first),
        actual_at=pairing.shard.locate(*first),
        values=0,
        values_compared=_values(pairing),
        bytes=0,
        largest_error=math.nan,
        pattern=None,
        by_head=tuple(int(head in pairing.unequal) for head in range(*heads)),
    )


def _values(pairing: Pairing) -> int:
    part, (start, stop) = pairing.shard.part, pairing.span
    return part.heads * (stop - start) * part.lanes
