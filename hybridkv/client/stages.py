"""Joins what the stages of a pipeline say of their own layers into one account of the model."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from msgspec.structs import replace

from hybridkv.probe.cache_plan.records import CachePlan
from hybridkv.probe.cache_plan.stages import joined_stages

if TYPE_CHECKING:
    from hybridkv.probe.capture.messages import RankInfo


def through_all_stages(ranks: Sequence["RankInfo"]) -> "RankInfo":
    """The first TP rank's share of every layer. Its parts have no index on any one rank."""
    firsts = [rank for at, rank in enumerate(ranks) if not at or rank.stage != ranks[at - 1].stage]
    if len(firsts) == 1:
        return ranks[0]
    backends = {name for rank in firsts for name in rank.arithmetic["backends"].split(", ")}
    return replace(
        ranks[0],
        arithmetic=ranks[0].arithmetic | {"backends": ", ".join(sorted(backends))},
        parts=[part for rank in firsts for part in rank.parts],
        kinds={layer: kind for rank in firsts for layer, kind in rank.kinds.items()},
        opaque={layer: why for rank in firsts for layer, why in rank.opaque.items()},
        unchecked={layer: why for rank in firsts for layer, why in rank.unchecked.items()},
        bytes_per_token=sum(rank.bytes_per_token for rank in firsts),
        recurrent_bytes=sum(rank.recurrent_bytes for rank in firsts),
        poison=[value for rank in firsts for value in rank.poison],
    )


def joined_plan(ranks: Sequence[CachePlan]) -> CachePlan:
    """`ranks` are in vLLM's order: by replica, then by stage, then by TP rank."""
    first = ranks[0]
    return joined_stages(ranks[: first.pp * first.tp : first.tp])
