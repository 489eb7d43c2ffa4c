"""Tells whether two engines have the same weights, whatever their TP. It needs no engine."""

from collections.abc import Mapping, Sequence

from hybridkv.probe.capture.messages import RankInfo, WeightSum

Sums = Sequence[Mapping[str, WeightSum]]
"""There is one mapping for each rank."""


def differing_weights(prefill: RankInfo, decode: RankInfo, theirs: Sums, ours: Sums) -> list[str]:
    """Returns the matrices that differ. Those that cannot be compared count as equal."""
    if prefill.arithmetic != decode.arithmetic and (
        prefill.engine.is_quantized or decode.engine.is_quantized
    ):
        return []  # Scales are then computed for each shard, and laid out for each kernel.
    deals_experts = "True" in (rank.arithmetic["expert parallelism"] for rank in (prefill, decode))
    return [
        name
        for name in ours[0]
        if all(name in rank for rank in (*theirs, *ours))
        and not (deals_experts and "expert" in name)
        and _differ([rank[name] for rank in theirs], [rank[name] for rank in ours])
    ]


def _differ(theirs: Sequence[WeightSum], ours: Sequence[WeightSum]) -> bool:
    if theirs[0].dtype != ours[0].dtype:
        return False
    if theirs[0].values == ours[0].values:
        # Each shard is on both sides, though perhaps in another number of copies.
        return set(theirs) != set(ours)
    if sum(shard.values for shard in theirs) == sum(shard.values for shard in ours):
        return sum(shard.total for shard in theirs) != sum(shard.total for shard in ours)
    return False  # Some of it is copied and some dealt out, so the sums say nothing.
