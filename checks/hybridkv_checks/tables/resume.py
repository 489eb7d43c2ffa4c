"""Compares the state that a prefix hit resumed from with that of a fresh run."""

import secrets
from collections.abc import Sequence

from hybridkv.client.probe import ProbeClient
from hybridkv.state import Snapshot
from hybridkv.state.address import Part
from hybridkv.state.diff import Differ, Scope
from hybridkv_checks.compare.differences import difference_lines, difference_where
from hybridkv_checks.compare.tolerance import Tolerance
from hybridkv_checks.tables.trace import Resumed
from hybridkv_checks.tables.traffic import Watched, watch_resumption

# The cached state came from a batch that no rerun repeats, so rounding is never the same. State
# that belongs to other tokens is off by about 1.
_SMALLEST_LIMIT = 1e-3


def compare_resumed(probe: ProbeClient, watched: Watched) -> Resumed | None:
    """Returns None if the request hit no cache. Its capture is released."""
    tags = [watched.tag]

    def afresh(tokens: int, cuts: Sequence[int] = ()) -> Snapshot | None:
        tags.append(tag := secrets.token_hex(8))
        watch = watch_resumption(probe, tag, cuts=(*cuts, tokens), resume_at=tokens)
        probe.engine.complete(watched.tokens[: tokens + 1], cache_salt=tag, **watch)
        snapshot = probe.trace(tag).snapshots.get("resumed")
        return snapshot if snapshot and snapshot.tokens == tokens else None

    def limit(part: Part) -> float:
        return max(tolerance.limit(part), _SMALLEST_LIMIT)

    try:
        resumed = probe.trace(watched.tag).snapshots.get("resumed")
        if not resumed or not (tokens := resumed.tokens):
            return None
        result = Resumed(
            role=watched.role, request=watched.request, tokens=tokens, bytes_compared=0
        )
        if not (fresh := afresh(tokens)):
            result.unjudged = "the probe kept no state of a fresh run"
            return result
        model = probe.ranks[0]
        tolerance = Tolerance({part.dtype for part in model.parts}, model_dtype=model.engine.dtype)
        # A draft layer's slots come from later tokens, of which the fresh run has only one.
        scope = Scope(known_tokens=tokens + 1)
        differ = Differ(fresh, resumed, scope)
        diff = differ.diff(limit)
        # Before raising an alarm, measure how far healthy runs of these tokens lie apart.
        for cuts in ([tokens // 3 | 1, 2 * tokens // 3], range(max(tokens - 3, 1), tokens)):
            if diff.differences and (other := afresh(tokens, cuts)):
                tolerance.observe(Differ(fresh, other, scope).errors())
                diff = differ.diff(limit)
        result.bytes_compared = diff.bytes_compared
        wrong = [difference.part.layer for difference in diff.differences]
        # Rounding can send a token to another expert, and none comes before the first layer.
        may_reroute = model.engine.has_experts and any(
            part.dtype != "float32" for part in model.parts
        )
        if noisy := tolerance.too_noisy():
            result.unjudged = f"fresh runs lie too far apart in {noisy[0]}"
        elif wrong and may_reroute and model.parts[0].layer not in wrong:
            result.unjudged = f"another choice of experts could explain how {wrong[0]} differs"
        elif diff.differences:
            result.where = dict(difference_where(diff.differences[0]))
            result.account = difference_lines(diff.differences[0], "the fresh run", "the hit")
        elif diff.uncovered:
            result.unjudged = "the fresh run lacks some of its state"
        elif model.opaque:
            result.unjudged = f"{min(model.opaque)} is opaque, and no tolerance applies to bytes"
        return result
    finally:
        probe.release(tags)
