"""Tells whether two engines have the same weights, whatever their TP. It needs no engine."""

from collections.abc import Mapping, Sequence

from hybridkv.probe.capture.messages import RankInfo, WeightSum

Sums = Sequence[Mapping[str, WeightSum]]
"""There is one mapping for each rank."""


def differing_weights(prefill: RankInfo, decode: RankInfo, theirs: Sums, ours: Sums) -> list[str]:
    """Returns the parameters that differ. Those that cannot be compared count as equal."""
    are_alike = prefill.arithmetic == decode.arithmetic
    is_quantized = prefill.engine.is_quantized or decode.engine.is_quantized
    if is_quantized and not are_alike:
        return []  # Scales are then computed for each shard, and laid out for each kernel.
    # vLLM computes some vectors as it loads them, which another shard or device rounds otherwise,
    # and a quantized layer may have some that are never loaded.
    compares_vectors = are_alike and not is_quantized
    deals_experts = "True" in (rank.arithmetic["expert parallelism"] for rank in (prefill, decode))
    on_p, on_d = _by_name(theirs), _by_name(ours)
    return [
        name
        for name, shards in on_d.items()
        if name in on_p
        and (compares_vectors or not shards[0].is_vector)
        and not (deals_experts and "expert" in name)
        and _differ(on_p[name], shards)
    ]


def _by_name(ranks: Sums) -> dict[str, list[WeightSum]]:
    """In a pipeline, only some ranks have each parameter."""
    shards: dict[str, list[WeightSum]] = {}
    for rank in ranks:
        for name, shard in rank.items():
            shards.setdefault(name, []).append(shard)
    return shards


def _differ(theirs: Sequence[WeightSum], ours: Sequence[WeightSum]) -> bool:
    if theirs[0].dtype != ours[0].dtype:
        return False
    if theirs[0].values == ours[0].values:
        # Each shard is on both sides, though perhaps in another number of copies.
        return set(theirs) != set(ours)
    if sum(shard.values for shard in theirs) == sum(shard.values for shard in ours):
        return sum(shard.total for shard in theirs) != sum(shard.total for shard in ours)
    return False  # Some of it is copied and some dealt out, so the sums say nothing.
