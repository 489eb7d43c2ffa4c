"""Makes the `moved` and `transfer` comparisons.

They need no reference run, so the pair may be busy.
"""

from collections.abc import Callable

from hybridkv.errors import EngineError
from hybridkv.state import Snapshot
from hybridkv.state.diff import Differ, Scope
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


def compare_transfer(
    evidence: RequestEvidence, prefilled: Snapshot, decode: Run, save: Save = lambda *_: None
) -> None:
    resumed = decode.snapshot("resumed")
    # P's recurrent state is that of its last token, and says nothing about any other.
    in_step = prefilled.tokens == resumed.tokens
    scope = Scope(tokens=(evidence.local_hit, resumed.tokens), recurrent=in_step, any_replica=True)
    if not in_step and any(shard.part.is_recurrent for shard in resumed.shards):
        states = Scope(tokens=(0, 0), any_replica=True)
        evidence.holds_final_state = Differ(prefilled, resumed, states).identical
    diff = Differ(prefilled, resumed, scope).diff()
    evidence.transfer = Comparison(rule="exact", diff=diff)
    if arrived := decode.trace.snapshots.get("arrived"):
        evidence.arrival = Comparison(rule="exact", diff=Differ(prefilled, arrived, scope).diff())
        if diff.differences or evidence.arrival.diff.differences:
            save("arrived", arrived)
